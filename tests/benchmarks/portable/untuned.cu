// The compiler was not tuned to these.

KERNEL bitonic(G const int* x, G int* y) {
    __shared__ int keys[256];
    const int t = threadIdx.x;
    keys[t] = x[blockIdx.x * 256 + t];
    __syncthreads();
    for (int size = 2; size <= 256; size *= 2)
        for (int step = size / 2; step > 0; step /= 2) {
            const int other = t ^ step;
            if (other > t && (keys[t] > keys[other]) == ((t & size) == 0)) {
                const int kept = keys[t];
                keys[t] = keys[other], keys[other] = kept;
            }
            __syncthreads();
        }
    y[blockIdx.x * 256 + t] = keys[t];
}

KERNEL nbody(G const float* bodies, G float* pulls, int n) {
    __shared__ float tile[3 * 128];
    const int i = blockIdx.x * 128 + threadIdx.x;
    const float x = bodies[3 * i], y = bodies[3 * i + 1], z = bodies[3 * i + 2];
    float ax = 0, ay = 0, az = 0;
    for (int start = 0; start < n; start += 128) {
        for (int k = threadIdx.x; k < 3 * 128; k += 128) tile[k] = bodies[3 * start + k];
        __syncthreads();
        for (int j = 0; j < 128; ++j) {
            const float dx = tile[3 * j] - x, dy = tile[3 * j + 1] - y, dz = tile[3 * j + 2] - z;
            const float inverse = rsqrtf(dx * dx + dy * dy + dz * dz + 0.1f), cube = inverse * inverse * inverse;
            ax += dx * cube, ay += dy * cube, az += dz * cube;
        }
        __syncthreads();
    }
    pulls[3 * i] = ax, pulls[3 * i + 1] = ay, pulls[3 * i + 2] = az;
}

KERNEL convolution(G const float* x, G const float* taps, G float* y) {
    __shared__ float window[256 + 16];
    const int t = threadIdx.x, i = blockIdx.x * 256 + t;
    window[t] = x[i];
    if (t < 16) window[256 + t] = x[i + 256];
    __syncthreads();
    float sum = 0;
    for (int k = 0; k < 17; ++k) sum += window[t + k] * taps[k];
    y[i] = sum;
}

KERNEL sparse(G const int* starts, G const int* columns, G const float* values, G const float* x, G float* y) {
    __shared__ float partial[128];
    const int t = threadIdx.x, lane = t % 16, row = blockIdx.x * 8 + t / 16;
    float sum = 0;
    for (int at = starts[row] + lane; at < starts[row + 1]; at += 16) sum += values[at] * x[columns[at]];
    partial[t] = sum;
    __syncthreads();
    for (int step = 8; step > 0; step /= 2) {
        if (lane < step) partial[t] += partial[t + step];
        __syncthreads();
    }
    if (lane == 0) y[row] = partial[t];
}
