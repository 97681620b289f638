// Comes before every source.
#pragma once
#define __extension__
#define register
#define __asm__ asm
#define __volatile__ volatile
// NVRTC refuses a function that is only for the host. Unmarked, it is harmless until a kernel calls it.
#undef __host__
#define __host__
#define INFINIRT_WAIT() asm volatile("// infinirt.wait" ::: "memory")

#include <infinirt_signatures.h>

// What nvcc includes unasked.
#if INFINIRT_IMPLICIT_HEADERS
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#if INFINIRT_HAS_HOST_CODE
#include <infinirt_nvcc.h>
#endif
#endif
