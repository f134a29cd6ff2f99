// Polished spheres on a chequered floor, with reflections and soft shadows.
// A pixel depends on its place in the picture alone, so tiles may be cut in any way.

#define BOUNCES 5
#define FAR 1e9f
#define FLOOR -1

typedef struct { float x, y, z, radius, red, green, blue, mirror; } Sphere;

constant Sphere SPHERES[] = {
    { 0.0f, 1.00f,  0.0f, 1.00f, 0.90f, 0.90f, 0.95f, 0.85f},
    {-2.1f, 0.75f,  0.5f, 0.75f, 0.85f, 0.10f, 0.08f, 0.10f},
    { 2.1f, 0.75f,  0.3f, 0.75f, 0.08f, 0.25f, 0.85f, 0.10f},
    {-1.0f, 0.35f, -1.5f, 0.35f, 0.95f, 0.65f, 0.15f, 0.60f},
    { 0.3f, 0.25f, -2.0f, 0.25f, 0.10f, 0.65f, 0.25f, 0.08f},
    { 1.3f, 0.40f, -1.4f, 0.40f, 0.92f, 0.92f, 0.88f, 0.05f},
    {-2.4f, 0.25f, -1.1f, 0.25f, 0.45f, 0.15f, 0.70f, 0.08f},
    { 2.6f, 0.22f, -1.2f, 0.22f, 0.95f, 0.35f, 0.05f, 0.08f},
    {-1.7f, 0.60f,  3.2f, 0.60f, 0.05f, 0.60f, 0.65f, 0.15f},
    { 1.9f, 0.50f,  3.6f, 0.50f, 0.90f, 0.80f, 0.10f, 0.15f},
};
#define COUNT ((int)(sizeof(SPHERES) / sizeof(Sphere)))

static float3 centre_of(int i) { return (float3)(SPHERES[i].x, SPHERES[i].y, SPHERES[i].z); }

// The next of a stream of numbers in [-0.5, 0.5).
static float jitter(uint *state) {
    uint bits = *state = *state * 1664525u + 1013904223u;
    bits = (bits ^ (bits >> 15)) * 0x2c1b3c6du;
    return (bits >> 8) / 16777216.0f - 0.5f;
}

// The distance to the first thing that a ray meets, or FAR.
static float nearest(float3 origin, float3 ray, int *what) {
    float best = ray.y < -1e-6f ? -origin.y / ray.y : FAR;
    *what = FLOOR;
    for (int i = 0; i < COUNT; i++) {
        float3 to = centre_of(i) - origin;
        float along = dot(to, ray);
        float inside = SPHERES[i].radius * SPHERES[i].radius - dot(to, to) + along * along;
        if (inside > 0 && along > 0 && along - sqrt(inside) < best) {
            best = along - sqrt(inside);
            *what = i;
        }
    }
    return best;
}

static float3 sky(float3 ray) {
    return mix((float3)(0.85f, 0.88f, 0.95f), (float3)(0.15f, 0.35f, 0.80f), sqrt(fabs(ray.y)));
}

static float3 follow(float3 origin, float3 ray, uint *state) {
    float3 light = 0, weight = 1;
    for (int bounce = 0; bounce < BOUNCES; bounce++) {
        int what, blocker;
        float reach = nearest(origin, ray, &what);
        if (reach >= FAR) return light + weight * sky(ray);

        float3 point = origin + reach * ray, normal = (float3)(0, 1, 0), colour;
        float mirror = 0.12f;
        if (what == FLOOR) {
            colour = ((int)floor(point.x) + (int)floor(point.z)) & 1 ? 0.75f : 0.12f;
        } else {
            normal = normalize(point - centre_of(what));
            colour = (float3)(SPHERES[what].red, SPHERES[what].green, SPHERES[what].blue);
            mirror = SPHERES[what].mirror;
        }
        float haze = 1 - exp(-reach * reach / 1500);
        light += weight * haze * sky(ray);
        weight *= 1 - haze;

        origin = point + 1e-3f * normal;
        ray -= 2 * dot(ray, normal) * normal;
        float3 sun = (float3)(-3, 5, -3);
        sun.x += jitter(state);
        sun.z += jitter(state);
        sun = normalize(sun);
        float lit = nearest(origin, sun, &blocker) >= FAR;
        float diffuse = 0.18f + 0.85f * lit * fmax(dot(normal, sun), 0.0f);
        float glint = lit * exp(150 * (dot(ray, sun) - 1));
        light += weight * ((1 - mirror) * diffuse * colour + glint);
        weight *= mirror * (mirror > 0.5f ? colour : (float3)(1));
    }
    return light;
}

// `tile` is (left, top, width, height), and `picture` is (width, height).
kernel void render(global uchar *rgb, int4 tile, int2 picture, int samples) {
    int column = get_global_id(0), row = get_global_id(1);
    if (column >= tile.z || row >= tile.w) return;
    int x = tile.x + column, y = tile.y + row;

    float3 eye = (float3)(0, 2.0f, -6.5f);
    float3 ahead = normalize((float3)(0, 0.7f, 0) - eye), right = (float3)(1, 0, 0);
    float3 up = cross(ahead, right), sum = 0;
    uint state = (uint)(y * picture.x + x) * 2654435761u;
    for (int i = 0; i < samples; i++) {
        float u = (x + 0.5f + jitter(&state) - 0.5f * picture.x) / picture.x;
        float v = (y + 0.5f + jitter(&state) - 0.5f * picture.y) / picture.x;
        sum += follow(eye, normalize(0.9f * ahead + u * right - v * up), &state);
    }
    vstore3(convert_uchar3_sat_rte(255 * sqrt(sum / (float)samples)), row * tile.z + column, rgb);
}
