#include "ops/record/values.h"

#include "ops/record/hasher.h"

namespace torchops::ops::record {

void collect_tensors(const c10::IValue& value, Tensors& tensors) {
  for_each_item(value, [&](const c10::IValue& item) {
    if (!item.isTensor() || !item.toTensor().defined()) return;
    const at::Tensor& tensor = item.toTensor();
    switch (tensor.layout()) {
      case at::kSparse:
        return tensors.append({tensor._indices(), tensor._values()});
      case at::kSparseCsr:
      case at::kSparseBsr:
        return tensors.append({tensor.crow_indices(), tensor.col_indices(), tensor.values()});
      case at::kSparseCsc:
      case at::kSparseBsc:
        return tensors.append({tensor.ccol_indices(), tensor.row_indices(), tensor.values()});
      default:
        return tensors.push_back(tensor);
    }
  });
}

bool holds_wrappers(c10::ArrayRef<c10::IValue> values) {
  bool found = false;
  for (const c10::IValue& value : values) {
    for_each_item(value, [&](const c10::IValue& item) {
      found |= item.isTensor() && stands_for_other_tensors(item.toTensor());
    });
  }
  return found;
}

uint64_t hash_plain_values(uint64_t hash, const c10::IValue& value) {
  for_each_item(value, [&](const c10::IValue& item) {
    if (item.isInt()) {
      hash = chain_hash(hash, static_cast<uint64_t>(item.toInt()));
    } else if (item.isBool()) {
      hash = chain_hash(hash, item.toBool());
    } else if (item.isDouble() || item.isComplexDouble()) {
      const c10::complex<double> number = item.toScalar().toComplexDouble();
      hash = chain_hash(hash, torchops::bit_cast<uint64_t>(number.real()));
      hash = chain_hash(hash, torchops::bit_cast<uint64_t>(number.imag()));
    } else if (item.isString()) {
      for (const char c : item.toStringRef()) hash = chain_hash(hash, static_cast<uint8_t>(c));
    } else if (item.isNone()) {
      hash = chain_hash(hash, ~uint64_t{0});
    }
  });
  return hash;
}

}  // namespace torchops::ops::record
