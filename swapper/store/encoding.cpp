#include "swapper/store/encoding.hpp"

#include "aio/fail.hpp"
#include "swapline/swap_id.hpp"
#include "swapper/store/checksum.hpp"

namespace swapline::store {

void Encoder::number(std::uint64_t value) {
  for (; value >= 0x80; value >>= 7U) bytes.push_back(static_cast<char>(value | 0x80U));
  bytes.push_back(static_cast<char>(value));
}

void Encoder::text(std::string_view value) {
  number(value.size());
  bytes.append(value);
}

void Encoder::shape(const Shape& value) {
  number(value.size());
  for (const std::uint64_t extent : value) number(extent);
}

std::uint64_t Decoder::number() {
  std::uint64_t value = 0;
  for (unsigned shift = 0;; shift += 7) {
    require(shift < 64, "a number is too long");
    const std::uint64_t byte = fixed<std::uint8_t>();
    value |= (byte & 0x7FU) << shift;
    if (byte < 0x80) return value;
  }
}

std::uint64_t Decoder::number_below(std::uint64_t limit) {
  const std::uint64_t value = number();
  require(value < limit, "a number is out of range");
  return value;
}

std::size_t Decoder::count(std::size_t least_item_bytes) {
  return number_below(rest_.size() / least_item_bytes + 1);
}

std::string Decoder::id() {
  const std::string_view value = text();
  require(!value.empty() && value.size() <= SwapId::longest, "an ID has an impossible length");
  return std::string(value);
}

Shape Decoder::shape() {
  Shape value(number_below(most_dimensions + 1));
  for (std::uint64_t& extent : value) extent = number();
  try {
    count_of(value);
  } catch (const Error& error) {
    require(false, error.what());
  }
  return value;
}

std::string_view Decoder::take(std::uint64_t size) {
  require(size <= rest_.size(), "it is truncated");
  const std::string_view taken = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return taken;
}

void Decoder::require(bool condition, std::string_view problem) const {
  if (!condition)
    throw file_error(ErrorCode::corrupt, file_, fmt::format("is damaged: {}", problem));
}

std::string seal(std::string_view magic, std::string_view body, std::uint32_t version) {
  Encoder out;
  out.bytes.reserve(body.size() + 32);
  out.bytes.append(magic);
  out.fixed(version);
  out.fixed<std::uint64_t>(body.size());
  out.bytes.append(body);
  out.fixed(checksum_of(out.bytes.data(), out.bytes.size()));
  return std::move(out.bytes);
}

std::string_view unseal(std::string_view magic, std::string_view bytes,
                        const std::filesystem::path& file) {
  Decoder in(bytes, file);
  in.require(in.take(magic.size()) == magic, "it does not begin as a Swapline file does");
  if (const auto version = in.fixed<std::uint32_t>(); version > format_version) {
    throw file_error(ErrorCode::newer_format, file,
                     fmt::format("has format version {}, and this Swapline reads up to {}: it is "
                                 "from a newer Swapline, or damaged",
                                 version, format_version));
  }
  const std::string_view body = in.take(in.fixed<std::uint64_t>());
  const std::size_t covered = body.data() + body.size() - bytes.data();
  in.require(in.fixed<std::uint64_t>() == checksum_of(bytes.data(), covered),
             "its checksum is wrong");
  in.require(
      bytes.find_first_not_of('\0', covered + sizeof(std::uint64_t)) == std::string_view::npos,
      "bytes follow its end");
  return body;
}

std::uint32_t version_of(std::string_view bytes) {
  constexpr std::size_t magic_bytes = 8;
  return Decoder(bytes.substr(magic_bytes), {}).fixed<std::uint32_t>();
}

}  // namespace swapline::store
