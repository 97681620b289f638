// The functions are built into the compiler.
#pragma once
#define INFINITY (1.0f / 0.0f)
#define HUGE_VALF (1.0f / 0.0f)
#define HUGE_VAL (1.0 / 0.0)
#define NAN (-(0.0f / 0.0f))
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

// In device code a long double is a double.
#define INFINIRT_LONG(name) __device__ inline double name##l(double x) { return name(x); }
INFINIRT_LONG(ceil) INFINIRT_LONG(cos) INFINIRT_LONG(exp) INFINIRT_LONG(fabs) INFINIRT_LONG(floor)
INFINIRT_LONG(log) INFINIRT_LONG(sin) INFINIRT_LONG(sqrt) INFINIRT_LONG(tan) INFINIRT_LONG(tanh)

#define INFINIRT_MATH(name) using ::name; using ::name##f;
namespace std {
INFINIRT_MATH(acos) INFINIRT_MATH(acosh) INFINIRT_MATH(asin) INFINIRT_MATH(asinh) INFINIRT_MATH(atan)
INFINIRT_MATH(atan2) INFINIRT_MATH(atanh) INFINIRT_MATH(cbrt) INFINIRT_MATH(ceil) INFINIRT_MATH(copysign)
INFINIRT_MATH(cos) INFINIRT_MATH(cosh) INFINIRT_MATH(erf) INFINIRT_MATH(erfc) INFINIRT_MATH(exp)
INFINIRT_MATH(exp2) INFINIRT_MATH(expm1) INFINIRT_MATH(fabs) INFINIRT_MATH(fdim) INFINIRT_MATH(floor)
INFINIRT_MATH(fma) INFINIRT_MATH(fmax) INFINIRT_MATH(fmin) INFINIRT_MATH(fmod) INFINIRT_MATH(frexp)
INFINIRT_MATH(hypot) INFINIRT_MATH(ldexp) INFINIRT_MATH(lgamma) INFINIRT_MATH(llrint) INFINIRT_MATH(llround)
INFINIRT_MATH(log) INFINIRT_MATH(log10) INFINIRT_MATH(log1p) INFINIRT_MATH(log2) INFINIRT_MATH(lrint)
INFINIRT_MATH(lround) INFINIRT_MATH(modf) INFINIRT_MATH(nearbyint) INFINIRT_MATH(nextafter) INFINIRT_MATH(pow)
INFINIRT_MATH(remainder) INFINIRT_MATH(rint) INFINIRT_MATH(round) INFINIRT_MATH(scalbn) INFINIRT_MATH(sin)
INFINIRT_MATH(sinh) INFINIRT_MATH(sqrt) INFINIRT_MATH(tan) INFINIRT_MATH(tanh) INFINIRT_MATH(tgamma)
INFINIRT_MATH(trunc)
using ::abs; using ::isfinite; using ::isinf; using ::isnan; using ::signbit;
}  // namespace std
