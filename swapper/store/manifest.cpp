#include "swapper/store/manifest.hpp"

#include <algorithm>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"

namespace swapline::store {
namespace {

constexpr std::string_view manifest_magic = "SWPLMNFT";

void encode_extents(Encoder& out, const std::vector<ExtentRef>& extents) {
  out.number(extents.size());
  for (const ExtentRef& extent : extents) {
    out.number(extent->drive);
    out.number(extent->offset);
    out.number(extent->size);
    out.fixed(extent->checksum);
  }
}

std::vector<ExtentRef> decode_extents(Decoder& in, std::size_t drives, const AdoptExtent& adopt) {
  constexpr std::size_t least_extent_bytes = 11;
  constexpr std::uint64_t largest_offset = 1ULL << 56U;
  std::vector<ExtentRef> extents(in.count(least_extent_bytes));
  for (ExtentRef& extent : extents) {
    Location location;
    location.drive = in.number_below(drives);
    location.offset = in.number_below(largest_offset);
    location.size = in.number_below(largest_extent + 1);
    location.checksum = in.fixed<std::uint64_t>();
    in.require(location.offset >= block_bytes && location.size > 0, "an extent is impossible");
    extent = adopt(location);
  }
  return extents;
}

std::shared_ptr<const TensorRecord> decode_tensor(Decoder& in, std::size_t drives,
                                                  const AdoptExtent& adopt) {
  auto tensor = std::make_shared<TensorRecord>();
  tensor->id = in.id();
  tensor->dtype = in.dtype();
  tensor->shape = in.shape();
  tensor->extents = decode_extents(in, drives, adopt);
  std::uint64_t left = tensor->bytes();
  for (const ExtentRef& extent : tensor->extents) {
    in.require(extent->size == std::min(left, piece_bytes), "a tensor's extents do not fit it");
    left -= extent->size;
  }
  in.require(left == 0, "a tensor lacks extents");
  return tensor;
}

}  // namespace

std::vector<ExtentRef> Manifest::all_extents() const {
  std::vector<ExtentRef> all;
  all.reserve(tensors.size());
  for (const auto& tensor : tensors) all.append_range(tensor->extents);
  for (const auto& [name, section] : sections) {
    all.append_range(section.extents);
  }
  return all;
}

std::string encode_manifest(const Manifest& manifest) {
  Encoder out;
  out.fixed(manifest.store_id);
  out.number(manifest.info.number);
  out.text(manifest.info.name);
  out.number(manifest.info.step);
  out.fixed(manifest.info.unix_seconds);
  out.number(manifest.lifetime_bytes_written);
  out.number(manifest.drive_paths.size());
  for (const std::string& path : manifest.drive_paths) out.text(path);
  out.text(manifest.extra);
  out.number(manifest.tensors.size());
  for (const auto& tensor : manifest.tensors) {
    out.text(tensor->id);
    out.number(static_cast<unsigned>(tensor->dtype));
    out.shape(tensor->shape);
    encode_extents(out, tensor->extents);
  }
  out.number(manifest.sections.size());
  for (const auto& [name, section] : manifest.sections) {
    out.text(name);
    out.text(section.bytes);
    encode_extents(out, section.extents);
  }
  std::string sealed = seal(manifest_magic, out.bytes, manifest.version);
  if (sealed.size() > largest_manifest) {
    fail(ErrorCode::invalid_argument, "the manifest would take {}; the limit is {}",
         format_size(sealed.size()), format_size(largest_manifest));
  }
  return sealed;
}

Manifest decode_manifest(std::string_view bytes, const std::filesystem::path& file,
                         const AdoptExtent& adopt) {
  Decoder in(unseal(manifest_magic, bytes, file), file);
  Manifest manifest{.store_id = in.fixed<StoreId>(), .file = file, .version = version_of(bytes)};
  manifest.info.number = in.number();
  manifest.info.name = in.text();
  manifest.info.step = in.number();
  manifest.info.unix_seconds = in.fixed<std::int64_t>();
  manifest.lifetime_bytes_written = in.number();
  manifest.drive_paths.resize(in.number_below(most_drives + 1));
  for (std::string& path : manifest.drive_paths) path = in.text();
  manifest.extra = in.text();

  const std::size_t drives = manifest.drive_paths.size();
  constexpr std::size_t least_tensor_bytes = 5;
  manifest.tensors.resize(in.count(least_tensor_bytes));
  for (auto& tensor : manifest.tensors) tensor = decode_tensor(in, drives, adopt);
  for (std::size_t left = in.count(1); left > 0; --left) {
    const std::string name = in.id();
    in.require(manifest.sections.empty() || manifest.sections.rbegin()->first < name,
               "its sections are out of order");
    Section& section = manifest.sections[name];
    section.bytes = in.text();
    section.extents = decode_extents(in, drives, adopt);
  }
  in.finish();
  return manifest;
}

}  // namespace swapline::store
