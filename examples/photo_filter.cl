// A cartoon filter: smooth the colours, find the edges, and draw them in ink.
// All arithmetic is in integers, so every device gives the same picture.

// Launches are rounded up to whole work-groups, so some work-items lie outside the picture.
#define THIS_PIXEL \
    const int x = get_global_id(0), y = get_global_id(1); \
    if (x >= width || y >= height) return

// The pixel at an offset from this one. The border repeats outwards.
#define AT(dx, dy) (clamp(y + (dy), 0, height - 1) * width + clamp(x + (dx), 0, width - 1))

// A five-tap binomial blur along (dx, dy).
kernel void blur(global const uchar4 *in, global uchar4 *out, int width, int height,
                 int dx, int dy) {
    THIS_PIXEL;
    int4 outer = convert_int4(in[AT(-2 * dx, -2 * dy)]) + convert_int4(in[AT(2 * dx, 2 * dy)]);
    int4 inner = convert_int4(in[AT(-dx, -dy)]) + convert_int4(in[AT(dx, dy)]);
    out[AT(0, 0)] = convert_uchar4((outer + 4 * inner + 6 * convert_int4(in[AT(0, 0)]) + 8) >> 4);
}

kernel void brightness(global const uchar4 *in, global uchar *out, int width, int height) {
    THIS_PIXEL;
    uchar4 pixel = in[AT(0, 0)];
    out[AT(0, 0)] = (77 * pixel.x + 150 * pixel.y + 29 * pixel.z) >> 8;
}

// Sobel's operator.
kernel void find_edges(global const uchar *in, global uchar *out, int width, int height) {
    THIS_PIXEL;
    int across = in[AT(1, -1)] + 2 * in[AT(1, 0)] + in[AT(1, 1)]
               - in[AT(-1, -1)] - 2 * in[AT(-1, 0)] - in[AT(-1, 1)];
    int down = in[AT(-1, 1)] + 2 * in[AT(0, 1)] + in[AT(1, 1)]
             - in[AT(-1, -1)] - 2 * in[AT(0, -1)] - in[AT(1, -1)];
    out[AT(0, 0)] = clamp(3 * (int)(abs(across) + abs(down)) - 96, 0, 255);
}

// Eight levels for each colour, darkened along the edges. Transparency stays as it was.
kernel void ink(global const uchar4 *smooth, global const uchar *edges, global uchar4 *picture,
                int width, int height) {
    THIS_PIXEL;
    int i = AT(0, 0);
    int4 colour = (convert_int4(smooth[i]) >> 5) * 255 / 7 * (255 - edges[i]) / 255;
    colour.w = picture[i].w;
    picture[i] = convert_uchar4(colour);
}
