// Lists, verifies, rolls back and deletes the checkpoints of a store or a job.

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/inspect/source.hpp"
#include "swapper/inspect/survey.hpp"
#include "swapper/optimizer/saved_store.hpp"
#include "swapper/store/history.hpp"

namespace swapline::inspect {
namespace {

namespace fs = std::filesystem;

/// A stopped store or job, with every rank's writer's lock held, so that none can start meanwhile.
class LockedJob {
 public:
  LockedJob(const Target& target, const Settings& settings)
      : engine_(settings.memory, settings.memory, settings.io) {
    if (!target.checkpoint) fail(ErrorCode::invalid_argument, "no checkpoint was named");
    survey.emplace(engine_, target.paths, false);
    if (survey->has_writer) {
      throw file_error(ErrorCode::locked, survey->paths.front(),
                       "is in use: stop its writer before rolling back or deleting checkpoints");
    }
    for (const RankStore& rank : survey->ranks) {
      std::optional<store::Drives>& locked = ranks_.emplace_back();
      if (!rank.drives) continue;
      const std::vector<std::string> paths = rank.drives->paths();
      locked.emplace(engine_, optimizer::Paths(paths.begin(), paths.end()), store::Access::write);
    }
    survey.emplace(engine_, target.paths, false);  // A writer may have come and gone.
  }

  /// Whether this is one rank's store, taken apart from its job.
  bool is_share() const {
    return !survey->is_job && std::ranges::any_of(survey->checkpoints, [](const Checkpoint& one) {
      return one.status.ranks > 1;
    });
  }

  /// Only the job's folder shows which checkpoints all ranks have.
  void refuse_share_of_visible_job(const Checkpoint& checkpoint) const {
    const fs::path job = survey->paths.front().parent_path();
    for (unsigned rank = 0; rank < checkpoint.status.ranks; ++rank) {
      if (!optimizer::holds_store(optimizer::paths_of_rank({job}, rank))) return;
    }
    const bool is_named_as_rank = survey->paths.front().filename().native().starts_with("rank-");
    if (!is_share() || !is_named_as_rank) return;
    throw file_error(ErrorCode::invalid_argument, survey->paths.front(),
                     fmt::format("is one rank's store; name {}, so that all ranks change together",
                                 in_quotes(job.native())));
  }

  /// Calls `action` with each rank's history, and its number for the checkpoint. Rank 0 is last:
  /// for as long as it has a checkpoint, work that was interrupted can name it again.
  void change(const Checkpoint& checkpoint, void (*action)(store::History&, std::uint64_t)) {
    std::vector<std::optional<std::uint64_t>> numbers;
    for (const Share* share : checkpoint.shares)
      numbers.push_back(share != nullptr ? std::optional(share->file.number) : std::nullopt);
    survey.reset();  // What it pins could not be removed.
    for (std::size_t rank = numbers.size(); rank-- > 0;) {
      if (!numbers[rank]) continue;
      store::Drives& drives = ranks_.at(rank).value();
      store::Space space(engine_, drives);
      store::History history(engine_, drives, space, true, {});
      action(history, *numbers[rank]);
    }
  }

 private:
  aio::Engine engine_;
  std::deque<std::optional<store::Drives>> ranks_;

 public:
  std::optional<Survey> survey;
};

bool proves_whole(Survey& survey, Checkpoint& checkpoint, const Settings& settings) {
  const std::array chosen = {&checkpoint};
  if (checkpoint.status.is_whole()) survey.verify(chosen, settings);
  return checkpoint.status.is_whole();
}

void remove_unless_only(store::History& history, std::uint64_t number) {
  // A rank that joined with this checkpoint has no other. Resuming clears such a store.
  const std::vector<CheckpointInfo> all = history.checkpoints();
  const auto is_other = [&](const CheckpointInfo& info) {
    return info.number != number && info.damage.empty();
  };
  if (std::ranges::any_of(all, is_other)) history.remove(number);
}

}  // namespace

Health list_checkpoints(const Target& target, const Settings& settings) {
  aio::Engine engine(minimum_memory, minimum_memory, settings.io);
  return Survey(engine, target.paths, false).health();
}

Health verify(const Target& target, const Settings& settings) {
  check_memory(settings);
  aio::Engine engine(settings.memory, settings.memory, settings.io);
  Survey survey(engine, target.paths, !target.checkpoint);
  if (target.checkpoint) {
    const Checkpoint only = survey.find(*target.checkpoint);
    if (!only.status.missing_ranks.empty()) survey.require_whole(only);
    survey.checkpoints = {only};
    std::erase_if(survey.damage, [&](const Damage& damage) {
      return !std::ranges::contains(damage.checkpoints, only.status.info.number);
    });
  }
  std::vector<Checkpoint*> chosen;
  for (Checkpoint& checkpoint : survey.checkpoints) chosen.push_back(&checkpoint);
  survey.verify(chosen, settings);
  return survey.health();
}

std::vector<CheckpointInfo> roll_back_job(const Target& target, const Settings& settings) {
  check_memory(settings);
  LockedJob job(target, settings);
  Checkpoint& kept = job.survey->find(*target.checkpoint);
  job.refuse_share_of_visible_job(kept);
  if (!proves_whole(*job.survey, kept, settings)) job.survey->require_whole(kept);
  std::vector<CheckpointInfo> later;
  for (const Checkpoint& one : job.survey->checkpoints) {
    if (one.status.info.number > kept.status.info.number) later.push_back(one.status.info);
  }
  job.change(kept,
             [](store::History& history, std::uint64_t number) { history.remove_after(number); });
  return later;
}

CheckpointInfo delete_checkpoint(const Target& target, const Settings& settings) {
  check_memory(settings);
  LockedJob job(target, settings);
  std::vector<Checkpoint>& all = job.survey->checkpoints;
  const Checkpoint& doomed = job.survey->find(*target.checkpoint);
  CheckpointInfo info = doomed.status.info;
  // No other rank can tell which checkpoint an unreadable manifest was.
  const bool is_readable = info.damage.empty();
  if (is_readable) job.refuse_share_of_visible_job(doomed);
  if (is_readable && job.is_share() && all.size() < 3) {
    fail(ErrorCode::invalid_state,
         "{} may be the only one that all ranks have; one rank's store keeps at least two",
         describe(info));
  }
  if (std::none_of(all.rbegin(), all.rend(), [&](Checkpoint& other) {
        return &other != &doomed && proves_whole(*job.survey, other, settings);
      })) {
    fail(ErrorCode::invalid_state, "{} cannot be deleted, since no other checkpoint is whole",
         describe(info));
  }
  job.change(doomed, remove_unless_only);
  return info;
}

}  // namespace swapline::inspect
