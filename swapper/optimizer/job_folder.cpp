#include "swapper/optimizer/job_folder.hpp"

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/store/directory.hpp"

namespace swapline::optimizer {
namespace {

constexpr const char* ranks_section = "ranks";

Paths subdirectories(Paths job, unsigned rank) {
  for (std::filesystem::path& path : job) path /= rank_directory(rank);
  return job;
}

std::pair<CheckpointKey, std::uint64_t> key_and_owner(const store::Manifest& manifest) {
  const auto section = manifest.sections.find(ranks_section);
  if (section == manifest.sections.end()) return {{0, manifest.info.number, 1}, 0};
  store::Decoder in(section->second.bytes, manifest.file);
  const auto key = in.fixed<CheckpointKey>();
  in.require(key.rank_count <= std::numeric_limits<unsigned>::max(), "it has too many ranks");
  return {key, in.number_below(key.rank_count)};
}

}  // namespace

unsigned rank_count_of(const store::Manifest& manifest) {
  return key_and_owner(manifest).first.rank_count;
}

unsigned owner_of(const store::Manifest& manifest) { return key_and_owner(manifest).second; }

CheckpointKey key_of(const store::Manifest& manifest, unsigned rank) {
  const auto [key, owner] = key_and_owner(manifest);
  if (owner == rank) return key;
  throw file_error(ErrorCode::layout_mismatch, manifest.file,
                   fmt::format("belongs to rank {}, not to rank {}", owner, rank));
}

void add_key(store::Manifest& manifest, const CheckpointKey& key, unsigned rank) {
  store::Encoder out;
  out.fixed(key);
  out.number(rank);
  manifest.sections[ranks_section].bytes = std::move(out.bytes);
}

bool holds_store(const Paths& paths) {
  return std::ranges::any_of(
      paths, [](const auto& path) { return store::file_exists(path / store::data_name); });
}

std::string rank_directory(unsigned rank) { return fmt::format("rank-{}", rank); }

Paths paths_of_rank(const Paths& job, unsigned rank) {
  Paths own = subdirectories(job, rank);
  return rank == 0 && !holds_store(own) && holds_store(job) ? job : own;
}

bool has_ranks(const Paths& job) {
  return holds_store(subdirectories(job, 0)) || holds_store(subdirectories(job, 1));
}

}  // namespace swapline::optimizer
