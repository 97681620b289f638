// The scalar part of CUDA's bfloat16 type.
#pragma once

namespace infinirt {
struct Brain {
    static uint16_t encode(float value) {
        const uint32_t wide = bits<uint32_t>(value);
        return value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // To nearest, ties to even.
    }
    static float decode(uint16_t raw) { return bits<float>(uint32_t(raw) << 16); }
};
}  // namespace infinirt

using __nv_bfloat16 = infinirt::Narrow<infinirt::Brain>;
using nv_bfloat16 = __nv_bfloat16;
inline __nv_bfloat16 __float2bfloat16(float value) { return value; }
inline __nv_bfloat16 __float2bfloat16_rn(float value) { return value; }
inline float __bfloat162float(__nv_bfloat16 value) { return value; }
