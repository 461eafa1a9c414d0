#include "swapper/safetensors/header.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"

namespace swapline::safetensors {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

// The format's name for each DType. It has no c128.
constexpr std::array<std::string_view, dtype_count> type_names = {
    "F32",     "BF16",        "F16",         "F8_E4M3", "F64",     "BOOL",    "U8",  "I8",
    "U16",     "I16",         "U32",         "I32",     "U64",     "I64",     "C64", "",
    "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "F6_E2M3", "F6_E3M2", "F4"};

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorCode::corrupt, format, std::forward<Args>(args)...);
}

/// Text from a file may be of any length.
std::string excerpt(std::string_view text) {
  constexpr std::size_t longest = 200;
  return in_quotes(text.substr(0, longest)) + (text.size() > longest ? "..." : "");
}

void refuse_lfs_pointer(std::string_view start) {
  if (start.starts_with("version https://git-lfs"))
    refuse("is a Git LFS pointer, and not the file itself; fetch that with `git lfs pull`");
}

struct Value {
  enum Kind : std::uint8_t { object, array, text, count, null, other };

  Kind kind;
  std::string_view characters{};
  std::uint64_t number = 0;
};

/// Goes through a JSON object without building it, which would hide duplicate keys.
class Walker : public Json::json_sax_t {
 public:
  void walk(std::string_view json) {
    // The parser would take one for the end of the text.
    if (json.contains('\0')) refuse("has a zero byte in its JSON, which must be UTF-8 text");
    Json::sax_parse(json, static_cast<Json::json_sax_t*>(this));
  }

  bool null() override { return take({Value::null}); }
  bool boolean(bool /*value*/) override { return take({Value::other}); }
  bool number_integer(std::int64_t /*value*/) override { return take({Value::other}); }
  bool number_unsigned(std::uint64_t value) override { return take({Value::count, {}, value}); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return take({Value::other});
  }
  bool string(std::string& value) override { return take({Value::text, value}); }
  bool binary(Json::binary_t& /*value*/) override { return take({Value::other}); }
  bool start_object(std::size_t /*size*/) override { return enter(Value::object); }
  bool start_array(std::size_t /*size*/) override { return enter(Value::array); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& name) override {
    path.back() = name;
    return true;
  }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view reason = error.what();
    refuse("has invalid JSON: {}", excerpt(reason.substr(reason.find(' ') + 1)));
  }

 protected:
  virtual void on_value(const Value& value) = 0;
  virtual void on_end() {}  // Of the object or array at `path`.

  void add_to(TextMap& map, std::string_view text) const {
    if (!map.emplace(path.back(), text).second) refuse_duplicate();
    if (map.size() > most_names) refuse("has more than {} names, which is the limit", most_names);
  }
  void see_once(bool& seen) const {
    if (std::exchange(seen, true)) refuse_duplicate();
  }

  std::vector<std::string> path;  // The keys that lead to the value; empty ones within arrays.

 private:
  [[noreturn]] void refuse_duplicate() const {
    refuse("has the key {} twice{}", excerpt(path.back()),
           path.size() > 1 ? " in " + excerpt(path.front()) : "");
  }

  bool take(const Value& value) {
    if (!path.empty()) {
      on_value(value);
    } else if (value.kind != Value::object) {
      refuse("has JSON that is not an object");
    }
    return true;
  }
  bool enter(Value::Kind kind) {
    take({kind});
    if (path.size() == deepest_json) refuse("has JSON nested past the limit of {}", deepest_json);
    path.emplace_back();
    return true;
  }
  bool leave() {
    path.pop_back();
    on_end();
    return true;
  }
};

class HeaderWalker final : public Walker {
 public:
  explicit HeaderWalker(Header& header) : header_(header) {}

 private:
  struct Progress {
    bool dtype = false;
    bool shape = false;
    bool offsets = false;
    unsigned offset_count = 0;
  };

  void on_value(const Value& value) override {
    if (path[0] == metadata_key) return on_metadata(value);
    if (path.size() > 1) return on_field(header_.entries.back(), value);
    require(value.kind == Value::object, "must be described by an object");
    if (header_.entries.size() == most_names)
      refuse("has more than {} tensors, which is the limit", most_names);
    header_.entries.push_back({path[0]});
    seen_ = {};
  }

  void on_metadata(const Value& value) {
    if (path.size() == 1) {
      see_once(has_metadata_);
      require(value.kind == Value::object || value.kind == Value::null, "must be an object");
    } else {
      require(value.kind == Value::text, "may hold only text");
      add_to(header_.metadata, value.characters);
    }
  }

  void on_field(Entry& entry, const Value& value) {
    const bool is_shape = path[1] == "shape";
    if (path[1] == "dtype") {
      see_once(seen_.dtype);
      const auto* known = std::ranges::find(type_names, value.characters);
      if (value.characters.empty() || known == type_names.end())
        refuse("gives {} the unknown type {}", excerpt(path[0]), excerpt(value.characters));
      entry.dtype = static_cast<DType>(known - type_names.begin());
    } else if (is_shape || path[1] == "data_offsets") {
      require(value.kind == (path.size() == 2 ? Value::array : Value::count),
              "needs lists of whole numbers, none negative, for shape and data_offsets");
      if (path.size() == 2) {
        see_once(is_shape ? seen_.shape : seen_.offsets);
      } else if (is_shape) {
        require(entry.shape.size() < most_dimensions, "is past the limit of 64 dimensions");
        require(value.number <= most_elements, "is past the limit of 2^48 elements");
        entry.shape.push_back(value.number);
      } else {
        (seen_.offset_count++ == 0 ? entry.begin : entry.end) = value.number;
      }
    }
  }

  void on_end() override {
    if (path.size() != 1 || path[0] == metadata_key) return;
    require(seen_.dtype && seen_.shape && seen_.offset_count == 2,
            "needs a dtype, a shape and two data_offsets");
  }

  void require(bool holds, std::string_view problem) const {
    if (!holds) refuse("has a bad header: {} {}", excerpt(path[0]), problem);
  }

  Header& header_;
  Progress seen_;
  bool has_metadata_ = false;
};

class IndexWalker final : public Walker {
 public:
  explicit IndexWalker(Index& index) : index_(index) {}

 private:
  void on_value(const Value& value) override {
    if (path[0] == "metadata" && path.size() == 2 && value.kind == Value::text &&
        !path[1].empty()) {
      add_to(index_.metadata, value.characters);
    }
    if (path[0] != "weight_map") return;
    if (path.size() == 1) see_once(has_map_);
    if (value.kind != (path.size() == 1 ? Value::object : Value::text))
      refuse("needs a \"weight_map\" from the names of tensors to those of files");
    if (path.size() == 1) return;
    const std::string_view file = value.characters;
    if (file.empty() || file.starts_with('/') || file.contains('\0') ||
        fmt::format("/{}/", file).contains("/../")) {
      refuse("puts {} in {}, which is outside its folder", excerpt(path[1]), excerpt(file));
    }
    add_to(index_.shard_of, file);
  }

  Index& index_;
  bool has_map_ = false;
};

void check_size(const Entry& entry) {
  std::uint64_t bits = 0;
  try {
    bits = count_of(entry.shape) * bits_of(entry.dtype);
  } catch (const Error& error) {
    refuse("has a bad header: for {}, {}", excerpt(entry.name), error.what());
  }
  if (entry.end < entry.begin || bits % 8 != 0 || entry.end - entry.begin != bits / 8) {
    refuse("gives {} the bytes from {} to {}, but {} takes {}", excerpt(entry.name), entry.begin,
           entry.end, describe(entry.dtype, entry.shape), static_cast<double>(bits) / 8);
  }
}

/// Sorts the entries, and checks that they cover the data once.
void check_layout(std::vector<Entry>& entries, std::uint64_t data_bytes) {
  std::set<std::string_view> names;
  for (const Entry& entry : entries) {
    if (!names.insert(entry.name).second) refuse("has the key {} twice", excerpt(entry.name));
    check_size(entry);
  }
  std::ranges::sort(entries, {}, [](const Entry& one) { return std::pair(one.begin, one.end); });
  const Entry* previous = nullptr;
  std::uint64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin < covered)
      refuse("has tensors that overlap: {} and {}", excerpt(previous->name), excerpt(entry.name));
    if (entry.begin > covered)
      refuse("has a gap of {} bytes before {}", entry.begin - covered, excerpt(entry.name));
    if (entry.end > data_bytes) {
      refuse("is truncated: it has {} of its {} bytes of data, and ends within {}", data_bytes,
             entries.back().end, excerpt(entry.name));
    }
    covered = entry.end;
    previous = &entry;
  }
  if (covered < data_bytes) refuse("has {} bytes after its last tensor", data_bytes - covered);
}

std::string dump(const Json& json, std::size_t names, int indent) {
  std::string text;
  try {
    text = json.dump(indent);
  } catch (const Json::type_error& error) {
    fail(ErrorCode::invalid_argument, "names and metadata must be UTF-8: {}", error.what());
  }
  if (text.size() > largest_json - block_bytes || names > most_names) {
    fail(ErrorCode::invalid_argument, "{} names in {} bytes are past the limit of {} in {}", names,
         text.size(), most_names, largest_json);
  }
  return text;
}

}  // namespace

std::uint64_t header_size(std::string_view start, std::uint64_t file_size) {
  refuse_lfs_pointer(start);
  if (start.size() < length_bytes || file_size < length_bytes)
    refuse("is truncated: it has only {} bytes", file_size);
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), length_bytes);
  if (length > largest_json) {
    refuse("is not a safetensors file: its header would have {} bytes, and the limit is {}{}",
           length, largest_json,
           start.starts_with("PK\3\4") ? "; it is a zip archive, such as torch.save writes" : "");
  }
  if (length > file_size - length_bytes)
    refuse("is truncated: it has {} bytes, and a header of {}", file_size, length);
  return length_bytes + length;
}

Header parse_header(std::string_view start, std::uint64_t file_size) {
  Header header;
  header.size = header_size(start, file_size);
  if (start.size() < header.size) refuse("is truncated within its header");
  HeaderWalker(header).walk(start.substr(length_bytes, header.size - length_bytes));
  check_layout(header.entries, file_size - header.size);
  return header;
}

Index parse_index(std::string_view text) {
  refuse_lfs_pointer(text);
  if (text.size() > largest_json) refuse("is past the limit of {} bytes", largest_json);
  Index index;
  IndexWalker(index).walk(text);
  if (index.shard_of.empty()) refuse("has no \"weight_map\" with tensors in it");
  return index;
}

std::string encode_header(std::span<const Entry> entries, const TextMap& metadata) {
  Json json = {{metadata_key, metadata}};
  for (const Entry& entry : entries) {
    const std::string_view type = type_names.at(static_cast<std::size_t>(entry.dtype));
    if (type.empty() || count_of(entry.shape) * bits_of(entry.dtype) % 8 != 0) {
      fail_id(ErrorCode::invalid_argument, entry.name, "safetensors cannot hold {}",
              describe(entry.dtype, entry.shape));
    }
    json[entry.name] = {
        {"dtype", type}, {"shape", entry.shape}, {"data_offsets", {entry.begin, entry.end}}};
  }
  std::string bytes(length_bytes, '\0');
  bytes += dump(json, std::max(entries.size(), metadata.size()), -1);
  bytes.resize(round_up(bytes.size()), ' ');
  const std::uint64_t length = bytes.size() - length_bytes;
  std::memcpy(bytes.data(), &length, length_bytes);
  return bytes;
}

std::string encode_index(const TextMap& shard_of, std::uint64_t total_size) {
  const Json json = {{"metadata", {{"total_size", total_size}}}, {"weight_map", shard_of}};
  return dump(json, shard_of.size(), 2) + '\n';
}

}  // namespace swapline::safetensors
