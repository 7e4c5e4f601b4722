#include "ops/scatter/strided.h"

#include <array>
#include <numeric>

#include "ops/runtime/dtype.h"

namespace torchops::ops {
namespace {

constexpr int64_t kNoTargetDim = -1;

// The shape of a call's updates, and how each operand moves along it.
struct UpdateSpace {
  struct Index {
    at::Tensor values;
    int64_t target_dim;
    at::DimVector strides;
  };

  at::DimVector sizes, src_strides;
  at::DimVector target_dims;  // that each dim runs along, or kNoTargetDim
  c10::SmallVector<Index, 2> indices;
  bool wraps = false;  // whether an index may be negative
};

bool can_describe(const at::Tensor& tensor) {
  return tensor.numel() > 0 && tensor.dim() < Strides::kMaxRank && !tensor.is_conj() &&
         !tensor.is_neg();
}

template <typename... Tensors>
bool can_describe_all(const Tensors&... tensors) {
  return (can_describe(tensors) && ...);
}

// The type and pointers of a call. Except in a product, a complex element is two columns.
StridedScatter start_description(const at::Tensor& out, const at::Tensor& self,
                                 const at::Tensor& src, const ScatterOptions& options) {
  const bool as_real = out.is_complex() && options.reduce != ScatterReduce::Prod;
  StridedScatter scatter;
  scatter.op = options.op;
  scatter.dtype =
      dtype_of(options.op, as_real ? c10::toRealValueType(out.scalar_type()) : out.scalar_type());
  scatter.reduce = options.reduce;
  scatter.include_self = options.include_self;
  scatter.width = as_real ? 2 : 1;
  scatter.out.data = out.mutable_data_ptr();
  // NOLINTBEGIN(cppcoreguidelines-pro-type-const-cast): kernels write only through `out`
  scatter.self.data = const_cast<void*>(self.const_data_ptr());
  scatter.src.data = const_cast<void*>(src.const_data_ptr());
  // NOLINTEND(cppcoreguidelines-pro-type-const-cast)
  scatter.in_place = scatter.self.data == scatter.out.data;
  return scatter;
}

StridedIndex index_over(const char* op, const at::Tensor& values, int64_t size, bool wraps) {
  return {.op = op,
          .values = values.const_data_ptr(),
          .dtype = dtype_of(op, values.scalar_type()),
          .by_update = {},
          .lowest = wraps ? -size : 0,
          .size = size};
}

class Describer {
 public:
  Describer(const UpdateSpace& space, const at::Tensor& out, const at::Tensor& self,
            const at::Tensor& src, const ScatterOptions& options)
      : space_(&space),
        out_strides_(out.strides()),
        self_strides_(self.strides()),
        scatter_(start_description(out, self, src, options)),
        reals_(scatter_.width),
        key_strides_(out.dim(), 0),
        is_column_(space.sizes.size(), 0) {
    // Keys follow the target's order in memory, so that its dims merge wherever they can.
    at::DimVector by_stride(out.dim());
    std::iota(by_stride.begin(), by_stride.end(), 0);
    std::ranges::sort(by_stride, {}, [&](int64_t d) { return std::pair(out_strides_[d], d); });
    for (const int64_t d : by_stride) {
      const int64_t along = std::ranges::find(space.target_dims, d) - space.target_dims.begin();
      if (along == std::ssize(space.sizes)) {
        add_key_dim(d, out.size(d));
      } else if (!try_add_columns(d, along)) {
        add_key_dim(d, space.sizes[along]);
      }
    }
    for (const UpdateSpace::Index& index : space.indices) {
      StridedIndex& described = scatter_.indices[scatter_.index_count++];
      described = index_over(options.op, index.values, out.size(index.target_dim), space.wraps);
      described.key_stride = key_strides_[index.target_dim];
    }
    for (int64_t along = std::ssize(space.sizes) - 1; along >= 0; --along) {
      if (is_column_[along] == 0) add_update_dim(along);
    }
  }

  const StridedScatter& scatter() const { return scatter_; }

 private:
  // Columns are dims along which no index changes, and which one stride walks in each operand.
  bool try_add_columns(int64_t target_dim, int64_t along) {
    const auto changes = [&](const UpdateSpace::Index& index) { return index.strides[along] != 0; };
    if (space_->sizes[along] == 1 || std::ranges::any_of(space_->indices, changes)) return false;
    const std::array<std::pair<StridedRows*, int64_t>, 3> operands{
        {{&scatter_.out, out_strides_[target_dim] * reals_},
         {&scatter_.self, self_strides_[target_dim] * reals_},
         {&scatter_.src, space_->src_strides[along] * reals_}}};
    for (const auto& [rows, stride] : operands) {
      if (scatter_.width == 1) rows->column_stride = stride;
      if (stride != rows->column_stride * scatter_.width) return false;
    }
    scatter_.width *= space_->sizes[along];
    is_column_[along] = 1;
    return true;
  }

  void add_key_dim(int64_t target_dim, int64_t size) {
    key_strides_[target_dim] = scatter_.keys;
    scatter_.keys *= size;
    scatter_.out.rows.add_outer(size, out_strides_[target_dim] * reals_);
    scatter_.self.rows.add_outer(size, self_strides_[target_dim] * reals_);
  }

  void add_update_dim(int64_t along) {
    const int64_t size = space_->sizes[along];
    const int64_t target_dim = space_->target_dims[along];
    scatter_.updates *= size;
    scatter_.src.rows.add_outer(size, space_->src_strides[along] * reals_);
    scatter_.sliced.add_outer(size, target_dim == kNoTargetDim ? 0 : key_strides_[target_dim]);
    for (int i = 0; i < scatter_.index_count; ++i) {
      scatter_.indices[i].by_update.add_outer(size, space_->indices[i].strides[along]);
    }
  }

  const UpdateSpace* space_;
  at::IntArrayRef out_strides_, self_strides_;
  StridedScatter scatter_;
  int64_t reals_;  // in an element
  at::DimVector key_strides_, is_column_;
};

StridedRows strided_rows(const Rows& rows, int64_t count) {
  StridedRows strided{.data = rows.data, .rows = {}, .column_stride = rows.column_stride};
  strided.rows.add_outer(count, rows.row_stride);
  return strided;
}

StridedIndex index_over(const char* op, IntArray values, int64_t size) {
  return {.op = op,
          .values = values.data,
          .dtype = values.wide ? DType::Int64 : DType::Int32,
          .by_update = {},
          .size = size};
}

}  // namespace

Strides strides_of(const at::Tensor& tensor, int64_t scale) {
  Strides strides;
  for (int64_t d = tensor.dim() - 1; d >= 0; --d) {
    strides.add_outer(tensor.size(d), tensor.stride(d) * scale);
  }
  return strides;
}

MaybeStrided strided_scatter(const at::Tensor& out, const at::Tensor& self, int64_t dim,
                             const at::Tensor& index, const at::Tensor& src,
                             const ScatterOptions& options, const at::Scalar& alpha) {
  if (!can_describe_all(out, self, index, src) || out.dim() == 0 || index.dim() == 0 ||
      src.dim() == 0) {
    return std::nullopt;
  }
  UpdateSpace space{.sizes = at::DimVector(index.sizes()),
                    .src_strides = at::DimVector(src.strides()),
                    .target_dims = at::DimVector(index.dim()),
                    .indices = {{index, dim, at::DimVector(index.strides())}}};
  std::iota(space.target_dims.begin(), space.target_dims.end(), 0);
  space.target_dims[dim] = kNoTargetDim;
  StridedScatter scatter = Describer(space, out, self, src, options).scatter();
  if (src.is_floating_point() || src.is_complex()) {
    scatter.alpha = {alpha.toComplexDouble().real(), alpha.toComplexDouble().imag()};
  } else {
    scatter.integer_alpha = src.scalar_type() == at::kBool ? alpha.toBool() : alpha.toLong();
  }
  return scatter;
}

MaybeStrided strided_index_put(const at::Tensor& out, const at::Tensor& self,
                               const IndexedDims& dims, const at::Tensor& values,
                               const ScatterOptions& options) {
  const c10::SymDimVector selected = dims.selected_sizes(out);
  UpdateSpace space;
  space.sizes = at::DimVector(C10_AS_INTARRAYREF_SLOW(selected));
  if (!can_describe_all(out, self, values) || space.sizes.size() > Strides::kMaxRank ||
      dims.entries.size() > StridedScatter::kMaxIndices) {
    return std::nullopt;
  }
  space.src_strides = broadcast_strides(values, space.sizes);
  space.wraps = true;
  for (int64_t d = 0; d < out.dim(); ++d) {
    if (!dims.contains(d)) space.target_dims.push_back(d);
  }
  const int64_t before = dims.sliced_dims_before();
  const size_t broadcast_rank = space.sizes.size() - space.target_dims.size();
  space.target_dims.insert(space.target_dims.begin() + before, broadcast_rank, kNoTargetDim);
  for (const auto& [dim, index] : dims.entries) {
    if (!can_describe(index)) return std::nullopt;
    at::DimVector strides(space.sizes.size(), 0);
    std::ranges::copy(
        broadcast_strides(index, at::IntArrayRef(space.sizes).slice(before, broadcast_rank)),
        strides.begin() + before);
    space.indices.push_back({index, dim, std::move(strides)});
  }
  return Describer(space, out, self, values, options).scatter();
}

MaybeStrided strided_put(const at::Tensor& self, const at::Tensor& index, const at::Tensor& source,
                         const ScatterOptions& options) {
  if (!can_describe_all(self, index, source)) return std::nullopt;
  StridedScatter scatter = start_description(self, self, source, options);
  scatter.updates = index.numel();
  scatter.keys = self.numel();
  scatter.out.rows = scatter.self.rows = strides_of(self, scatter.width);
  scatter.src.rows = strides_of(source, scatter.width);
  StridedIndex& flat = scatter.indices[scatter.index_count++];
  flat = index_over(options.op, index, scatter.keys, /*wraps=*/true);
  flat.by_update = strides_of(index);
  flat.key_stride = 1;
  return scatter;
}

StridedScatter strided_problem(const ScatterProblem& problem) {
  const ScatterIndex& index = problem.index;
  StridedScatter scatter;
  scatter.op = problem.op;
  scatter.dtype = problem.dtype;
  scatter.reduce = problem.reduce;
  scatter.include_self = problem.include_self;
  scatter.in_place = problem.in_place;
  scatter.updates = index.updates();
  scatter.keys = index.keys();
  scatter.width = problem.width;
  scatter.groups = problem.groups;
  // A matrix has one stride for any number of rows.
  scatter.src = strided_rows(problem.src, INT64_MAX);
  scatter.self = strided_rows(problem.self, scatter.keys);
  scatter.out = strided_rows(problem.out, scatter.keys);
  scatter.source_rows = problem.source_rows;
  scatter.weights = problem.weights;
  scatter.positions = problem.positions;
  scatter.length = index.length;
  scatter.inner = index.inner;
  scatter.prior_fault = problem.prior_fault;
  if (problem.source_limit > 0) {  // An index that moves no key, and is there to be checked.
    StridedIndex& sources = scatter.indices[scatter.index_count++];
    sources = index_over(problem.source_op, problem.source_rows, problem.source_limit);
    sources.by_update.add_outer(scatter.updates, 1);
  }
  if (problem.groups.offsets) return scatter;

  StridedIndex& slots = scatter.indices[scatter.index_count++];
  slots = index_over(problem.op, index.values, index.slots);
  slots.key_stride = index.inner;
  slots.by_update.add_outer(index.inner, index.inner_stride);
  slots.by_update.add_outer(index.length, index.length_stride);
  slots.by_update.add_outer(index.outer, index.outer_stride);
  scatter.sliced.add_outer(index.inner, 1);
  scatter.sliced.add_outer(index.length, 0);
  scatter.sliced.add_outer(index.outer, index.slots * index.inner);
  return scatter;
}

}  // namespace torchops::ops
