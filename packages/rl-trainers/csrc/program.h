// A list of instructions over blocks of memory. Each instruction is checked as it is added.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "instructions.h"
#include "processor.h"

namespace executor {

using Sizes = std::vector<Size>;
// A block's number, the offset and the strides in elements, and the type.
using View = std::tuple<int, Size, Sizes, int>;
// A function's name, the type of its result and the registers of its arguments.
using Formula = std::vector<std::tuple<std::string, int, std::vector<int>>>;

inline void require(bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(fault);
}

inline Size times(Size a, Size b) {
  require(a >= 0 && b >= 0, "A size, stride or offset is negative.");
  require(b == 0 || a <= (Size{1} << 56) / b, "A size, stride or offset is too large.");
  return a * b;
}

inline Size count_of(const Sizes& shape) {
  Size count = 1;
  for (Size size : shape) count = times(count, size);
  return count;
}

inline int item_size(int type) {
  constexpr int sizes[] = {4, 8, 8, 4, 2, 1, 1};
  require(type >= 0 && type <= int(Type::uint8), "There is no such type.");
  return sizes[type];
}

// Drops dimensions of size 1, and joins neighbours that all operands walk through evenly.
inline Shape simplified(const Sizes& sizes, const std::vector<const View*>& views, std::vector<Operand>& operands) {
  const auto strides = [&](size_t operand) -> const Sizes& { return std::get<2>(*views[operand]); };
  std::vector<size_t> order, kept;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    if (sizes[dim] != 1) order.push_back(dim);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return strides(0)[a] > strides(0)[b]; });
  Sizes joined;
  for (size_t dim : order) {
    bool even = !kept.empty();
    for (size_t i = 0; even && i < views.size(); ++i) even = strides(i)[kept.back()] == strides(i)[dim] * sizes[dim];
    if (even) joined.back() *= sizes[dim], kept.back() = dim;
    else joined.push_back(sizes[dim]), kept.push_back(dim);
  }
  require(kept.size() <= kMaxRank, "A tensor has too many dimensions.");
  Shape shape{std::max(int(kept.size()), 2), {1, 1}};
  for (size_t from = 0, to = shape.rank - kept.size(); from < kept.size(); ++from, ++to) {
    shape.sizes[to] = joined[from];
    for (size_t i = 0; i < views.size(); ++i) operands[i].strides[to] = strides(i)[kept[from]];
  }
  return shape;
}

class Program {
 public:
  // The first blocks are the arguments, which `bind` places anew for each run. The others never move.
  Program(const std::string& instruction_set, Sizes arguments, const std::vector<std::pair<std::uintptr_t, Size>>& fixed)
      : set_(find_instruction_set(instruction_set)), arguments_(arguments.size()), bytes_(std::move(arguments)),
        blocks_(arguments_) {
    for (const auto& [address, bytes] : fixed) blocks_.push_back((char*)address), bytes_.push_back(bytes);
  }

  size_t size() const { return instructions_.size(); }

  void add_map(const Sizes& sizes, const std::vector<View>& views, const Formula& formula) {
    require(!views.empty() && views.size() + formula.size() <= kMaxRegisters, "A formula has too many terms.");
    std::vector<Operand> operands;
    std::vector<const View*> walked;
    std::vector<int> types;
    for (const View& view : views)
      operands.push_back(checked(view, sizes)), walked.push_back(&view), types.push_back(std::get<3>(view));
    std::vector<Step> steps;
    for (const auto& [name, type, arguments] : formula) {
      const bool last = steps.size() + 1 == formula.size();
      require(arguments.size() <= 3 && (!last || type == types[0]), "A formula does not fit its result.");
      Step step{nullptr, std::uint8_t(last ? 0 : types.size()), {}};
      std::vector<int> signature{type};
      for (int argument : arguments) {
        require(argument > 0 && size_t(argument) < types.size(), "A formula reads what it has not computed.");
        step.in[signature.size() - 1] = std::uint8_t(argument);
        signature.push_back(types[argument]);
      }
      step.function = set_.find(set_.functions, name, signature);
      steps.push_back(step), types.push_back(type);
    }
    require(!formula.empty() || (views.size() == 2 && types[0] == types[1]), "A copy needs two operands of one type.");
    if (count_of(sizes) == 0) return;
    const Shape shape = simplified(sizes, walked, operands);
    instructions_.push_back(Map{shape, int(views.size()), int(formula.size()), operands_.emplace_back(operands).data(),
                                steps_.emplace_back(steps).data()});
  }

  // Both views are of one dimension, with a stride of 1.
  void add_reduce(const std::string& name, Size outer, Size length, Size inner, const View& out, const View& in) {
    require(length > 0 && std::get<2>(out) == Sizes{1} && std::get<2>(in) == Sizes{1}, "A reduction needs contiguous values.");
    const Reducer reducer = set_.find(set_.reducers, name, {std::get<3>(out), std::get<3>(in)});
    const Place result = checked(out, {times(outer, inner)}).place;
    const Place source = checked(in, {count_of({outer, length, inner})}).place;
    if (outer && inner) instructions_.push_back(Reduce{reducer, outer, length, inner, result, source});
  }

  void add_product(Size batch, Size rows, Size columns, Size depth, const View& out, const View& a, const View& b,
                   const std::optional<View>& start, bool rectify) {
    const auto matrices = [&](const View& view, Size height, Size width) {
      require(std::get<3>(view) == int(Type::float32), "A product takes float32.");
      Operand operand = checked(view, {batch, height, width});
      std::copy_n(std::get<2>(view).begin(), 3, operand.strides);
      return operand;
    };
    require(depth > 0, "A product needs terms to sum.");
    const Product product{batch, rows, columns, depth, start.has_value(), rectify, matrices(out, rows, columns),
                          matrices(a, rows, depth), matrices(b, depth, columns), matrices(start.value_or(out), rows, columns)};
    if (batch && rows && columns) instructions_.push_back(product);
  }

  // `direction` is gather, scatter or add. Indices are checked against `limit` in each run.
  void add_index(const std::string& direction, const Sizes& sizes, const View& values, const View& index,
                 const View& table, Size step, Size limit) {
    const int type = std::get<3>(values);
    require(type == std::get<3>(table) && std::get<3>(index) == int(Type::int64), "An indexed move has the wrong types.");
    require(direction == "gather" || direction == "scatter" || (direction == "add" && type <= int(Type::int64)),
            "There is no such indexed move.");
    require(limit > 0, "There is nothing to index.");
    std::vector<Operand> operands{checked(values, sizes), checked(index, sizes), checked(table, sizes, times(limit - 1, step))};
    if (count_of(sizes) == 0) return;
    const Shape shape = simplified(sizes, {&values, &index, &table}, operands);
    const Direction way = direction == "gather"    ? Direction::gather
                          : direction == "scatter" ? Direction::scatter
                                                   : Direction(int(Direction::add_float32) + type);
    instructions_.push_back(Index{shape, way, step, limit, operands[0], operands[1], operands[2]});
  }

  // The views are the weight, gradient, mean and square, and then the three factors. Each has one dimension.
  void add_adam(Size count, float mean_share, float square_share, float epsilon, const std::array<View, 5>& views) {
    Place places[5];
    for (size_t i = 0; i < views.size(); ++i) {
      require(std::get<2>(views[i]) == Sizes{1} && std::get<3>(views[i]) == int(Type::float32), "Adam takes contiguous float32.");
      places[i] = checked(views[i], {i < 4 ? count : 3}).place;
    }
    instructions_.push_back(Adam{count, mean_share, square_share, epsilon, places[0], places[1], places[2], places[3], places[4]});
  }

  // Each argument is a block's number and an offset in bytes.
  void add_call(std::shared_ptr<Program> callee, const std::vector<std::pair<int, Size>>& arguments) {
    require(callee && callee.get() != this && arguments.size() == callee->arguments_, "A call has the wrong arguments.");
    Call call{callee, {}};
    for (const auto& [block, offset] : arguments) {
      const Size bytes = callee->bytes_[call.arguments.size()];
      call.arguments.push_back(checked({block, offset, {1}, int(Type::uint8)}, {bytes}).place);
    }
    instructions_.push_back(std::move(call));
  }

  void add_callback(std::function<void()> callback) { instructions_.push_back(std::move(callback)); }

  // The caller vouches that each address holds as many bytes as the program was built for.
  void bind(const std::vector<std::uintptr_t>& addresses) {
    require(addresses.size() == arguments_, "A run has the wrong number of arguments.");
    for (size_t i = 0; i < arguments_; ++i) blocks_[i] = (char*)addresses[i];
    bound_ = true;
  }

  void run(size_t start, size_t stop) {
    require(bound_ && start <= stop && stop <= size(), "A run needs its arguments, and instructions that exist.");
    const SubnormalResults flushed(false);
    execute(start, stop, scratch());
  }

  // Before each run, every argument moves on by so many bytes.
  void repeat(Size count, const Sizes& increments) {
    require(increments.size() == arguments_, "A run has the wrong number of arguments.");
    for (; count > 0; --count) {
      for (size_t i = 0; i < arguments_; ++i) blocks_[i] += increments[i];
      run(0, size());
    }
  }

 private:
  struct Call {
    std::shared_ptr<Program> callee;
    std::vector<Place> arguments;
  };

  static Scratch& scratch() {
    thread_local const std::unique_ptr<Scratch> own(new Scratch);
    return *own;
  }

  // `reach` is how many elements further an index may lead.
  Operand checked(const View& view, const Sizes& sizes, Size reach = 0) const {
    const auto& [block, offset, strides, type] = view;
    require(block >= 0 && size_t(block) < bytes_.size(), "There is no such block of memory.");
    require(strides.size() == sizes.size() && sizes.size() <= 64, "Strides do not fit their shape.");
    const int item = item_size(type);
    if (count_of(sizes) > 0) {
      Size last = times(offset, 1) + reach;
      for (size_t dim = 0; dim < sizes.size(); ++dim) last += times(sizes[dim] - 1, strides[dim]);
      require(times(last + 1, item) <= bytes_[block], "A tensor reaches past its memory.");
    }
    return {{block, count_of(sizes) ? offset * item : 0}, item, {}};
  }

  char* at(Place place) const { return blocks_[place.block] + place.offset; }

  void execute(size_t start, size_t stop, Scratch& scratch) {
    const Kernels& kernels = set_.kernels;
    for (size_t number = start; number < stop; ++number) {
      const auto& instruction = instructions_[number];
      if (const auto* map = std::get_if<Map>(&instruction)) {
        kernels.map(*map, blocks_.data(), scratch);
      } else if (const auto* reduce = std::get_if<Reduce>(&instruction)) {
        reduce->reducer(reduce->outer, reduce->length, reduce->inner, at(reduce->out), at(reduce->in));
      } else if (const auto* product = std::get_if<Product>(&instruction)) {
        kernels.product(*product, blocks_.data(), scratch);
      } else if (const auto* index = std::get_if<Index>(&instruction)) {
        kernels.index(*index, blocks_.data());
      } else if (const auto* adam = std::get_if<Adam>(&instruction)) {
        kernels.adam(*adam, blocks_.data());
      } else if (const auto* call = std::get_if<Call>(&instruction)) {
        for (size_t i = 0; i < call->arguments.size(); ++i) call->callee->blocks_[i] = at(call->arguments[i]);
        call->callee->execute(0, call->callee->size(), scratch);
      } else {
        const SubnormalResults kept(true);
        std::get<std::function<void()>>(instruction)();
      }
    }
  }

  const InstructionSet& set_;
  size_t arguments_;
  Sizes bytes_;
  std::vector<char*> blocks_;
  bool bound_ = false;
  std::vector<std::variant<Map, Reduce, Product, Index, Adam, Call, std::function<void()>>> instructions_;
  std::deque<std::vector<Operand>> operands_;
  std::deque<std::vector<Step>> steps_;
};

}  // namespace executor
