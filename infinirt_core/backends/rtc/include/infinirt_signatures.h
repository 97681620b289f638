// The lowered name of `signature<decltype(params_of(&kernel))>` spells out a kernel's parameters.
namespace infinirt {
template <class T, bool = __is_enum(T)> struct element { using type = T; };
template <class T> struct element<T, true> { using type = __underlying_type(T); };
template <class T> struct plain { using type = T; };
template <class T> struct plain<const T> : plain<T> {};
template <class T> struct plain<volatile T> : plain<T> {};
template <class T> struct plain<const volatile T> : plain<T> {};
template <class T, decltype(sizeof(0)) N> struct plain<T[N]> : plain<T> {};
template <class T, decltype(sizeof(0)) N> struct plain<const T[N]> : plain<T> {};

template <class T, class = void> struct alignment { static constexpr int value = 1; };
template <class T> struct alignment<T, decltype(void(sizeof(T)))> { static constexpr int value = alignof(T); };

template <class Spelled, class Element, int ALIGNMENT, bool IS_POINTER> struct param;
template <class T> struct describe { using type = param<T, typename element<T>::type, 1, false>; };
template <class T> struct describe<T*> {
    using pointee = typename plain<T>::type;
    using type = param<T*, typename element<pointee>::type, alignment<pointee>::value, true>;
};

template <class...> struct params {};
template <class... T> __device__ params<typename describe<T>::type...> params_of(void (*)(T...));
template <int...> struct sizes {};
template <class... T> __device__ sizes<sizeof(T)...> sizes_of(void (*)(T...));
template <class> __device__ char signature;
}  // namespace infinirt
