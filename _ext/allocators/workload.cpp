#include "allocators/workload.hpp"

#include "core/sorting.hpp"

namespace planner {

std::vector<i64> order_requests(const Requests& requests) {
  const std::vector<i64> deaths = order_by(requests.end);
  auto death = deaths.begin();
  std::vector<i64> order;
  order.reserve(2 * deaths.size());
  const auto free_until = [&](i64 time) {
    for (; death != deaths.end() && requests.end[*death] <= time; ++death) {
      if (requests.size[*death] > 0) order.push_back(~*death);
    }
  };
  for (i64 born : order_by(requests.start)) {
    free_until(requests.start[born]);
    if (requests.size[born] > 0) order.push_back(born);
  }
  free_until(kForever - 1);
  return order;
}

}  // namespace planner
