"""The kernel that the small examples share."""

import infinirt_core as rt

SOURCE = """
extern "C" __global__ void axpy(const float* x, float* y, float a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}"""


def compile_axpy(device: rt.Device) -> rt.Kernel:
    return device.compile(SOURCE).kernel("axpy", rt.In, rt.InOut, "float32", "int32")
