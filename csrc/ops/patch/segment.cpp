// The override of segment_reduce. PyTorch's backward pass sums nothing and stays.
#include <limits>

#include "ops/grouping/segments.h"
#include "ops/patch/patch.h"
#include "ops/runtime/memory_limits.h"

namespace torchops::ops::patch {
namespace {

constexpr const char* kSegmentOp = "segment_reduce";

double empty_segment_value(ScatterReduce reduce) {
  using Limits = std::numeric_limits<double>;
  switch (reduce) {
    case ScatterReduce::Mean:
      return Limits::quiet_NaN();
    case ScatterReduce::Prod:
      return 1;
    case ScatterReduce::Amax:
      return -Limits::infinity();
    case ScatterReduce::Amin:
      return Limits::infinity();
    default:
      return 0;
  }
}

// The call's `offsets`, or its `lengths` as offsets.
at::Tensor segment_offsets(const Call& call, int64_t axis) {
  const at::Tensor& data = call.tensor(0);
  TORCH_CHECK(call[3].isNone(), "segment_reduce(): indices based reduction is not supported yet.");
  TORCH_CHECK(!call[2].isNone() || !call[4].isNone(),
              "segment_reduce(): Either lengths or offsets must be defined.");
  const bool has_offsets = !call[4].isNone();
  const char* name = has_offsets ? "offsets" : "lengths";
  const at::Tensor& given = call.tensor(has_offsets ? 4 : 2);
  check_same_device(kSegmentOp, {data, given});
  TORCH_CHECK(axis == given.dim() - 1,
              "segment_reduce(): Expected axis to be the last dimension of ", name, " but got ",
              axis, ".");
  TORCH_CHECK(given.sizes().slice(0, axis) == data.sizes().slice(0, axis),
              "segment_reduce(): ", name, " of shape ", given.sizes(),
              " do not match data of shape ", data.sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(given.scalar_type() == at::kLong || given.scalar_type() == at::kInt,
                              "segment_reduce(): ", name, " must be int32 or int64");
  if (has_offsets) {
    TORCH_CHECK(given.size(-1) > 0, "segment_reduce(): offsets must not be empty");
    return given;
  }
  const at::Tensor offsets = at::constant_pad_nd(given.cumsum(-1), {1, 0});
  if (!call[6].toBool()) {
    TORCH_CHECK(given.min().item<int64_t>() >= 0, "lengths contains negative value!");
    TORCH_CHECK(offsets.select(-1, -1).eq(data.size(axis)).all().item<bool>(),
                "segment_reduce(): Expected all rows of lengths along axis to sum to "
                "data.size(lengths.dim()-1) when !unsafe.");
  }
  return offsets;
}

// The offsets of group_offsets() with open ends, but unchecked, and without its key for each
// update.
at::Tensor rows_end_to_end(const at::Tensor& offsets, int64_t length) {
  const at::Tensor rows = offsets.reshape({-1, offsets.size(-1)});
  const at::Tensor starts = at::arange(rows.size(0), rows.options().dtype(at::kLong)) * length;
  const at::Tensor joined = at::constant_pad_nd(rows, {1, 0}) + starts.unsqueeze(1);
  return at::constant_pad_nd(joined.flatten(), {0, 1}, rows.size(0) * length);
}

// (data, reduce, lengths?, indices?, offsets?, axis, unsafe, initial?)
Results serve_segment_reduce(const Call& call) {
  const at::Tensor& data = call.tensor(0);
  const int64_t axis = at::maybe_wrap_dim(call[5].toInt(), data.dim());
  const at::Tensor offsets = segment_offsets(call, axis);
  const ScatterReduce reduce = parse_aten_reduce(call[1].toStringView());
  TORCH_CHECK_NOT_IMPLEMENTED(data.is_floating_point(), "\"segment_reduce\" not implemented for '",
                              data.scalar_type(), "'");
  const int64_t segments = offsets.size(-1) - 1;
  const int64_t outer = offsets.numel() / (segments + 1);
  const int64_t inner = c10::multiply_integers(data.sizes().slice(axis + 1));
  at::DimVector sizes(data.sizes());
  sizes[axis] = segments;
  if (outer == 0) return {at::empty(sizes, data.options())};

  GroupedUpdates updates;
  updates.count = outer * data.size(axis);
  // Each of several rows gets two more groups, for the data outside its offsets.
  if (outer == 1 || updates.count * int64_t{sizeof(int32_t)} > max_piece_bytes()) {
    updates.offsets =
        outer == 1 ? offsets.reshape(-1).contiguous() : rows_end_to_end(offsets, data.size(axis));
    check_updates(kSegmentOp, updates, updates.count);
  } else {
    const GroupedIndex rows = group_offsets(kSegmentOp, offsets, data.size(axis), true);
    updates.offsets = rows.offsets;
    updates.fault = rows.fault;
  }

  const std::optional<at::Scalar> initial = call[7].toOptional<at::Scalar>();
  const at::Tensor start =
      at::full({}, initial.value_or(empty_segment_value(reduce)), data.options())
          .expand({updates.offsets.numel() - 1, inner});
  // PyTorch's mean adds `initial` to the sum without counting it.
  const bool shifted_mean = reduce == ScatterReduce::Mean && initial && !initial->equal(0);
  const ScatterOptions options{kSegmentOp, shifted_mean ? ScatterReduce::Sum : reduce,
                               reduce == ScatterReduce::Mean ? shifted_mean : initial.has_value()};
  at::Tensor result = reduce_groups(data.reshape({updates.count, inner}), updates, options, start);
  if (shifted_mean) {
    result = divide_by_counts(result, updates.offsets.diff().clamp_min_(1).unsqueeze(1));
  }
  if (outer > 1) {
    result = result.view({outer, segments + 2, inner}).narrow(1, 1, segments).contiguous();
  }
  return {result.resize_(sizes)};
}

const OverrideFamily kSegmentFamily(WhenStrict::Raise,
                                    {{kSegmentOp, {kSegmentOp}, serve_segment_reduce}});

}  // namespace
}  // namespace torchops::ops::patch
