// Some fields of a record, as tensors: makes them for a read, and finds them in nested data for a write.
#pragma once

#include "dlpack.h"
#include "records.h"

namespace rl {

namespace py = pybind11;

class Fields {
 public:
  struct Field {
    py::tuple key;
    i64 offset, width;  // In bytes.
    dlpack::Dtype dtype;
    std::vector<i64> shape;
  };
  // A column for each field, in their order, and the tensors that own them.
  struct Batch {
    std::vector<Column> columns;
    std::vector<py::object> tensors;
  };

  // Each item is a key, an offset into the record, an empty tensor of the dtype, and the shape of one row.
  explicit Fields(const py::list& items) {
    for (py::handle item : items) {
      const auto [key, offset, like, shape] = item.cast<std::tuple<py::tuple, i64, py::object, py::tuple>>();
      const auto view = torch.view(like);
      require(view && !key.empty(), "A field needs a key, and a tensor on the host.");
      Field field{key, offset, view->dtype.bits / 8 * view->dtype.lanes, view->dtype, {}};
      i64 extent = field.width;
      for (py::handle each : shape) {
        const i64 size = field.shape.emplace_back(each.cast<i64>());
        require(size >= 0 && extent > 0 && size <= kMostBytes / extent, "A field's shape is out of range.");
        extent *= std::max(size, i64(1)), field.width *= size;
      }
      widest_ = std::max(widest_, extent);
      py::dict node = names_;
      for (size_t depth = 0; depth + 1 < key.size(); ++depth) node = node.attr("setdefault")(key[depth], py::dict());
      node[key[key.size() - 1]] = all.size();
      all.push_back(field);
    }
  }

  // New tensors for a batch of `rows` rows.
  Batch empty(const std::vector<i64>& batch_shape, i64 rows) const {
    if (rows > kMostBytes / widest_) throw std::bad_alloc();
    Batch batch;
    batch.columns.reserve(all.size()), batch.tensors.reserve(all.size());
    std::vector<i64> shape = batch_shape;
    for (const Field& field : all) {
      shape.resize(batch_shape.size());
      shape.insert(shape.end(), field.shape.begin(), field.shape.end());
      auto [tensor, memory] = torch.empty(field.dtype, shape, rows * field.width);
      batch.columns.push_back({field.offset, field.width, memory});
      batch.tensors.push_back(std::move(tensor));
    }
    return batch;
  }

  // The tensors of `data` and of the mappings of its own type within it, if they are exactly the fields,
  // and their memory can be copied as it is. With `among_others`, `data` itself may hold more.
  std::optional<Batch> find(py::handle data, const std::vector<i64>& batch_shape, i64 rows, bool among_others = false) const {
    Batch batch{std::vector<Column>(all.size()), std::vector<py::object>(all.size())};
    if (rows > kMostBytes / widest_ || !collect(data, names_, batch_shape, rows, batch, among_others)) return {};
    if (!std::all_of(batch.tensors.begin(), batch.tensors.end(), [](const auto& found) { return bool(found); })) return {};
    return batch;
  }

  // The tensors of a batch, nested as their keys are. Each inner dict becomes `wrap(dict, argument)`.
  py::dict nest(const Batch& batch, py::handle wrap, py::handle argument) const { return nest(batch, wrap, argument, names_); }

  dlpack::Torch torch;
  std::vector<Field> all;

 private:
  static constexpr i64 kMostBytes = i64(1) << 60;

  bool collect(py::handle data, py::handle names, const std::vector<i64>& lead, i64 rows, Batch& batch,
               bool among_others = false) const {
    for (py::handle pair : data.attr(items_)()) {
      if (!PyTuple_Check(pair.ptr()) || PyTuple_GET_SIZE(pair.ptr()) != 2) return false;
      const py::handle value = PyTuple_GET_ITEM(pair.ptr(), 1);
      const py::handle known = PyDict_GetItem(names.ptr(), PyTuple_GET_ITEM(pair.ptr(), 0));
      if (!known && among_others) continue;
      if (!known) return false;
      if (PyDict_Check(known.ptr())) {
        if (Py_TYPE(value.ptr()) != Py_TYPE(data.ptr()) || !collect(value, known, lead, rows, batch)) return false;
        continue;
      }
      const size_t number = PyLong_AsSize_t(known.ptr());
      const Field& field = all[number];
      const auto view = torch.view(value);
      if (!view || !view->data || view->dtype != field.dtype) return false;
      if (size_t(view->ndim) != lead.size() + field.shape.size() || !std::equal(lead.begin(), lead.end(), view->shape) ||
          !std::equal(field.shape.begin(), field.shape.end(), view->shape + lead.size())) {
        return false;
      }
      // Torch conjugates and negates lazily: the memory of such a view holds other numbers than it shows.
      if (field.dtype.code == dlpack::kComplex) return false;
      if (field.dtype.code == dlpack::kFloat && value.attr(is_neg_)().ptr() == Py_True) return false;
      batch.columns[number] = {field.offset, field.width, {static_cast<char*>(view->data) + view->byte_offset, rows * field.width}};
      batch.tensors[number] = py::reinterpret_borrow<py::object>(value);
    }
    return true;
  }

  py::dict nest(const Batch& batch, py::handle wrap, py::handle argument, const py::dict& names) const {
    py::dict tree;
    for (const auto& [name, known] : names) {
      if (!PyDict_Check(known.ptr())) tree[name] = batch.tensors[PyLong_AsSize_t(known.ptr())];
      else tree[name] = wrap(nest(batch, wrap, argument, py::reinterpret_borrow<py::dict>(known)), argument);
    }
    return tree;
  }

  static py::object interned(const char* name) { return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(name)); }

  py::dict names_;  // Nested as the keys are, with the numbers of the fields as leaves.
  py::object items_ = interned("items"), is_neg_ = interned("is_neg");
  i64 widest_ = 8;
};

}  // namespace rl
