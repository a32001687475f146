#include "joint/joint.hpp"

#include <algorithm>
#include <numeric>

#include "joint/annealed_search.hpp"
#include "joint/eager_order.hpp"
#include "joint/floor.hpp"
#include "streaming/streaming.hpp"

namespace planner {
namespace {

// Of the bytes over the budget. Sources that are less than this are not worth their own searches.
constexpr double kLeastSourceShare = 1e-3;
// Of the floor with the sources on the device: so far that no packing loses the difference.
constexpr double kFarBelow = 0.9;

bool sources_matter(const Setting& setting, Column sources, i64 budget) {
  const StorageGraph model(setting.graph, setting.unit);
  double bytes = 0;
  for (i64 i = 0; i < sources.size(); ++i) {
    if (setting.graph.may_live_on_host(sources[i])) bytes += model.storages[sources[i]].size;
  }
  if (!bytes) return false;
  const i64 excess = std::ranges::max(model.loads(model.recorded_steps())) - budget;
  return bytes > kLeastSourceShare * excess ||
         operand_floor(setting.graph, model, false).bytes > budget;
}

bool only_streaming_can_fit(const Setting& setting, const std::vector<Timetable>& answers,
                            i64 budget) {
  const i64 floor =
      operand_floor(setting.graph, StorageGraph(setting.graph, setting.unit), false).bytes;
  const auto fits = [&](const Timetable& answer) { return answer.peak <= budget; };
  return budget < kFarBelow * floor && std::ranges::any_of(answers, fits);
}

}  // namespace

template <class Kind>
Kind& JointSearch::add(auto... arguments) {
  searches_.push_back(std::make_unique<Kind>(setting_, std::move(arguments)...));
  return static_cast<Kind&>(*searches_.back());
}

std::vector<Timetable> JointSearch::search(const RematGoal& goal, Column start) {
  const Deadline deadline(goal.time_limit);
  const auto with_time = [&](double share) {
    return RematGoal{goal.budget, goal.effort, share * deadline.seconds_left(), goal.seed};
  };
  const bool recompute = techniques_.recompute, link = setting_.link_bytes_per_second;
  std::vector<i64> recorded(setting_.graph.ops());
  std::iota(recorded.begin(), recorded.end(), 0);
  const auto eager =
      techniques_.reorder ? eager_order(setting_.graph, techniques_.first_of_optimizer) : recorded;
  searches_.clear();
  std::vector<Timetable> answers;

  const auto stream = [&](const std::vector<i64>& order, Column sources, bool repeats) {
    if (!link || deadline.passed()) return;
    answers.push_back(add<StreamingSearch>(order, sources, repeats).search(with_time(0.2)));
  };
  const bool moves_sources = link && sources_matter(setting_, techniques_.sources, goal.budget);
  std::vector orders{eager, recorded};
  if (eager == recorded) orders.pop_back();
  for (const auto& order : orders) {
    if (moves_sources && recompute) stream(order, techniques_.sources, true);
    if (moves_sources) stream(order, techniques_.sources, false);
    stream(order, {}, false);
  }

  AnnealedSearch *reordered = nullptr, *on_device = nullptr;
  if (techniques_.reorder && !deadline.passed()) {
    reordered = &add<AnnealedSearch>(Shares{.reorder = 1});
    answers.push_back(reordered->reorder(with_time(recompute ? 0.2 : 0.8), eager));
    if (const auto order = answers.back().schedule; order != recorded && order != eager) {
      stream(order, {}, false);
      if (moves_sources) stream(order, techniques_.sources, false);
    }
  }
  if (!recompute || (moves_sources && only_streaming_can_fit(setting_, answers, goal.budget)))
    return answers;

  if (reordered && !deadline.passed()) {
    on_device = &add<AnnealedSearch>(Shares{.recompute = 1, .reorder = 1});
    answers.push_back(
        on_device->reorder_and_recompute(with_time(link ? 0.3 : 1), start, *reordered));
  }
  if (!link || deadline.passed()) return answers;
  auto& in_order = add<AnnealedSearch>(Shares{.recompute = 1, .offload = 1});
  if (!in_order.offloads()) return answers;
  answers.push_back(in_order.recompute_and_offload(with_time(on_device ? 0.6 : 1), start));
  if (on_device && AnnealedSearch::share_left(*on_device, in_order) && !deadline.passed()) {
    answers.push_back(
        add<AnnealedSearch>(Shares{1, 1, 1}).use_all(with_time(1), *on_device, in_order));
  }
  return answers;
}

i64 JointSearch::work() const {
  i64 work = 0;
  for (const auto& search : searches_) work += search->work();
  return work;
}

}  // namespace planner
