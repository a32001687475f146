// The load tree against a plain list of loads.
#include "streaming/load_tree.hpp"

#include "check.hpp"
#include "recompute/random.hpp"

using namespace planner;

int main() {
  for (current_seed = 0; current_seed < 300; ++current_seed) {
    Random random(current_seed);
    std::vector<i64> loads(1 + random.below(70));
    for (i64& load : loads) load = random.below(100);
    LoadTree tree(loads);
    for (int edits = 100; edits--;) {
      const int first = random.below(loads.size());
      const int last = first + 1 + random.below(loads.size() - first);
      CHECK(tree.most(first, last) == *std::max_element(&loads[first], loads.data() + last));
      const i64 bytes = random.below(30);
      tree.add(first, last, bytes);
      for (int step = first; step < last; ++step) loads[step] += bytes;
    }
  }
}
