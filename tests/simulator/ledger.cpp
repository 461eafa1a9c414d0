#include "tests/simulator/ledger.hpp"

#include <algorithm>
#include <set>

#include "swapper/store/encoding.hpp"

namespace swapline::simulator {

void Ledger::request_checkpoint(const CheckpointOptions& options, const Story& story) {
  entries_.push_back({0, options.name, options.extra, story});
}

void Ledger::request_removal(std::uint64_t first, std::uint64_t last) {
  for (Entry& entry : entries_) entry.required &= entry.number < first || entry.number > last;
}

void Ledger::acknowledge() {
  if (!entries_.empty() && entries_.back().number == 0) {
    entries_.back().required = true;
    release_superseded();
  }
  std::erase_if(entries_, [](const Entry& entry) { return !entry.required; });
}

void Ledger::release_superseded() {
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    std::size_t unnamed = 0;
    std::set<std::string> names;
    for (auto later = entry + 1; later != entries_.end(); ++later) {
      if (later->unreadable) continue;
      later->name.empty() ? void(++unnamed) : void(names.insert(later->name));
    }
    const bool superseded = entry->name.empty()
                                ? unnamed >= keep_.unnamed
                                : names.contains(entry->name) || names.size() >= keep_.named;
    entry->required &= entry->unreadable || !superseded;
  }
}

void Ledger::reconcile(const std::vector<CheckpointInfo>& listed) {
  const auto entry_for = [this](const CheckpointInfo& info) {
    return std::ranges::find(entries_, info.number, &Entry::number);
  };
  const bool has_unseen = !entries_.empty() && entries_.back().number == 0;
  if (has_unseen && !listed.empty() && entry_for(listed.back()) == entries_.end()) {
    entries_.back().number = listed.back().number;
    release_superseded();
  }
  std::vector<Entry> found;
  for (const CheckpointInfo& info : listed) {
    const auto entry = entry_for(info);
    check(entry != entries_.end(), "checkpoint {} should not exist", info.number);
    found.push_back(
        {info.number, entry->name, entry->extra, entry->story, true, !info.damage.empty()});
    entries_.erase(entry);
  }
  check(std::ranges::none_of(entries_, &Entry::required), "an acknowledged checkpoint is gone");
  entries_ = std::move(found);
}

std::string Ledger::encode() const {
  store::Encoder out;
  out.number(entries_.size());
  for (const Entry& entry : entries_) {
    out.number(entry.number);
    out.text(entry.name);
    out.text(entry.extra);
    out.number(entry.story.size());
    for (const std::uint64_t turn : entry.story) out.number(turn);
    out.number(entry.required ? 1 : 0);
  }
  return out.bytes;
}

void Ledger::decode(std::string_view bytes) {
  store::Decoder in(bytes, "the ledger");
  entries_.resize(in.number());
  for (Entry& entry : entries_) {
    entry = {in.number(), std::string(in.text()), std::string(in.text()), Story(in.number())};
    for (std::uint64_t& turn : entry.story) turn = in.number();
    entry.required = in.number() == 1;
  }
}

}  // namespace swapline::simulator
