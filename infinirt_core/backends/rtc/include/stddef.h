#pragma once
#ifndef NULL
#define NULL 0
#endif
#ifndef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
#endif
namespace std { using ::size_t; using ::ptrdiff_t; using nullptr_t = decltype(nullptr); }
