#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <memory>
#include <variant>

#include "python/binding/arrays.hpp"
#include "swapline/swapline.hpp"

namespace swapline::python {

using namespace nb::literals;

using Size = std::variant<std::uint64_t, std::string>;
using Paths = std::variant<std::filesystem::path, std::vector<std::filesystem::path>>;

std::uint64_t bytes_in(const Size& size);
std::vector<std::filesystem::path> listed(const Paths& paths);

inline std::string text_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes bytes_from(const std::string& text) { return nb::bytes(text.data(), text.size()); }

using Record = nb::typed<nb::dict, nb::str, nb::any>;
Record record_of(const Stats& stats);
Record record_of(const IoReport& report);
std::vector<Record> records_of(const std::vector<CheckpointInfo>& checkpoints);

template <class Action>
decltype(auto) without_gil(Action&& action) {
  const nb::gil_scoped_release released;
  return action();
}

/// A transfer, and the arrays that it uses.
class Handle {
 public:
  /// With `arrays` to guard, dropping the handle waits.
  explicit Handle(Transfer transfer, std::vector<nb::object> arrays = {})
      : transfer_(std::move(transfer)), arrays_(std::move(arrays)) {}
  Handle(Handle&&) noexcept = default;
  Handle& operator=(Handle&&) = delete;
  ~Handle();

  /// Lets other threads run, and Ctrl-C interrupt it.
  void wait();
  bool done() const { return transfer_.done(); }
  void order_before(nb::handle stream) const;

 private:
  Transfer transfer_;
  std::vector<nb::object> arrays_;
};

/// Runs `action`, without the GIL, on what a Python `Store` holds.
void use_store(nb::handle store, const std::function<void(Store&)>& action);

void bind_io(nb::module_& module);
void bind_store(nb::module_& module);
void bind_optimizer(nb::module_& module);
void bind_safetensors(nb::module_& module);

}  // namespace swapline::python
