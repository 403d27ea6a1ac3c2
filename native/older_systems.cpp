// GCC 11 and later call this from every container, and the C++ library of RHEL 8, Debian 11 and Ubuntu 20.04 lacks it.
// It is all that would keep a library that is built on a newer system from loading on those.
#include <new>

#if defined(_GLIBCXX_RELEASE) && _GLIBCXX_RELEASE >= 11
namespace std {
[[gnu::weak]] void __throw_bad_array_new_length() { throw bad_array_new_length(); }
}  // namespace std
#endif
