#include "tools/cli/workload.hpp"

#include <sys/sysinfo.h>

#include <charconv>
#include <cstdlib>
#include <future>
#include <vector>

#include "aio/alignment.hpp"
#include "aio/async/workers.hpp"
#include "aio/device/runtime.hpp"
#include "aio/fail.hpp"
#include "swapline/units.hpp"

namespace swapline::cli {

Place parse_place(const std::string& text) {
  if (text == "host" || text == "cpu") return Place::host();
  constexpr std::string_view prefix = "cuda:";
  int gpu = text == "cuda" ? 0 : -1;
  if (text.starts_with(prefix))
    std::from_chars(text.data() + prefix.size(), text.data() + text.size(), gpu);
  if (gpu < 0 || (text != "cuda" && text != Place::cuda(gpu).name())) {
    fail(ErrorCode::invalid_argument, "{} is not a device; write host, cuda or cuda:N",
         in_quotes(text));
  }
  if (const int count = aio::cuda_runtime()->count(); gpu >= count) {
    fail(ErrorCode::invalid_argument, "there is no {}; this process sees {} GPUs", text, count);
  }
  return Place::cuda(gpu);
}

Buffer::Buffer(Place place, std::size_t size) : place_(place) {
  struct sysinfo machine{};
  ::sysinfo(&machine);
  if (!place.on_host()) {
    memory_ = aio::cuda_runtime()->allocate(place.gpu, size);
  } else if (size < machine.totalram * machine.mem_unit) {
    memory_.reset(static_cast<std::byte*>(std::aligned_alloc(block_bytes, round_up(size))),
                  std::free);
  }
  if (!memory_)
    fail(ErrorCode::invalid_argument, "the benchmark's own {} do not fit in memory",
         format_size(size));
}

void Buffer::visit(std::size_t offset, std::size_t size, bool writes, const Visit& visit) const {
  constexpr std::size_t part_size = 4_MiB;
  const std::size_t parts = divide_up(size, part_size);
  const std::size_t lanes = std::min<std::size_t>(parts, aio::default_thread_count());
  const auto run_lane = [&](std::size_t lane) {
    std::vector<std::byte> mirror(place_.on_host() ? 0 : std::min(part_size, size));
    for (std::size_t at = lane * part_size; at < size; at += lanes * part_size) {
      std::byte* const own = data() + offset + at;
      const std::span part(place_.on_host() ? own : mirror.data(), std::min(part_size, size - at));
      if (!place_.on_host() && !writes)
        aio::cuda_runtime()->copy_now(place_.gpu, part.data(), own, part.size());
      visit(at, part);
      if (!place_.on_host() && writes)
        aio::cuda_runtime()->copy_now(place_.gpu, own, part.data(), part.size());
    }
  };
  std::vector<std::future<void>> others;
  for (std::size_t lane = 1; lane < lanes; ++lane)
    others.push_back(std::async(std::launch::async, run_lane, lane));
  run_lane(0);
  for (std::future<void>& other : others) other.get();
}

}  // namespace swapline::cli
