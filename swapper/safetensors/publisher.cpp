#include "swapper/safetensors/publisher.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <random>

#include "aio/fail.hpp"
#include "swapper/safetensors/shards.hpp"
#include "swapper/store/directory.hpp"

namespace swapline::safetensors {

namespace fs = std::filesystem;

Publisher::Publisher(aio::Engine& engine, const fs::path& out) : engine_(engine) {
  if (out.empty()) fail(ErrorCode::invalid_argument, "the path to save to is empty");
  folder_ = fs::absolute(out);
  if (out.native().ends_with(file_suffix)) {
    if (std::error_code absent; fs::is_directory(out, absent))
      throw file_error(ErrorCode::invalid_argument, out, "is a folder, but is named like a file");
    one_file_ = out.filename();
    folder_ = folder_.parent_path();
  }
  drafts_ = folder_ / fmt::format(".{}.draft", file_name(0, 1));
  for (fs::path next = folder_; !store::file_exists(next); next = next.parent_path())
    created_.push_back(next);
  try {
    store::make_directory(engine_, folder_, true);
    claim_drafts();
  } catch (...) {
    tidy_up();
    throw;
  }
}

void Publisher::claim_drafts() {
  store::make_directory(engine_, drafts_, false);
  aio::File lock(drafts_ / store::lock_name, O_RDWR | O_CREAT);
  if (!lock.lock(aio::LockKind::exclusive) || lock.is_deleted())
    throw file_error(ErrorCode::locked, folder_, "is being saved to by another writer");
  lock_.emplace(std::move(lock));
  for (const fs::directory_entry& entry : store::list_directory(drafts_)) {
    if (entry.path().filename() != store::lock_name) store::remove_file(engine_, entry.path());
  }
}

std::string Publisher::file_name(std::size_t shard, std::size_t shard_count) const {
  if (shard_count == 1) return one_file_.value_or(std::string(single_name));
  return fmt::format("model-{:05}-of-{:05}{}", shard + 1, shard_count, file_suffix);
}

void Publisher::publish(const std::vector<std::string>& files, const TextMap& shard_of,
                        std::uint64_t total_size) {
  const bool is_sharded = files.size() > 1;
  if (is_sharded && store::file_exists(folder_ / index_name)) bridge(files, shard_of, total_size);
  for (const std::string& file : files) store::rename_file(engine_, draft(file), folder_ / file);
  store::sync_directory(engine_, folder_);
  if (is_sharded) publish_index(shard_of, total_size);
  if (!is_one_file()) remove_stale(files);
  tidy_up();
}

void Publisher::publish_index(const TextMap& shard_of, std::uint64_t total_size) {
  store::publish_file(engine_, drafts_ / index_name, encode_index(shard_of, total_size), true);
  store::rename_file(engine_, drafts_ / index_name, folder_ / index_name);
  store::sync_directory(engine_, folder_);
}

/// Shards replace their namesakes one at a time. Meanwhile, the index points at second names of the
/// new ones. Where there are no hard links it points at nothing, which readers refuse.
void Publisher::bridge(const std::vector<std::string>& files, TextMap shard_of,
                       std::uint64_t total_size) {
  const auto second_name = [nonce = std::random_device()()](const std::string& file) {
    return fmt::format("model-{:010}-{}", nonce, file.substr(file.find('-') + 1));
  };
  for (const std::string& file : files) {
    std::error_code error;
    fs::create_hard_link(draft(file), folder_ / second_name(file), error);
    if (error && error != std::errc::operation_not_permitted &&
        error != std::errc::operation_not_supported && error != std::errc::function_not_supported) {
      throw system_error(error.value(), "create", folder_ / second_name(file));
    }
  }
  store::sync_directory(engine_, folder_);
  for (auto& [tensor, file] : shard_of) file = second_name(file);
  publish_index(shard_of, total_size);
}

void Publisher::remove_stale(const std::vector<std::string>& files) {
  store::remove_file(engine_, folder_ / (files.size() > 1 ? single_name : index_name));
  store::sync_directory(engine_, folder_);
  for (const fs::directory_entry& entry : store::list_directory(folder_)) {
    const std::string name = entry.path().filename();
    constexpr std::string_view stem = "model-";
    const bool is_like_ours =
        name.starts_with(stem) && is_shard_name(name) &&
        name.find_first_not_of("0123456789-of", stem.size()) == name.size() - file_suffix.size();
    if (is_like_ours && !std::ranges::contains(files, name))
      store::remove_file(engine_, entry.path());
  }
}

void Publisher::tidy_up() {
  std::error_code ignored;
  if (lock_) {
    // The lock goes last, as the next writer may begin once it has.
    for (fs::directory_iterator next(drafts_, ignored); next != end(next);
         next.increment(ignored)) {
      if (next->path().filename() != store::lock_name) ::unlink(next->path().c_str());
    }
    ::unlink(lock_->path().c_str());
    lock_.reset();
    ::rmdir(drafts_.c_str());
  }
  for (const fs::path& folder : std::exchange(created_, {})) ::rmdir(folder.c_str());
}

}  // namespace swapline::safetensors
