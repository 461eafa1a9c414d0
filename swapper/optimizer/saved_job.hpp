#pragma once

#include <deque>
#include <unordered_map>

#include "swapper/optimizer/saved_store.hpp"

namespace swapline::optimizer {

enum class Scope {
  store,     // One store, with the IDs and slices that it has.
  wholes,    // All ranks, with slices joined under their `whole_names`.
  fitting,   // The first if there is one rank, and otherwise the second.
  portable,  // The second, unless this is one store that has only slices of some parameters.
};

/// The stores of a job at one moment, read-only.
class SavedJob {
 public:
  /// `choice` concerns rank 0. If it is empty, this is a running job's latest step, if all ranks
  /// are at the same one, and otherwise the newest checkpoint that all of them have.
  SavedJob(aio::Engine& engine, const Paths& job, const ManifestChoice& choice, Scope scope);

  bool contains(const std::string& id) const;
  SwapInfo info(const std::string& id) const;
  void for_each(const std::function<void(const SwapInfo&)>& visit) const;
  std::vector<SwapInfo> list() const;
  StoreSummary summary() const;
  /// Whether `test` holds for any tile of this ID.
  bool any_tile(const std::string& id,
                const std::function<bool(const SavedStore&, const Tile&)>& test) const;
  void read(std::span<const FieldRead> items);

  std::deque<SavedStore> ranks;

 private:
  struct Holder {
    std::size_t rank;
    std::string id;
    std::uint64_t first;
    std::uint64_t count;
  };

  struct Whole {
    SwapInfo info;
    std::vector<Holder> holders{};  // By their first element.
  };

  void open_ranks(aio::Engine& engine, const Paths& job, const ManifestChoice& choice);
  bool open_running(aio::Engine& engine, const Paths& job);
  void open_newest(aio::Engine& engine, const Paths& job);
  void join_slices();
  void add_holder(const std::string& name, SwapInfo info, std::size_t rank);
  const Whole& find(const std::string& id) const;

  bool joined_ = false;
  std::vector<Whole> wholes_;
  std::unordered_map<std::string, std::size_t> index_;
};

/// `given` made absolute, or the scratch store below them if that is all there is. Throws if there
/// are several, or if this is a job's folder without rank 0.
Paths find_job(const Paths& given);

}  // namespace swapline::optimizer
