// Overrides of the backward passes of reflection and replication padding.
#include "ops/patch/images.h"

namespace torchops::ops::patch {
namespace {

// (grad_output, self, padding), where `padding` has a pair for each axis, the last axis first.
Results pad_backward(const char* op, resample::Rule rule, int64_t dims, const Call& call) {
  check_gradient_and_input(op, call, dims);
  const at::Tensor& input = call.tensor(1);
  const at::DimVector padding = call[2].toDimVector();
  TORCH_CHECK(std::ssize(padding) == 2 * dims, op, "(): padding size is expected to be ", 2 * dims,
              ", but got ", padding.size());
  ResampleAxes axes;
  for (int64_t from_end = dims - 1; from_end >= 0; --from_end) {
    const int64_t size = input.size(-1 - from_end);
    const int64_t before = padding[2 * from_end];
    const int64_t after = padding[2 * from_end + 1];
    TORCH_CHECK(rule != resample::Rule::Reflect || std::max(before, after) < size, op,
                "(): padding (", before, ", ", after, ") must be less than the input's size, ",
                size);
    axes.push_back(resample_axis(op, rule, size, before + size + after));
    axes.back().padding = before;
  }
  // As PyTorch lays out the result.
  const auto format = input.is_cpu() ? image_format(input, dims) : at::MemoryFormat::Contiguous;
  return {resample_backward({op, resample::Terms::Weighted, axes, input.sizes(), format},
                            call.tensor(0))};
}

template <resample::Rule kRule, int kDims>
Override pad_override() {
  static const char* const name =
      static_name(c10::str(kRule == resample::Rule::Reflect ? "reflection" : "replication", "_pad",
                           kDims, "d_backward"));
  return image_backward(name,
                        [](const Call& call) { return pad_backward(name, kRule, kDims, call); });
}

std::vector<Override> pad_overrides() {
  using enum resample::Rule;
  return {pad_override<Reflect, 1>(),   pad_override<Reflect, 2>(),   pad_override<Reflect, 3>(),
          pad_override<Replicate, 1>(), pad_override<Replicate, 2>(), pad_override<Replicate, 3>()};
}

const OverrideFamily kPadFamily(WhenStrict::PassOn, pad_overrides());

}  // namespace
}  // namespace torchops::ops::patch
