#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace swapline {

enum class ErrorCode {
  invalid_argument,
  invalid_state,  // A call out of order, on a closed object, or from a forked child.
  unknown_id,
  duplicate_id,
  layout_mismatch,
  budget_too_small,
  no_space,
  corrupt,  // A checksum mismatch, or a file that is truncated or not what it should be.
  missing_file,
  locked,
  newer_format,
  unavailable,  // A backend or a GPU that this machine does not offer.
  io,
  device,
};

std::string_view name_of(ErrorCode code);

/// What an error concerns. A field that does not apply is empty or zero.
struct ErrorContext {
  int system_errno = 0;
  std::string id{};
  std::string file{};
};

/// Every operating error. The library never prints, exits or aborts on one.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, ErrorContext context = {});

  ErrorCode code() const { return code_; }
  int system_errno() const { return context_.system_errno; }
  const std::string& id() const { return context_.id; }
  const std::string& file() const { return context_.file; }

  /// The same error, naming the ID that it struck.
  Error concerning(std::string_view id) const;

 private:
  ErrorCode code_;
  ErrorContext context_;
};

/// `text` in quotes, with control characters escaped, so that it is safe to print.
std::string in_quotes(std::string_view text);

}  // namespace swapline
