#include <algorithm>

#include "swapper/store/directory.hpp"
#include "tests/simulator/application.hpp"
#include "tests/simulator/schedules.hpp"
#include "tests/support/manifests.hpp"

namespace swapline::simulator {
namespace {

class FaultSchedule {
 public:
  FaultSchedule(std::uint64_t seed, Tally& tally)
      : dice_(seed),
        tally_(tally),
        disk_(root_.path(), dice_.seed(), disk_tally_),
        application_(root_.path(), dice_.seed(), tally) {
    application_.on_error = [this](const Error& error) { require_explained(error); };
    application_.on_damage = [this](const CheckpointInfo& info) {
      check(disk_.is_damaged(manifest_path(info.number)), "a whole checkpoint is listed thus: {}",
            info.damage);
    };
  }

  void run() {
    for (auto lives = dice_.between(2, 5); lives > 0 && !is_lost_; --lives) {
      const bool ended_well = live();
      if (dice_.one_in(2)) disk_.cut_power();
      note_forfeited_data();
      if (lies_ && dice_.one_in(3)) {
        disk_.medium.rot(dice_);
        ++tally_["flipped bits"];
      }
      if (dice_.one_in(lies_ && !ended_well ? 1 : 3)) audit(false);
    }
    disk_.cut_power();
    audit(true);
    ++tally_[is_lost_ ? "schedules that damaged every checkpoint" : "schedules that ended whole"];
    for (const auto& [name, count] : disk_tally_) tally_[name] += count;
  }

 private:
  void open() { application_.open({.backend = "threads", .seams = disk_.seams()}, dice_); }

  /// One process, from its start to its end or its first lasting error.
  bool live() {
    disk_.arm(Hazards::invent(dice_, lies_));
    bool ended_well = true;
    try {
      open();
      for (auto left = dice_.between(1, 16); left > 0; --left) application_.act(dice_);
      dice_.one_in(2) ? application_.close(dice_) : disk_.kill();
    } catch (const Error& error) {
      require_explained(error);
      ended_well = false;
    }
    application_.abandon();
    return ended_well;
  }

  void require_explained(const Error& error) {
    const std::string_view message = error.what();
    check(disk_.explains(error.code()), "nothing explains this {} error: {}", name_of(error.code()),
          message);
    check(!error.file().empty() && message.contains(error.file()), "this error names no file: {}",
          message);
    ++tally_["named errors"];
  }

  /// On a disk that now works, only a checkpoint's own damage may keep it from opening.
  void audit(bool every_checkpoint) {
    while (!is_lost_) {
      disk_.arm({});
      std::optional<Error> failure;
      std::uint64_t target = 0;
      try {
        open();
        application_.compare();
        while (every_checkpoint && (target = application_.previous_checkpoint()) != 0) {
          application_.roll_back(target);
          application_.compare();
        }
      } catch (const Error& error) {
        require_explained(error);
        failure = error;
      }
      application_.abandon();
      if (!failure) return;
      retreat(*failure, target);
    }
  }

  /// Does what a person would: rolls back past the checkpoint that failed, or the newest for 0.
  void retreat(const Error& failure, std::uint64_t failed) {
    std::vector<CheckpointInfo> files;
    for (const store::ManifestFile& file : store::list_manifests(home())) {
      if (file.kind == store::ManifestKind::checkpoint) files.push_back({file.number});
    }
    const auto is_header_damaged = [this](const fs::path& directory) {
      return disk_.medium.is_damaged(directory / store::data_name, 0, block_bytes);
    };
    is_lost_ = std::ranges::any_of(application_.options.paths, is_header_damaged);
    if (is_lost_) return;
    check(!files.empty(), "a store without checkpoints cannot be created: {}", failure.what());
    if (failed == 0) failed = files.back().number;
    check(is_damaged(failed), "checkpoint {} is whole, but: {}", failed, failure.what());

    std::erase_if(files, [](const CheckpointInfo& file) { return file.number == 0; });
    application_.ledger.reconcile(files);
    std::erase_if(files,
                  [&](auto& file) { return file.number > failed || is_damaged(file.number); });
    is_lost_ = files.empty();
    if (is_lost_) return;
    application_.ledger.request_removal(files.back().number + 1);
    roll_back(application_.options.paths, files.back().number);
    application_.ledger.acknowledge();
    disk_.medium.accept_removals(home());
    ++tally_["rollbacks past damage"];
  }

  /// The blocks of a manifest that was misread may have been used again. If a later life reads it
  /// well and goes on from it, its checkpoints inherit the damage.
  void note_forfeited_data() {
    if (!fs::exists(home())) return;
    for (const store::ManifestFile& file : store::list_manifests(home())) {
      const fs::path path = home() / file.name();
      if (file.kind != store::ManifestKind::checkpoint || !disk_.medium.is_damaged(path)) continue;
      try {
        for (const store::ExtentRef& extent : testing::extents_in(path))
          forfeited_.push_back(*extent);
      } catch (const Error&) {
        continue;  // Nothing will ever go on from it.
      }
    }
  }

  bool is_damaged(std::uint64_t checkpoint) const {
    const fs::path path = manifest_path(checkpoint);
    if (disk_.medium.is_damaged(path)) return true;
    return std::ranges::any_of(testing::extents_in(path), [this](const store::ExtentRef& extent) {
      const store::Location& at = *extent;
      const fs::path data = application_.options.paths.at(at.drive) / store::data_name;
      return disk_.medium.is_damaged(data, at.offset, at.size) ||
             std::ranges::contains(forfeited_, at);
    });
  }

  const fs::path& home() const { return application_.options.paths.front(); }
  fs::path manifest_path(std::uint64_t number) const {
    return home() / store::ManifestFile{store::ManifestKind::checkpoint, number}.name();
  }

  // The simulator decides what a power cut keeps, so the real files need no real disk.
  testing::TempDir root_{"/dev/shm"};
  Dice dice_;
  Tally& tally_;
  Tally disk_tally_;  // Apart, since the engine's threads count into it.
  FaultyDisk disk_;
  Application application_;
  std::vector<store::Location> forfeited_;
  bool lies_ = dice_.one_in(3);
  bool is_lost_ = false;
};

}  // namespace

void run_fault_schedule(std::uint64_t seed, Tally& tally) { FaultSchedule(seed, tally).run(); }

}  // namespace swapline::simulator
