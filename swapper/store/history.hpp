#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <optional>

#include "swapper/store/directory.hpp"
#include "swapper/store/space.hpp"

namespace swapline::store {

/// The manifests on disk, and the extents that they keep alive. One thread at a time calls it.
///
/// Invariants:
/// - A checkpoint appears only after its data is synced, and counts only once its name is synced.
/// - A manifest's extents are let go only after its file is gone (for a checkpoint: durably gone),
///   and its file goes only while no reader holds a lock on it.
/// - A damaged manifest keeps no extents, and harms no other checkpoint.
/// - After a failed sync nothing more is published or retired.
class History {
 public:
  /// Reads every manifest, and starts `space` around them. Changes no file if that fails.
  History(aio::Engine& engine, Drives& drives, Space& space, bool durable, Retention keep);
  History(const History&) = delete;
  History& operator=(const History&) = delete;
  ~History();

  /// The state to go on from, once. Throws if the newest checkpoint is damaged.
  Manifest take_newest();

  /// Shows the current state to readers, without syncing.
  void publish(Manifest manifest);

  /// Throws unless a checkpoint with these options can be taken.
  void validate(const CheckpointOptions& options) const;
  /// Waits for the checkpoint before, then makes this one durable in the background.
  Transfer checkpoint(
      Manifest manifest, const CheckpointOptions& options,
      std::shared_ptr<aio::Operation> operation = std::make_shared<aio::Operation>());

  /// For ranks, whose old checkpoints stay until all of them have a newer one.
  void retire_only_on_request() { retires_itself_ = false; }
  void retire_before(std::uint64_t checkpoint);
  std::uint64_t next_number() const { return next_number_; }

  std::vector<CheckpointInfo> checkpoints();
  Manifest load(const CheckpointId& id);
  /// Also reads and checks all of its data, for a caller that will give up other state for it.
  Manifest load_whole(const CheckpointId& id);
  /// Removing the newest checkpoint leaves the one before to resume from. This throws if `id` is
  /// the newest, and that one is damaged.
  void require_whole_fallback(const CheckpointId& id);
  void remove(const CheckpointId& id);
  void remove_after(std::uint64_t number);

  /// Waits for the checkpoint in flight, and throws a failure that is lasting or unseen.
  void settle();
  /// The same without the wait. Any thread may call this.
  void rethrow_failure();

  bool is_durable() const { return durable_; }
  std::uint64_t lifetime_bytes_written() const;

 private:
  struct Entry {
    ManifestFile file;
    CheckpointInfo info;
    std::vector<ExtentRef> extents{};
    bool doomed = false;
    std::exception_ptr damage{};  // Found on opening.

    bool names(const Location* extent) const;
    void give_up(const Error& error);
  };

  void load_all();
  void read_entries();
  std::vector<const Location*> disjoint_extents();
  void give_up_older(const Location* one, const Location* other);
  Entry& find(const CheckpointId& id);
  Entry stamp(Manifest& manifest, ManifestKind kind);
  aio::Task make_durable(Entry entry, std::string bytes);
  void publish_durably(const ManifestFile& file, std::string_view bytes);
  void apply_retention(std::uint64_t newest);
  /// A step leaves checkpoints to the thread that doomed them, since removing one takes a sync.
  void retire_doomed(bool checkpoints_too = true);
  void insert(std::list<Entry>& entries);
  void remember_failure();

  aio::Engine& engine_;
  Drives& drives_;
  Space& space_;
  bool durable_;
  Retention keep_;
  bool retires_itself_ = true;
  std::uint64_t next_number_ = 0;
  std::uint64_t written_before_ = 0;
  std::optional<Manifest> newest_;
  std::exception_ptr newest_damage_;

  std::mutex mutex_;          // Guards these two against the background thread.
  std::list<Entry> entries_;  // Oldest first, which retention relies on.
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;  // Once set, `failure_` no longer changes.

  aio::Workers background_;
  aio::Operations operations_;
};

}  // namespace swapline::store
