#include <bit>

#include "python/binding/common.hpp"

namespace swapline::python {
namespace {

void bind_files(nb::module_& module) {
  const auto transfer = [](auto method, Use use) {
    return [=](FileIo& files, const std::filesystem::path& file, nb::handle memory,
               std::uint64_t offset) {
      const Array array = import_array(memory, use);
      const TensorView& view = array.view;
      return Handle(without_gil([&] {
                      return (files.*method)(file, offset, view.data, view.bytes(), view.place);
                    }),
                    {array.owner});
    };
  };
  nb::class_<FileIo>(module, "FileIo",
                     "Moves arrays to and from plain files, at any length, offset and address.")
      .def(
          "__init__",
          [](FileIo* self, const Size& memory, const std::string& backend) {
            new (self) FileIo(bytes_in(memory), {.backend = backend});
          },
          "memory"_a = "64MiB", "backend"_a = "auto")
      .def("read", transfer(&FileIo::read, Use::target), "file"_a, "out"_a, "offset"_a = 0)
      .def("write", transfer(&FileIo::write, Use::source), "file"_a, "array"_a, "offset"_a = 0)
      .def("report", [](const FileIo& files) { return record_of(files.report()); });
}

/// The arrays are the caller's to reuse on return; on a GPU, in the order of `stream`.
void bind_activations(nb::module_& module) {
  const auto on_stream = [](nb::handle tensor, Use use, std::uintptr_t stream) {
    Array array = import_array(tensor, use);
    array.view.place.stream = std::bit_cast<Stream>(stream);
    return array;
  };
  const nb::class_<SavedActivation> saved_class(module, "SavedActivation");
  nb::class_<ActivationOffload>(module, "ActivationOffload")
      .def(
          "__init__",
          [](ActivationOffload* self, const Paths& path, const Size& memory) {
            new (self) ActivationOffload({listed(path), bytes_in(memory)});
          },
          "path"_a, "memory"_a)
      .def(
          "save",
          [=](ActivationOffload& offload, nb::handle tensor, std::uintptr_t stream) {
            const Array array = on_stream(tensor, Use::source, stream);
            return without_gil([&] { return offload.save(array.view); });
          },
          "tensor"_a, "stream"_a)
      .def(
          "load",
          [=](ActivationOffload& offload, const SavedActivation& saved, nb::handle out,
              std::uintptr_t stream) {
            const Array array = on_stream(out, Use::target, stream);
            const nb::gil_scoped_release released;
            Transfer loading = offload.load(saved, array.view);
            loading.order_before(array.view.place.stream);
            loading.detach();
          },
          "saved"_a, "out"_a, "stream"_a)
      .def("stats", [](const ActivationOffload& offload) { return record_of(offload.stats()); });
}

}  // namespace

void bind_io(nb::module_& module) {
  bind_files(module);
  bind_activations(module);
}

}  // namespace swapline::python
