#include "cuda/common/grid_stride.cuh"
#include "cuda/common/report_fault.cuh"
#include "cuda/scatter/row_addresses.h"

namespace torchops::cuda {
namespace {

__global__ void __launch_bounds__(kStrideThreads)
    write_row_addresses(const __grid_constant__ RowAddresses addresses, int32_t* flag,
                        FaultRecord* record) {
  for (int64_t u = first_thread(); u < addresses.scatter.updates; u += all_threads()) {
    addresses.write(u, [&](const IndexFault& fault) {
      if (atomicExch(flag, 1) == 0) report_fault(record, fault);
    });
  }
}

}  // namespace

void row_addresses(const RowAddresses& addresses, int32_t* flag, const Context& context) {
  const int32_t* prior = addresses.scatter.prior_fault;
  check(prior == nullptr ? cudaMemsetAsync(flag, 0, sizeof(*flag), context.stream)
                         : cudaMemcpyAsync(flag, prior, sizeof(*flag), cudaMemcpyDeviceToDevice,
                                           context.stream));
  launch<write_row_addresses>(context, grid_for(addresses.scatter.updates), addresses, flag,
                              context.fault);
}

}  // namespace torchops::cuda
