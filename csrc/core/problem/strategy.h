// What the strategy tables of all families and devices have in common.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace torchops {

// Whether a planner returns a plan whenever it can run the problem, which is how a strategy is
// forced, or only when it expects to beat the strategies that follow it in its table.
enum class When : uint8_t { Possible, Fastest };

// A row of a table, as the tests and the sweep see it.
struct StrategyInfo {
  std::string_view name;  // what torchops.explain shows, and what forces it
  uint32_t serves = 0;    // for a scatter, a mask of ScatterNeeds
};

using StrategyList = std::vector<StrategyInfo>;

template <typename Table>
StrategyList list_names(const Table& table) {
  StrategyList list;
  list.reserve(table.size());
  for (const auto& strategy : table) list.push_back({strategy.name});
  return list;
}

}  // namespace torchops
