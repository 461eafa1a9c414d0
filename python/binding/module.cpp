#include <bit>

#include "aio/fail.hpp"
#include "python/binding/common.hpp"

namespace swapline::python {
namespace {

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const auto text = [](const std::string& bytes) {
      return nb::steal(PyUnicode_DecodeFSDefaultAndSize(bytes.data(), std::ssize(bytes)));
    };
    const nb::object raised =
        nb::module_::import_("swapline.errors")
            .attr("from_engine")(text(error.what()), std::string(name_of(error.code())),
                                 error.system_errno(), text(error.id()), text(error.file()));
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

}  // namespace

std::uint64_t bytes_in(const Size& size) {
  const auto* text = std::get_if<std::string>(&size);
  return text != nullptr ? parse_size(*text) : std::get<std::uint64_t>(size);
}

std::vector<std::filesystem::path> listed(const Paths& paths) {
  const auto* one = std::get_if<std::filesystem::path>(&paths);
  return one != nullptr ? std::vector{*one} : std::get<1>(paths);
}

Record record_of(const Stats& stats) {
  nb::dict record;
  record["bytes_read"] = stats.bytes_read;
  record["bytes_written"] = stats.bytes_written;
  record["lifetime_bytes_written"] = stats.lifetime_bytes_written;
  record["stall_seconds"] = stats.stall_seconds;
  record["cache_hits"] = stats.cache_hits;
  record["cache_misses"] = stats.cache_misses;
  record["memory_in_use"] = stats.memory_in_use;
  record["memory_budget"] = stats.memory_budget;
  record["disk_in_use"] = stats.disk_in_use;
  record["disk_reserved"] = stats.disk_reserved;
  return record;
}

Record record_of(const IoReport& report) {
  nb::dict record;
  record["backend"] = report.backend;
  for (const auto& [name, in_use, detail, remedy] : report.capabilities) {
    nb::dict entry;
    entry["in_use"] = in_use;
    entry["detail"] = detail;
    entry["remedy"] = remedy;
    record[name.c_str()] = entry;
  }
  return record;
}

std::vector<Record> records_of(const std::vector<CheckpointInfo>& checkpoints) {
  std::vector<Record> records;
  for (const CheckpointInfo& checkpoint : checkpoints) {
    nb::dict record;
    record["number"] = checkpoint.number;
    record["name"] = checkpoint.name;
    record["step"] = checkpoint.step;
    record["unix_seconds"] = checkpoint.unix_seconds;
    record["damage"] = checkpoint.damage;
    records.emplace_back(std::move(record));
  }
  return records;
}

Handle::~Handle() {
  if (arrays_.empty()) {
    transfer_.detach();
  } else {
    without_gil([this] { transfer_ = {}; });
  }
}

void Handle::order_before(nb::handle stream) const {
  std::uintptr_t address = 0;
  if (!nb::try_cast(nb::getattr(stream, "cuda_stream", stream), address)) {
    fail(ErrorCode::invalid_argument,
         "stream must be a torch.cuda.Stream or a stream's address, not {}",
         nb::inst_name(stream).c_str());
  }
  without_gil([&] { transfer_.order_before(std::bit_cast<Stream>(address)); });
}

void Handle::wait() {
  while (!without_gil([this] { return transfer_.done(std::chrono::milliseconds(50)); })) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  arrays_.clear();
  transfer_.wait();
}

}  // namespace swapline::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace swapline::python;
  // Optimizers often live until exit, inside reference cycles.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  module.def("parse_size", bytes_in, "size"_a);
  nb::class_<Handle>(module, "Handle",
                     "Work in flight. A failure that nobody waits for is raised by the next call.")
      .def("wait", &Handle::wait, "Blocks until the work is done, and raises if it failed.")
      .def("done", &Handle::done)
      .def("order_before", &Handle::order_before, nb::arg("stream"),
           "Makes a CUDA stream wait for the work, while the host goes on.");
  bind_io(module);
  bind_store(module);
  bind_optimizer(module);
  bind_safetensors(module);
}
