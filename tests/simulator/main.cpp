#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>

#include "aio/alignment.hpp"
#include "tests/simulator/schedules.hpp"

namespace {

using namespace swapline;
using namespace swapline::simulator;

constexpr unsigned seconds_until_hung = 120;
constexpr const char* usage = "usage: swapline_simulator faults|ranks|kills COUNT [FIRST_SEED]\n";

std::array<char, 64> hang_report;

void report_hang(int /*signal*/) {
  [[maybe_unused]] const auto ignored =
      ::write(STDERR_FILENO, hang_report.data(), std::strlen(hang_report.data()));
  ::_exit(1);
}

int simulate(const std::string& kind, std::uint64_t count, std::uint64_t first) {
  const auto run =
      std::map<std::string, void (*)(std::uint64_t, Tally&)>{{"faults", run_fault_schedule},
                                                             {"ranks", run_rank_schedule},
                                                             {"kills", run_kill_schedule}}
          .at(kind);
  std::signal(SIGALRM, report_hang);
  Tally tally;
  const std::uint64_t end =
      first + (kind == "kills" ? divide_up(count, kills_per_schedule) : count);
  for (std::uint64_t seed = first; seed < end; ++seed) {
    *fmt::format_to(hang_report.data(), "seed {} hangs\n", seed) = '\0';
    ::alarm(seconds_until_hung);
    try {
      run(seed, tally);
    } catch (const std::exception& error) {
      fmt::print(stderr, "seed {} fails: {}\n", seed, error.what());
      return 1;
    }
  }
  for (const auto& [name, number] : tally) fmt::print("{:>10} {}\n", number, name);
  fmt::print("Seeds {} to {} kept every promise.\n", first, end - 1);
  return 0;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3 || argc > 4) throw std::invalid_argument(usage);
  return simulate(argv[1], std::stoull(argv[2]), argc == 4 ? std::stoull(argv[3]) : 1);
} catch (const std::exception&) {
  std::fputs(usage, stderr);
  return 2;
}
