#pragma once

#include <functional>

#include "swapline/reader.hpp"

// What the `swapline` command does, for programs. All but `roll_back_job` and `delete_checkpoint`
// only read the store, and work while its writer runs.
namespace swapline::inspect {

/// A store, the folder of a job of several ranks, one rank's store, or the parent of a scratch
/// store. Where only values are needed, also DeepSpeed's swap folder, or one of its files.
struct Target {
  std::vector<std::filesystem::path> paths;  // The first drive will do, if no other has moved.
  std::optional<CheckpointId> checkpoint{};  // In a job, a number is rank 0's.
  std::optional<DType> raw_type{};           // Of DeepSpeed's files, if not as their folders say.
};

struct Settings {
  std::uint64_t memory = 64_MiB;  // For data. The list of IDs comes on top.
  IoOptions io{};
  /// Called often with counts of bytes, on the caller's thread. What it throws cancels the work.
  std::function<void(std::uint64_t done, std::uint64_t total)> progress{};
};

/// Chooses among IDs. If it is empty, all are chosen.
using IdFilter = std::function<bool(const SwapInfo&)>;

/// Of one field. An f8_e4m3 weight is scaled first, and a complex value counts as two numbers.
struct Statistics {
  std::string id;
  std::string field;       // "weights", "master" or one of the rule's; for a tensor, "values".
  std::string unread{};    // If not empty, why there are no figures.
  std::string outdated{};  // If not empty, why the figures may be those of an earlier step.
  std::uint64_t count = 0;
  std::uint64_t zeros = 0;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
  std::optional<std::uint64_t> first_non_finite{};
  // The rest are of the finite values. Without any, the first three are NaN.
  double min = 0;
  double max = 0;
  double mean = 0;
  double norm = 0;
  std::vector<std::uint64_t> histogram{};  // Equal bins from `min` to `max`.
};

/// Shows one moment, as `StoreReader` does, with the log replayed. One thread at a time may call
/// it.
class Inspector {
 public:
  explicit Inspector(const Target& target, const Settings& settings = {});

  std::optional<StoreSummary> summary() const;  // DeepSpeed's files have none.
  /// In the order of `StoreReader::list`, without holding all of them at once.
  void for_each(const std::function<void(const SwapInfo&)>& visit) const;
  SwapInfo info(const SwapId& id) const;

  /// Each field of one ID, which may be a flat partition. A histogram takes a second pass.
  std::vector<Statistics> statistics(const SwapId& id, unsigned bins = 0) const;
  /// Each field of each parameter and tensor.
  std::vector<Statistics> statistics_of_all(const IdFilter& wanted = {}) const;
  /// The numbers of `count` elements from the flat index `first`, exactly.
  std::vector<long double> values(const SwapId& id, const std::string& field, std::uint64_t first,
                                  std::uint64_t count) const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

struct Difference {
  std::string id;  // Empty if it concerns the stores as wholes.
  std::string field{};
  std::string mismatch{};  // Such as "only in the first". If empty, values differ as follows.
  std::uint64_t count = 0;
  std::uint64_t differing = 0;
  std::uint64_t first = 0;
  double largest = 0;   // In magnitude; infinite if a value that differs is not finite.
  double relative = 0;  // The norm of the difference over that of the first store's values.
};

struct Comparison {
  std::vector<Difference> differences{};
  std::vector<Difference> uncompared{};  // Each with the reason as its `mismatch`.
  std::uint64_t fields = 0;              // That were compared.
};

struct CompareOptions {
  IdFilter wanted{};
  std::vector<std::string> fields{};  // If there are none: all, and the step counts too.
  std::optional<double> tolerance{};  // Absolute. Without one, the bits must be the same.
};

/// Compares whole parameters, so the stores may differ in their ranks, drives and tiles. Of a
/// running store, this and `export_store` take the newest checkpoint, if it has one.
Comparison compare(const Target& first, const Target& second, const CompareOptions& options = {},
                   const Settings& settings = {});

struct ExportOptions {
  IdFilter wanted{};
  bool state = false;            // Also NAME.FIELD, NAME.step, the tensors and the extra.
  std::optional<DType> dtype{};  // For weights and tensors of floating-point types.
  std::uint64_t shard_size = 5'000'000'000;
};

struct Exported {
  std::uint64_t step = 0;
  std::uint64_t tensors = 0;
  std::uint64_t bytes = 0;
  std::uint64_t slices = 0;  // Parameters of which the store has only a part; they are left flat.
};

/// Writes the weights, or a store's tensors if it has no parameters, as `SafetensorsWriter` does.
Exported export_store(const Target& target, const std::filesystem::path& out,
                      const ExportOptions& options = {}, const Settings& settings = {});

struct CheckpointStatus {
  CheckpointInfo info;        // Its `damage` is the first that was found, on any rank.
  bool is_checkpoint = true;  // Otherwise it is a writer's latest step, which only `verify` lists.
  unsigned ranks = 1;
  std::vector<unsigned> missing_ranks{};  // A job that ends abruptly leaves such a checkpoint.
  std::uint64_t bytes = 0;
  std::uint64_t own_bytes = 0;  // That no other checkpoint shares.

  bool is_whole() const { return info.damage.empty() && missing_ranks.empty(); }
};

struct Damage {
  std::string id;  // Empty if it struck a manifest or a whole file.
  std::string file;
  std::string problem;                       // The first one for this ID and file.
  std::vector<std::uint64_t> checkpoints{};  // The numbers of those that it spoils.
};

struct Health {
  std::vector<CheckpointStatus> checkpoints{};  // Oldest first.
  std::vector<Damage> damage{};
  bool has_writer = false;
  std::uint64_t bytes_checked = 0;

  std::optional<CheckpointInfo> newest_whole() const;
};

/// Reads manifests only, so it finds no damage within data.
Health list_checkpoints(const Target& target, const Settings& settings = {});
/// Checks every checksum of the chosen checkpoint, or else of all, and of a writer's latest step.
Health verify(const Target& target, const Settings& settings = {});

/// Copies a checkpoint, by default the newest, to a store or a job of its own, checking it on the
/// way. `out` must be new or empty, and appears whole and synced or not at all.
CheckpointStatus copy_checkpoint(const Target& target, const std::filesystem::path& out,
                                 const Settings& settings = {});

// These two need `target.checkpoint`, cover all ranks, and return what they deleted. They refuse a
// running store, and first verify the checkpoint that it will resume from. If one is interrupted,
// the job still resumes, and calling it again finishes the work.

/// Deletes the checkpoints after this one.
std::vector<CheckpointInfo> roll_back_job(const Target& target, const Settings& settings = {});
CheckpointInfo delete_checkpoint(const Target& target, const Settings& settings = {});

}  // namespace swapline::inspect
