#include <fmt/format.h>

#include <algorithm>

#include "aio/fail.hpp"
#include "swapline/safetensors.hpp"
#include "swapper/inspect/sweep.hpp"
#include "swapper/rules/codec.hpp"

namespace swapline::inspect {
namespace {

bool is_convertible(DType dtype) { return rules::has_codec(dtype) || dtype == DType::f64; }

/// What goes into the file, and where each part comes from.
class Exporter {
 public:
  Exporter(Source& source, const ExportOptions& options) : source_(source), options_(options) {
    bool has_parameters = false;
    source.for_each([&](const SwapInfo& info) { has_parameters |= info.kind != SwapKind::tensor; });
    source.for_each_array(options.wanted, [&](const SwapInfo& info) {
      if (options.state || !has_parameters || info.kind != SwapKind::tensor) add(info);
    });
    if (specs_.empty()) {
      fail(ErrorCode::unknown_id, "there is nothing to export: {}",
           options.wanted ? "no ID passes the filter" : "nothing has been saved yet");
    }
    if (const std::string_view extra = source.extra(); options.state && !extra.empty())
      add_constant("swapline.extra", DType::u8, {extra.size()}, std::string(extra));
    if (const std::optional<double> scale = source.loss_scale(); options.state && scale)
      add_scalar("swapline.loss_scale", DType::f64, *scale);
    if (const std::optional<StoreSummary> summary = source.summary()) {
      result_.step = summary->manifest.step;
      metadata_["swapline.step"] = fmt::format("step {}", result_.step);
    }
  }

  Exported write(const std::filesystem::path& out, const Settings& settings) {
    SafetensorsWriter writer(out, specs_,
                             {options_.shard_size, metadata_, settings.memory / 4, settings.io});
    for (const auto& [index, bytes] : constants_) {
      const TensorSpec& spec = specs_[index];
      writer.write(spec.name, {bytes.data(), spec.dtype, spec.shape});
    }
    const std::array sources = {&source_};
    sweep(sources, arrays_, settings.memory * 3 / 8, settings,
          [&](const Stretch& stretch) { write_stretch(writer, stretch); });
    writer.finish();
    result_.tensors = specs_.size();
    for (const TensorSpec& spec : specs_)
      result_.bytes += bytes_of(spec.dtype, count_of(spec.shape));
    return result_;
  }

 private:
  void add(const SwapInfo& info) {
    Shape shape = info.shape;
    if (info.count != count_of(shape)) {
      metadata_[info.id + ".slice"] =
          fmt::format("from element {} of [{}]", info.first, fmt::join(shape, ", "));
      shape = {info.count};
      ++result_.slices;
    }
    const std::vector<Field> fields = source_.fields(info);
    arrays_.push_back({info.id, info.count});
    const Field& own = fields.front();
    const DType dtype = is_convertible(own.dtype) ? options_.dtype.value_or(own.dtype) : own.dtype;
    if (dtype != own.dtype && own.scale != 1) scales_[specs_.size()] = own.scale;
    add_column(own, {info.id, dtype, shape, info.aliases});
    if (info.kind == SwapKind::tensor) return;
    if (dtype == DType::f8_e4m3) add_scalar(info.id + "_scale", DType::f32, own.scale);
    if (!options_.state) return;
    for (const Field& field : std::span(fields).subspan(1))
      add_column(field, {info.id + "." + field.name, field.dtype, shape});
    add_scalar(info.id + ".step", DType::i64, info.steps);
  }

  void add_column(const Field& field, TensorSpec spec) {
    if (!field.obstacle().empty()) {
      fail_id(ErrorCode::unavailable, arrays_.back().id, "its field {} cannot be exported: {}",
              in_quotes(field.name), field.obstacle());
    }
    arrays_.back().columns.push_back({field.name, field.dtype, specs_.size()});
    specs_.push_back(std::move(spec));
  }

  void add_constant(std::string name, DType dtype, Shape shape, std::string bytes) {
    constants_.emplace_back(specs_.size(), std::move(bytes));
    specs_.push_back({std::move(name), dtype, std::move(shape)});
  }

  template <class Value>
  void add_scalar(std::string name, DType dtype, Value value) {
    add_constant(std::move(name), dtype, {}, {reinterpret_cast<const char*>(&value), sizeof value});
  }

  void write_stretch(SafetensorsWriter& writer, const Stretch& stretch) const {
    const std::string& name = specs_[stretch.column->tag].name;
    const DType dtype = stretch.column->dtype;
    const auto scale = scales_.find(stretch.column->tag);
    if (scale == scales_.end())
      return writer.write(name, {stretch.data[0], dtype, {stretch.count}}, stretch.first);
    std::vector<float> scaled;
    for (std::uint64_t at = 0; at < stretch.count; at += scaled.size()) {
      scaled.resize(std::min(256_KiB, stretch.count - at));
      rules::codec_of(dtype).decode(stretch.data[0] + bytes_of(dtype, at), scaled.data(),
                                    scaled.size(), scale->second);
      writer.write(name, view_of(scaled), stretch.first + at);
    }
  }

  Source& source_;
  const ExportOptions& options_;
  std::vector<TensorSpec> specs_;
  std::vector<Array> arrays_;                                   // Tagged with indexes of specs,
  std::vector<std::pair<std::size_t, std::string>> constants_;  // as these are,
  std::map<std::size_t, float> scales_;                         // and those to be multiplied in.
  std::map<std::string, std::string> metadata_;
  Exported result_;
};

}  // namespace

Exported export_store(const Target& target, const std::filesystem::path& out,
                      const ExportOptions& options, const Settings& settings) {
  check_memory(settings);
  if (options.dtype && (!is_convertible(*options.dtype) || options.dtype == DType::f8_e4m3)) {
    fail(ErrorCode::invalid_argument, "weights convert to f64, f32, bf16 or f16, not to {}",
         name_of(*options.dtype));
  }
  const std::unique_ptr<Source> source =
      open_source(target, View::portable, settings.memory * 3 / 8, settings.io);
  return Exporter(*source, options).write(out, settings);
}

}  // namespace swapline::inspect
