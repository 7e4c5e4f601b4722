// Not the JSON library. PyTorch's functorch headers include it, to serialize transforms, but
// PyTorch's wheels do not ship it. The vmap rules never serialize, so these declarations are enough
// for those headers to compile.
#pragma once

#include <string>

namespace nlohmann {

class json {
 public:
  json();
  template <typename T>
  explicit json(const T& value);

  static json parse(const std::string& text);
  std::string dump() const;
  template <typename T>
  T get() const;
};

}  // namespace nlohmann
