// The Python module rl_trainers.capture._executor. It knows memory by address, and nothing of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "program.h"

namespace py = pybind11;

namespace executor {

Catalogue::~Catalogue() = default;

void fail_index(Size index, Size limit) {
  throw std::out_of_range("index " + std::to_string(index) + " is out of bounds for size " + std::to_string(limit));
}

void fail_division() { throw std::runtime_error("ZeroDivisionError"); }

}  // namespace executor

PYBIND11_MODULE(_executor, module) {
  using namespace executor;
  module.attr("MAX_RANK") = kMaxRank;
  module.attr("MAX_REGISTERS") = kMaxRegisters;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def("functions", [] {
    std::vector<InstructionSet::Key> keys;
    for (const auto& entry : instruction_sets().back().functions) keys.push_back(entry.first);
    return keys;
  });
  py::class_<Program, std::shared_ptr<Program>>(module, "Program", py::module_local())
      .def(py::init<const std::string&, Sizes, const std::vector<std::pair<std::uintptr_t, Size>>&>())
      .def("__len__", &Program::size)
      .def("add_map", &Program::add_map)
      .def("add_reduce", &Program::add_reduce)
      .def("add_product", &Program::add_product)
      .def("add_index", &Program::add_index)
      .def("add_adam", &Program::add_adam)
      .def("add_call", &Program::add_call)
      .def("add_callback", [](Program& program, py::function callback) { program.add_callback([callback] { callback(); }); })
      .def("bind", &Program::bind)
      .def("run", &Program::run)
      .def("repeat", &Program::repeat);
}
