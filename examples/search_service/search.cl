// Exact nearest neighbours. The host defines TILE and GROUP, and pads rows to whole float8s.

// Squared distances from one row to TILE queries. Reading the matrix is the main cost, and
// a batch shares it.
kernel void measure(global const float8 *matrix, int rows, int width,
                    global const float8 *queries, int count, global float *distances) {
    size_t row = get_global_id(0), first = get_global_id(1) * TILE;
    if (row >= rows) return;
    matrix += row * width;
    queries += first * width;

    float8 sums[TILE];
    #pragma unroll
    for (int q = 0; q < TILE; q++) sums[q] = 0.0f;
    for (int i = 0; i < width; i++) {
        float8 x = matrix[i];
        #pragma unroll
        for (int q = 0; q < TILE; q++) {
            float8 d = x - queries[q * width + i];
            sums[q] += d * d;
        }
    }
    #pragma unroll
    for (int q = 0; q < TILE; q++) {
        float4 s = sums[q].lo + sums[q].hi;
        if (first + q < count) distances[(first + q) * rows + row] = (s.x + s.y) + (s.z + s.w);
    }
}

// A key is a distance's bits above its row number, so keys sort by distance and then by row.
// This gives the least key from `lowest` up, among every `step`th row.
ulong least(global const float *distances, uint row, uint rows, uint step, ulong lowest) {
    ulong best = ULONG_MAX;
    for (; row < rows; row += step) {
        ulong key = upsample(as_uint(distances[row]), row);
        best = key >= lowest && key < best ? key : best;
    }
    return best;
}

ulong least_in_group(ulong mine, local ulong *shared) {
    uint me = get_local_id(0);
    shared[me] = mine;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (me < 16)
        for (uint i = me + 16; i < GROUP; i += 16) shared[me] = min(shared[me], shared[i]);
    barrier(CLK_LOCAL_MEM_FENCE);
    ulong best = shared[0];
    for (uint i = 1; i < 16; i++) best = min(best, shared[i]);
    barrier(CLK_LOCAL_MEM_FENCE);
    return best;
}

// One work-group for each query. Each work-item holds the least key of its share of the rows.
// When that key is taken, the whole group searches that share for the next. k <= GROUP.
kernel void nearest(global const float *distances, int rows, int k, global ulong *keys) {
    local ulong shared[GROUP];
    uint me = get_local_id(0);
    distances += get_group_id(0) * rows;
    ulong mine = least(distances, me, rows, GROUP, 0), kept = 0;
    for (int place = 0; place < k; place++) {
        ulong taken = least_in_group(mine, shared);
        if (me == place) kept = taken;  // PoCL 3 loses a global store made here.
        uint owner = (uint)taken % GROUP;
        ulong next = least(distances, owner + me * GROUP, rows, GROUP * GROUP, taken + 1);
        next = least_in_group(next, shared);
        if (me == owner) mine = next;
    }
    if (me < k) keys[get_group_id(0) * k + me] = kept;
}
