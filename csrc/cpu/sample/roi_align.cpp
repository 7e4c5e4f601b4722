// The gradient of roi_align. A thread takes a row of pixels, and lists the boxes that reach it.
#include "core/problem/roi_box.h"
#include "cpu/common/workers.h"
#include "cpu/sample/pixel_sums.h"
#include "cpu/sample/sample.h"

namespace torchops::cpu {
namespace {

template <typename T>
struct DescribedBox {
  sample::Box<T> box;
  sample::BoxBounds bounds;
};

// `row` is counted over all images.
template <typename T>
void sum_row(const RoiAlignProblem& problem, const DescribedBox<T>* boxes, int row,
             PixelGradients out) {
  std::vector<int> listed;
  for (int box = 0; box < problem.boxes; ++box) {
    if (boxes[box].bounds.rows.holds(row)) listed.push_back(box);
  }
  const int width = problem.sizes[0];
  const int y = row % problem.sizes[1];
  T* const target =
      static_cast<T*>(out.data) + row / problem.sizes[1] * out.image_stride + int64_t{y} * width;
  PixelSums<T> sums(problem.channels, problem.gradient.channel_stride);
  for (int left = 0; left < width; left += kPixelsPerRun) {
    const auto for_each_term = [&](int i, auto&& visit) {
      for (const int box : listed) {
        if (!boxes[box].bounds.columns.holds(left + i)) continue;
        boxes[box].box.for_each_reader(left + i, y, problem.bins[0], [&](int bin, auto weight) {
          visit(sample::address_in<T>(problem.gradient, box, 0, bin), weight);
        });
      }
    };
    sums.sum_run(lesser(kPixelsPerRun, width - left), for_each_term, target + left,
                 int64_t{width} * problem.sizes[1]);
  }
}

}  // namespace

bool roi_align_gradient(const RoiAlignProblem& problem, PixelGradients out, IndexFault& fault) {
  return visit_float(problem.dtype, [&]<typename T>(T) {
    const Buffer<DescribedBox<T>> boxes(problem.boxes);
    bool is_valid = true;
    run_workers(1, [&](int) {  // for its rounding mode
      for (int box = 0; is_valid && box < problem.boxes; ++box) {
        boxes[box].box = {problem, box};
        is_valid = boxes[box].box.find_bounds(problem, box, boxes[box].bounds, fault);
      }
    });
    if (!is_valid) return false;
    const int64_t rows = int64_t{problem.images} * problem.sizes[1];
    const int64_t bins = int64_t{problem.boxes} * problem.bins[0] * problem.bins[1];
    const int workers =
        workers_for((rows * problem.sizes[0] + bins) * problem.channels, thread_count());
    run_tasks(rows, workers, [&](int64_t row, int) {
      sum_row(problem, boxes.data(), static_cast<int>(row), out);
    });
    return true;
  });
}

}  // namespace torchops::cpu
