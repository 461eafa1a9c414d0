#pragma once

#include <fmt/core.h>

#include <filesystem>
#include <string_view>
#include <utility>

#include "swapline/error.hpp"

namespace swapline {

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void fail_id(ErrorCode code, std::string_view id, fmt::format_string<Args...> format,
                          Args&&... args) {
  throw Error(code, fmt::format(format, std::forward<Args>(args)...)).concerning(id);
}

/// "<file> <problem>".
Error file_error(ErrorCode code, const std::filesystem::path& file, std::string_view problem);

/// "cannot <action> <file>: <reason>", with the code that the errno implies.
Error system_error(int error, std::string_view action, const std::filesystem::path& file);

/// "<call>: <reason>", for a facility that the kernel refuses.
Error refusal(int error, std::string_view call);

std::string errno_text(int error);

}  // namespace swapline
