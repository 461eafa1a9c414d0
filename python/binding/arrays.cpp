#include "python/binding/arrays.hpp"

#include <algorithm>
#include <array>

#include "aio/fail.hpp"

namespace swapline::python {
namespace {

using nb::dlpack::dltensor;

constexpr std::int32_t on_cpu = 1;
constexpr std::int32_t on_cuda = 2;
constexpr std::int32_t on_pinned_host = 3;
constexpr std::int32_t on_managed_cuda = 13;

// DLPack's type code for each DType.
constexpr std::array<std::uint8_t, dtype_count> dlpack_codes = {
    2, 4, 2, 10, 2, 6, 1, 0, 1, 0, 1, 0, 1, 0, 5, 5, 12, 11, 13, 14, 15, 16, 17};

/// DLPack's table of C functions, which a producer may put on its type. It takes a fiftieth of the
/// time of `__dlpack__`, which matters to a step over thousands of small parameters.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const void* older;
  std::array<const void*, 3> owning_conversions;
  int (*view)(void* object, dltensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device, void** stream);
};

const ExchangeApi* exchange_api_of(nb::handle type) {
  // Holding the types keeps their addresses from being reused. Never destroyed, as Python may be
  // gone.
  static auto& known = *new std::vector<std::pair<nb::handle, const ExchangeApi*>>;
  for (const auto& [seen, api] : known) {
    if (seen.is(type)) return api;
  }
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    api =
        static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (api->major_version != 1 || api->view == nullptr) api = nullptr;
  }
  return known.emplace_back(type.inc_ref(), api).second;
}

/// Returns false if the memory is not contiguous.
bool describe_memory(const dltensor& tensor, TensorView& view) {
  // Packed types, such as two f4 in a byte, count their lanes as a last dimension.
  const nb::dlpack::dtype type = tensor.dtype;
  unsigned code = 0;
  while (code < dtype_count &&
         (dlpack_codes[code] != type.code || bits_of(static_cast<DType>(code)) != type.bits))
    ++code;
  if (code == dtype_count) {
    fail(ErrorCode::invalid_argument, "elements of DLPack code {} and {} bits are not supported",
         type.code, type.bits);
  }
  const std::int32_t device = tensor.device.device_type;
  const bool on_gpu = device == on_cuda || device == on_managed_cuda;
  if (!on_gpu && device != on_cpu && device != on_pinned_host) {
    fail(ErrorCode::invalid_argument,
         "it is on neither the CPU nor a CUDA GPU, but on DLPack device type {}", device);
  }
  view.data =
      tensor.data == nullptr ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  view.dtype = static_cast<DType>(code);
  view.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  if (type.lanes > 1) view.shape.push_back(type.lanes);
  view.place = on_gpu ? Place::cuda(tensor.device.device_id) : Place::host();

  std::int64_t expected = 1;
  for (std::int32_t axis = tensor.strides != nullptr ? tensor.ndim : 0; axis-- > 0;) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return view.count() == 0;
    expected *= tensor.shape[axis];
  }
  return true;
}

bool import_directly(nb::handle object, Array& array) {
  const ExchangeApi* api = exchange_api_of(object.type());
  dltensor tensor;
  if (api == nullptr || api->view(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  if (!describe_memory(tensor, array.view)) return false;
  Place& place = array.view.place;
  if (!place.on_host() && api->current_stream(on_cuda, place.gpu, &place.stream) != 0)
    throw nb::python_error();
  array.owner = nb::borrow(object);
  return true;
}

/// torch does not export what requires a gradient, and orders nothing unless it is given a stream.
nb::object exportable(nb::handle object) {
  nb::object plain =
      nb::hasattr(object, "requires_grad") ? object.attr("detach")() : nb::borrow(object);
  if (!nb::hasattr(plain, "__dlpack_device__")) return plain;
  const auto device = nb::cast<std::int32_t>(nb::int_(plain.attr("__dlpack_device__")()[0]));
  constexpr int legacy_default_stream = 1;
  if (device == on_cuda || device == on_managed_cuda)
    return plain.attr("__dlpack__")(nb::arg("stream") = legacy_default_stream);
  return device == on_cpu && nb::hasattr(plain, "requires_grad") ? plain.attr("__dlpack__")()
                                                                 : plain;
}

template <class Imported>
bool import_as(nb::handle object, Array& array) {
  Imported imported;
  if (!nb::try_cast(object, imported, false)) {
    fail(ErrorCode::invalid_argument,
         "it must be {} array with DLPack or the buffer protocol, and this {} is not",
         Imported::ReadOnly ? "an" : "a writable", nb::inst_name(object).c_str());
  }
  const dltensor tensor{const_cast<void*>(static_cast<const void*>(imported.data())),
                        {imported.device_type(), imported.device_id()},
                        static_cast<std::int32_t>(imported.ndim()),
                        imported.dtype(),
                        const_cast<std::int64_t*>(imported.shape_ptr()),
                        const_cast<std::int64_t*>(imported.stride_ptr())};
  array.owner = nb::capsule(new Imported(imported),
                            [](void* held) noexcept { delete static_cast<Imported*>(held); });
  return describe_memory(tensor, array.view);
}

}  // namespace

Array import_array(nb::handle object, Use use) {
  // Made once, since a batch asks thousands of times. Never destroyed, as Python may be gone.
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const nb::handle is_conj = PyUnicode_InternFromString("is_conj");
  static const nb::handle data = PyUnicode_InternFromString("data");
  Array array;
  if (!nb::hasattr(object, is_neg)) {
    import_array(object, use, array);
    return array;
  }
  // torch may leave a change of sign pending, which DLPack cannot express.
  const bool is_lazy =
      nb::cast<bool>(object.attr(is_neg)()) || nb::cast<bool>(object.attr(is_conj)());
  if (is_lazy && use == Use::target) {
    fail(ErrorCode::invalid_argument,
         "it is written in place, so it cannot be a negated or conjugated view");
  }
  // An alias of our own keeps the memory even if the caller gives the tensor other `data`.
  import_array(is_lazy ? object.attr("clone")() : nb::getattr(object, data), use, array);
  return array;
}

void import_array(nb::handle object, Use use, Array& array) {
  if (import_directly(object, array)) return;
  try {
    const nb::object plain = exportable(object);
    if (use == Use::source ? import_as<nb::ndarray<nb::ro>>(plain, array)
                           : import_as<nb::ndarray<>>(plain, array))
      return;
    if (use == Use::source && nb::hasattr(object, "contiguous"))
      return import_array(object.attr("contiguous")(), use, array);
    if (use == Use::source && nb::hasattr(object, "copy"))
      return import_array(object.attr("copy")("C"), Use::target, array);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(ErrorCode::invalid_argument, "it is not a dense array in memory: {}",
         nb::str(error.value()).c_str());
  }
  fail(ErrorCode::invalid_argument, "it is written in place, so it must be contiguous");
}

}  // namespace swapline::python
