// The scalar part of CUDA's half type.
#pragma once

namespace infinirt {
struct Half {
    static uint16_t encode(float value) { return bits<uint16_t>(static_cast<_Float16>(value)); }
    static float decode(uint16_t raw) { return bits<_Float16>(raw); }
};
}  // namespace infinirt

using __half = infinirt::Narrow<infinirt::Half>;
using half = __half;
inline __half __float2half(float value) { return value; }
inline __half __float2half_rn(float value) { return value; }
inline float __half2float(__half value) { return value; }
