// Each thread writes its own rank, counted from one.
extern "C" __global__ void number_threads(int* out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int rank = block * blockDim.x * blockDim.y * blockDim.z + thread;
    out[rank] = rank + 1;
}

extern "C" __global__ void store_scalars(long long* out, short small, long long large, int middle) {
    out[0] = small;
    out[1] = large;
    out[2] = middle;
}

// It only moves the value, so the device needs no double arithmetic.
extern "C" __global__ void store_double(double* out, double value) {
    *out = value;
}
