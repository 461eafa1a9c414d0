#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "tests/simulator/application.hpp"
#include "tests/simulator/schedules.hpp"

namespace swapline::simulator {
namespace {

/// Memory in which a child leaves its ledger. One of two copies is whole whenever it dies.
class Testament {
 public:
  static std::shared_ptr<Testament> map() {
    void* memory = ::mmap(nullptr, sizeof(Testament), PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    return {new (memory) Testament, [](Testament* self) { ::munmap(self, sizeof(Testament)); }};
  }

  void write(const std::string& bytes) {
    auto& copy = copies_.at(1 - whole_);
    check(bytes.size() <= copy.size(), "the ledger has outgrown its testament");
    bytes.copy(copy.data(), bytes.size());
    whole_ = 1 - whole_;
  }

  std::string_view read() const { return {copies_.at(whole_).data(), copies_[0].size()}; }

 private:
  std::atomic<unsigned> whole_ = 0;
  std::array<std::array<char, 256_KiB>, 2> copies_;
};

[[noreturn]] void work_until_killed(Application& application, const IoOptions& io, Dice dice) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    while (true) {
      application.open(io, dice);
      while (!dice.one_in(20)) application.act(dice);
      application.close(dice);
      application.abandon();
    }
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    ::_exit(1);
  }
}

const std::vector<std::string>& allowed_backends() {
  static const auto allowed = [] {
    std::vector<std::string> names = {"io_uring", "libaio", "threads"};
    std::erase_if(names, std::not_fn(testing::has_backend));
    return names;
  }();
  return allowed;
}

}  // namespace

void run_kill_schedule(std::uint64_t seed, Tally& tally) {
  const testing::TempDir root;
  const std::shared_ptr<Testament> testament = Testament::map();
  Dice dice(seed);
  Application application(root.path(), dice.seed(), tally);
  application.on_error = [](const Error& error) { throw Violation(error.what()); };
  application.on_damage = [](const CheckpointInfo& info) { throw Violation(info.damage); };
  application.on_ledger_change = [&] { testament->write(application.ledger.encode()); };
  application.on_ledger_change();

  for (std::uint64_t round = 1; round <= kills_per_schedule; ++round) {
    const IoOptions io{.backend = allowed_backends()[dice.below(allowed_backends().size())]};
    const Dice childs_dice(dice.seed());
    const pid_t child = ::fork();
    check(child >= 0, "cannot fork");
    if (child == 0) work_until_killed(application, io, childs_dice);
    std::this_thread::sleep_for(
        std::chrono::microseconds(dice.below(dice.pick({20'000, 150'000}))));
    ::kill(child, SIGKILL);
    int status = 0;
    ::waitpid(child, &status, 0);
    check(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "the child failed by itself");
    ++tally["kills on " + io.backend];

    application.ledger.decode(testament->read());
    const auto& entries = application.ledger.entries();
    if (!std::ranges::all_of(entries, &Ledger::Entry::required))
      ++tally["kills within a checkpoint, a rollback or a deletion"];
    // Sometimes the next child is the first to see what this one has left.
    if (round < kills_per_schedule && dice.one_in(4)) continue;
    application.open({}, dice);
    application.compare();
    while (round == kills_per_schedule && application.previous_checkpoint() != 0) {
      application.roll_back(application.previous_checkpoint());
      application.compare();
    }
    application.abandon();
  }
}

}  // namespace swapline::simulator
