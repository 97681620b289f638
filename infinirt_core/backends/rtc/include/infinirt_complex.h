// std::complex alone. With all of libcu++ in sight, `using namespace std` would make a plain abs(x) ambiguous.
#pragma once
#include <cuda/std/complex>

// These are for calls that name std. Any other call prefers libcu++'s own, which is more specialised.
#define INFINIRT_OF_COMPLEX(name) \
    template <class Z, class = typename Z::value_type> __device__ auto name(const Z& z) { return ::cuda::std::name(z); }
namespace std {
using ::cuda::std::complex; using ::cuda::std::arg; using ::cuda::std::conj; using ::cuda::std::imag;
using ::cuda::std::norm; using ::cuda::std::polar; using ::cuda::std::real;
INFINIRT_OF_COMPLEX(abs) INFINIRT_OF_COMPLEX(cos) INFINIRT_OF_COMPLEX(exp) INFINIRT_OF_COMPLEX(log)
INFINIRT_OF_COMPLEX(sin) INFINIRT_OF_COMPLEX(sqrt)
}  // namespace std
