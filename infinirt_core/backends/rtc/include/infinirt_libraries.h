// What kernels get from the headers of NVIDIA's host libraries, such as cuBLAS and cuFFT.
#pragma once
#include <cuComplex.h>
#include <infinirt_halves.h>
typedef float cufftReal;
typedef double cufftDoubleReal;
typedef cuComplex cufftComplex;
typedef cuDoubleComplex cufftDoubleComplex;
