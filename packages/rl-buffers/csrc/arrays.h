// NumPy arrays as checked spans, and the release of the GIL on long calls.
#pragma once

#include <pybind11/numpy.h>

#include <optional>
#include <vector>

#include "span.h"

namespace rl {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Shape = std::vector<py::ssize_t>;

inline Shape shape_of(const py::array& array) { return {array.shape(), array.shape() + array.ndim()}; }

inline void require_aligned(const void* address, size_t alignment) {
  require(reinterpret_cast<std::uintptr_t>(address) % alignment == 0, "An array is not aligned.");
}

template <class T>
Span<const T> in(const Array<T>& array) {
  require_aligned(array.data(), alignof(T));
  return {array.data(), array.size()};
}

template <class T>
Span<T> out(Array<T>& array) {
  return {array.mutable_data(), array.size()};
}

template <class T>
Array<T> copied(const std::vector<T>& values) {
  return Array<T>(py::ssize_t(values.size()), values.data());
}

// The memory of an array itself, never of a converted copy.
template <class T>
Span<T> raw(py::handle object, bool written) {
  require(py::isinstance<py::array>(object), "Expected a NumPy array.");
  const auto array = py::reinterpret_borrow<py::array>(object);
  require(array.flags() & py::array::c_style && !array.dtype().has_fields() && array.dtype().kind() != 'O',
          "Expected a contiguous array of numbers.");
  require(!written || array.writeable(), "An array is read-only.");
  require_aligned(array.data(), alignof(T));
  return {static_cast<T*>(const_cast<void*>(array.data())), array.nbytes() / i64(sizeof(T))};
}

// Taking the GIL back can cost a whole switch interval, so short calls keep it.
template <class Work>
void run(bool is_long, Work work) {
  std::optional<py::gil_scoped_release> released;
  if (is_long) released.emplace();
  work();
}

}  // namespace rl
