#include "swapper/store/catalog.hpp"

#include "aio/fail.hpp"

namespace swapline::store {
namespace {

[[noreturn]] void fail_unknown(const std::string& id) {
  fail_id(ErrorCode::unknown_id, id, "the store has no tensor with this ID");
}

}  // namespace

void Catalog::reset(const std::vector<std::shared_ptr<const TensorRecord>>& tensors) {
  const std::lock_guard lock(mutex_);
  slots_.clear();
  slots_.reserve(tensors.size());
  for (const auto& record : tensors) slots_.insert_or_assign(record->id, Slot{{record}, record});
}

Version Catalog::find(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto slot = slots_.find(id);
  if (slot == slots_.end() || !slot->second.current.record) fail_unknown(id);
  return slot->second.current;
}

bool Catalog::contains(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto slot = slots_.find(id);
  return slot != slots_.end() && slot->second.current.record;
}

void Catalog::erase(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (slots_.erase(id) == 0) fail_unknown(id);
  ++revision_;
}

std::uint64_t Catalog::begin_writes(const Records& records,
                                    const std::shared_ptr<aio::Operation>& writer) {
  const std::lock_guard lock(mutex_);
  const std::uint64_t ticket = ++revision_;
  if (records.size() > slots_.size()) slots_.reserve(2 * records.size());
  for (const auto& record : records) {
    const auto [slot, is_new] = slots_.try_emplace(record->id);
    if (is_new) slot->second.written_ticket = ticket;
    slot->second.current = {record, writer};
  }
  return ticket;
}

void Catalog::end_writes(const Records& records, std::uint64_t ticket, bool succeeded) {
  const std::lock_guard lock(mutex_);
  for (const auto& record : records) {
    const auto found = slots_.find(record->id);
    if (found == slots_.end() || ticket < found->second.written_ticket) continue;
    Slot& slot = found->second;
    if (succeeded) {
      slot.written = record;
      slot.written_ticket = ticket;
    }
    // An earlier write may also end after a later one has failed, and then it is the value.
    if (slot.current.record == record || !slot.current.writer) slot.current = {slot.written};
  }
}

std::vector<std::shared_ptr<const TensorRecord>> Catalog::written() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<const TensorRecord>> records;
  records.reserve(slots_.size());
  for (const auto& [id, slot] : slots_) {
    if (slot.written) records.push_back(slot.written);
  }
  return records;
}

std::vector<std::string> Catalog::ids() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> ids;
  ids.reserve(slots_.size());
  for (const auto& [id, slot] : slots_) {
    if (slot.current.record) ids.push_back(id);
  }
  return ids;
}

std::uint64_t Catalog::revision() const {
  const std::lock_guard lock(mutex_);
  return revision_;
}

}  // namespace swapline::store
