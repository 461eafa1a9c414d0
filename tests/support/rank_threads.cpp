#include "tests/support/rank_threads.hpp"

#include <atomic>
#include <barrier>
#include <future>

namespace swapline::testing {

void run_as_ranks(unsigned count, const std::function<void(const Ranks&)>& body) {
  std::vector<std::string> messages(count);
  std::barrier meeting(count);
  std::atomic<bool> has_left = false;
  const auto run = [&](unsigned rank) {
    const auto all_gather = [&, rank](const std::string& own) {
      if (has_left) throw PeerGone();
      messages[rank] = own;
      meeting.arrive_and_wait();
      if (has_left) throw PeerGone();
      std::vector<std::string> all = messages;
      meeting.arrive_and_wait();
      return all;
    };
    const std::shared_ptr<void> leave(nullptr, [&](void*) {
      has_left = true;
      meeting.arrive_and_drop();
    });
    try {
      body({rank, count, all_gather});
    } catch (const PeerGone&) {
      return;
    }
  };
  std::vector<std::future<void>> ranks;
  for (unsigned rank = 0; rank < count; ++rank)
    ranks.push_back(std::async(std::launch::async, run, rank));
  for (std::future<void>& rank : ranks) rank.get();
}

}  // namespace swapline::testing
