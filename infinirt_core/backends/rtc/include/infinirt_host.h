// The host's types, declared and never defined: prototypes beside a kernel may name them, and the kernel may not.
#pragma once
namespace std {
template <class...> class function;
template <class...> class map;
template <class...> class shared_ptr;
template <class...> class unique_ptr;
template <class...> class unordered_map;
template <class...> class vector;
class ostream;
class string;
}  // namespace std
