// The span tree against a scan of every box.
#include "pack/span_tree.cpp"

#include <numeric>

#include "check.hpp"
#include "recompute/random.hpp"

using namespace planner;
using namespace planner::packing;

int main() {
  i64 found = 0, missed = 0;
  for (current_seed = 0; current_seed < 300; ++current_seed) {
    Random random(current_seed);
    Instance instance;
    instance.columns = 1 + random.below(current_seed % 2 ? 8 : 200);
    const auto some_span = [&] {
      const i32 start = random.below(instance.columns);
      return Box{start, start + 1 + random.below(instance.columns - start), 1};
    };
    for (int boxes = current_seed; boxes--;) instance.boxes.push_back(some_span());

    SpanTree tree(instance);
    for (int fills = 2; fills--;) {
      Order left(instance.count());
      std::iota(left.begin(), left.end(), 0);
      for (int i = 1; i < instance.count(); ++i) std::swap(left[i], left[random.below(i + 1)]);
      tree.fill(left);
      for (int queries = 2 * instance.count() + 1; queries--;) {
        const Box within = some_span();
        const auto best = std::ranges::find_if(left, [&](i32 box) {
          return instance.boxes[box].start >= within.start && instance.boxes[box].end <= within.end;
        });
        CHECK(tree.take_best(within.start, within.end) == (best == left.end() ? kNone : *best));
        best == left.end() ? ++missed : (left.erase(best), ++found);
      }
    }
  }
  CHECK(found > 1000 && missed > 1000);
}
