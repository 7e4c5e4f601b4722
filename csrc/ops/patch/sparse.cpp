// Overrides of coalesce, and of products of a sparse matrix with a dense one.
#include "cpu/segment/sparse_extremes.h"
#include "ops/grouping/row_sums.h"
#include "ops/patch/patch.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/memory_limits.h"
#include "ops/scatter/rescale.h"
#include "ops/scatter/row_matrix.h"

namespace torchops::ops::patch {
namespace {

constexpr const char* kProductOp = "sparse_mm";

Results serve_coalesce(const Call& call) {
  const at::Tensor& self = call.tensor(0);
  if (self._nnz() < 2) return {self.clone()._coalesced_(true)};
  const at::Tensor indices = self._indices();
  at::Tensor keys = at::zeros({self._nnz()}, indices.options());
  for (int64_t dim = 0; dim < self.sparse_dim(); ++dim) {
    keys = indices[dim].add(keys, self.size(dim));
  }
  const auto [sorted, order] = keys.sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const at::Tensor counts = std::get<2>(at::unique_consecutive(sorted, false, true));
  const at::Tensor offsets = at::constant_pad_nd(counts.cumsum(0), {1, 0});
  const at::Tensor firsts = order.index_select(0, offsets.narrow(0, 0, counts.numel()));
  const at::Tensor sums =
      reduce_groups(self._values(), {self._nnz(), offsets, order, {}, {}, {}}, {"coalesce"});
  return {at::_sparse_coo_tensor_with_dims_and_tensors(
      self.sparse_dim(), self.dense_dim(), self.sizes(), indices.index_select(1, firsts), sums,
      self.options(), /*is_coalesced=*/true)};
}

bool is_plain_sparse_matrix(const at::Tensor& matrix) {
  const at::Layout layout = matrix.layout();
  return (layout == at::kSparse || layout == at::kSparseCsr || layout == at::kSparseCsc) &&
         matrix.dim() == 2 && matrix.dense_dim() == 0;
}

at::Tensor stored_values(const at::Tensor& matrix) {
  return (matrix.is_sparse() ? matrix._values() : matrix.values()).resolve_conj().resolve_neg();
}

// The row (CSR) or column (CSC) of each entry of a compressed matrix.
GroupedIndex decompress(const at::Tensor& offsets, int64_t entries) {
  return group_offsets(kProductOp, offsets, entries, /*open_ends=*/false);
}

// entries_by_row of a CSR matrix, whose offsets and columns are still to be checked.
RowTerms unchecked_csr_entries(const at::Tensor& matrix) {
  RowTerms entries;
  entries.count = matrix._nnz();
  entries.slots = matrix.size(0);
  entries.offsets = matrix.crow_indices().contiguous();
  entries.source_rows = matrix.col_indices().contiguous();
  TORCH_CHECK(entries.offsets.numel() > entries.slots, kProductOp, "(): a CSR matrix of ",
              entries.slots, " rows has only ", entries.offsets.numel(), " offsets");
  return entries;
}

// The stored entries by row, each reading the row of the dense factor that its column names.
// PyTorch does not check a sparse tensor's indices when it makes one.
RowTerms entries_by_row(const at::Tensor& matrix) {
  RowTerms entries;
  entries.count = matrix._nnz();
  entries.slots = matrix.size(0);
  if (matrix.layout() == at::kSparseCsr) {
    entries = unchecked_csr_entries(matrix);
    check_updates(kProductOp, entries, matrix.size(1));
  } else if (matrix.layout() == at::kSparseCsc) {
    const GroupedIndex columns = decompress(matrix.ccol_indices(), entries.count);
    entries.keys = matrix.row_indices();
    entries.source_rows = columns.keys;
    entries.fault = columns.fault;
  } else {
    entries.keys = matrix._indices()[0];
    entries.source_rows = matrix._indices()[1].contiguous();
    check_source_rows(kProductOp, entries, matrix.size(1));
  }
  return entries;
}

// Calls visit(narrowed) for runs along `dim` of `size` slices that take `slice_bytes` each, where
// narrowed(tensor) is that run of a tensor.
template <typename Visit>
void for_each_piece(int64_t dim, int64_t size, int64_t slice_bytes, const Visit& visit) {
  const int64_t step = std::max<int64_t>(max_piece_bytes() / std::max<int64_t>(slice_bytes, 1), 1);
  for (int64_t first = 0; first < size; first += step) {
    visit([&](const at::Tensor& tensor) {
      return tensor.defined() ? tensor.narrow(dim, first, std::min(step, size - first)) : tensor;
    });
  }
}

// The last bit of PyTorch's complex product on the CPU depends on an element's place in its row. To
// keep their bits, such products are cut into pieces only where memory runs out.
bool has_bits_by_width(const at::Tensor& dense) { return dense.is_cpu() && dense.is_complex(); }

// Sums the terms round(value × element) of each row of the sparse matrix.
at::Tensor reduce_products(RowTerms entries, const at::Tensor& values, const at::Tensor& dense,
                           const ScatterOptions& options, const at::Tensor& start = {}) {
  const at::Tensor factor = dense.resolve_conj().resolve_neg();
  if (values.is_floating_point()) {
    entries.weights = values.contiguous();
    return reduce_terms(factor, entries, options, start);
  }
  // The kernels take no integer or complex weights, so these terms are stored.
  const at::Tensor rows = std::exchange(entries.source_rows, {});
  const auto reduce_columns = [&](const auto& columns_of) {
    const at::Tensor terms = take_rows(kProductOp, columns_of(factor), rows);
    return reduce_terms(terms.mul_(values.unsqueeze(1)), entries, options, columns_of(start));
  };
  const int64_t column_bytes = (entries.count + entries.slots) * factor.element_size();
  at::Tensor out;
  const auto reduce_in_pieces = [&] {
    out = at::empty({entries.slots, factor.size(1)}, factor.options());
    for_each_piece(1, factor.size(1), column_bytes, [&](const auto& columns_of) {
      columns_of(out).copy_(reduce_columns(columns_of));
    });
    return true;
  };
  const auto reduce_whole = [&] {
    expect_scratch(column_bytes * factor.size(1), factor.device());
    out = reduce_columns(std::identity());
  };
  if (has_bits_by_width(factor)) {
    run_or_fall_back(reduce_whole, reduce_in_pieces);
  } else {
    reduce_in_pieces();
  }
  return out;
}

// The sum of those terms. The kernels that read a real CSR matrix also check it.
at::Tensor sum_products(const at::Tensor& matrix, const at::Tensor& values, const at::Tensor& dense,
                        const at::Tensor& start) {
  if (matrix.layout() != at::kSparseCsr || !values.is_floating_point()) {
    return reduce_products(entries_by_row(matrix), values, dense, {kProductOp}, start);
  }
  RowTerms entries = unchecked_csr_entries(matrix);
  entries.weights = values.contiguous();
  return check_and_reduce_terms(kProductOp, dense.resolve_neg(), std::move(entries), {kProductOp},
                                start);
}

void check_factors(const at::Tensor& left, const at::Tensor& right) {
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2 && left.size(1) == right.size(0),
              "addmm: matrices of shapes ", left.sizes(), " and ", right.sizes(),
              " cannot be multiplied");
  TORCH_CHECK(left.scalar_type() == right.scalar_type(), "expected scalar type ",
              left.scalar_type(), " but found ", right.scalar_type());
  check_same_device(kProductOp, {left, right});
}

// The factor takes the tensor's type first, so that the product keeps it.
at::Tensor scaled_by(const at::Tensor& tensor, const at::Scalar& factor) {
  if (factor.equal(1)) return tensor;
  const at::Tensor typed = at::scalar_tensor(factor, tensor.scalar_type());
  // Unlike PyTorch's product, ours keeps subnormals under torch.set_flush_denormal.
  return tensor.is_floating_point() ? times_alpha(kProductOp, tensor, typed.item())
                                    : tensor * typed;
}

// start + alpha × matrix @ dense as one exact sum. Alpha scales the sparse values.
at::Tensor sum_scaled_products(const at::Tensor& matrix, const at::Tensor& dense,
                               const at::Scalar& alpha, const at::Tensor& start) {
  const at::Tensor values = stored_values(matrix);
  const bool scales_reals =
      !alpha.equal(1) && values.is_floating_point() && values.numel() > 0 && dense.numel() > 0;
  at::Tensor product;
  run_or_fall_back(
      [&] {
        if (scales_reals) expect_scratch(values.numel() * values.element_size(), values.device());
        product = sum_products(matrix, scaled_by(values, alpha), dense, start);
      },
      [&] {
        if (!scales_reals) return false;
        RowTerms entries = entries_by_row(matrix);
        entries.weights = values.contiguous();
        const auto factor = at::scalar_tensor(alpha, values.scalar_type()).item<double>();
        product =
            sum_scaled_terms_in_passes(dense.resolve_neg(), entries, factor, kProductOp, start);
        return true;
      });
  return product;
}

// beta × self + alpha × left @ right as one exact sum. The result may be the `offered` tensor.
at::Tensor multiply_add(const at::Tensor& self, const at::Tensor& left, const at::Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha,
                        const at::Tensor& offered = {}) {
  check_factors(left, right);
  const std::array sizes{left.size(0), right.size(1)};
  const bool transposed = left.layout() == at::kStrided;
  const auto oriented = [&](const at::Tensor& tensor) { return transposed ? tensor.t() : tensor; };
  at::Tensor start;
  if (self.defined()) {
    TORCH_CHECK(self.scalar_type() == left.scalar_type(), "expected scalar type ",
                left.scalar_type(), " but found ", self.scalar_type());
    check_same_device(kProductOp, {self, left});
    start = oriented(self.expand(sizes).resolve_conj().resolve_neg());
    if (beta.equal(0)) start.reset();  // A NaN in `self` then does not spread.
  }
  const at::Tensor matrix = transposed ? right.t() : left;
  const at::Tensor dense = transposed ? left.t() : right;
  const auto product_of = [&](const auto& columns_of) {
    return sum_scaled_products(matrix, columns_of(dense), alpha,
                               start.defined() ? scaled_by(columns_of(start), beta) : start);
  };

  const bool has_copies = offered.defined() || (start.defined() && !beta.equal(1)) ||
                          (transposed && !matrix.is_sparse());
  const int64_t column_bytes = matrix.size(0) * dense.element_size();
  // PyTorch's strides: only the product of a dense and a COO matrix is not contiguous.
  const bool is_column_major = transposed && matrix.is_sparse();
  if (!has_copies || column_bytes * dense.size(1) <= max_piece_bytes() / 2 ||
      has_bits_by_width(dense)) {
    const at::Tensor product = oriented(product_of(std::identity()));
    return is_column_major ? product : product.contiguous();
  }
  // One piece is written before the next is read.
  const bool is_apart = offered.defined() && !offered.is_alias_of(stored_values(matrix)) &&
                        (!self.defined() || offered.is_same(self) || !offered.is_alias_of(self));
  at::Tensor out =
      is_column_major && !offered.defined()
          ? at::empty({sizes[1], sizes[0]}, dense.options()).t()
          : allocate_result(sizes, dense.scalar_type(), dense, is_apart ? offered : at::Tensor());
  // A piece holds its product, its part of `self`, and that part scaled.
  for_each_piece(1, dense.size(1), 3 * column_bytes, [&](const auto& columns_of) {
    columns_of(oriented(out)).copy_(product_of(columns_of));
  });
  return out;
}

// The factors are the arguments kLeft and kLeft + 1, after `self` if there is one.
template <size_t kLeft>
const char* objection_to_product(const Call& call) {
  const at::Tensor& left = call.tensor(kLeft);
  const at::Tensor& right = call.tensor(kLeft + 1);
  const auto is_dense = [](const at::Tensor& tensor) { return tensor.layout() == at::kStrided; };
  if (is_dense(left) == is_dense(right)) return "not one sparse and one dense factor";
  if (!is_plain_sparse_matrix(is_dense(left) ? right : left)) {
    return "blocked, batched or hybrid matrix";
  }
  if ((kLeft > 0 && !is_dense(call.tensor(0))) || (call.target() && !is_dense(*call.target()))) {
    return "sparse result";
  }
  return nullptr;
}

Results serve_mm(const Call& call) {
  return {multiply_add({}, call.tensor(0), call.tensor(1), 0, 1, call.out())};
}

Results serve_addmm(const Call& call) {
  return {multiply_add(call.tensor(0), call.tensor(1), call.tensor(2), call[3].toScalar(),
                       call[4].toScalar(), call.out())};
}

// A real CSR matrix times a vector, straight into `out`, which spares torch.mv a copy and a dozen
// views. False for any other call.
bool try_csr_times_vector(const at::Tensor& out, const at::Tensor& matrix,
                          const at::Tensor& vector) {
  if (!matrix.is_cuda() || matrix.layout() != at::kSparseCsr || !matrix.is_floating_point()) {
    return false;
  }
  const at::Tensor values = matrix.values();
  const auto is_vector_of = [&](const at::Tensor& tensor, int64_t size) {
    return size > 0 && tensor.dim() == 1 && tensor.size(0) == size && tensor.is_contiguous() &&
           !tensor.is_neg() && tensor.dtype() == matrix.dtype() &&
           tensor.device() == matrix.device();
  };
  if (!is_vector_of(out, matrix.size(0)) || !is_vector_of(vector, matrix.size(1)) ||
      !is_vector_of(values, values.numel()) || out.is_alias_of(vector) || out.is_alias_of(values)) {
    return false;
  }
  RowTerms entries = unchecked_csr_entries(matrix);
  entries.weights = values;
  sum_terms_on_cuda(out, vector, entries, {kProductOp}, {}, kProductOp);
  return true;
}

Results serve_addmv(const Call& call) {
  const bool is_mv = call[3].toScalar().equal(0) && call[4].toScalar().equal(1) &&
                     call.tensor(0).is_same(call.out());
  if (is_mv && try_csr_times_vector(call.out(), call.tensor(1), call.tensor(2)))
    return {call.out()};
  return {multiply_add(call.tensor(0).unsqueeze(-1), call.tensor(1), call.tensor(2).unsqueeze(-1),
                       call[3].toScalar(), call[4].toScalar())
              .squeeze_(1)};
}

// A copy of a CSR pattern with beta × value + alpha × (left @ right)[row, column] at each entry.
at::Tensor sampled_product(const at::Tensor& pattern, const at::Tensor& left,
                           const at::Tensor& right, const at::Scalar& beta = 0,
                           const at::Scalar& alpha = 1) {
  // For an entry's number and row, its product and its scaled value.
  constexpr int64_t kBytesEach = 32;
  const RowTerms entries = entries_by_row(pattern);
  const bool is_whole = entries.count * kBytesEach <= max_piece_bytes();
  at::Tensor result = pattern.clone();
  const at::Tensor values = result.values();
  int64_t first = 0;
  for_each_piece(0, entries.count, kBytesEach, [&](const auto& part_of) {
    const at::Tensor columns = part_of(entries.source_rows);
    const int64_t count = columns.numel();
    const at::Tensor rows =
        is_whole ? decompress(entries.offsets, count).keys
                 : at::searchsorted(entries.offsets.slice(0, 1),
                                    at::arange(first, first + count, entries.offsets.options()),
                                    /*out_int32=*/false, /*right=*/true);
    const at::Tensor products = dot_rows(kProductOp, count, left, rows, right.t(), columns);
    if (!alpha.equal(1)) products.mul_(alpha);
    if (!beta.equal(0)) products.add_(part_of(values) * beta);
    part_of(values).copy_(products);
    first += count;
  });
  return result;
}

// (pattern, left, right, beta, alpha): the gradient of a CSR factor.
Results serve_sampled_addmm(const Call& call) {
  const at::Tensor& pattern = call.tensor(0);
  const at::Tensor& left = call.tensor(1);
  const at::Tensor& right = call.tensor(2);
  check_factors(left, right);
  check_same_device(kProductOp, {pattern, left});
  TORCH_CHECK(pattern.scalar_type() == left.scalar_type() && pattern.size(0) == left.size(0) &&
                  pattern.size(1) == right.size(1),
              "sampled_addmm: self must have the type and shape of mat1 @ mat2");
  return {sampled_product(pattern, left, right, call[3].toScalar(), call[4].toScalar())};
}

const char* objection_to_sampling(const Call& call) {
  const at::Tensor& pattern = call.tensor(0);
  const auto is_dense_matrix = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && tensor.dim() == 2;
  };
  const bool plain = pattern.layout() == at::kSparseCsr && is_plain_sparse_matrix(pattern) &&
                     is_dense_matrix(call.tensor(1)) && is_dense_matrix(call.tensor(2));
  return plain && pattern.is_floating_point() ? nullptr : "not one real CSR matrix";
}

Results extremes_of_products(const at::Tensor& matrix, const at::Tensor& dense, bool largest) {
  const RowTerms entries = entries_by_row(matrix);
  const at::Tensor values = stored_values(matrix).contiguous();
  const at::Tensor factor = dense.resolve_neg();
  const at::Tensor out = at::empty({entries.slots, factor.size(1)}, factor.options());
  const at::Tensor winners = at::empty(out.sizes(), entries.source_rows.options());
  if (out.numel() == 0) return {out, winners};
  cpu::sparse_extremes({.dtype = dtype_of(kProductOp, out.scalar_type()),
                        .largest = largest,
                        .rows = entries.slots,
                        .width = factor.size(1),
                        .entries = entries.count,
                        .offsets = int_array(entries.offsets),
                        .columns = int_array(entries.source_rows),
                        .values = values.const_data_ptr(),
                        .dense = RowMatrix(factor, /*as_real=*/false).rows(),
                        .out = out.mutable_data_ptr(),
                        .winners = winners.mutable_data_ptr()});
  return {out, winners};
}

// torch.sparse.mm(matrix, dense, reduce). The second result has the entries that won, if any do.
Results serve_mm_reduce(const Call& call) {
  const at::Tensor& matrix = call.tensor(0);
  const at::Tensor& dense = call.tensor(1);
  check_factors(matrix, dense);
  const ScatterReduce reduce = parse_aten_reduce(call[2].toStringView());
  TORCH_CHECK(reduce != ScatterReduce::Prod,
              "sparse_mm: reduce type of prod has not been enabled.");
  if (reduce == ScatterReduce::Amax || reduce == ScatterReduce::Amin) {
    return extremes_of_products(matrix, dense, reduce == ScatterReduce::Amax);
  }
  return {reduce_products(entries_by_row(matrix), stored_values(matrix), dense,
                          {kProductOp, reduce, reduce == ScatterReduce::Sum}),
          at::empty({0}, matrix.col_indices().options())};
}

// The entries that won some outputs of an amax or amin, and their columns in the sparse matrix.
class WinningEntries {
 public:
  // A generous count of the temporaries, with the scatter's scratch, for one output.
  static constexpr int64_t kBytesEach = 64;

  // The winner of an empty row is one past the last entry. It stands in as the last.
  WinningEntries(const at::Tensor& matrix, const at::Tensor& winners)
      : entries(winners.clamp_max(matrix._nnz() - 1).to(at::kLong)),
        columns(matrix.col_indices().take(entries).to(at::kLong)),
        is_empty_(winners == matrix._nnz()) {}

  // grad × factors, or zero for an empty row. Overwrites `factors`.
  at::Tensor terms(const at::Tensor& grad, const at::Tensor& factors) const {
    const at::Tensor products = factors.contiguous();
    cpu::multiply_elements(dtype_of(kProductOp, grad.scalar_type()), products.mutable_data_ptr(),
                           grad.contiguous().const_data_ptr(), products.numel());
    return products.masked_fill_(is_empty_, 0);
  }

  at::Tensor entries, columns;

 private:
  at::Tensor is_empty_;
};

// An entry wins only in its own row, so pieces of rows share no sum.
at::Tensor extreme_matrix_gradient(const at::Tensor& matrix, const at::Tensor& grad,
                                   const at::Tensor& dense, const at::Tensor& winners) {
  at::Tensor gradient = matrix.clone();
  const at::Tensor sums = gradient.values().zero_();
  if (sums.numel() == 0) return gradient;
  for_each_piece(0, grad.size(0), grad.size(1) * WinningEntries::kBytesEach,
                 [&](const auto& rows_of) {
                   const WinningEntries won(matrix, rows_of(winners));
                   const at::Tensor terms = won.terms(rows_of(grad), dense.gather(0, won.columns));
                   scatter_out(sums, 0, won.entries.flatten(), terms.flatten(), {kProductOp}, sums);
                 });
  return gradient;
}

at::Tensor extreme_dense_gradient(const at::Tensor& matrix, const at::Tensor& grad,
                                  const at::Tensor& dense, const at::Tensor& winners) {
  at::Tensor gradient = at::zeros(dense.sizes(), dense.options());
  if (matrix._nnz() == 0) return gradient;
  for_each_piece(
      1, grad.size(1), grad.size(0) * WinningEntries::kBytesEach, [&](const auto& columns_of) {
        const WinningEntries won(matrix, columns_of(winners));
        const at::Tensor terms = won.terms(columns_of(grad), matrix.values().take(won.entries));
        const at::Tensor sums = columns_of(gradient);
        scatter_out(sums, 0, won.columns, terms, {kProductOp}, sums);
      });
  return gradient;
}

// (matrix, grad, dense, reduce, winners, wanted) -> the gradients of the matrix and of `dense`
Results serve_mm_reduce_backward(const Call& call) {
  const at::Tensor& matrix = call.tensor(0);
  at::Tensor grad = call.tensor(1);
  const at::Tensor& dense = call.tensor(2);
  const ScatterReduce reduce = parse_aten_reduce(call[3].toStringView());
  const c10::List<bool> wanted = call[5].toBoolList();
  check_factors(matrix, dense);
  TORCH_CHECK(grad.dtype() == dense.dtype() && grad.sizes().equals({matrix.size(0), dense.size(1)}),
              "sparse_mm_backward(): the gradient must have the product's shape and type");
  Results grads(2);
  if (reduce == ScatterReduce::Sum || reduce == ScatterReduce::Mean) {
    if (reduce == ScatterReduce::Mean) {
      grad = divide_by_counts(grad, matrix.crow_indices().diff().clamp_min_(1).unsqueeze(1));
    }
    if (wanted[0]) grads[0] = sampled_product(matrix, grad, dense.t());
    if (wanted[1]) grads[1] = multiply_add({}, matrix.t(), grad, 0, 1);
    return grads;
  }
  const at::Tensor& winners = call.tensor(4);
  TORCH_CHECK(winners.sizes() == grad.sizes(), "sparse_mm_backward(): each output needs a winner");
  if (wanted[0]) grads[0] = extreme_matrix_gradient(matrix, grad, dense, winners);
  if (wanted[1]) grads[1] = extreme_dense_gradient(matrix, grad, dense, winners);
  return grads;
}

const char* objection_to_reducing(const Call& call) {
  const at::Tensor& matrix = call.tensor(0);
  const bool plain = matrix.layout() == at::kSparseCsr && is_plain_sparse_matrix(matrix) &&
                     call.tensor(1).layout() == at::kStrided;
  if (!matrix.is_cpu()) return "not on the CPU";
  return plain && matrix.is_floating_point() ? nullptr : "not one real CSR matrix";
}

std::vector<Override> sparse_overrides() {
  std::vector<Override> overrides = {
      {"coalesce", {"_coalesce"}, serve_coalesce},
      {kProductOp, {"mm", "mm.out"}, serve_mm, objection_to_product<0>},
      {kProductOp, {"addmm", "addmm_", "addmm.out"}, serve_addmm, objection_to_product<1>},
      {kProductOp, {"addmv.out"}, serve_addmv, objection_to_product<1>},
      {kProductOp, {"_sparse_mm_reduce_impl"}, serve_mm_reduce, objection_to_reducing},
      {"sparse_mm_backward",
       {"_sparse_mm_reduce_impl_backward"},
       serve_mm_reduce_backward,
       objection_to_reducing},
      {"sampled_addmm", {"sparse_sampled_addmm"}, serve_sampled_addmm, objection_to_sampling},
  };
  for (Override& rule : overrides) rule.sparse = true;
  return overrides;
}

const OverrideFamily kSparseFamily(WhenStrict::Raise, sparse_overrides());

}  // namespace
}  // namespace torchops::ops::patch
