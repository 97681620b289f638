// Comes before a source that hiprtc compiles with libcu++, and gives libcu++ what NVRTC has built in.
#pragma once
// Before ROCm 7, hiprtc has these in `std`, where they would hide libcu++'s. Its `is_integral<const int>` is false.
#define bool_constant infinirt_bool_constant
#define enable_if infinirt_enable_if
#define false_type infinirt_false_type
#define integral_constant infinirt_integral_constant
#define is_arithmetic infinirt_is_arithmetic
#define is_convertible infinirt_is_convertible
#define is_floating_point infinirt_is_floating_point
#define is_integral infinirt_is_integral
#define is_same infinirt_is_same
#define is_scalar infinirt_is_scalar
#define is_signed infinirt_is_signed
#define true_type infinirt_true_type

namespace std {
template <class T> class initializer_list {
    const T* first = nullptr;
    size_t count = 0;

public:
    using value_type = T;
    __device__ constexpr size_t size() const { return count; }
    __device__ constexpr const T* begin() const { return first; }
    __device__ constexpr const T* end() const { return first + count; }
};
}  // namespace std

// libcu++ ends a program with this, where it takes the code for the host's.
[[noreturn]] __device__ inline void exit(int) { __builtin_trap(); }
namespace std { using ::exit; }
// Without this, the libcu++ of CUDA 12.6 wraps `strchr` and its like, which hiprtc lacks.
#define _LIBCUDACXX_STRING_H_HAS_CONST_OVERLOADS
