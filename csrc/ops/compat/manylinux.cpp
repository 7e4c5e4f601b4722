// PyTorch's error messages call this member, whose C++20 form the libstdc++ of manylinux_2_28
// lacks. So the extension has its own copy.
#include <sstream>

#if defined(_GLIBCXX_RELEASE) && _GLIBCXX_RELEASE >= 11 && _GLIBCXX_USE_CXX11_ABI
template std::string std::basic_stringbuf<char>::str() const&;
#endif
