// The Python bindings. src/rl_buffers/_core.pyi gives their types.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "direct.h"
#include "pool.h"

using namespace rl;

namespace {

template <class Result, class Function>
Array<Result> map(const Array<i64>& values, Function function) {
  Array<Result> results(shape_of(values));
  std::transform(in(values).begin(), in(values).end(), results.mutable_data(), function);
  return results;
}

struct Arrays {
  py::list kept;
};

// An index that keeps its arrays alive.
struct OwningIndex : Arrays, Index {
  OwningIndex(const py::function& allocate, const Rules& rules)
      : Index(Memory([&allocate, kept = py::list(Arrays::kept)](const std::string& name, i64 bytes) mutable {
                const py::object array = allocate(name, bytes);
                kept.append(array);
                require_aligned(raw<char>(array, true).begin(), alignof(double));
                return raw<char>(array, true).slice(0, bytes).begin();
              }),
              rules) {}
};

// One value for each row of a write, or None.
template <class T>
Span<const T> per_row(py::handle values, i64 rows, py::list& kept) {
  if (values.is_none()) return {};
  const auto array = py::cast<Array<T>>(values);
  require(array.size() == rows, "An array does not have one value for each row.");
  kept.append(array);
  return in(array);
}

Span<const std::uint8_t> flags_per_row(py::handle values, i64 rows, py::list& kept) {
  const Span<const bool> flags = per_row<bool>(values, rows, kept);
  return {reinterpret_cast<const std::uint8_t*>(flags.begin()), flags.size()};
}

py::tuple write_rows(OwningIndex& index, i64 streams, i64 steps, py::handle keys, py::handle starts, const py::list& ends,
                     py::handle versions, py::handle priorities, py::handle places, py::handle inherits) {
  require(streams > 0 && steps > 0 && streams <= kMaxCapacity && steps <= kMaxCapacity, "A batch is out of range.");
  const i64 rows = streams * steps;
  py::list kept;
  Write batch{streams, steps, per_row<i64>(keys, rows, kept), per_row<i64>(versions, rows, kept),
              per_row<i64>(places, rows, kept), flags_per_row(inherits, rows, kept), flags_per_row(starts, rows, kept),
              {}, per_row<double>(priorities, rows, kept)};
  for (py::handle flags : ends) batch.ends.push_back(flags_per_row(flags, rows, kept));
  Array<i64> ids(rows), slots(rows);
  std::vector<i64> ended;
  run(rows > 4096, [&, ids = out(ids), slots = out(slots)] { ended = index.write(batch, ids, slots); });
  return py::make_tuple(ids, slots, index.rules.whole ? py::object(copied(ended)) : py::none());
}

py::tuple draw(OwningIndex& index, i64 count, double beta, bool weigh) {
  Array<i64> slots(count);
  Array<float> weights(weigh ? count : 0);
  run(count > 4096, [&, slots = out(slots), weights = out(weights)] { index.draw(slots, weights, beta); });
  return py::make_tuple(slots, weigh ? py::object(weights) : py::none());
}

py::tuple windows(const OwningIndex& index, const Array<i64>& anchors, i64 before, i64 after) {
  require(before >= 0 && after >= 0 && before <= kMaxCapacity && after <= kMaxCapacity, "A window is out of range.");
  Shape shape = shape_of(anchors);
  Array<i64> lengths(shape);
  shape.push_back(before + 1 + after);
  Array<i64> slots(shape);
  index.chains.windows(in(anchors), before, after, out(slots), out(lengths));
  return py::make_tuple(slots, lengths);
}

py::tuple seek(const OwningIndex& index, const Array<i64>& starts, const Array<i64>& distances) {
  Array<i64> slots(shape_of(starts)), gone(shape_of(starts));
  for (i64 i = 0; i < starts.size(); ++i) {
    const auto reached = index.chains.seek(in(starts)[i], in(distances)[i]);
    out(slots)[i] = reached.slot;
    out(gone)[i] = reached.distance;
  }
  return py::make_tuple(slots, gone);
}

// The rows of the chains that end in `tails`, oldest first, and each chain's length.
py::tuple chains(const OwningIndex& index, const Array<i64>& tails) {
  std::vector<i64> slots, lengths;
  for (i64 tail : in(tails)) {
    const std::vector<i64> chain = index.chains.backwards(tail);
    slots.insert(slots.end(), chain.rbegin(), chain.rend());
    lengths.push_back(i64(chain.size()));
  }
  return py::make_tuple(copied(slots), copied(lengths));
}

// A new tensor for each field, by its key.
py::dict gather(py::handle table, i64 width, const Array<i64>& slots, const Fields& fields) {
  const Fields::Batch batch = fields.empty({slots.shape(), slots.shape() + slots.ndim()}, slots.size());
  if (slots.size() > 0) {
    const Records records(raw<char>(table, false), width, batch.columns, slots.size());
    run(records.is_long(), [&, slots = in(slots)] { records.gather(slots); });
  }
  py::dict leaves;
  for (size_t i = 0; i < fields.all.size(); ++i) leaves[fields.all[i].key] = batch.tensors[i];
  return leaves;
}

// Takes an array for each field.
void scatter(py::handle table, i64 width, const Array<i64>& slots, const Fields& fields, const py::list& arrays) {
  require(arrays.size() == fields.all.size(), "Each field needs one array.");
  if (slots.size() == 0) return;
  std::vector<Column> columns;
  std::vector<py::object> kept;
  for (const Fields::Field& field : fields.all) {
    kept.push_back(py::array::ensure(arrays[kept.size()], py::array::c_style));
    require(bool(kept.back()), "Expected a NumPy array.");
    columns.push_back({field.offset, field.width, raw<char>(kept.back(), false)});
  }
  const Records records(raw<char>(table, true), width, columns, slots.size());
  run(records.is_long(), [&, slots = in(slots)] { records.scatter(slots); });
}

Pool pool(py::handle blocks) { return Pool(raw<Pool::Block>(blocks, true)); }

py::object pool_allocate(py::handle blocks, const Array<i64>& lengths) {
  i64 total = 0;
  for (i64 length : in(lengths)) {
    require(length > 0 && length <= kMaxCapacity, "An item's length is out of range.");
    total += length;
  }
  Array<i64> result(total);
  return pool(blocks).allocate(in(lengths), out(result)) ? py::object(result) : py::none();
}

py::tuple pool_blocks(py::handle blocks, const Array<i64>& items) {
  const Pool source(raw<Pool::Block>(blocks, false));
  std::vector<i64> result, ends;
  for (i64 item : in(items)) {
    source.follow(item, [&](i64 block) { result.push_back(block); });
    ends.push_back(i64(result.size()));
  }
  return py::make_tuple(copied(result), copied(ends));
}

void pool_assign(py::handle blocks, py::handle table, i64 width, const Array<i64>& slots, const Array<i64>& items,
                 const Array<i64>& fresh) {
  require(width > 0, "A row holds at least one item.");
  Pool target = pool(blocks);
  target.assign(raw<std::uint32_t>(table, true), width, in(slots), in(items));
  for (i64 item : in(fresh)) target.release(item);
}

py::tuple frame_labels(const Array<std::uint8_t>& overlaps, const Array<i64>& before) {
  require(overlaps.ndim() == 2 && before.ndim() == 2 && before.size() > 0, "Expected [stream, step] and [stream, frame].");
  Array<i64> labels(Shape{overlaps.size(), 2 * before.shape(1)});
  const auto fresh = label_frames(in(overlaps), overlaps.shape(1), before.shape(1), in(before), out(labels));
  return py::make_tuple(labels, copied(fresh));
}

// `rewards` is [row, component], and holds episodes of the given lengths one after another.
Array<double> returns_to_go(const Array<double>& rewards, const Array<i64>& lengths, double gamma) {
  require(rewards.ndim() == 2, "Expected [row, component].");
  Array<double> returns(shape_of(rewards), in(rewards).begin());
  const i64 width = rewards.shape(1);
  i64 start = 0;
  for (i64 length : in(lengths)) {
    require(length > 0 && length <= rewards.shape(0) - start, "An episode's length is out of range.");
    const Span<double> episode = out(returns).slice(start * width, length * width);
    for (i64 i = episode.size() - width - 1; i >= 0; --i) episode[i] += gamma * episode[i + width];
    start += length;
  }
  return returns;
}

const Priorities& priorities_of(const OwningIndex& index) {
  require(index.priorities.has_value(), "This index has no priorities.");
  return *index.priorities;
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  using Self = OwningIndex;
  using Slots = const Array<i64>&;
  using Long = py::call_guard<py::gil_scoped_release>;

  py::class_<Self> index(module, "Index", py::module_local());
  index
      .def(py::init([](const py::function& allocate, i64 capacity, i64 history, i64 future, i64 stride, bool whole,
                       i64 group, bool weighted, double half_life, bool takes, i64 max_staleness, bool skips) {
             return new Self(allocate, {capacity, history, future, stride, whole, group, weighted, half_life, takes,
                                        max_staleness, skips});
           }),
           py::arg("allocate"), py::arg("capacity"), py::arg("history") = 0, py::arg("future") = 0,
           py::arg("stride") = 1, py::arg("whole") = false, py::arg("group") = 0, py::arg("weighted") = false,
           py::arg("half_life") = 0.0, py::arg("takes") = false, py::arg("max_staleness") = -1, py::arg("skips") = false)
      .def("write", write_rows)
      .def("commit", &Self::commit)
      .def("recover", &Self::recover)
      .def("rebuild", &Self::rebuild, Long())
      .def("reset_sampler", &Self::reset_sampler, Long())
      .def("refill", &Self::refill)
      .def("draw", draw)
      .def("update", [](Self& self, Slots ids, const Array<double>& values) { self.update(in(ids), in(values)); })
      .def("check_update",
           [](Self& self, Slots ids, const Array<double>& values) { self.check_update(in(ids), in(values)); })
      .def("advance_version", &Self::advance_version)
      .def("seed", [](Self& self, u64 seed) { self.counters.random.state = scramble(seed); })
      .def("windows", windows)
      .def("seek", seek)
      .def("chains", chains)
      .def("ids", [](Self& self, Slots slots) { return map<i64>(slots, [&](i64 s) { return self.chains.id(s); }); })
      .def("find", [](Self& self, Slots ids) { return map<i64>(ids, [&](i64 id) { return self.chains.find(id); }); })
      .def("next", [](Self& self, Slots slots) { return map<i64>(slots, [&](i64 s) { return self.chains.next(s); }); })
      .def("ended", [](Self& self, Slots slots) { return map<bool>(slots, [&](i64 s) { return self.chains.ended[s]; }); })
      .def("tails",
           [](Self& self, Slots keys) {
             return map<i64>(keys, [&](i64 key) {
               const Streams::Entry& stream = self.streams.find(key);
               return stream.state == Streams::kUnused ? kNone : self.chains.find(stream.tail_id);
             });
           })
      .def("priorities",
           [](Self& self, Slots slots) { return map<double>(slots, [&](i64 s) { return priorities_of(self).highest[s]; }); })
      .def("locate",
           [](Self& self, double fraction) {
             i64 slot;
             priorities_of(self).locate({&fraction, 1}, {&slot, 1});
             return slot;
           })
      .def("uniform",
           [](Self& self, i64 count) {
             Array<double> values(count);
             for (double& value : out(values)) value = self.counters.random.uniform();
             return values;
           })
      .def_property("alpha", [](Self& self) { return self.counters.alpha; }, &Self::set_alpha)
      .def_property_readonly("total", [](Self& self) { return priorities_of(self).total(); })
      .def_property_readonly("available", [](Self& self) { return self.drawable.size(); })
      .def_property_readonly("filled", &Self::filled)
      .def_property_readonly("stream_bytes", [](Self& self) { return self.streams.used_bytes(); });

  using Counters = Index::Counters;
  const std::pair<const char*, u64 Counters::*> counters[] = {
      {"size", &Counters::size},       {"written", &Counters::written}, {"sampled", &Counters::sampled},
      {"batches", &Counters::batches}, {"dropped", &Counters::dropped}, {"version", &Counters::version},
      {"token", &Counters::token},     {"next_id", &Counters::next_id}, {"wanted", &Counters::wanted}};
  for (const auto& [name, field] : counters) {
    index.def_property(
        name, [field = field](Self& self) { return self.counters.*field; },
        [field = field](Self& self, u64 value) { self.counters.*field = value; });
  }

  py::class_<Fields>(module, "Fields", py::module_local()).def(py::init<const py::list&>());
  py::class_<Direct>(module, "Direct", py::module_local())
      .def(py::init<Self&, const py::object&, i64, const Fields&, i64, i64, const std::vector<i64>&>(), py::keep_alive<1, 2>())
      .def("write", &Direct::write)
      .def("read", &Direct::read)
      .def("read_into", &Direct::read_into);
  module.def("gather", gather);
  module.def("scatter", scatter);
  module.def("pool_allocate", pool_allocate);
  module.def("pool_blocks", pool_blocks);
  module.def("pool_assign", pool_assign);
  module.def("frame_labels", frame_labels);
  module.def("returns_to_go", returns_to_go);
}
