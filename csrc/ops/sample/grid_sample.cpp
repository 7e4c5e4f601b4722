// The gradients of grid_sample: folds a call, and cuts it into pieces whose scratch is bounded.
#include "ops/sample/grid_sample.h"

#include <ATen/Version.h>

#include "core/numeric/portable.h"
#include "cpu/sample/sample.h"
#include "cuda/sample/sample.h"
#include "ops/runtime/allocation.h"
#include "ops/runtime/cuda_call.h"
#include "ops/runtime/dtype.h"
#include "ops/sample/planes.h"

namespace torchops::ops {
namespace {

// A call may take this much scratch, or the size of its inputs if that is more.
constexpr int64_t kGridSampleScratchBytes = 64'000'000;

int64_t spatial_count(const at::Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(2));
}

at::Tensor fold_positions(const at::Tensor& tensor) {
  return tensor.resolve_neg().reshape({tensor.size(0), tensor.size(1), spatial_count(tensor)});
}

// (images, coordinates, points)
at::Tensor fold_grid(const at::Tensor& grid) {
  return grid.resolve_neg().reshape({grid.size(0), -1, grid.size(-1)}).transpose(1, 2);
}

// The CPU's 2-D kernel is also compiled for instruction sets that fuse.
bool grid_sample_fuses(const GridSampleCall& call) {
  static const bool kHasVectorFma = at::get_cpu_capability().starts_with("AVX");
  return fuses_scalar_code(call.input.device()) || (call.dims == 2 && kHasVectorFma);
}

// Without its tensors.
GridSampleProblem describe_grid_sample(const GridSampleCall& call) {
  GridSampleProblem problem{};
  problem.dtype = dtype_of("grid_sample", call.input.scalar_type());
  problem.mode = static_cast<SampleMode>(call.mode);
  problem.padding = static_cast<SamplePadding>(call.padding);
  problem.align_corners = call.align_corners;
  problem.fuses = grid_sample_fuses(call);
  problem.dims = static_cast<int>(call.dims);
  for (int axis = 0; axis < problem.dims; ++axis) {
    problem.sizes[axis] = static_cast<int>(call.input.size(-1 - axis));
  }
  problem.images = call.input.size(0);
  problem.channels = call.input.size(1);
  problem.pixels = static_cast<int>(spatial_count(call.input));
  problem.points = static_cast<int>(spatial_count(call.gradient));
  return problem;
}

// The most images whose pixels and points the kernels can count.
int64_t countable_images(const GridSampleProblem& problem) {
  return std::min(problem.images, kMaxSamplePositions / std::max(problem.pixels, problem.points));
}

// The problem with as many images and channels as fit in the scratch. Each piece groups its points
// anew, so images are divided first.
GridSampleProblem largest_piece(const GridSampleCall& call, const at::Tensor& gradient) {
  GridSampleProblem piece = describe_grid_sample(call);
  const int64_t limit = std::max(
      kGridSampleScratchBytes,
      static_cast<int64_t>(call.gradient.nbytes() + call.input.nbytes() + call.grid.nbytes()));
  const int64_t copied_bytes = has_scattered_channels(gradient) ? gradient.element_size() : 0;
  const auto fits = [&] {
    const int64_t own = gradient.is_cpu() ? cpu::grid_sample_scratch_bytes(piece)
                                          : cuda::plan_cells(piece).scratch_bytes;
    return own + piece.images * piece.channels * piece.points * copied_bytes <= limit;
  };
  piece.images = countable_images(piece);
  while (piece.images > 1 && !fits()) piece.images = ceil_div(piece.images, 2);
  while (piece.channels > kSampleVector && !fits()) {
    piece.channels = round_up(ceil_div(piece.channels, 2), kSampleVector);
  }
  return piece;
}

// At most `count` entries of `dim`, from `first` on.
at::Tensor piece_of(const at::Tensor& tensor, int64_t dim, int64_t first, int64_t count) {
  return count == tensor.size(dim) ? tensor : tensor.slice(dim, first, first + count);
}

void run_input_gradient(GridSampleProblem problem, const at::Tensor& gradient,
                        const at::Tensor& grid, const at::Tensor& out) {
  const at::Tensor rows = with_adjacent_channels(gradient);
  problem.images = rows.size(0);
  problem.channels = rows.size(1);
  problem.gradient = planes_of(rows);
  problem.grid = planes_of(grid);
  const PixelGradients target{out.mutable_data_ptr(), out.stride(0)};
  if (out.is_cpu()) return cpu::grid_sample_input_gradient(problem, target);
  CudaCall launcher(out.device());
  if constexpr (kWithCuda) {
    const cuda::CellsPlan plan = cuda::plan_cells(problem);
    cuda::grid_sample_input_gradient(problem, plan, target, launcher.scratch(plan.scratch_bytes),
                                     launcher.context());
  }
}

void run_grid_gradient(GridSampleProblem problem, const at::Tensor& gradient,
                       const at::Tensor& input, const at::Tensor& grid, const at::Tensor& out) {
  // A copy of the input is not worth it for a few points.
  const bool is_sparse = int64_t{problem.points} * problem.reach() * kSampleVector < problem.pixels;
  const at::Tensor pixels = is_sparse ? input : with_adjacent_channels(input);
  problem.images = out.size(0);
  problem.gradient = planes_of(gradient);
  problem.input = planes_of(pixels);
  problem.grid = planes_of(grid);
  if (out.is_cpu()) return cpu::grid_sample_grid_gradient(problem, out.mutable_data_ptr());
  const CudaCall launcher(out.device());
  if constexpr (kWithCuda) {
    cuda::grid_sample_grid_gradient(problem, out.mutable_data_ptr(), launcher.context());
  }
}

bool has_matching_shapes(const GridSampleCall& call) {
  const auto& [gradient, input, grid, dims, mode, padding, align_corners] = call;
  return input.dim() == dims + 2 && grid.dim() == dims + 2 && gradient.dim() == dims + 2 &&
         grid.size(0) == input.size(0) && grid.size(-1) == dims && spatial_count(input) > 0 &&
         gradient.sizes().slice(0, 2) == input.sizes().slice(0, 2) &&
         gradient.sizes().slice(2) == grid.sizes().slice(1, dims);
}

}  // namespace

const char* grid_sample_objection(const GridSampleCall& call) {
  const at::Tensor& input = call.input;
  if (!input.is_floating_point()) return c10::toString(input.scalar_type());
  for (const at::Tensor* other : {&call.gradient, &call.grid}) {
    if (other->dtype() != input.dtype() || other->device() != input.device()) {
      return "mixed types or devices";
    }
  }
  if (!has_matching_shapes(call)) return "shapes do not match";
  const auto last_mode = call.dims == 2 ? SampleMode::Cubic : SampleMode::Nearest;
  if (call.mode < 0 || call.mode > static_cast<int64_t>(last_mode) || call.padding < 0 ||
      call.padding > static_cast<int64_t>(SamplePadding::Reflection)) {
    return "mode not covered";
  }
  if (std::max(spatial_count(input), spatial_count(call.gradient)) > kMaxSamplePositions ||
      input.size(1) > kMaxSampleChannels) {
    return "image too large";
  }
  return nullptr;
}

at::Tensor grid_sample_input_gradient(const GridSampleCall& call) {
  at::Tensor out =
      allocate_tensor(call.input.sizes(), call.input.scalar_type(), call.input.device());
  if (call.gradient.numel() == 0) return out.zero_();
  const at::Tensor gradient = fold_positions(call.gradient);
  const at::Tensor grid = fold_grid(call.grid);
  const GridSampleProblem piece = largest_piece(call, gradient);
  for (int64_t image = 0; image < out.size(0); image += piece.images) {
    for (int64_t channel = 0; channel < out.size(1); channel += piece.channels) {
      const auto cut = [&](const at::Tensor& tensor) {
        return piece_of(piece_of(tensor, 0, image, piece.images), 1, channel, piece.channels);
      };
      run_input_gradient(piece, cut(gradient), piece_of(grid, 0, image, piece.images), cut(out));
    }
  }
  return out;
}

at::Tensor grid_sample_grid_gradient(const GridSampleCall& call) {
  at::Tensor out = allocate_tensor(call.grid.sizes(), call.grid.scalar_type(), call.grid.device());
  const GridSampleProblem problem = describe_grid_sample(call);
  if (call.gradient.numel() == 0 || problem.mode == SampleMode::Nearest) return out.zero_();
  const at::Tensor gradient = fold_positions(call.gradient);
  const at::Tensor input = fold_positions(call.input);
  const at::Tensor grid = fold_grid(call.grid);
  const int64_t images = countable_images(problem);
  for (int64_t image = 0; image < problem.images; image += images) {
    const auto cut = [&](const at::Tensor& tensor) { return piece_of(tensor, 0, image, images); };
    run_grid_gradient(problem, cut(gradient), cut(input), cut(grid), cut(out));
  }
  return out;
}

}  // namespace torchops::ops
