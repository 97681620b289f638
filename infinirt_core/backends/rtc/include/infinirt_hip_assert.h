// hiprtc has the function behind `assert`, but not the macro. As in C, each inclusion reads NDEBUG anew.
#undef assert
#ifdef NDEBUG
#define assert(...) void(0)
#else
#define assert(...) ((__VA_ARGS__) ? void(0) : __assert_fail(#__VA_ARGS__, __FILE__, __LINE__, __PRETTY_FUNCTION__))
#endif
