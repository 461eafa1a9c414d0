#include "swapline/collectives.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>

#include "zero3/messages.hpp"

namespace swapline::zero3 {
namespace {

class SingleRank final : public Collectives {
 public:
  unsigned rank() const override { return 0; }
  unsigned count() const override { return 1; }
  Place place() const override { return Place::host(); }
  void all_gather(const TensorView& /*parts*/) override {}
  void reduce_scatter(const TensorView& /*parts*/) override {}
  std::vector<std::string> exchange(const std::string& own) override { return {own}; }
};

}  // namespace

double Collectives::sum(double own) {
  combine(*this, std::span(&own, 1), std::plus());
  return own;
}

std::shared_ptr<Collectives> single_rank() { return std::make_shared<SingleRank>(); }

unsigned local_rank(Collectives& ranks) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), HOST_NAME_MAX);
  const std::vector<std::string> hosts = ranks.exchange(host.data());
  return std::count(hosts.begin(), hosts.begin() + ranks.rank(), hosts[ranks.rank()]);
}

}  // namespace swapline::zero3
