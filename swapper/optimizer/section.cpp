#include "swapper/optimizer/section.hpp"

#include <algorithm>
#include <cmath>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"
#include "swapper/rules/kernels.hpp"
#include "swapper/store/encoding.hpp"

namespace swapline::optimizer {
namespace {

constexpr const char* section_name = "optimizer";

enum TileFlag : unsigned { has_snapshot = 1, has_weights = 2, is_stale = 4, flag_limit = 8 };
enum ParameterFlag : unsigned { is_compact = 1, is_slice = 2, parameter_flag_limit = 4 };
enum ScalarsTag : unsigned { absent, same_as_before, follow, tag_limit };

class SectionWriter {
 public:
  store::Section write(const Layout& layout, const std::optional<LossScale>& loss_scale) {
    out_.number(loss_scale ? 1 : 0);
    if (loss_scale) {
      out_.fixed(loss_scale->value);
      out_.number(loss_scale->clean_steps);
    }
    write_all(layout.groups);
    write_all(layout.parameters);
    write_all(layout.tiles);
    return {std::move(out_.bytes), std::move(extents_)};
  }

 private:
  template <class Items>
  void write_all(const Items& items) {
    out_.number(items.size());
    for (const auto& item : items) write(item);
  }

  void write(const std::string& text) { out_.text(text); }

  void write(const Group& group) {
    out_.text(group.rule);
    write_all(group.fields);
    out_.number(group.pure ? 1 : 0);
  }

  void write(const Parameter& parameter) {
    out_.text(parameter.id);
    out_.number(static_cast<unsigned>(parameter.kind));
    out_.number(parameter.group);
    out_.number(static_cast<unsigned>(parameter.dtype));
    out_.number(static_cast<unsigned>(parameter.gradient_dtype));
    out_.shape(parameter.shape);
    out_.number((parameter.compact ? is_compact : 0U) | (parameter.is_slice ? is_slice : 0U));
    if (parameter.kind == SwapKind::member) out_.text(parameter.partition);
    if (parameter.kind == SwapKind::member || parameter.is_slice) {
      out_.number(parameter.first);
      out_.number(parameter.count);
    }
    write_all(parameter.aliases);
    out_.number(parameter.steps);
    out_.fixed(parameter.scale);
  }

  void write(const Segment& segment) {
    out_.number(segment.parameter);
    out_.number(segment.count);
    out_.fixed(segment.digest);
  }

  void write(const LogEntry& entry) {
    out_.fixed(entry.gradient_scale);
    for (const auto& scalars : entry.scalars) {
      const ScalarsTag tag = !scalars                         ? absent
                             : scalars.get() == last_scalars_ ? same_as_before
                                                              : follow;
      out_.number(tag);
      if (tag != follow) continue;
      out_.fixed(*scalars);
      last_scalars_ = scalars.get();
    }
  }

  void write(const Tile& tile) {
    write_all(tile.segments);
    out_.number((tile.state.extent ? has_snapshot : 0U) | (tile.weights.extent ? has_weights : 0U) |
                (tile.state.dirty || tile.weights.dirty ? is_stale : 0U));
    std::ranges::move(tile.saved_extents(), std::back_inserter(extents_));
    out_.number(tile.log_room);
    write_all(tile.log);
  }

  store::Encoder out_;
  std::vector<store::ExtentRef> extents_;
  const RuleScalars* last_scalars_ = nullptr;
};

class SectionReader {
 public:
  SectionReader(const store::Section& section, const store::Manifest& manifest)
      : in_(section.bytes, manifest.file), version_(manifest.version), extents_(section.extents) {}

  SavedState read() {
    if (in_.number_below(2) == 1) state_.loss_scale = {in_.fixed<double>(), in_.number()};
    for (std::size_t left = in_.count(4); left > 0; --left) read_group();
    const std::size_t parameters = in_.count(13);
    layout().parameters.reserve(parameters);
    covered_.resize(parameters);
    while (layout().parameters.size() < parameters) read_parameter();
    for (std::size_t left = in_.count(14); left > 0; --left) read_tile();
    in_.finish();
    in_.require(extents_.empty(), "the optimizer has extents left over");
    in_.require(std::ranges::equal(covered_, layout().parameters, {}, {}, &Parameter::count),
                "the tiles do not cover the parameters");
    return std::move(state_);
  }

 private:
  Layout& layout() { return state_.layout; }

  void read_group() {
    Group& group = layout().groups.emplace_back(Group{in_.id(), {}});
    group.fields.resize(in_.number_below(most_rule_fields + 1));
    for (std::string& field : group.fields) field = in_.id();
    group.pure = in_.number_below(2) == 1;
    group.kernel = rules::find_builtin_kernel(group.rule);
    in_.require(group.kernel == nullptr || std::ranges::equal(group.fields, group.kernel->fields),
                "a built-in rule has the wrong fields");
  }

  /// Which elements of its shape a parameter holds, and how.
  void read_placing(Parameter& parameter) {
    const std::uint64_t whole = parameter.count = count_of(parameter.shape);
    const std::uint64_t flags = version_ > 1 ? in_.number_below(parameter_flag_limit) : 0;
    parameter.compact = (flags & is_compact) != 0;
    in_.require(!parameter.compact || (rules::has_compact_state(parameter.dtype) &&
                                       layout().groups[parameter.group].kernel != nullptr),
                "a parameter cannot have compact state");
    if (parameter.kind == SwapKind::member) parameter.partition = in_.id();
    if (parameter.kind == SwapKind::member || (flags & is_slice) != 0) {
      parameter.first = in_.number_below(whole + 1);
      parameter.count = in_.number_below(whole - parameter.first + 1);
    }
    parameter.is_slice = (flags & is_slice) != 0 || parameter.count < whole;
    if (layout().contains(parameter.partition)) {
      parameter.offset = layout().count_of(layout().find(parameter.partition));
    }
  }

  void read_parameter() {
    Parameter parameter{.id = in_.id()};
    parameter.kind =
        static_cast<SwapKind>(in_.number_below(static_cast<unsigned>(SwapKind::member) + 1));
    parameter.group = in_.number_below(layout().groups.size());
    parameter.dtype = in_.dtype();
    parameter.gradient_dtype =
        static_cast<DType>(in_.number_below(static_cast<unsigned>(DType::f16) + 1));
    parameter.shape = in_.shape();
    read_placing(parameter);
    for (std::size_t left = in_.count(2); left > 0; --left) parameter.aliases.push_back(in_.id());
    parameter.steps = in_.number();
    parameter.scale = in_.fixed<float>();
    in_.require(std::isnormal(parameter.scale), "a scale is impossible");
    try {
      layout().append(std::move(parameter));
    } catch (const Error& error) {
      in_.require(false, error.what());
    }
  }

  Tile& read_segments() {
    Tile* tile = nullptr;
    for (std::size_t left = in_.count(10); left > 0 || tile == nullptr; --left) {
      in_.require(left > 0, "a tile is empty");
      const std::size_t index = in_.number_below(layout().parameters.size());
      const Parameter& parameter = layout().parameters[index];
      if (tile == nullptr) tile = &layout().add_tile(parameter);
      const std::uint64_t count = in_.number_below(largest_tile - tile->count + 1);
      in_.require(
          count > 0 && covered_[index] % cut_alignment == 0 &&
              tile->format == TileFormat{parameter.group, parameter.dtype, parameter.gradient_dtype,
                                         false, parameter.compact},
          "a segment does not fit its tile");
      layout().add_segment(*tile, index, covered_[index], count);
      covered_[index] += count;
      tile->segments.back().digest = in_.fixed<std::uint64_t>();
    }
    return *tile;
  }

  void read_tile() {
    Tile& tile = read_segments();
    const std::uint64_t flags = in_.number_below(flag_limit);
    if ((flags & has_snapshot) != 0) tile.state.extent = next_extent(tile.state_bytes());
    if ((flags & has_weights) != 0) tile.weights.extent = next_extent(tile.weight_bytes());
    tile.state.dirty = (flags & is_stale) != 0;
    tile.log_room = in_.number_below(longest_log);
    tile.log.resize(in_.number_below(longest_log));
    in_.require(tile.log.empty() || (tile.has_master && tile.state.extent &&
                                     layout().groups[tile.format.group].pure),
                "a log has nothing to be replayed on");
    for (LogEntry& entry : tile.log) {
      entry.gradient = next_extent(tile.gradient_bytes());
      entry.gradient_scale = in_.fixed<float>();
      while (entry.scalars.size() < tile.segments.size()) entry.scalars.push_back(read_scalars());
    }
  }

  std::shared_ptr<const RuleScalars> read_scalars() {
    const std::uint64_t tag = in_.number_below(tag_limit);
    if (tag == absent) return nullptr;
    if (tag == follow) last_scalars_ = std::make_shared<RuleScalars>(in_.fixed<RuleScalars>());
    in_.require(last_scalars_ != nullptr, "a log entry lacks its scalars");
    return last_scalars_;
  }

  store::ExtentRef next_extent(std::size_t size) {
    in_.require(!extents_.empty() && extents_.front()->size == size &&
                    extents_.front()->offset % block_bytes == 0,
                "an extent does not fit its tile");
    return std::exchange(extents_, extents_.subspan(1)).front();
  }

  store::Decoder in_;
  std::uint32_t version_;
  std::span<const store::ExtentRef> extents_;
  SavedState state_;
  std::vector<std::uint64_t> covered_;  // Elements of each parameter that have a tile.
  std::shared_ptr<const RuleScalars> last_scalars_;
};

}  // namespace

void add_section(store::Manifest& manifest, const Layout& layout,
                 const std::optional<LossScale>& loss_scale) {
  manifest.sections[section_name] = SectionWriter().write(layout, loss_scale);
}

bool has_section(const store::Manifest& manifest) {
  return manifest.sections.contains(section_name);
}

std::string encode_registration(const Layout& layout) {
  return SectionWriter().write(layout, std::nullopt).bytes;
}

Layout decode_registration(const std::string& bytes) {
  store::Manifest message;
  message.file = "a message from another rank";
  message.sections[section_name].bytes = bytes;
  return read_section(message).layout;
}

SavedState read_section(const store::Manifest& manifest) {
  if (!has_section(manifest)) return {};
  return SectionReader(manifest.sections.at(section_name), manifest).read();
}

}  // namespace swapline::optimizer
