#include "tests/simulator/faulty_disk.hpp"

#include <fmt/core.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "swapper/store/directory.hpp"

namespace swapline::simulator {

Hazards Hazards::invent(Dice& dice, bool with_lies) {
  Hazards hazards{.hiccups = dice.pick<unsigned>({0, 3, 10}),
                  .failed_requests = dice.pick<unsigned>({0, 0, 0, 40, 300}),
                  .failed_calls = dice.pick<unsigned>({0, 0, 0, 15, 80}),
                  .full_disk = dice.pick<unsigned>({0, 0, 0, 0, 2, 1}),
                  .lies = with_lies ? dice.pick({0U, 60U, 400U}) : 0,
                  .fuse_counts_requests = dice.one_in(3)};
  const std::uint64_t reach = dice.pick({15, 60, 150}) * (hazards.fuse_counts_requests ? 3 : 1);
  if (!dice.one_in(3)) hazards.fuse = dice.between(1, reach);
  if (dice.one_in(4)) hazards.route = dice.pick({aio::Route::workers, aio::Route::threads});
  return hazards;
}

/// A request takes effect when it completes, so that a sync or a death can overtake it.
class FaultyDisk::Backend final : public aio::Backend {
 public:
  Backend(FaultyDisk& disk, int doorbell) : disk_(disk), doorbell_(doorbell) {}

  void submit(std::span<aio::Request* const> requests) override {
    in_flight_.append_range(requests);
  }

  void reap(std::vector<aio::Request*>& finished) override {
    const std::lock_guard lock(disk_.mutex_);
    Dice& dice = disk_.dice_;
    while (!in_flight_.empty() && !dice.one_in(disk_.hazards_.hiccups)) {
      const auto next = in_flight_.begin() + dice.below(in_flight_.size());
      if (next != in_flight_.begin()) ++disk_.tally_["reordered completions"];
      (*next)->result = disk_.perform(**next);
      finished.push_back(*next);
      in_flight_.erase(next);
    }
    if (!in_flight_.empty()) eventfd_write(doorbell_, 1);
  }

  aio::Route route_for(const aio::File& /*file*/) const override { return disk_.hazards_.route; }

  void perform(aio::Request& request) override {
    const std::lock_guard lock(disk_.mutex_);
    request.result = disk_.perform(request);
  }

  int sync(const aio::File& file) override { return disk_.sync(file.path()); }

  int truncate(const aio::File& file, std::uint64_t size) override {
    return disk_.call("truncation", [&] {
      disk_.medium.resize(file.path(), size);
      return 0;
    });
  }

  int reserve(const aio::File& file, std::uint64_t offset, std::uint64_t size) override {
    const auto grow = [&] {
      disk_.medium.resize(file.path(), std::max(file.size(), offset + size));
      return 0;
    };
    return disk_.call("growth", grow, true);
  }

  int rename(const fs::path& from, const fs::path& to) override {
    return disk_.call("rename", [&] {
      disk_.medium.rename(from, to);
      return 0;
    });
  }

  int remove(const fs::path& path) override {
    return disk_.call("removal", [&] { return disk_.medium.remove(path); });
  }

 private:
  FaultyDisk& disk_;
  int doorbell_;
  std::vector<aio::Request*> in_flight_;
};

std::shared_ptr<const aio::Seams> FaultyDisk::seams() {
  const auto wrap = [this](std::unique_ptr<aio::Backend>, const aio::BackendSetup& setup) {
    return std::make_unique<Backend>(*this, setup.doorbell);
  };
  return std::make_shared<aio::Seams>(aio::Seams{wrap});
}

void FaultyDisk::arm(const Hazards& hazards) {
  hazards_ = hazards;
  dead_ = has_failed_ = false;
  has_lied_ = medium.has_damage();
}

void FaultyDisk::kill() {
  const std::lock_guard lock(mutex_);
  dead_ = has_failed_ = true;
}

void FaultyDisk::cut_power() {
  medium.cut_power(dice_);
  ++tally_["power cuts"];
}

bool FaultyDisk::explains(ErrorCode code) {
  const std::lock_guard lock(mutex_);
  if (code == ErrorCode::io || code == ErrorCode::no_space) return has_failed_;
  return (code == ErrorCode::corrupt || code == ErrorCode::newer_format) && has_lied_;
}

bool FaultyDisk::is_damaged(const fs::path& path) {
  const std::lock_guard lock(mutex_);
  return medium.is_damaged(path);
}

bool FaultyDisk::dies_now(bool is_request) {
  if (hazards_.fuse == 0 || (is_request && !hazards_.fuse_counts_requests)) return false;
  if (--hazards_.fuse > 0) return false;
  ++tally_["deaths within an operation"];
  return dead_ = has_failed_ = true;
}

int FaultyDisk::report(int error, std::string_view verb) {
  if (!dead_) ++tally_[fmt::format("{} from a {}", error == EIO ? "EIO" : "ENOSPC", verb)];
  has_failed_ = true;
  return error;
}

std::int64_t FaultyDisk::perform(const aio::Request& request) {
  if (dead_) return -EIO;
  const fs::path& path = request.file->path();
  const bool writing = request.direction == Direction::write;
  std::span memory(request.data, request.size);
  if (dies_now(true) || dice_.one_in(hazards_.failed_requests)) {
    if (!writing) return -report(EIO, "read");
    medium.tear(path, request.offset, memory, dice_);
    return -report(dice_.pick({EIO, ENOSPC}), "write");
  }
  if (dice_.one_in(hazards_.lies)) return lie(request);
  if (dice_.one_in(hazards_.hiccups)) {
    ++tally_["short or interrupted completions"];
    if (dice_.one_in(3)) return -dice_.pick({EINTR, EAGAIN});
    memory = memory.first(dice_.between(1, memory.size()));
  }
  ++tally_[writing ? "writes" : "reads"];
  if (!writing) return medium.read(path, request.offset, memory);
  medium.write(path, request.offset, memory);
  return std::ssize(memory);
}

std::int64_t FaultyDisk::lie(const aio::Request& request) {
  const fs::path& path = request.file->path();
  const std::span memory(request.data, request.size);
  const std::uint64_t slack = std::max(request.file->size(), request.size) - request.size;
  const std::uint64_t elsewhere = round_down(dice_.below(slack + 1));
  has_lied_ = true;
  if (request.direction == Direction::read) {
    ++tally_["wrong reads"];
    // A store that finds a manifest unreadable cannot know which blocks to spare for it.
    if (path.filename() != store::data_name) medium.mark_damaged(path, 0, 1);
    const std::int64_t moved = medium.read(path, dice_.pick({request.offset, elsewhere}), memory);
    memory[dice_.below(memory.size())] ^= std::byte{1} << dice_.below(8);
    return moved;
  }
  const std::string_view kind = dice_.pick({"torn writes", "lost writes", "misdirected writes"});
  ++tally_[std::string(kind)];
  if (kind == "torn writes") medium.tear(path, request.offset, memory, dice_);
  if (kind == "misdirected writes") {
    medium.write(path, elsewhere, memory);
    medium.mark_damaged(path, elsewhere, memory.size());
  }
  medium.mark_damaged(path, request.offset, memory.size());
  return std::ssize(memory);
}

int FaultyDisk::sync(const fs::path& path) {
  std::unique_lock lock(mutex_);
  const std::uint64_t begun = medium.now();
  const std::chrono::microseconds delay(dice_.one_in(hazards_.hiccups) ? dice_.below(1000) : 0);
  lock.unlock();
  std::this_thread::sleep_for(delay);  // Lets steps overtake a checkpoint.
  const int error = call("sync", [&] {
    medium.sync(path, begun);
    return 0;
  });
  lock.lock();
  if (error != 0 && !dead_) medium.forget_some_writes(path, dice_);
  return error;
}

int FaultyDisk::call(std::string_view verb, const std::function<int()>& effect, bool grows) {
  const std::lock_guard lock(mutex_);
  if (dead_) return EIO;
  if (grows && dice_.one_in(hazards_.full_disk)) return report(ENOSPC, verb);
  if (!dies_now(false) && !dice_.one_in(hazards_.failed_calls)) return effect();
  if (verb != "removal" && dice_.one_in(3)) return report(ENOSPC, verb);
  if (dice_.one_in(2)) effect();  // EIO does not say whether it happened.
  return report(EIO, verb);
}

}  // namespace swapline::simulator
