// Reads and makes torch tensors without linking libtorch, through the C exchange table of DLPack 1.
//
// A round trip through NumPy costs about a microsecond for each tensor, which would be most of a small sample.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <vector>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "span.h"

namespace rl::dlpack {

namespace py = pybind11;

// The standard fixes the layout of these four.
struct Dtype {
  std::uint8_t code, bits;
  std::uint16_t lanes;
  bool operator==(const Dtype&) const = default;
};
struct View {
  void* data;
  std::int32_t device_type, device_id, ndim;
  Dtype dtype;
  i64 *shape, *strides;
  u64 byte_offset;
};
struct Managed {
  std::uint32_t major, minor;
  void* context;
  void (*deleter)(Managed*);
  u64 flags;
  View view;
};
struct Table {
  std::uint32_t major, minor;
  void *previous, *allocate, *export_managed;
  int (*import_managed)(Managed*, void** object);
  int (*export_view)(void* object, View*);
};
static_assert(sizeof(View) == 48 && sizeof(Managed) == 80);

constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kFloat = 2, kComplex = 5;
constexpr Dtype kInt64{0, 64, 1}, kFloat32{kFloat, 32, 1}, kBool{6, 8, 1};

class Torch {
 public:
  Torch() : type_(py::module_::import("torch").attr("Tensor")) {
    table_ = type_.attr("__dlpack_c_exchange_api__").cast<py::capsule>().get_pointer<Table>();
    require(table_->major == 1, "This torch has a version of DLPack that rl-buffers does not know.");
  }

  // Of a plain, contiguous tensor on the host. It holds while the tensor lives and keeps its shape.
  std::optional<View> view(py::handle object) const {
    View view;
    if (!py::type::handle_of(object).is(type_)) return {};
    if (table_->export_view(object.ptr(), &view) != 0) return PyErr_Clear(), std::nullopt;
    if (view.device_type != kCpu) return {};
    i64 stride = 1;
    for (i64 dim = view.ndim - 1; dim >= 0; stride *= view.shape[dim--]) {
      if (view.strides && view.shape[dim] != 1 && view.strides[dim] != stride) return {};
    }
    return view;
  }

  // A new tensor that owns its memory, and that memory.
  std::pair<py::object, Span<char>> empty(Dtype dtype, const std::vector<i64>& shape, i64 bytes) const {
    constexpr size_t kAlignment = 64;
    const size_t ndim = shape.size(), head = sizeof(Managed) + 2 * ndim * sizeof(i64);
    char* block = static_cast<char*>(std::malloc(head + kAlignment + size_t(bytes)));
    if (!block) throw std::bad_alloc();
    char* data = aligned(block + head, kAlignment);
#if defined(MADV_HUGEPAGE)
    if (bytes >= 1 << 22) madvise(aligned(data, 4096), size_t(bytes) - 4096, MADV_HUGEPAGE);
#endif
    i64 *sizes = reinterpret_cast<i64*>(block + sizeof(Managed)), *strides = sizes + ndim;
    std::copy(shape.begin(), shape.end(), sizes);
    for (i64 dim = i64(ndim) - 1, stride = 1; dim >= 0; stride *= std::max(sizes[dim--], i64(1))) strides[dim] = stride;
    const View view{data, kCpu, 0, std::int32_t(ndim), dtype, sizes, strides, 0};
    void* object;
    Managed* managed = new (block) Managed{1, 0, nullptr, [](Managed* self) { std::free(self); }, 0, view};
    if (table_->import_managed(managed, &object) != 0) throw py::error_already_set();
    return {py::reinterpret_steal<py::object>(static_cast<PyObject*>(object)), {data, bytes}};
  }

 private:
  static char* aligned(char* address, size_t alignment) {
    return address + (alignment - reinterpret_cast<std::uintptr_t>(address) % alignment) % alignment;
  }

  py::object type_;
  const Table* table_;
};

}  // namespace rl::dlpack
