#pragma once
#include <infinirt_torch.h>
#include <cuda/std/tuple>
namespace std { using namespace ::cuda::std; }

namespace at::cuda::philox {
__device__ inline std::tuple<uint64_t, uint64_t> unpack(PhiloxCudaState state) {
    if (!state.captured_) return {state.seed_.val, state.offset_.val};
    return {uint64_t(*state.seed_.ptr), uint64_t(*state.offset_.ptr) + state.offset_intragraph_};
}
}  // namespace at::cuda::philox
