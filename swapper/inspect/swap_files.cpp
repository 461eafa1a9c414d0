#include "swapper/inspect/swap_files.hpp"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "aio/fail.hpp"
#include "swapper/store/directory.hpp"
#include "swapper/store/volume.hpp"

namespace swapline::inspect {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view suffix = ".tensor.swp";
// From nvme_path they are at zero_stage_3/optimizer/rank0/FILE. A wrong path is not searched long.
constexpr int deepest_level = 4;

/// Parameters lie in a folder named after their type. The optimizer's state and gradients are fp32.
DType type_of(const fs::path& file) {
  const fs::path folder = file.parent_path().parent_path().filename();
  if (folder == "bfloat16params") return DType::bf16;
  return folder == "float16params" ? DType::f16 : DType::f32;
}

/// Files are padded with whatever their buffer held. Only a gradient's name says where that begins:
/// ID_gradient_OFFSET_LENGTH.
std::uint64_t count_in(const fs::path& file, DType dtype) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(file, error);
  if (error) throw system_error(error.value(), "examine", file);
  if (size * 8 % bits_of(dtype) != 0) {
    throw file_error(
        ErrorCode::corrupt, file,
        fmt::format("has {} bytes, which is no whole number of {} values", size, name_of(dtype)));
  }
  const std::uint64_t count = size * 8 / bits_of(dtype);
  const std::string name = file.filename();
  std::uint64_t length = count;
  if (name.contains("_gradient_"))
    std::from_chars(name.data() + name.rfind('_') + 1, name.data() + name.size(), length);
  return std::min(count, length);
}

void find_files(const fs::path& folder, int level, std::vector<fs::path>& found) {
  for (const fs::directory_entry& entry : store::list_directory(folder)) {
    std::error_code gone;
    if (entry.path().native().ends_with(suffix) && entry.is_regular_file(gone)) {
      found.push_back(entry.path());
    } else if (level < deepest_level && entry.is_directory(gone) &&
               ::access(entry.path().c_str(), R_OK | X_OK) == 0) {
      find_files(entry.path(), level + 1, found);
    }
  }
}

class SwapFiles : public Source {
 public:
  SwapFiles(fs::path root, const std::vector<fs::path>& files, std::optional<DType> raw_type,
            std::uint64_t memory, const IoOptions& io)
      : root_(std::move(root)), io_(memory, io) {
    for (const fs::path& file : files) {
      const DType dtype = raw_type.value_or(type_of(file));
      const std::uint64_t count = count_in(file, dtype);
      const std::string id = file.lexically_relative(root_);
      files_[id] = {.id = id, .dtype = dtype, .shape = {count}, .count = count};
    }
  }

  void for_each(const std::function<void(const SwapInfo&)>& visit) const override {
    for (const auto& [id, info] : files_) visit(info);
  }

  SwapInfo info(const std::string& id) const override {
    if (!files_.contains(id)) fail_id(ErrorCode::unknown_id, id, "there is no such swap file");
    return files_.at(id);
  }

  std::vector<Field> fields(const SwapInfo& info) const override {
    return {{std::string(values_field), info.dtype}};
  }

  void read(std::vector<FieldRead> items) override {
    std::vector<Transfer> reads;
    for (const FieldRead& item : items) {
      reads.push_back(io_.read(root_ / item.id.text(), bytes_of(item.out.dtype, item.first),
                               item.out.data, item.out.bytes()));
    }
    for (const Transfer& read : reads) read.wait();
  }

 private:
  fs::path root_;
  FileIo io_;
  std::map<std::string, SwapInfo> files_;
};

}  // namespace

std::unique_ptr<Source> open_swap_files(const Target& target, std::uint64_t memory,
                                        const IoOptions& io) {
  fs::path root = fs::absolute(target.paths.front());
  std::vector<fs::path> files;
  if (std::error_code absent;
      root.native().ends_with(suffix) && fs::is_regular_file(root, absent)) {
    files.push_back(fs::canonical(root));
    root = files.front().parent_path();
  } else {
    root = store::checked_paths(target.paths).front();
    find_files(root, 0, files);
  }
  if (files.empty()) return nullptr;
  if (target.checkpoint || target.paths.size() > 1) {
    throw file_error(ErrorCode::invalid_argument, root,
                     "holds DeepSpeed's swap files, which have no checkpoints and no other drives");
  }
  return std::make_unique<SwapFiles>(root, files, target.raw_type, memory, io);
}

}  // namespace swapline::inspect
