#include "swapline/error.hpp"

#include <fmt/format.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "aio/fail.hpp"

namespace swapline {
namespace {

ErrorCode code_of(int error) {
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) return ErrorCode::no_space;
  return error == ENOENT ? ErrorCode::missing_file : ErrorCode::io;
}

}  // namespace

std::string_view name_of(ErrorCode code) {
  static constexpr std::array<std::string_view, 14> names = {
      "invalid_argument", "invalid_state", "unknown_id", "duplicate_id", "layout_mismatch",
      "budget_too_small", "no_space",      "corrupt",    "missing_file", "locked",
      "newer_format",     "unavailable",   "io",         "device"};
  return names.at(static_cast<std::size_t>(code));
}

Error::Error(ErrorCode code, const std::string& message, ErrorContext context)
    : std::runtime_error(message), code_(code), context_(std::move(context)) {}

Error Error::concerning(std::string_view id) const {
  ErrorContext context = context_;
  context.id = id;
  return {code_, fmt::format("{}: {}", in_quotes(id), what()), std::move(context)};
}

std::string in_quotes(std::string_view text) { return fmt::format("{:?}", text); }

std::string errno_text(int error) { return std::generic_category().message(error); }

Error file_error(ErrorCode code, const std::filesystem::path& file, std::string_view problem) {
  return {code, fmt::format("{} {}", in_quotes(file.native()), problem), {.file = file}};
}

Error refusal(int error, std::string_view call) {
  return {ErrorCode::unavailable,
          fmt::format("{}: {}", call, errno_text(error)),
          {.system_errno = error}};
}

Error system_error(int error, std::string_view action, const std::filesystem::path& file) {
  return {code_of(error),
          fmt::format("cannot {} {}: {}", action, in_quotes(file.native()), errno_text(error)),
          {.system_errno = error, .file = file}};
}

}  // namespace swapline
