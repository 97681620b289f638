// What one thread can use of Thrust. Its own algorithms need the host's library, so these take their place.
#pragma once
#include <cuda/std/complex>
#include <thrust/functional.h>
#include <thrust/pair.h>
#include <thrust/tuple.h>

namespace thrust {
using ::cuda::std::complex;
using ::cuda::std::abs; using ::cuda::std::acos; using ::cuda::std::arg; using ::cuda::std::asin;
using ::cuda::std::atan; using ::cuda::std::conj; using ::cuda::std::cos; using ::cuda::std::cosh;
using ::cuda::std::exp; using ::cuda::std::log; using ::cuda::std::log10; using ::cuda::std::norm;
using ::cuda::std::polar; using ::cuda::std::pow; using ::cuda::std::proj; using ::cuda::std::sin;
using ::cuda::std::sinh; using ::cuda::std::sqrt; using ::cuda::std::swap; using ::cuda::std::tan;
using ::cuda::std::tanh;

// Under either policy, the calling thread does all the work.
struct sequential_policy {};
__device__ constexpr sequential_policy seq, device;

template <class T> struct device_ptr {
    T* address;
    __device__ explicit device_ptr(T* address = nullptr) : address(address) {}
    __device__ T* get() const { return address; }
    __device__ T& operator*() const { return *address; }
    __device__ T& operator[](ptrdiff_t index) const { return address[index]; }
    __device__ device_ptr operator+(ptrdiff_t count) const { return device_ptr(address + count); }
};

inline namespace sequential {
using Policy = sequential_policy;
using Less = ::cuda::std::less<>;
using Plus = ::cuda::std::plus<>;

template <class T, class Order = Less> __device__ T min(const T& a, const T& b, Order less = {}) { return less(b, a) ? b : a; }
template <class T, class Order = Less> __device__ T max(const T& a, const T& b, Order less = {}) { return less(a, b) ? b : a; }
template <class It> __device__ auto distance(It first, It last) { return last - first; }
template <class T> __device__ T* raw_pointer_cast(T* pointer) { return pointer; }
template <class T> __device__ T* raw_pointer_cast(device_ptr<T> pointer) { return pointer.get(); }

template <class It, class F> __device__ It for_each(Policy, It first, It last, F function) {
    for (; first != last; ++first) function(*first);
    return last;
}
template <class It, class T> __device__ void fill(Policy, It first, It last, const T& value) {
    for (; first != last; ++first) *first = value;
}
template <class It, class T = int> __device__ void sequence(Policy, It first, It last, T start = 0, T step = 1) {
    for (auto index = first - first; first + index != last; ++index) first[index] = start + step * T(index);
}
template <class It, class Out, class F> __device__ Out transform(Policy, It first, It last, Out out, F function) {
    for (; first != last; ++first, ++out) *out = function(*first);
    return out;
}
template <class It, class Other, class Out, class F>
__device__ Out transform(Policy, It first, It last, Other other, Out out, F function) {
    for (; first != last; ++first, ++other, ++out) *out = function(*first, *other);
    return out;
}
template <class It, class Out> __device__ Out copy(Policy, It first, It last, Out out) {
    for (; first != last; ++first, ++out) *out = *first;
    return out;
}
template <class It> __device__ void reverse(Policy, It first, It last) {
    for (; last - first > 1; ++first) swap(*first, *--last);
}

template <class It> using Value = ::cuda::std::remove_cvref_t<decltype(*::cuda::std::declval<It>())>;
template <class It, class T = Value<It>, class F = Plus>
__device__ T reduce(Policy, It first, It last, T total = T(), F combine = {}) {
    for (; first != last; ++first) total = combine(total, *first);
    return total;
}
template <class It, class Other, class T> __device__ T inner_product(Policy, It first, It last, Other other, T total) {
    for (; first != last; ++first, ++other) total = total + *first * *other;
    return total;
}
template <class It, class Out, class F = Plus>
__device__ Out inclusive_scan(Policy, It first, It last, Out out, F combine = {}) {
    if (first == last) return out;
    Value<It> total = *first;
    for (*out = total; ++out, ++first != last;) *out = total = combine(total, *first);
    return out;
}
template <class It, class Out, class T = Value<It>, class F = Plus>
__device__ Out exclusive_scan(Policy, It first, It last, Out out, T total = T(), F combine = {}) {
    for (; first != last; ++first, ++out) {
        const Value<It> value = *first;
        *out = total;
        total = combine(total, value);
    }
    return out;
}
template <class It, class T> __device__ auto count(Policy, It first, It last, const T& value) {
    auto matches = first - first;
    for (; first != last; ++first) matches += *first == value;
    return matches;
}
template <class It, class T> __device__ It find(Policy, It first, It last, const T& value) {
    while (first != last && !(*first == value)) ++first;
    return first;
}
template <class It, class Order = Less> __device__ It min_element(Policy, It first, It last, Order less = {}) {
    It best = first;
    for (; first != last; ++first)
        if (less(*first, *best)) best = first;
    return best;
}
template <class It, class Order = Less> __device__ It max_element(Policy, It first, It last, Order less = {}) {
    return min_element(Policy(), first, last, [&](const auto& a, const auto& b) { return less(b, a); });
}

template <class It, class Test> __device__ It partition_point(Policy, It first, It last, Test is_before) {
    while (first != last) {
        const It middle = first + (last - first) / 2;
        if (is_before(*middle)) first = middle + 1;
        else last = middle;
    }
    return first;
}
template <class It, class T, class Order = Less>
__device__ It lower_bound(Policy, It first, It last, const T& value, Order less = {}) {
    return partition_point(Policy(), first, last, [&](const auto& each) { return less(each, value); });
}
template <class It, class T, class Order = Less>
__device__ It upper_bound(Policy, It first, It last, const T& value, Order less = {}) {
    return partition_point(Policy(), first, last, [&](const auto& each) { return !less(value, each); });
}
template <class It, class T, class Order = Less>
__device__ bool binary_search(Policy, It first, It last, const T& value, Order less = {}) {
    const It found = lower_bound(Policy(), first, last, value, less);
    return found != last && !less(value, *found);
}

// An insertion sort is stable and needs no memory, and a thread's own lists are short.
template <class It, class Order, class... Others>
__device__ void insertion_sort(It keys, It last, Order less, Others... values) {
    for (auto next = last - last; next < last - keys; ++next)
        for (auto at = next; at > 0 && less(keys[at], keys[at - 1]); --at) {
            swap(keys[at], keys[at - 1]);
            (swap(values[at], values[at - 1]), ...);
        }
}
#define INFINIRT_SORT(name)                                                                                   \
    template <class It, class Order = Less> __device__ void name(Policy, It first, It last, Order less = {}) { \
        insertion_sort(first, last, less);                                                                    \
    }                                                                                                         \
    template <class It, class Other, class Order = Less>                                                      \
    __device__ void name##_by_key(Policy, It first, It last, Other values, Order less = {}) {                 \
        insertion_sort(first, last, less, values);                                                            \
    }
INFINIRT_SORT(sort)
INFINIRT_SORT(stable_sort)
}  // namespace sequential
}  // namespace thrust

namespace c10 {
using ::cuda::std::complex;
}

// Thrust's complex numbers also mix with scalars of other types, and take the common type.
namespace cuda::std {
#define INFINIRT_MIXED_COMPLEX(op)                                                                          \
    template <class T, class U, class C = enable_if_t<is_arithmetic<U>::value && !is_same<T, U>::value, common_type_t<T, U>>> \
    __device__ complex<C> operator op(const complex<T>& a, const U& b) { return complex<C>(a) op C(b); }    \
    template <class T, class U, class C = enable_if_t<is_arithmetic<U>::value && !is_same<T, U>::value, common_type_t<T, U>>> \
    __device__ complex<C> operator op(const U& a, const complex<T>& b) { return C(a) op complex<C>(b); }
INFINIRT_MIXED_COMPLEX(+) INFINIRT_MIXED_COMPLEX(-) INFINIRT_MIXED_COMPLEX(*) INFINIRT_MIXED_COMPLEX(/)
}  // namespace cuda::std
