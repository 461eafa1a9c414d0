#include "swapline/safetensors.hpp"

#include <nanobind/stl/map.h>

#include "python/binding/common.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::python {
namespace {

using Wanted = std::tuple<std::string, const Share*, std::string>;  // Name, share and type.
using Described = std::tuple<std::string, std::string, Shape>;      // Name, type and shape.
using Buffer = nb::ndarray<nb::memview, std::uint8_t>;

std::vector<LoadItem> items_of(const std::vector<Wanted>& wanted) {
  std::vector<LoadItem> items;
  for (const auto& [name, share, dtype] : wanted)
    items.push_back({name, *share, dtype_named(dtype)});
  return items;
}

/// Lets Ctrl-C cancel a load.
void check_signals() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Array import_named(const std::string& name, nb::handle tensor, Use use) {
  Array array = store::concerning(name, [&] { return import_array(tensor, use); });
  // A pair of f4 arrives as a dimension of its own, which it is not in a file.
  if (array.view.dtype == DType::f4) array.view.shape = {array.view.count()};
  return array;
}

std::vector<Buffer> load_to_host(SafetensorsReader& reader, const std::vector<Wanted>& wanted) {
  const std::vector<LoadItem> items = items_of(wanted);
  std::vector<Buffer> buffers;
  for (auto& [view, memory] : without_gil([&] { return reader.load(items, check_signals); })) {
    const nb::capsule owner(new std::shared_ptr<void>(std::move(memory)), [](void* held) noexcept {
      delete static_cast<std::shared_ptr<void>*>(held);
    });
    buffers.push_back(Buffer(view.data, {view.bytes()}, owner));
  }
  return buffers;
}

Handle read_into(SafetensorsReader& reader,
                 const std::vector<std::tuple<std::string, const Share*, nb::object>>& wanted) {
  std::vector<ReadItem> items;
  std::vector<nb::object> owners;
  for (const auto& [name, share, tensor] : wanted) {
    Array array = import_named(name, tensor, Use::target);
    items.push_back({name, std::move(array.view), *share});
    owners.push_back(std::move(array.owner));
  }
  return Handle(without_gil([&] { return reader.read(items); }), std::move(owners));
}

void bind_share(nb::module_& module) {
  nb::enum_<Split::Kind>(module, "SplitKind")
      .value("whole", Split::Kind::whole)
      .value("flat", Split::Kind::flat)
      .value("along", Split::Kind::along);
  nb::class_<Share>(module, "Share")
      .def(
          "__init__",
          [](Share* self, Split::Kind kind, unsigned dimension,
             const std::vector<std::uint64_t>& heads, unsigned rank,
             unsigned world_size) { new (self) Share{{kind, dimension, heads}, rank, world_size}; },
          "kind"_a, "dimension"_a, "heads"_a, "rank"_a, "world_size"_a);
}

void bind_reader(nb::module_& module) {
  nb::class_<SafetensorsReader>(module, "SafetensorsReader")
      .def(
          "__init__",
          [](SafetensorsReader* self, const std::filesystem::path& path, const Size& memory) {
            without_gil([&] { new (self) SafetensorsReader(path, {bytes_in(memory)}); });
          },
          "path"_a, "memory"_a)
      .def("names", &SafetensorsReader::names)
      .def("aliases", &SafetensorsReader::aliases)
      .def(
          "info",
          [](const SafetensorsReader& reader, const std::string& name, const Share& share) {
            const TensorInfo info = reader.info(name, share);
            return std::pair(std::string(name_of(info.dtype)), info.shape);
          },
          "name"_a, "share"_a)
      .def("read", read_into, "items"_a)
      .def("load", load_to_host, "items"_a)
      .def(
          "load_to_store",
          [](SafetensorsReader& reader, const std::vector<Wanted>& wanted, nb::handle target) {
            const std::vector<LoadItem> items = items_of(wanted);
            use_store(target, [&](Store& store) { reader.load(items, store, check_signals); });
          },
          "items"_a, "store"_a);
}

/// One call, so that an exception's traceback cannot keep an unfinished writer alive.
void save(const std::filesystem::path& path,
          const std::vector<std::tuple<Described, std::vector<std::string>, nb::object>>& tensors,
          const Size& shard_size, const std::map<std::string, std::string>& metadata,
          const Size& memory) {
  std::vector<TensorSpec> specs;
  for (const auto& [described, aliases, tensor] : tensors) {
    const auto& [name, dtype, shape] = described;
    specs.push_back({name, dtype_named(dtype), shape, aliases});
  }
  const SaveOptions options{bytes_in(shard_size), metadata, bytes_in(memory)};
  SafetensorsWriter writer = without_gil([&] { return SafetensorsWriter(path, specs, options); });
  for (std::size_t index = 0; index < specs.size(); ++index) {
    const std::string& name = specs[index].name;
    const Array array = import_named(name, std::get<nb::object>(tensors[index]), Use::source);
    without_gil([&] { writer.write(name, array.view); });
    check_signals();
  }
  without_gil([&] { writer.finish(); });
}

}  // namespace

void bind_safetensors(nb::module_& module) {
  bind_share(module);
  bind_reader(module);
  module.def("save_safetensors", save, "path"_a, "tensors"_a, "shard_size"_a, "metadata"_a,
             "memory"_a);
}

}  // namespace swapline::python
