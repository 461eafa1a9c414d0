#pragma once

#include "swapline/inspect.hpp"

namespace swapline::inspect {

inline constexpr std::string_view values_field = "values";

struct Field {
  std::string name;
  DType dtype = DType::f32;
  float scale = 1;
  std::string unread{};    // If not empty, why it cannot be read.
  std::string outdated{};  // If not empty, why what is read may be of an earlier step.

  /// Why its current values cannot be had, if they cannot.
  const std::string& obstacle() const { return unread.empty() ? outdated : unread; }
};

/// Arrays by ID and field, at one moment. One thread at a time may call it.
class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  virtual std::optional<StoreSummary> summary() const { return std::nullopt; }
  virtual std::string_view extra() const { return {}; }  // Rank 0's.
  virtual std::optional<double> loss_scale() const { return std::nullopt; }
  virtual void for_each(const std::function<void(const SwapInfo&)>& visit) const = 0;
  virtual SwapInfo info(const std::string& id) const = 0;
  /// Of a parameter or a tensor, not of a flat partition.
  virtual std::vector<Field> fields(const SwapInfo& info) const = 0;
  virtual void read(std::vector<FieldRead> items) = 0;

  /// Like `for_each`, with each flat partition's members in its place.
  void for_each_array(const IdFilter& wanted,
                      const std::function<void(const SwapInfo&)>& visit) const;
};

enum class View {
  latest,    // The newest state on disk, under the store's own IDs.
  portable,  // The newest checkpoint if there is one, under names that do not depend on ranks.
};

/// It takes `memory` for itself.
std::unique_ptr<Source> open_source(const Target& target, View view, std::uint64_t memory,
                                    const IoOptions& io);

/// Throws unless the budget can be shared out among a call's readers, buffers and writer.
void check_memory(const Settings& settings);

}  // namespace swapline::inspect
