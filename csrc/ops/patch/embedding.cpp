// Overrides of embedding_bag, forward and backward, and of embedding's backward.
#include "cuda/group/bags.h"
#include "ops/grouping/row_sums.h"
#include "ops/patch/patch.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/int_arrays.h"
#include "ops/scatter/row_matrix.h"

namespace torchops::ops::patch {
namespace {

constexpr const char* kBagOp = "embedding_bag";

enum class BagMode : uint8_t { Sum, Mean, Max };

BagMode bag_mode(const c10::IValue& mode) {
  TORCH_CHECK(mode.toInt() >= 0 && mode.toInt() <= 2, "embedding_bag: unknown mode ", mode.toInt());
  return static_cast<BagMode>(mode.toInt());
}

ScatterOptions sum_or_mean(const char* op, bool mean) {
  return mean ? ScatterOptions{op, ScatterReduce::Mean, false} : ScatterOptions{op};
}

at::Tensor with_zero_row(at::Tensor table, int64_t padding_idx) {
  if (padding_idx >= 0 && padding_idx < table.size(0)) table.select(0, padding_idx).zero_();
  return table;
}

// (grad, indices, num_weights, padding_idx, scale_grad_by_freq)
Results serve_embedding_backward(const Call& call) {
  const at::Tensor& grad = call.tensor(0);
  const at::Tensor& indices = call.tensor(1);
  const at::Tensor table = at::zeros({call[2].toInt(), grad.size(-1)}, grad.options());
  const at::Tensor rows = grad.reshape({indices.numel(), grad.size(-1)});
  index_scatter_out(table, 0, indices.reshape(-1), rows, sum_or_mean("embedding", call[4].toBool()),
                    table);
  return {with_zero_row(table, call[3].toInt())};
}

// The arguments of the forward pass, checked.
struct Bags {
  explicit Bags(const Call& call)
      : weight(call.tensor(0)),
        indices(call.tensor(1).contiguous()),
        offsets(call.tensor(2)),
        sample_weights(call.optional_tensor(6)),
        mode(bag_mode(call[4])),
        padding_idx(call[8].toInt()) {
    TORCH_CHECK(indices.dim() == 1, "input has to be a 1D Tensor, but got Tensor of dimension ",
                indices.dim());
    TORCH_CHECK(offsets.dim() == 1, "offsets has to be a 1D Tensor, but got Tensor of dimension ",
                offsets.dim());
    TORCH_CHECK(weight.dim() == 2, "weight has to be a 2D Tensor, but got Tensor of dimension ",
                weight.dim());
    const at::ScalarType index_type = at::result_type(indices, offsets);
    if (indices.scalar_type() != index_type) indices = indices.to(index_type);
    const at::TensorArg weight_argument(weight, "weight", 1);
    at::checkScalarTypes(kBagOp, at::TensorArg(indices, "indices", 1), {at::kLong, at::kInt});
    at::checkScalarTypes(kBagOp, weight_argument,
                         {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble});
    if (offsets.scalar_type() != index_type) offsets = offsets.to(index_type);
    check_same_device(kBagOp, {weight, indices, offsets, sample_weights});
    if (sample_weights.defined()) {
      TORCH_CHECK(mode == BagMode::Sum,
                  "embedding_bag: per_sample_weights only supported with mode='sum'");
      at::checkSameType(kBagOp, weight_argument,
                        at::TensorArg(sample_weights, "per_sample_weights", 1));
      TORCH_CHECK(sample_weights.sizes() == indices.sizes(),
                  "embedding_bag: per_sample_weights must have the shape of the input");
      sample_weights = sample_weights.contiguous();
    }
    count = offsets.size(0) - (call[7].toBool() ? 1 : 0);
    TORCH_CHECK(count >= 0, "include_last_offset: number of offset should be at least 1");
    if (offsets.is_cpu() && offsets.numel() > 0) {
      const auto first = offsets[0].item<int64_t>();
      const auto last = offsets[-1].item<int64_t>();
      TORCH_CHECK(first == 0,
                  "offsets[0] has to be 0, i.e., the first sequence in the mini-batch has to "
                  "start from position 0. However, got ",
                  first);
      TORCH_CHECK(last <= indices.numel(), "offsets[-1] can not be greater than input's length ",
                  indices.numel(), " but got offsets[-1] of ", last);
    }
  }

  // Whether PyTorch's shape function, which compiled code trusts, expects no offset2bag.
  bool omits_offset2bag(const Call& call) const {
    return weight.is_cpu() && mode == BagMode::Sum && padding_idx < 0 && weight.stride(1) == 1 &&
           (weight.scalar_type() == at::kFloat || weight.scalar_type() == at::kHalf) &&
           (!sample_weights.defined() || call.tensor(6).stride(0) == 1);
  }

  at::Tensor weight, indices, offsets, sample_weights;
  BagMode mode;
  int64_t padding_idx;
  int64_t count = 0;
};

// The last bag runs to the end of the indices.
GroupedIndex divide_into_bags(const at::Tensor& offsets, int64_t bags, int64_t indices) {
  const at::Tensor bounds = at::constant_pad_nd(offsets.narrow(0, 0, bags), {0, 1}, indices);
  try {
    return group_offsets(kBagOp, bounds, indices, /*open_ends=*/false);
  } catch (const c10::IndexError& error) {
    // PyTorch raises RuntimeError here. Its kernel is not run for the wording: it could crash.
    TORCH_CHECK(!offsets.is_cpu(), error.msg());
    throw;
  }
}

// The bags as groups, with offsets and ids checked.
struct BagLayout {
  GroupedIndex groups;
  at::Tensor sizes;  // of each bag, and then a 0 if there is a last offset
};

BagLayout lay_out_bags(const Bags& bags, int64_t count) {
  GroupedIndex groups = divide_into_bags(bags.offsets, bags.count, count);
  GroupedUpdates ids{count, {}, {}, bags.indices, {}, groups.fault};
  check_source_rows(kBagOp, ids, bags.weight.size(0));
  at::Tensor sizes = at::constant_pad_nd(groups.offsets.diff(), {0, 1}).to(bags.indices.dtype());
  return {std::move(groups), std::move(sizes)};
}

// The arrays of a layout, but for its flag, as a GPU is to fill them. There are some bags and ids.
struct UnreadBags {
  explicit UnreadBags(const Bags& bags) : offsets(bags.offsets.contiguous()) {
    const auto integers = [&](int64_t size) {
      return allocate_tensor({size}, bags.indices.scalar_type(), bags.indices.device());
    };
    layout.groups.offsets = integers(bags.count + 1);
    layout.groups.keys = integers(bags.indices.numel());
    layout.sizes = integers(offsets.numel());
    problem = {.op = kBagOp,
               .ids = int_array(bags.indices),
               .offsets = int_array(offsets),
               .id_count = bags.indices.numel(),
               .bags = bags.count,
               .rows = bags.weight.size(0),
               .bounds = layout.groups.offsets.mutable_data_ptr(),
               .sizes = layout.sizes.mutable_data_ptr(),
               .size_count = layout.sizes.numel(),
               .bag_of_id = layout.groups.keys.mutable_data_ptr()};
  }

  at::Tensor offsets;
  BagLayout layout;
  cuda::BagsProblem problem;
};

// lay_out_bags in one launch and without calls to ATen.
BagLayout lay_out_bags_on_cuda(const Bags& bags, int64_t /*count*/) {
  UnreadBags unread(bags);
  unread.layout.groups.fault = allocate_tensor({1}, at::kInt, bags.indices.device());
  unread.problem.flag = unread.layout.groups.fault.mutable_data_ptr<int32_t>();
  const CudaCall call(bags.indices.device());
  if constexpr (kWithCuda) cuda::describe_bags(unread.problem, call.context());
  call.finish();
  return std::move(unread.layout);
}

// A larger call does not wait for the host, and may need a way around its scratch.
constexpr int64_t kMaxShortcutIds = 1 << 20;

bool has_shortcut(const Bags& bags) {
  return bags.weight.is_cuda() && bags.mode != BagMode::Max && bags.padding_idx < 0 &&
         bags.count > 0 && bags.weight.numel() > 0 && bags.indices.numel() > 0 &&
         bags.indices.numel() <= kMaxShortcutIds;
}

// serve_embedding_bag for the usual call on a GPU, in two launches.
Results sum_bags_on_cuda(const Bags& bags) {
  const at::Device device = bags.weight.device();
  UnreadBags unread(bags);
  auto& [groups, sizes] = unread.layout;
  at::Tensor output =
      allocate_tensor({bags.count, bags.weight.size(1)}, bags.weight.scalar_type(), device);
  const RowMatrix table(bags.weight, /*as_real=*/false);
  ScatterProblem problem =
      problem_of({bags.indices.numel(), groups.offsets, {}, bags.indices, bags.sample_weights, {}},
                 sum_or_mean(kBagOp, bags.mode == BagMode::Mean), output);
  problem.src = table.rows();
  CudaCall call(device);
  if constexpr (kWithCuda) {
    const auto planned = plan_grouped(problem, call.context().limits, When::Possible).value();
    cuda::describe_and_reduce_bags(unread.problem, problem, planned.plan,
                                   call.scratch(planned.scratch_bytes), call.context());
  }
  call.finish();
  return {std::move(output), std::move(groups.keys), std::move(sizes),
          allocate_tensor({0}, bags.indices.scalar_type(), device)};
}

// Returns (output, offset2bag, bag_size, max_indices), from which PyTorch's own backward pass
// could also go on.
template <bool kForwardOnly>
Results serve_embedding_bag(const Call& call) {
  const Bags bags(call);
  if (has_shortcut(bags)) return sum_bags_on_cuda(bags);
  const at::TensorOptions integers = bags.indices.options();
  const int64_t count = bags.count == 0 ? 0 : bags.indices.numel();
  const bool on_cpu = bags.weight.is_cpu();
  const auto lay_out = on_cpu || count == 0 ? lay_out_bags : lay_out_bags_on_cuda;
  auto [layout, bag_size] = lay_out(bags, count);
  RowTerms terms{
      {count, layout.offsets, {}, bags.indices, bags.sample_weights, layout.fault}, {}, 0};

  if (bags.padding_idx >= 0) {
    // Padding goes to one more bag, which is then left out. The keys are made anew at the end,
    // since PyTorch needs no room for a second list.
    terms.offsets.reset();
    terms.keys =
        std::exchange(layout.keys, {})
            .masked_fill_(bags.indices.narrow(0, 0, count) == bags.padding_idx, bags.count);
    terms.slots = bags.count + 1;
    const at::Tensor ones = at::ones({}, integers).expand({count});
    index_add_out(kBagOp, bag_size.resize_({terms.slots}).zero_(), 0, terms.keys, ones, 1,
                  bag_size);
    bag_size[bags.count].zero_();
  }
  // As in PyTorch, bag_size may have an unused element for the last offset, depending on the
  // device.
  const int64_t size_count = on_cpu && !kForwardOnly ? bags.count : bags.offsets.numel();
  if (bag_size.numel() != size_count) bag_size.resize_({size_count});

  at::Tensor output;
  at::Tensor max_indices;
  if (bags.mode == BagMode::Max) {
    at::Tensor positions;
    output =
        reduce_terms(bags.weight, terms, {kBagOp, ScatterReduce::ArgMax, false}, {}, &positions);
    max_indices = at::constant_pad_nd(bags.indices, {0, 1}, on_cpu ? 0 : -1)
                      .take(positions.narrow(0, 0, bags.count));
  } else {
    output = reduce_terms(bags.weight, terms, sum_or_mean(kBagOp, bags.mode == BagMode::Mean));
    max_indices = on_cpu ? at::zeros({bags.count}, integers)
                         : allocate_tensor({0}, bags.indices.scalar_type(), integers.device());
  }
  if (bags.padding_idx >= 0) {
    output.resize_({bags.count, bags.weight.size(1)});
    terms.keys.reset();
    layout.keys = lay_out(bags, count).groups.keys;
  }
  const at::Tensor offset2bag = bags.omits_offset2bag(call) ? at::empty({0}, integers)
                                : bags.count == 0           ? at::zeros_like(bags.indices)
                                                            : layout.keys.to(integers);
  return {output, offset2bag, bag_size, max_indices};
}

// (grad, indices, offset2bag, bag_size, max_indices, num_weights, scale_grad_by_freq, mode,
// per_sample_weights?, padding_idx)
Results serve_bag_weight_gradient(const Call& call) {
  at::Tensor grad = call.tensor(0);
  const at::Tensor& indices = call.tensor(1);
  const int64_t rows = call[5].toInt();
  const BagMode mode = bag_mode(call[7]);
  if (indices.numel() == 0 || grad.numel() == 0) {
    return {at::zeros({rows, grad.size(1)}, grad.options())};
  }
  const auto bag_size = [&] { return call.tensor(3).narrow(0, 0, grad.size(0)).unsqueeze(1); };
  if (mode == BagMode::Max) {
    const at::Tensor table = at::zeros({rows, grad.size(1)}, grad.options());
    return {scatter_out(table, 0, call.tensor(4).clamp_min(0), grad.masked_fill(bag_size() == 0, 0),
                        {kBagOp}, table)};
  }
  // Dividing by an empty bag's size is harmless: only padding reads that row, and gets no gradient.
  if (mode == BagMode::Mean) grad = divide_by_counts(grad, bag_size());

  RowTerms terms;
  terms.count = indices.numel();
  terms.keys = indices;
  terms.slots = rows;
  terms.source_rows = call.tensor(2).contiguous();
  if (const at::Tensor weights = call.optional_tensor(8); weights.defined())
    terms.weights = weights.contiguous();
  // Where PyTorch rebuilds offset2bag, indices beyond the last offset get a bag past the last.
  if (grad.is_cpu()) terms.source_rows = terms.source_rows.clamp_max(grad.size(0) - 1);
  // The bags are an argument like any other, so they are checked.
  const at::Tensor sums =
      check_and_reduce_terms(kBagOp, grad, std::move(terms), sum_or_mean(kBagOp, call[6].toBool()));
  return {with_zero_row(sums, call[9].toInt())};
}

// (grad, weight, indices, offsets, offset2bag, mode, padding_idx)
Results serve_bag_sample_weight_gradient(const Call& call) {
  const at::Tensor& grad = call.tensor(0);
  const at::Tensor indices = call.tensor(2).contiguous();
  const int64_t padding_idx = call[6].toInt();
  TORCH_CHECK(bag_mode(call[5]) == BagMode::Sum,
              "embedding_bag_backward: per_sample_weights only supported for mode='sum'");
  if (grad.size(0) == 0) return {at::zeros(indices.sizes(), grad.options())};
  const at::Tensor bag = call.tensor(4).numel() == indices.numel()
                             ? call.tensor(4).contiguous()
                             : divide_into_bags(call.tensor(3), grad.size(0), indices.numel()).keys;
  const at::Tensor dots = dot_rows(kBagOp, indices.numel(), grad, bag, call.tensor(1), indices);
  return {padding_idx < 0 ? dots : dots.masked_fill_(indices == padding_idx, 0)};
}

std::vector<Override> embedding_overrides() {
  return {
      {"embedding_backward", {"embedding_dense_backward"}, serve_embedding_backward},
      {.name = kBagOp,
       .overloads = {"_embedding_bag"},
       .serve = serve_embedding_bag<false>,
       .has_index_errors = true},
      {.name = kBagOp,
       .overloads = {"_embedding_bag_forward_only"},
       .serve = serve_embedding_bag<true>,
       .has_index_errors = true},
      {"embedding_bag_backward", {"_embedding_bag_dense_backward"}, serve_bag_weight_gradient},
      {"embedding_bag_backward",
       {"_embedding_bag_per_sample_weights_backward"},
       serve_bag_sample_weight_gradient},
  };
}

const OverrideFamily kEmbeddingFamily(WhenStrict::Raise, embedding_overrides());

}  // namespace
}  // namespace torchops::ops::patch
