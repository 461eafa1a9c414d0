#include "swapper/optimizer/agreement.hpp"

#include <algorithm>
#include <random>

#include "aio/fail.hpp"
#include "swapper/store/encoding.hpp"

namespace swapline::optimizer {
namespace {

constexpr const char* section_name = "ranks";

struct Key {
  std::uint64_t nonce = 0;
  std::uint64_t serial = 0;  // 0 for the empty checkpoint that begins a job.
  std::uint64_t rank_count = 0;

  bool operator==(const Key&) const = default;
};

std::filesystem::path rank_path(const std::filesystem::path& path, unsigned rank) {
  return path / fmt::format("rank-{}", rank);
}

Key key_of(const store::Manifest& manifest, unsigned rank) {
  const auto section = manifest.sections.find(section_name);
  store::Decoder in(section != manifest.sections.end() ? section->second.bytes : std::string_view(),
                    manifest.file);
  const auto key = in.fixed<Key>();
  if (const std::uint64_t owner = in.number(); owner != rank) {
    throw file_error(ErrorCode::layout_mismatch, manifest.file,
                     fmt::format("belongs to rank {}, not to rank {}", owner, rank));
  }
  return key;
}

std::vector<Key> keys_in(std::string_view message) {
  store::Decoder in(message, "a message from another rank");
  std::vector<Key> keys(in.count(sizeof(Key)));
  for (Key& key : keys) key = in.fixed<Key>();
  return keys;
}

}  // namespace

std::vector<std::filesystem::path> own_paths(const SwapperOptions& options) {
  const std::optional<Ranks>& ranks = options.ranks;
  if (ranks && (ranks->rank >= ranks->count || !ranks->all_gather)) {
    fail(ErrorCode::invalid_argument, "ranks needs a rank below its count, and all_gather");
  }
  std::vector<std::filesystem::path> paths = store::checked_paths(options.paths);
  for (std::filesystem::path& path : paths) {
    if (!options.durable) continue;
    if (store::file_exists((ranks ? path : rank_path(path, 0)) / store::data_name)) {
      throw file_error(ErrorCode::layout_mismatch, path,
                       ranks
                           ? "holds a job of one process, which cannot continue on several ranks"
                           : "holds a job of several ranks, which cannot continue in one process");
    }
    if (ranks) path = rank_path(path, ranks->rank);
  }
  return paths;
}

Agreement::Agreement(Ranks ranks, store::TensorStore& store)
    : ranks_(std::move(ranks)), history_(store.volume.history) {
  history_.retire_only_on_request();
  std::random_device entropy;
  store::Encoder proposal;
  proposal.fixed(std::uniform_int_distribution<std::uint64_t>()(entropy));
  nonce_ = store::Decoder(exchange(proposal.bytes).front(), "a message from rank 0")
               .fixed<std::uint64_t>();

  if (const auto number = newest_common_checkpoint()) {
    store::Manifest manifest = history_.load(*number);
    history_.remove_after(*number);
    store.reset(std::move(manifest));
  } else {
    checkpoint({}, {}).wait();
  }
}

std::vector<std::string> Agreement::exchange(const std::string& own) const {
  std::vector<std::string> all = ranks_.all_gather(own);
  if (all.size() != ranks_.count) {
    fail(ErrorCode::invalid_argument, "all_gather returned {} messages for {} ranks", all.size(),
         ranks_.count);
  }
  return all;
}

std::optional<std::uint64_t> Agreement::newest_common_checkpoint() {
  std::vector<CheckpointInfo> own = history_.checkpoints();
  std::erase_if(own, [](const CheckpointInfo& info) { return !info.damage.empty(); });
  store::Encoder message;
  message.number(own.size());
  for (const CheckpointInfo& info : own)
    message.fixed(key_of(history_.load(info.number), ranks_.rank));

  std::vector<std::vector<Key>> all;
  bool has_progress = false;
  for (const std::string& received : exchange(message.bytes)) {
    for (const Key& key : all.emplace_back(keys_in(received))) {
      has_progress |= key.serial > 0;
      if (key.serial == 0 || key.rank_count == ranks_.count) continue;
      fail(ErrorCode::layout_mismatch, "the checkpoint was saved on {} ranks, and this job has {}",
           key.rank_count, ranks_.count);
    }
  }
  for (std::size_t index = own.size(); index-- > 0;) {
    const auto has_it = [&](const std::vector<Key>& keys) {
      return std::ranges::count(keys, all[ranks_.rank][index]) > 0;
    };
    if (std::ranges::all_of(all, has_it)) return own[index].number;
  }
  if (!has_progress) return std::nullopt;
  const auto poorest = std::ranges::min_element(all, {}, &std::vector<Key>::size) - all.begin();
  fail(ErrorCode::missing_file,
       "the ranks have no checkpoint in common: the store of rank {} is missing, or is another "
       "job's",
       poorest);
}

void Agreement::confirm_previous() {
  // Numbers only grow, so the previous checkpoint is durable if the list reaches it.
  const std::vector<CheckpointInfo> durable = history_.checkpoints();
  const bool made_it =
      previous_number_ && !durable.empty() && durable.back().number == *previous_number_;
  const std::vector<std::string> reports = exchange(made_it ? "durable" : "");
  ++serial_;
  if (std::ranges::none_of(reports, &std::string::empty)) history_.retire_before(*previous_number_);
  previous_number_.reset();
}

Transfer Agreement::checkpoint(store::Manifest manifest, const CheckpointOptions& options) {
  store::Encoder out;
  out.fixed(Key{nonce_, serial_, ranks_.count});
  out.number(ranks_.rank);
  manifest.sections[section_name].bytes = std::move(out.bytes);
  previous_number_ = history_.next_number();
  return history_.checkpoint(std::move(manifest), options);
}

}  // namespace swapline::optimizer
