#pragma once

#include <deque>
#include <unordered_map>

#include "swapper/optimizer/saved_store.hpp"

namespace swapline::optimizer {

enum class Scope {
  store,    // One store, with the IDs and slices that it has.
  wholes,   // All ranks, with slices joined under their `whole_names`.
  fitting,  // The first if there is one rank, and otherwise the second.
};

/// The stores of a job at one checkpoint, read-only.
class SavedJob {
 public:
  /// `choice` concerns rank 0. If it is empty, this is the newest checkpoint that all ranks have.
  SavedJob(aio::Engine& engine, const Paths& job, const ManifestChoice& choice, Scope scope);

  bool contains(const std::string& id) const;
  SwapInfo info(const std::string& id) const;
  std::vector<SwapInfo> list() const;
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
  void open_newest(aio::Engine& engine, const Paths& job);
  void join_slices();
  void add_holder(const std::string& name, SwapInfo info, std::size_t rank);
  const Whole& find(const std::string& id) const;

  bool joined_ = false;
  std::vector<Whole> wholes_;
  std::unordered_map<std::string, std::size_t> index_;
};

}  // namespace swapline::optimizer
