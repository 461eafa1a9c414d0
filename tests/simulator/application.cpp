#include "tests/simulator/application.hpp"

#include <algorithm>

namespace swapline::simulator {
namespace {

StoreOptions invent_options(const fs::path& root, Dice dice) {
  StoreOptions options{.paths = {root / "first" / "run"},
                       .memory = minimum_memory,
                       .keep = {dice.pick({1U, 1U, 2U, 3U}), dice.pick({1U, 2U, 9U})}};
  if (dice.one_in(3)) options.paths.push_back(root / "second");
  return options;
}

/// Everything that a reader can give, but the one large parameter that is only there to take room.
Bytes read_everything(const StoreReader& reader) {
  Bytes all;
  for (const SwapInfo& listed : reader.list()) {
    const SwapInfo& info = listed.members.empty() ? listed : listed.members.front();
    if (info.id == "ballast") continue;
    for (const std::string& field : reader.fields(info.id)) {
      const DType dtype = field == weights_field ? info.dtype : DType::f32;
      Bytes values(bytes_of(dtype, info.count));
      const FieldRead item{info.id, field, {values.data(), dtype, {info.count}}};
      reader.read({&item, 1});
      all.append_range(values);
    }
  }
  return all;
}

}  // namespace

Application::Application(const fs::path& root, std::uint64_t seed, Tally& tally)
    : options(invent_options(root, Dice(~seed))), ledger(options.keep), tally_(tally) {
  Dice dice(seed);
  workload_ = dice.one_in(3) ? make_tensor_workload() : make_training_workload(dice.seed());
  checkpoint_rarity_ = dice.pick({1, 2, 4});
}

void Application::open(const IoOptions& io, Dice& dice) {
  options.io = io;
  options.io.threads = dice.pick({1, 1, 3});
  options.io.queue_depth = dice.pick({1, 4, 8});
  const std::string extra = workload_->open(options, dice.seed());
  reconcile();
  go_on_from(extra);
}

void Application::go_on_from(const std::string& extra) {
  const Ledger::Entry newest = ledger.entries().empty() ? Ledger::Entry() : ledger.entries().back();
  check(extra == newest.extra, "it went on from {} instead of {}", in_quotes(extra),
        in_quotes(newest.extra));
  story_ = newest.story;
  workload_->rewind(story_);
}

void Application::act(Dice& dice) {
  if (dice.one_in(reader_ ? 5 : 12)) toggle_reader();
  if (dice.one_in(12)) compare();
  if (dice.one_in(10)) {
    await_checkpoint();
    const std::vector<Ledger::Entry>& entries = ledger.entries();
    if (entries.empty()) return;
    const Ledger::Entry& entry = entries[dice.below(entries.size())];
    if (!entry.unreadable && dice.one_in(2)) return roll_back(entry.number);
    const auto is_other = [&](const Ledger::Entry& one) {
      return &one != &entry && !one.unreadable;
    };
    if (std::ranges::any_of(entries, is_other)) delete_checkpoint(entry.number);
    return;
  }
  take_turn(dice);
  if (dice.one_in(checkpoint_rarity_)) checkpoint(dice);
}

void Application::take_turn(Dice& dice) {
  const std::uint64_t seed = dice.seed();
  try {
    workload_->take_turn(seed);
    story_.push_back(seed);
  } catch (const Error& error) {
    if (!workload_->can_go_on()) throw;
    on_error(error);
    ++tally_["errors that the run went on from"];
  }
}

void Application::checkpoint(Dice& dice) {
  await_checkpoint();
  const CheckpointOptions request{dice.pick({"", "", "", "", "best", "epoch", "last"}),
                                  fmt::format("{:x}", dice.seed())};
  ledger.request_checkpoint(request, story_);
  on_ledger_change();
  try {
    in_flight_ = workload_->checkpoint(request);
    if (in_flight_->done() || dice.one_in(3)) await_checkpoint();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::no_space) throw;
    on_error(error);
    reconcile();
  }
}

void Application::await_checkpoint() {
  if (!in_flight_) return;
  std::exchange(in_flight_, std::nullopt)->wait();
  ++tally_["checkpoints acknowledged"];
  acknowledge();
}

void Application::roll_back(std::uint64_t number) {
  ledger.request_removal(number + 1);
  on_ledger_change();
  const std::string extra = workload_->roll_back(number);
  ++tally_["rollbacks"];
  acknowledge();
  go_on_from(extra);
}

void Application::delete_checkpoint(std::uint64_t number) {
  ledger.request_removal(number, number);
  on_ledger_change();
  workload_->delete_checkpoint(number);
  acknowledge();
}

void Application::acknowledge() {
  ledger.acknowledge();
  on_ledger_change();
  reconcile();
}

void Application::reconcile() {
  const std::vector<CheckpointInfo> listed = workload_->checkpoints();
  for (const CheckpointInfo& info : listed) {
    if (!info.damage.empty()) on_damage(info);
  }
  ledger.reconcile(listed);
  on_ledger_change();
}

void Application::toggle_reader() {
  try {
    if (!reader_) {
      const ReaderOptions small{.memory = minimum_memory, .io = {"threads", 1, 1}};
      first_reading_ = read_everything(reader_.emplace(options.paths, small));
      return;
    }
    check(read_everything(*reader_) == first_reading_, "what a reader had pinned has changed");
    ++tally_["readers that saw one moment"];
  } catch (const Error& error) {
    on_error(error);
  }
  reader_.reset();
}

void Application::close(Dice& dice) {
  await_checkpoint();
  if (workload_->commits_on_close()) {
    story_.push_back(dice.seed());
    workload_->take_turn(story_.back());
    ledger.request_checkpoint({}, story_);
    on_ledger_change();
  }
  workload_->close();
  ledger.acknowledge();
  on_ledger_change();
}

void Application::abandon() {
  try {
    await_checkpoint();
  } catch (const Error& error) {
    on_error(error);
  }
  workload_->abandon();
  reader_.reset();
}

void Application::compare() {
  workload_->compare();
  ++tally_["states compared bit for bit"];
}

std::uint64_t Application::previous_checkpoint() const {
  const std::vector<Ledger::Entry>& entries = ledger.entries();
  for (std::size_t index = entries.size(); index-- > 1;) {
    if (!entries[index - 1].unreadable) return entries[index - 1].number;
  }
  return 0;
}

}  // namespace swapline::simulator
