#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace swapline {

inline namespace literals {
constexpr std::uint64_t operator""_KiB(unsigned long long count) { return count << 10U; }
constexpr std::uint64_t operator""_MiB(unsigned long long count) { return count << 20U; }
constexpr std::uint64_t operator""_GiB(unsigned long long count) { return count << 30U; }
}  // namespace literals

/// Reads "256MiB", "2GB", "1.5 gib" or "4096". "256M" is refused, as it could mean either unit.
std::uint64_t parse_size(std::string_view text);

/// Reads "200M", "1.3B", "2e8" or "1000".
std::uint64_t parse_count(std::string_view text);

std::string format_size(std::uint64_t bytes);
std::string format_count(std::uint64_t count);

}  // namespace swapline
