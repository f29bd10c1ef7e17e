// A whole write or read in one call, for a buffer whose rows are records and nothing else.
//
// Writing one step or reading a small batch is nearly all overhead, and a learner does both at every step.
#pragma once

#include "arrays.h"
#include "fields.h"
#include "index.h"

namespace rl {

class Direct {
 public:
  // `key`, `start` and `ends` number the fields with the stream's key, `is_init` and the flags; kNone if absent.
  Direct(Index& index, const py::object& table, i64 width, const Fields& fields, i64 key, i64 start,
         const std::vector<i64>& ends)
      : owner_(table), index_(index), table_(raw<char>(table, true)),
        width_(width), fields_(fields), key_(key), start_(start), ends_(ends) {
    require_scalar(key, dlpack::kInt64), require_scalar(start, dlpack::kBool);
    for (i64 end : ends) require(end != kNone, "A flag is out of range."), require_scalar(end, dlpack::kBool);
  }

  // The ids of the rows. If the data would have to be converted or refused, None, and nothing is changed.
  py::object write(py::handle data, const std::vector<i64>& shape, i64 time_dims) const {
    const i64 dims = i64(shape.size());
    if (time_dims < 0 || time_dims > 1 || dims < time_dims || dims > time_dims + 1) return py::none();
    const i64 streams = dims > time_dims ? shape.front() : 1, steps = time_dims ? shape.back() : 1;
    if (streams <= 0 || steps <= 0 || streams > kMaxCapacity || steps > kMaxCapacity) return py::none();
    const i64 rows = streams * steps;
    const auto batch = fields_.find(data, shape, rows);
    if (!batch) return py::none();

    Write write{streams, steps, column<i64>(*batch, key_), {}, {}, {}, column<std::uint8_t>(*batch, start_), {}, {}};
    for (i64 end : ends_) write.ends.push_back(column<std::uint8_t>(*batch, end));
    // Rows of one stream must not be interleaved, and rising keys show that each row has its own.
    for (i64 i = steps; steps > 1 && i < write.keys.size(); i += steps) {
      if (write.keys[i] <= write.keys[i - steps]) return py::none();
    }
    const Records records(table_, width_, batch->columns, rows);
    const auto [ids, memory] = fields_.torch.empty(dlpack::kInt64, shape, rows * 8);
    std::vector<i64> slots(rows);
    run(rows > 4096 || records.is_long(), [&, ids = reinterpret_cast<i64*>(memory.begin())] {
      index_.write(write, {ids, rows}, {slots.data(), rows});
      records.scatter({slots.data(), rows});
      index_.commit();
    });
    return ids;
  }

  // The rows as `wrap(entries, size)`, with their ids under "index" and any weights under "weight".
  py::object read(py::handle anchors, py::handle weights, py::handle wrap, py::handle size) const {
    const Span<const i64> slots = raw<const i64>(anchors, false);
    const i64 rows = slots.size();
    const std::vector<i64> shape{rows};
    const Fields::Batch batch = fields_.empty(shape, rows);
    const Records records(table_, width_, batch.columns, rows);
    const auto [ids, memory] = fields_.torch.empty(dlpack::kInt64, shape, rows * 8);
    run(records.is_long(), [&, ids = reinterpret_cast<i64*>(memory.begin())] {
      records.gather(slots);
      for (i64 i = 0; i < rows; ++i) ids[i] = index_.chains.id(slots[i]);
    });
    const py::dict entries = fields_.nest(batch, wrap, size);
    entries[index_key_] = ids;
    if (!weights.is_none()) {
      const Span<char> given = raw<char>(weights, false).slice(0, rows * 4);
      const auto [tensor, target] = fields_.torch.empty(dlpack::kFloat32, shape, given.size());
      std::copy(given.begin(), given.end(), target.begin());
      entries[weight_key_] = tensor;
    }
    return wrap(entries, size);
  }

  // Overwrites a batch that `read` returned. If its tensors no longer fit, false, and nothing is changed.
  bool read_into(py::handle anchors, py::handle weights, py::handle data) const {
    const Span<const i64> slots = raw<const i64>(anchors, false);
    const i64 rows = slots.size();
    const auto batch = fields_.find(data, {rows}, rows, true);
    const auto vector = [&](py::handle key, dlpack::Dtype dtype) -> void* {
      for (py::handle pair : data.attr("items")()) {
        if (!key.equal(pair[py::int_(0)])) continue;
        const auto view = fields_.torch.view(py::object(pair[py::int_(1)]));
        if (!view || view->dtype != dtype || view->ndim != 1 || view->shape[0] != rows) break;
        return static_cast<char*>(view->data) + view->byte_offset;
      }
      return nullptr;
    };
    i64* const ids = static_cast<i64*>(vector(index_key_, dlpack::kInt64));
    char* const target = weights.is_none() ? nullptr : static_cast<char*>(vector(weight_key_, dlpack::kFloat32));
    if (!batch || !ids || (!target && !weights.is_none())) return false;
    const Records records(table_, width_, batch->columns, rows);
    run(records.is_long(), [&] {
      records.gather(slots);
      for (i64 i = 0; i < rows; ++i) ids[i] = index_.chains.id(slots[i]);
    });
    if (target) std::copy_n(raw<char>(weights, false).slice(0, rows * 4).begin(), rows * 4, target);
    return true;
  }

 private:
  void require_scalar(i64 number, dlpack::Dtype dtype) const {
    if (number == kNone) return;
    const Fields::Field& field = fields_.all.at(size_t(number));
    require(field.dtype == dtype && field.width == dtype.bits / 8, "A key or flag has the wrong type.");
  }

  template <class T>
  static Span<const T> column(const Fields::Batch& batch, i64 number) {
    if (number == kNone) return {};
    const Span<char> bytes = batch.columns[size_t(number)].dense;
    require_aligned(bytes.begin(), alignof(T));
    return {reinterpret_cast<const T*>(bytes.begin()), bytes.size() / i64(sizeof(T))};
  }

  py::object owner_;
  Index& index_;
  Span<char> table_;
  i64 width_;
  Fields fields_;
  i64 key_, start_;
  std::vector<i64> ends_;
  py::str index_key_{"index"}, weight_key_{"weight"};
};

}  // namespace rl
