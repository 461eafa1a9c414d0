#pragma once

#include <deque>

#include "swapline/inspect.hpp"
#include "swapper/optimizer/job_folder.hpp"
#include "swapper/store/directory.hpp"
#include "swapper/store/drives.hpp"

namespace swapline::inspect {

/// One manifest of one rank, whose data a writer keeps for as long as this lives.
struct Share {
  store::Drives* drives;
  store::ManifestFile file;
  aio::File pin;
  CheckpointInfo info{};
  std::optional<optimizer::CheckpointKey> key{};  // Unless the manifest is unreadable.
  std::vector<store::Location> extents{};

  store::Manifest read() const { return drives->read_manifest(pin, store::unowned_extent); }
};

struct RankStore {
  optimizer::Paths paths;
  std::optional<store::Drives> drives{};  // Unless the store cannot be opened.
  std::deque<Share> shares{};             // Oldest first.
};

struct Checkpoint {
  CheckpointStatus status;
  std::vector<const Share*> shares{};  // By rank; null where one is missing.
};

/// Every manifest of a store or a job, damaged or not, matched across the ranks.
class Survey {
 public:
  /// With `latest_steps`, the last unsynced manifest of a running or scratch store counts too.
  Survey(aio::Engine& engine, const optimizer::Paths& job, bool latest_steps);

  /// Throws `unknown_id`. Of several with one name, it gives the newest that all ranks have.
  Checkpoint& find(const CheckpointId& id);
  /// The newest that all ranks have. Throws if there is none.
  Checkpoint& newest();
  /// Throws `corrupt` or `missing_file`, naming the cause, unless no fault is known in it.
  void require_whole(const Checkpoint& checkpoint) const;

  /// Checks all data of these, and adds what is wrong to `damage` and to their status.
  void verify(std::span<Checkpoint* const> chosen, const Settings& settings);
  Health health() const;

  const optimizer::Paths paths;
  const bool is_job;
  std::deque<RankStore> ranks;
  std::vector<Checkpoint> checkpoints;  // Oldest first.
  std::vector<Damage> damage;
  bool has_writer = false;

 private:
  void look(bool latest_steps);
  void open_rank(unsigned rank, bool latest_steps);
  void read_share(Share& share, unsigned rank);
  void match_checkpoints();
  void match(Checkpoint& checkpoint, const optimizer::CheckpointKey& key);
  void count_bytes();

  aio::Engine& engine_;
  std::uint64_t bytes_checked_ = 0;
};

/// "checkpoint 7", with its name if it has one.
std::string describe(const CheckpointInfo& info);

}  // namespace swapline::inspect
