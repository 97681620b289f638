// Apart from service.cu, because a driver older than CUDA 12.3 would not load it.
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(unsigned long long handle, unsigned value);

extern "C" __global__ void test_flag(unsigned long long handle, const unsigned char* flag, unsigned long long size) {
    unsigned any = 0;
    while (size--) any |= flag[size];
    cudaGraphSetConditional(handle, any != 0);
}
