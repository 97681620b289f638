// Each kernel is CUDA C, and with a few macros, OpenCL C. G marks a pointer to global memory.

KERNEL reduction(G const float* x, G float* sums) {
    __shared__ float partial[256];
    const int t = threadIdx.x;
    partial[t] = x[blockIdx.x * 256 + t];
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step /= 2) {
        if (t < step) partial[t] += partial[t + step];
        __syncthreads();
    }
    if (t == 0) sums[blockIdx.x] = partial[0];
}

KERNEL softmax(G const float* x, G float* y, int n) {
    __shared__ float partial[256];
    const int t = threadIdx.x;
    x += blockIdx.x * n, y += blockIdx.x * n;
    float peak = -1e30f, sum = 0;
    for (int i = t; i < n; i += blockDim.x) peak = fmaxf(peak, x[i]);
    partial[t] = peak;
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step /= 2) {
        if (t < step) partial[t] = fmaxf(partial[t], partial[t + step]);
        __syncthreads();
    }
    peak = partial[0];
    __syncthreads();
    for (int i = t; i < n; i += blockDim.x) sum += y[i] = expf(x[i] - peak);
    partial[t] = sum;
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step /= 2) {
        if (t < step) partial[t] += partial[t + step];
        __syncthreads();
    }
    const float scale = 1.0f / partial[0];
    for (int i = t; i < n; i += blockDim.x) y[i] *= scale;
}

KERNEL sgemm(G const float* a, G const float* b, G float* c, int n) {
    __shared__ float left[32][32], right[32][32];
    const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 32 + y, column = blockIdx.x * 32 + x;
    float sum = 0;
    for (int start = 0; start < n; start += 32) {
        left[y][x] = a[row * n + start + x], right[y][x] = b[(start + y) * n + column];
        __syncthreads();
#pragma unroll
        for (int k = 0; k < 32; ++k) sum += left[y][k] * right[k][x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}

KERNEL layernorm(G const float* x, G const float* gain, G float* y, int n) {
    WARP_SCRATCH
    const int lane = threadIdx.x % 32, row = blockIdx.x * 4 + threadIdx.x / 32;
    x += row * n, y += row * n;
    float sum = 0, squares = 0;
    for (int i = lane; i < n; i += 32) sum += x[i];
    WARP_SUM(sum);
    const float mean = sum / n;
    for (int i = lane; i < n; i += 32) squares += (x[i] - mean) * (x[i] - mean);
    WARP_SUM(squares);
    const float scale = rsqrtf(squares / n + 1e-5f);
    for (int i = lane; i < n; i += 32) y[i] = (x[i] - mean) * scale * gain[i];
}

KERNEL scan(G const int* x, G int* y) {
    __shared__ int sums[2][256];
    const int t = threadIdx.x;
    int side = 0;
    sums[0][t] = x[blockIdx.x * 256 + t];
    __syncthreads();
    for (int step = 1; step < 256; step *= 2) {
        sums[1 - side][t] = sums[side][t] + (t >= step ? sums[side][t - step] : 0);
        side = 1 - side;
        __syncthreads();
    }
    y[blockIdx.x * 256 + t] = sums[side][t];
}

KERNEL transpose(G const float* x, G float* y, int n) {
    __shared__ float tile[32][33];
    const int left = blockIdx.x * 32, top = blockIdx.y * 32;
    for (int i = 0; i < 32; i += 8) tile[threadIdx.y + i][threadIdx.x] = x[(top + threadIdx.y + i) * n + left + threadIdx.x];
    __syncthreads();
    for (int i = 0; i < 32; i += 8) y[(left + threadIdx.y + i) * n + top + threadIdx.x] = tile[threadIdx.x][threadIdx.y + i];
}

KERNEL stencil(G const float* x, G float* y, int n) {
    __shared__ float tile[18][18];
    const int u = threadIdx.x + 1, v = threadIdx.y + 1;
    const int column = blockIdx.x * 16 + threadIdx.x, row = blockIdx.y * 16 + threadIdx.y, at = row * n + column;
    tile[v][u] = x[at];
    if (u == 1) tile[v][0] = column > 0 ? x[at - 1] : 0;
    if (u == 16) tile[v][17] = column < n - 1 ? x[at + 1] : 0;
    if (v == 1) tile[0][u] = row > 0 ? x[at - n] : 0;
    if (v == 16) tile[17][u] = row < n - 1 ? x[at + n] : 0;
    __syncthreads();
    y[at] = 0.2f * (tile[v][u] + tile[v - 1][u] + tile[v + 1][u] + tile[v][u - 1] + tile[v][u + 1]);
}

KERNEL histogram(G const unsigned char* x, G unsigned* counts, int n) {
    __shared__ unsigned own[256];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * 4096 + threadIdx.x; i < min((int)blockIdx.x * 4096 + 4096, n); i += blockDim.x) atomicAdd(&own[x[i]], 1u);
    __syncthreads();
    atomicAdd(&counts[threadIdx.x], own[threadIdx.x]);
}
