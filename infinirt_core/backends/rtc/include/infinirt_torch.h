// What kernels use of PyTorch's headers. It replaces all of them.
#pragma once
#include <algorithm>
#include <float.h>
#include <infinirt_halves.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#define C10_HOST_DEVICE __host__ __device__
#define C10_DEVICE __device__
#define C10_HOST __host__
#define C10_ALWAYS_INLINE __forceinline__
#define C10_RESTRICT __restrict__
#define C10_UNUSED __attribute__((unused))
#define C10_API
#define TORCH_API
#define TORCH_CUDA_CPP_API
#define TORCH_CUDA_CU_API
#define C10_WARP_SIZE 32
#define C10_LIKELY(condition) (condition)
#define C10_UNLIKELY(condition) (condition)
#define C10_LAUNCH_BOUNDS_0 __launch_bounds__(256, 4)
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads, blocks)
#define CUDA_KERNEL_ASSERT(condition) assert(condition)
#define CUDA_KERNEL_ASSERT_MSG(condition, message) assert((condition) && message)

// The count is 64 bits wide, so that the last step cannot overflow it.
#define CUDA_KERNEL_LOOP_TYPE(i, n, type)                                        \
    int64_t infinirt_count_##i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; \
    for (type i = infinirt_count_##i; infinirt_count_##i < (n); i = infinirt_count_##i += blockDim.x * gridDim.x)
#define CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_LOOP_TYPE(i, n, int)

// Arithmetic goes through float. Two of a kind, or one and an integer, give that kind; a float or a double wins.
#define INFINIRT_MIXED(T, op, Other, Common, Result)                                               \
    __device__ inline Result operator op(T a, Other b) { return Common(a) op Common(b); }          \
    __device__ inline Result operator op(Other a, T b) { return Common(a) op Common(b); }
#define INFINIRT_ARITHMETIC(T, op)                                                                 \
    __device__ inline T operator op(const T& a, const T& b) { return float(a) op float(b); }       \
    __device__ inline T& operator op##=(T& a, const T& b) { return a = a op b; }                   \
    __device__ inline float& operator op##=(float& a, const T& b) { return a op##= float(b); }     \
    INFINIRT_MIXED(T, op, float, float, float) INFINIRT_MIXED(T, op, double, double, double)       \
    INFINIRT_MIXED(T, op, int, T, T) INFINIRT_MIXED(T, op, int64_t, T, T)
#define INFINIRT_FLOAT16(T, Native, narrow, widen, to_bits, of_bits)                               \
    struct alignas(2) T {                                                                          \
        unsigned short x;                                                                          \
        struct from_bits_t {};                                                                     \
        __device__ static constexpr from_bits_t from_bits() { return {}; }                         \
        T() = default;                                                                             \
        __device__ constexpr T(unsigned short bits, from_bits_t) : x(bits) {}                      \
        __device__ T(float value) : x(to_bits(narrow(value))) {}                                   \
        __device__ T(const Native& value) : x(to_bits(value)) {}                                   \
        __device__ operator float() const { return widen(of_bits(x)); }                            \
        INFINIRT_TO_NATIVE __device__ operator Native() const { return of_bits(x); }               \
    };                                                                                             \
    __device__ inline T operator-(const T& a) { return -float(a); }                                \
    __device__ inline T __ldg(const T* address) { return T(::__ldg(&address->x), T::from_bits()); } \
    INFINIRT_ARITHMETIC(T, +) INFINIRT_ARITHMETIC(T, -) INFINIRT_ARITHMETIC(T, *) INFINIRT_ARITHMETIC(T, /)

// PyTorch builds extensions without the implicit conversions of CUDA's own 16-bit types. They are on here, so
// a comparison needs its own overloads, or it could go through either float or __half.
#define INFINIRT_COMPARISON(T, op)                                                                      \
    __device__ inline bool operator op(const T& a, const T& b) { return float(a) op float(b); }         \
    template <class U, class = typename infinirt::number<U>::type>                                      \
    __device__ bool operator op(const T& a, U b) { return float(a) op b; }                              \
    template <class U, class = typename infinirt::number<U>::type>                                      \
    __device__ bool operator op(U a, const T& b) { return a op float(b); }
#define INFINIRT_COMPARISONS(T)                                                                         \
    INFINIRT_COMPARISON(T, <) INFINIRT_COMPARISON(T, >) INFINIRT_COMPARISON(T, <=)                      \
    INFINIRT_COMPARISON(T, >=) INFINIRT_COMPARISON(T, ==) INFINIRT_COMPARISON(T, !=)

namespace infinirt {
template <class T, bool = __is_class(T)> struct number {};
template <class T> struct number<T, false> { using type = T; };
template <class T> struct identity { using type = T; };
}  // namespace infinirt

namespace c10 {
using ::__ldg;
#define INFINIRT_TO_NATIVE
INFINIRT_FLOAT16(Half, __half, __float2half, __half2float, __half_as_ushort, __ushort_as_half)
#undef INFINIRT_TO_NATIVE
#define INFINIRT_TO_NATIVE explicit
INFINIRT_FLOAT16(BFloat16, __nv_bfloat16, __float2bfloat16, __bfloat162float, __bfloat16_as_ushort, __ushort_as_bfloat16)
INFINIRT_COMPARISONS(Half)
INFINIRT_COMPARISONS(BFloat16)

namespace cuda::compat {
using ::abs; using ::ceil; using ::copysign; using ::exp; using ::floor; using ::log; using ::log1p; using ::max;
using ::min; using ::pow; using ::rsqrt; using ::sincos; using ::sqrt; using ::tan; using ::tanh;
}  // namespace cuda::compat
}  // namespace c10

namespace at {
using namespace c10;
class Tensor;

template <class T> struct OpMathType { using type = T; };
template <> struct OpMathType<Half> { using type = float; };
template <> struct OpMathType<BFloat16> { using type = float; };
template <class T> using opmath_type = typename OpMathType<T>::type;

template <class T, bool IS_CUDA> struct AccumulateType { using type = int64_t; };
template <bool IS_CUDA> struct AccumulateType<bool, IS_CUDA> { using type = bool; };
template <bool IS_CUDA> struct AccumulateType<double, IS_CUDA> { using type = double; };
template <bool IS_CUDA> struct AccumulateType<Half, IS_CUDA> { using type = float; };
template <bool IS_CUDA> struct AccumulateType<BFloat16, IS_CUDA> { using type = float; };
template <> struct AccumulateType<__half, true> { using type = float; };
template <> struct AccumulateType<float, true> { using type = float; };
template <> struct AccumulateType<float, false> { using type = double; };
template <class T, bool IS_CUDA> using acc_type = typename AccumulateType<T, IS_CUDA>::type;

template <class T> __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> __device__ constexpr T round_up(T a, T b) { return ceil_div(a, b) * b; }
template <class T> __device__ bool _isnan(T value) { return value != value; }

template <class T> struct DefaultPtrTraits { using PtrType = T*; };
template <class T> struct RestrictPtrTraits { using PtrType = T* __restrict__; };

// A view of the last N dimensions of a packed accessor, whose sizes and strides it points to.
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
class TensorAccessor {
  public:
    using PtrType = typename Traits<T>::PtrType;
    __device__ TensorAccessor(PtrType data, const Index* sizes, const Index* strides)
        : data_(data), sizes_(sizes), strides_(strides) {}
    __device__ Index size(Index dimension) const { return sizes_[dimension]; }
    __device__ Index stride(Index dimension) const { return strides_[dimension]; }
    __device__ T* data() const { return data_; }
    __device__ decltype(auto) operator[](Index index) const {
        if constexpr (N == 1) return data_[strides_[0] * index];
        else return TensorAccessor<T, N - 1, Traits, Index>(data_ + strides_[0] * index, sizes_ + 1, strides_ + 1);
    }

  private:
    PtrType data_;
    const Index *sizes_, *strides_;
};

// A kernel's parameter: the address, then N sizes, then N strides in elements.
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
class GenericPackedTensorAccessor {
  public:
    using PtrType = typename Traits<T>::PtrType;
    __device__ Index size(Index dimension) const { return sizes_[dimension]; }
    __device__ Index stride(Index dimension) const { return strides_[dimension]; }
    __device__ T* data() const { return data_; }
    __device__ decltype(auto) operator[](Index index) const {
        return TensorAccessor<T, N, Traits, Index>(data_, sizes_, strides_)[index];
    }

  private:
    PtrType data_;
    Index sizes_[N], strides_[N];
};
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits, class Index = int64_t>
using PackedTensorAccessor = GenericPackedTensorAccessor<T, N, Traits, Index>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<T, N, Traits, int32_t>;
template <class T, size_t N, template <class> class Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<T, N, Traits, int64_t>;

// The seed and offset of a generator. While a graph is captured, they are addresses.
struct PhiloxCudaState {
    union Payload { uint64_t val; int64_t* ptr; } seed_, offset_;
    uint64_t offset_intragraph_;
    bool captured_;
};

namespace cuda {
using namespace c10::cuda;
template <class T> __device__ T ATenCeilDiv(T a, T b) { return ceil_div(a, b); }
namespace detail {
constexpr int CUDA_NUM_THREADS = 1024;
template <class T, class Index> struct TensorInfo {
    T* data;
    Index sizes[25], strides[25];
    int dims;
};
// The offset of the element that comes at `index` in row-major order. With DIMS of -1, the info has the rank.
template <class T, class Index, int DIMS> struct IndexToOffset {
    __device__ static Index get(Index index, const TensorInfo<T, Index>& info) {
        Index offset = 0;
        for (int dimension = (DIMS < 0 ? info.dims : DIMS) - 1; dimension > 0; --dimension) {
            offset += index % info.sizes[dimension] * info.strides[dimension];
            index /= info.sizes[dimension];
        }
        return offset + index * info.strides[0];
    }
};
}  // namespace detail
}  // namespace cuda

namespace detail {
template <class T, int N> struct Array {
    T data[N];
    __device__ T operator[](int index) const { return data[index]; }
    __device__ T& operator[](int index) { return data[index]; }
};
}  // namespace detail
namespace native::memory {
template <class T, int N> struct alignas(sizeof(T) * N) aligned_vector { T val[N]; };
}
}  // namespace at

namespace torch {
using namespace at;
}

namespace infinirt {
template <size_t BYTES> struct word_of { using type = unsigned; };
template <> struct word_of<8> { using type = unsigned long long; };

// Replaces a value of up to 8 bytes by `update` of it, through the aligned word around it, and returns the old one.
template <class T, class Update> __device__ T atomic_update(T* address, Update update) {
    constexpr size_t WORD_BYTES = sizeof(T) == 8 ? 8 : 4;
    using Word = typename word_of<WORD_BYTES>::type;
    const size_t offset = size_t(address) % WORD_BYTES;
    Word* word = (Word*)((char*)address - offset);
    for (Word seen = *word;;) {
        const Word bits = seen >> 8 * offset, mask = ~Word(0) >> 8 * (WORD_BYTES - sizeof(T));
        Word changed = 0;
        T old;
        memcpy(&old, &bits, sizeof(T));
        const T value = update(old);
        memcpy(&changed, &value, sizeof(T));
        const Word found = atomicCAS(word, seen, (seen & ~(mask << 8 * offset)) | changed << 8 * offset);
        if (found == seen) return old;
        seen = found;
    }
}
}  // namespace infinirt

// These are templates, so they yield to a source's own functions of the same names.
#define INFINIRT_ATOMIC(name, result)                                                          \
    template <class T> __device__ T name(T* address, typename infinirt::identity<T>::type b) { \
        return infinirt::atomic_update(address, [b](T a) { return T(result); });               \
    }
INFINIRT_ATOMIC(gpuAtomicAdd, a + b)
INFINIRT_ATOMIC(gpuAtomicMul, a * b)
INFINIRT_ATOMIC(gpuAtomicMax, b != b || a < b ? b : a)
INFINIRT_ATOMIC(gpuAtomicMin, b != b || b < a ? b : a)
template <> __device__ inline int gpuAtomicAdd(int* address, int value) { return atomicAdd(address, value); }
template <> __device__ inline float gpuAtomicAdd(float* address, float value) { return atomicAdd(address, value); }
template <> __device__ inline double gpuAtomicAdd(double* address, double value) { return atomicAdd(address, value); }
template <> __device__ inline int64_t gpuAtomicAdd(int64_t* address, int64_t value) {
    return atomicAdd((unsigned long long*)address, (unsigned long long)value);
}
template <class T> __device__ void gpuAtomicAddNoReturn(T* address, typename infinirt::identity<T>::type value) {
    gpuAtomicAdd(address, value);
}
#define INFINIRT_ATOMIC_ADD(T) \
    template <class = void> __device__ T atomicAdd(T* address, T value) { return gpuAtomicAdd<T>(address, value); }
INFINIRT_ATOMIC_ADD(at::Half) INFINIRT_ATOMIC_ADD(at::BFloat16) INFINIRT_ATOMIC_ADD(bool) INFINIRT_ATOMIC_ADD(uint8_t)
INFINIRT_ATOMIC_ADD(int8_t) INFINIRT_ATOMIC_ADD(int16_t) INFINIRT_ATOMIC_ADD(int64_t)

namespace at::native {
template <class T, class Index> __device__ void fastAtomicAdd(T* base, Index index, Index, T value, bool) {
    gpuAtomicAdd(base + index, value);
}
}  // namespace at::native
template <class T> __device__ T THCCeilDiv(T a, T b) { return at::ceil_div(a, b); }
