#include "swapper/rules/vector_target.hpp"

#include <atomic>

namespace swapline::rules {
namespace {

std::atomic<VectorTarget>& chosen() {
  static std::atomic<VectorTarget> target = supported_targets().back();
  return target;
}

}  // namespace

std::vector<VectorTarget> supported_targets() {
  std::vector<VectorTarget> targets = {VectorTarget::baseline};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) targets.push_back(VectorTarget::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    targets.push_back(VectorTarget::avx512);
  }
#endif
  return targets;
}

std::string_view name_of(VectorTarget target) {
  static constexpr std::array<std::string_view, 3> names = {"baseline", "AVX2", "AVX-512"};
  return names.at(static_cast<std::size_t>(target));
}

VectorTarget current_target() { return chosen().load(std::memory_order_relaxed); }

void choose_target(VectorTarget target) { chosen() = target; }

}  // namespace swapline::rules
