#include "tests/simulator/medium.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace swapline::simulator {
namespace {

constexpr std::uint64_t sector_bytes = Medium::sector_bytes;

/// Visits what an interrupted write leaves: some of its sectors, and garbage in a few.
void for_each_torn_sector(
    std::span<const std::byte> memory, Dice& dice,
    const std::function<void(std::uint64_t at, std::span<const std::byte>)>& land) {
  const std::uint64_t percent_landed = dice.below(101);
  for (std::uint64_t at = 0; at < memory.size(); at += sector_bytes) {
    const auto sector = memory.subspan(at, std::min(sector_bytes, memory.size() - at));
    if (!dice.percent(percent_landed)) continue;
    const Bytes garbage(dice.one_in(8) ? sector.size() : 0, dice.below(256));
    land(at, garbage.empty() ? sector : std::as_bytes(std::span(garbage)));
  }
}

Bytes copy_of(std::span<const std::byte> memory) {
  const auto* first = reinterpret_cast<const std::uint8_t*>(memory.data());
  return {first, first + memory.size()};
}

/// The simulator's own disk has failed, which says nothing about the store.
void require(bool succeeded, const fs::path& path) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), path);
}

}  // namespace

const std::shared_ptr<Medium::Node>& Medium::node_at(const fs::path& path) {
  std::shared_ptr<Node>& node = names_[path];
  if (node) return node;
  // Files are created outside the seam, so their first use stands for that.
  node = std::make_shared<Node>(Node{{path, O_RDWR}});
  unsaved_names_.push_back({++clock_, {}, path, node});
  return node;
}

std::int64_t Medium::read(const fs::path& path, std::uint64_t offset, std::span<std::byte> memory) {
  const ssize_t moved = ::pread(node_at(path)->file.descriptor(), memory.data(), memory.size(),
                                static_cast<off_t>(offset));
  require(moved >= 0, path);
  return moved;
}

void Medium::write(const fs::path& path, std::uint64_t offset, std::span<const std::byte> memory) {
  if (memory.empty()) return;
  Node& node = *node_at(path);
  require(::pwrite(node.file.descriptor(), memory.data(), memory.size(),
                   static_cast<off_t>(offset)) == std::ssize(memory),
          path);
  node.unsaved.push_back({++clock_, offset, copy_of(memory)});
  auto& damaged = node.damaged_sectors;
  const std::uint64_t first = (offset + sector_bytes - 1) / sector_bytes;
  damaged.erase(damaged.lower_bound(first),
                damaged.lower_bound(std::max(first, (offset + memory.size()) / sector_bytes)));
}

void Medium::tear(const fs::path& path, std::uint64_t offset, std::span<const std::byte> memory,
                  Dice& dice) {
  for_each_torn_sector(memory, dice, [&](std::uint64_t at, std::span<const std::byte> sector) {
    write(path, offset + at, sector);
  });
}

void Medium::resize(const fs::path& path, std::uint64_t size) {
  node_at(path)->unsaved.push_back({++clock_, size});
  fs::resize_file(path, size);
}

void Medium::rename(const fs::path& from, const fs::path& to) {
  const std::shared_ptr<Node> node = node_at(from);
  fs::rename(from, to);
  names_.erase(from);
  names_[to] = node;
  unsaved_names_.push_back({++clock_, from, to, node});
}

int Medium::remove(const fs::path& path) {
  if (const auto name = names_.extract(path))
    unsaved_names_.push_back({++clock_, path, {}, name.mapped()});
  return fs::remove(path) ? 0 : ENOENT;
}

void Medium::save(const Rename& rename) {
  const auto old = saved_names_.find(rename.from);
  if (old != saved_names_.end() && old->second == rename.node) saved_names_.erase(old);
  if (!rename.to.empty()) saved_names_[rename.to] = rename.node;
}

void Medium::save(const Change& change, Bytes& image) {
  const std::uint64_t end = change.offset + change.bytes.size();
  if (change.bytes.empty() || end > image.size()) image.resize(end);
  std::ranges::copy(change.bytes, image.data() + change.offset);
}

void Medium::sync(const fs::path& path, std::uint64_t begun) {
  if (!fs::is_directory(path)) {
    Node& node = *node_at(path);
    const auto is_covered = [&](const Change& change) { return change.time <= begun; };
    for (const Change& change : node.unsaved) {
      if (is_covered(change)) save(change, node.saved);
    }
    std::erase_if(node.unsaved, is_covered);
    return;
  }
  if (!path.native().starts_with(root_.native())) return;
  const auto is_covered = [&](const Rename& rename) {
    return rename.time <= begun &&
           (rename.to.empty() ? rename.from : rename.to).parent_path() == path;
  };
  for (const Rename& rename : unsaved_names_) {
    if (is_covered(rename)) save(rename);
  }
  std::erase_if(unsaved_names_, is_covered);
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
    if (entry.is_directory()) saved_directories_.insert(entry.path());
  }
}

void Medium::forget_some_writes(const fs::path& path, Dice& dice) {
  if (fs::is_directory(path)) return;
  std::erase_if(node_at(path)->unsaved,
                [&](const Change& change) { return !change.bytes.empty() && dice.one_in(2); });
}

void Medium::accept_removals(const fs::path& directory) {
  for (const auto& [path, node] : std::map(names_)) {
    if (!fs::exists(path)) remove(path);
  }
  sync(directory, clock_);
}

Bytes Medium::image_after_cut(const Node& node, std::uint64_t percent_kept, Dice& dice) {
  Bytes image = node.saved;
  for (const Change& change : node.unsaved) {
    if (!dice.percent(percent_kept)) continue;
    if (change.bytes.empty() || !dice.one_in(6)) {
      save(change, image);
      continue;
    }
    for_each_torn_sector(std::as_bytes(std::span(change.bytes)), dice,
                         [&](std::uint64_t at, std::span<const std::byte> sector) {
                           save({0, change.offset + at, copy_of(sector)}, image);
                         });
  }
  return image;
}

void Medium::drop_unsaved_directories(const fs::path& parent, std::uint64_t percent_kept,
                                      Dice& dice) {
  for (const std::string& name : testing::names_in(parent)) {
    const fs::path path = parent / name;
    if (fs::is_directory(path) &&
        (saved_directories_.contains(path) || dice.percent(percent_kept))) {
      saved_directories_.insert(path);
      drop_unsaved_directories(path, percent_kept, dice);
    } else {
      fs::remove_all(path);
    }
  }
}

void Medium::cut_power(Dice& dice) {
  // Apart, so that names often outlive their data, and data their names.
  const auto percent_of_names = dice.pick({0, 30, 50, 80, 100});
  const auto percent_of_data = dice.pick({0, 50, 90, 100});
  for (const Rename& rename : std::exchange(unsaved_names_, {})) {
    if (dice.percent(percent_of_names)) save(rename);
  }
  drop_unsaved_directories(root_, percent_of_names, dice);
  std::erase_if(saved_directories_, [](const fs::path& path) { return !fs::exists(path); });
  names_.clear();
  for (const auto& [path, node] : saved_names_) {
    if (!fs::exists(path.parent_path())) continue;
    Bytes image = image_after_cut(*node, percent_of_data, dice);
    testing::write_file(path, image);
    names_[path] =
        std::make_shared<Node>(Node{{path, O_RDWR}, std::move(image), {}, node->damaged_sectors});
  }
  saved_names_ = names_;
}

void Medium::rot(Dice& dice) {
  if (names_.empty()) return;
  const auto& [path, node] = *std::next(names_.begin(), dice.below(names_.size()));
  if (node->file.size() == 0) return;
  const std::uint64_t offset = dice.below(node->file.size());
  std::byte byte{};
  read(path, offset, {&byte, 1});
  byte ^= std::byte{1} << dice.below(8);
  write(path, offset, {&byte, 1});
  mark_damaged(path, offset, 1);
}

void Medium::mark_damaged(const fs::path& path, std::uint64_t offset, std::uint64_t size) {
  auto& damaged = node_at(path)->damaged_sectors;
  for (std::uint64_t sector = offset / sector_bytes; sector * sector_bytes < offset + size;
       ++sector)
    damaged.insert(sector);
}

bool Medium::is_damaged(const fs::path& path, std::uint64_t offset, std::uint64_t size) const {
  const auto name = names_.find(path);
  if (name == names_.end()) return false;
  const auto& damaged = name->second->damaged_sectors;
  const auto first = damaged.lower_bound(offset / sector_bytes);
  return first != damaged.end() && *first * sector_bytes < offset + size;
}

bool Medium::has_damage() const {
  return std::ranges::any_of(names_, [this](const auto& name) { return is_damaged(name.first); });
}

}  // namespace swapline::simulator
