// Evaluates a program's layout operations on SymInts, and checks the shapes that they require.
#include "shapes.h"

#include <ATen/TensorUtils.h>

#include "scale_layouts.h"

namespace torchops::detail::ops {
namespace {

using Op = LayoutNode::Op;
constexpr Argument kArgs{"transform", "args"};

// Division and remainder follow Python's rules, and so round towards negative infinity.
i64 arithmetic(Op op, i64 a, i64 b) {
  TORCH_CHECK_VALUE(b != 0 || (op != Op::floordiv && op != Op::mod),
                    "torchops.transform: fn divides a size by zero");
  __int128 result = a;
  if (op == Op::floordiv || op == Op::mod) result = a / b - (a % b != 0 && (a < 0) != (b < 0));
  if (op == Op::mod) result = a - result * b;
  if (op == Op::add) result += b;
  if (op == Op::sub) result -= b;
  if (op == Op::mul) result *= b;
  if (op == Op::min || op == Op::max) result = op == Op::min ? std::min(a, b) : std::max(a, b);
  TORCH_CHECK_VALUE(result > -(1ll << 62) && result < 1ll << 62,
                    "torchops.transform: fn's arithmetic on a size passes 2^62");
  return result;
}

c10::SymInt arithmetic(Op op, const c10::SymInt& a, const c10::SymInt& b) {
  const auto known_a = a.maybe_as_int(), known_b = b.maybe_as_int();
  if (known_a && known_b) return arithmetic(op, *known_a, *known_b);
  // clang-format off
  switch (op) {
    case Op::add:      return a + b;
    case Op::sub:      return a - b;
    case Op::mul:      return a * b;
    case Op::floordiv: return a / b;
    case Op::mod:      return a - a / b * b;
    // A guard decides min and max where it can, because torch reasons poorly about a symbolic min.
    default: break;
  }
  // clang-format on
  if (a.sym_le(b).guard_or_false(__FILE__, __LINE__)) return op == Op::min ? a : b;
  if (b.sym_le(a).guard_or_false(__FILE__, __LINE__)) return op == Op::min ? b : a;
  return op == Op::min ? a.min(b) : a.max(b);
}

c10::SymInt product(at::SymIntArrayRef sizes) {
  c10::SymInt result = 1;
  for (const c10::SymInt& size : sizes) result = arithmetic(Op::mul, result, size);
  return result;
}

bool have_equal_rows(const Layout& a, const Layout& b) {
  const at::SymIntArrayRef first = leading(a.sizes), second = leading(b.sizes);
  return std::equal(first.begin(), first.end(), second.begin(), second.end(), expect_equal);
}

bool has_larger_stride(const Layout& x, int a, int b) {
  return x.strides[a].sym_gt(x.strides[b]).guard_or_false(__FILE__, __LINE__);
}

// Returns whether no dimension lies outside an earlier one in memory.
bool is_row_major(const Layout& x) {
  for (int d = 1; d < x.rank(); ++d) {
    if (has_larger_stride(x, d, d - 1)) return false;
  }
  return true;
}

bool has_channels_last(const Layout& x) {
  if ((x.rank() != 4 && x.rank() != 5) || known_equal(x.strides[1], 0)) return false;
  for (int d = 2; d < x.rank(); ++d) {
    if (!has_larger_stride(x, d, 1) || has_larger_stride(x, d, d == 2 ? 0 : d - 1)) return false;
  }
  return true;
}

}  // namespace

Shapes::Shapes(const Program& program, TensorList inputs) {
  storage_.reserve(inputs.size() + program.layouts.size() + program.outputs.size());
  for (const Tensor& x : inputs) layouts.push_back(&storage_.emplace_back(x));
  for (const LayoutNode& node : program.layouts) layouts.push_back(evaluate(node));
  for (const Program::Output& output : program.outputs)
    results.push_back(widened(output.layout, output.broadcast_inputs, inputs.size()));
}

c10::SmallVector<int, 64> Shapes::size_classes(const Program& program) const {
  c10::SmallVector<int, 64> classes;
  c10::SmallVector<std::pair<int, const c10::SymInt*>, 16> known;
  for (size_t at = 0; at < layouts.size(); ++at) {
    const size_t first = program.inputs.size();
    const bool is_number = at >= first && program.layouts[at - first].op <= Op::max;
    const int rank = is_number ? 0 : layouts[at]->rank();
    classes.push_back(rank);
    for (int axis = -rank; axis < 0; ++axis) {
      const c10::SymInt& size = layouts[at]->sizes[rank + axis];
      // To miss that two symbolic sizes are equal is harmless, so this adds no guard.
      const auto found = std::find_if(known.begin(), known.end(), [&](const auto& x) {
        return x.first == axis && TORCH_STATICALLY_KNOWN_TRUE(x.second->sym_eq(size));
      });
      const bool is_unit = known_equal(size, 1);
      classes.push_back(is_unit ? 0 : found - known.begin() + 1);
      if (!is_unit && found == known.end()) known.emplace_back(axis, &size);
    }
  }
  return classes;
}

const Layout* Shapes::evaluate(const LayoutNode& node) {
  Operands x;
  for (const int earlier : node.args) x.push_back(layouts[earlier]);
  switch (node.op) {
    case Op::broadcast:
      return broadcast(x);
    case Op::size:
      return number(node.numbers[0]);
    case Op::dim:
      return number(size_of(*x[0], node.numbers[0]));
    case Op::resize:
      return resize(x[0], node.numbers[0], length_of(*x[1]));
    case Op::join:
      return join(x, node.numbers[0]);
    case Op::reshape:
      return reshape(x, node.numbers[0]);
    case Op::permute:
      return permute(x[0], node.numbers);
    case Op::same:
      TORCH_CHECK_VALUE(expect_equal(size_of(*x[0], node.numbers[0]), length_of(*x[1])), kArgs,
                        " must have size ", length_of(*x[1]), " in dimension ", node.numbers[0],
                        " where fn normalises, splits, expands or unpacks them, got shape ",
                        describe(x[0]->sizes));
      return x[0];
    case Op::filled:
      TORCH_CHECK_VALUE(size_of(*x[0], node.numbers[0]).sym_ne(0).expect_true(__FILE__, __LINE__),
                        kArgs, " must not be empty in dimension ", node.numbers[0],
                        " where fn takes the largest or smallest element, got shape ",
                        describe(x[0]->sizes));
      return x[0];
    case Op::aligned:
      TORCH_CHECK_VALUE(expect_equal(length_of(*x[0]), 1) && have_equal_rows(*x[0], *x[1]), kArgs,
                        " must give gather one index for each row of shape ", describe(x[1]->sizes),
                        ", got an index of shape ", describe(x[0]->sizes));
      return x[0];
    case Op::even:
      TORCH_CHECK_VALUE(
          expect_equal(length_of(*x[0]) % 2, 0), kArgs,
          " must have rows of even length where fn quantises them to 4 bits, got shape ",
          describe(x[0]->sizes));
      return x[0];
    case Op::scales:
      TORCH_CHECK_VALUE(
          expect_equal(length_of(*x[1]), length_of(*x[2])) && have_equal_rows(*x[1], *x[2]), kArgs,
          " must give dequantize a scale of shape ", describe(x[2]->sizes), ", got ",
          describe(x[1]->sizes));
      return x[0];
    case Op::columns:
    case Op::swizzled:
      TORCH_CHECK_VALUE(
          x[0]->rank() == 2 || (x[0]->rank() > 2 && node.op == Op::columns), kArgs,
          " must give matrices to a scale_layout other than 'rows', got scales of shape ",
          describe(x[0]->sizes));
      return &storage_.emplace_back(node.op == Op::columns ? dense_layout(x[0]->sizes, true)
                                                           : swizzled_layout(x[0]->sizes));
    default:
      return number(arithmetic(node.op, length_of(*x[0]), length_of(*x[1])));
  }
}

const Layout* Shapes::broadcast(const Operands& operands) {
  const Layout* shared = shared_layout(operands);
  return shared ? shared : &storage_.emplace_back(elementwise_layout(operands));
}

const Layout* Shapes::number(c10::SymInt value) {
  Layout& made = storage_.emplace_back();
  made.sizes.push_back(std::move(value)), made.strides.push_back(1);
  return &made;
}

// Returns a copy of `x` that has at least `rank` dimensions.
Layout& Shapes::padded(const Layout* x, size_t rank) {
  Layout& made = storage_.emplace_back(*x);
  const size_t missing = rank - std::min(rank, x->sizes.size());
  made.sizes.insert(made.sizes.begin(), missing, 1);
  made.strides.insert(made.strides.begin(), missing, x->rank() ? x->sizes[0] * x->strides[0] : 1);
  return made;
}

// Changes one size. Like a view, the result keeps the strides of `x`, which then decide the
// dimension order of the layouts derived from it.
const Layout* Shapes::resize(const Layout* x, i64 axis, const c10::SymInt& size) {
  if (known_equal(size_of(*x, axis), size)) return x;
  Layout& made = padded(x, -axis);
  made.sizes[made.rank() + axis] = size, made.dense = false;
  return &made;
}

// As torch.cat does, this keeps a memory format that all the parts have.
const Layout* Shapes::join(const Operands& parts, i64 axis) {
  const Layout& first = *parts[0];
  c10::SymInt total = 0;
  bool is_channels_last = true;
  for (const Layout* part : parts) {
    bool fits = part->rank() == first.rank() && part->rank() >= -axis;
    for (int d = -part->rank(); d < 0 && fits; ++d)
      fits = d == axis || expect_equal(size_of(*part, d), size_of(first, d));
    TORCH_CHECK_VALUE(fits, kArgs, " must differ only in dimension ", axis,
                      " where fn joins them, got shapes ", describe(first.sizes), " and ",
                      describe(part->sizes));
    total = arithmetic(Op::add, total, size_of(*part, axis));
    is_channels_last = is_channels_last && has_channels_last(*part);
  }
  at::SymDimVector sizes = first.sizes;
  sizes[first.rank() + axis] = total;
  if (!is_channels_last) return &storage_.emplace_back(dense_layout(sizes));
  std::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
  Layout& made = storage_.emplace_back(dense_layout(sizes));
  for (at::SymDimVector* x : {&made.sizes, &made.strides})
    std::rotate(x->begin() + 1, x->end() - 1, x->end());
  return &made;
}

// Replaces the last `replaced` sizes of the first operand by the lengths of the others. The strides
// are those of Tensor.reshape.
const Layout* Shapes::reshape(const Operands& operands, size_t replaced) {
  const Layout& x = *operands[0];
  const size_t kept = x.sizes.size() - std::min(replaced, x.sizes.size());
  at::SymDimVector sizes(x.sizes.begin(), x.sizes.begin() + kept);
  bool fits = true;
  for (size_t at = 1; at < operands.size(); ++at) {
    sizes.push_back(length_of(*operands[at]));
    fits = fits && sizes.back().sym_ge(0).expect_true(__FILE__, __LINE__);
  }
  const auto count = [&](at::SymIntArrayRef all) { return product(all.slice(kept)); };
  TORCH_CHECK_VALUE(fits && expect_equal(count(sizes), count(x.sizes)), kArgs,
                    " must have as many elements as fn reshapes them to, got shape ",
                    describe(x.sizes), " for ", describe(sizes));
  Layout& made = storage_.emplace_back(dense_layout(sizes));
  if (is_row_major(x)) return &made;
  if (auto strides = at::detail::computeStride(at::SymIntArrayRef(x.sizes), x.strides, sizes))
    made.strides = std::move(*strides), made.dense = x.dense;
  return &made;
}

// Reorders the last axes. Each entry of `order` is the axis of `x` that takes its place.
const Layout* Shapes::permute(const Layout* x, c10::ArrayRef<i64> order) {
  Layout& made = padded(x, order.size());
  for (at::SymDimVector* values : {&made.sizes, &made.strides}) {
    const at::SymDimVector before = *values;
    for (size_t at = 0; at < order.size(); ++at)
      (values->end() - order.size())[at] = before.end()[order[at]];
  }
  return &made;
}

// Returns the layout that the program names for a result, broadcast with any of the `inputs` that
// would make it larger. `count` is the number of the program's inputs.
const Layout* Shapes::widened(int layout, const IndexSet& inputs, size_t count) {
  Operands operands{layouts[layout]};
  for (size_t i = 0; i < count; ++i) {
    const Layout* x = layouts[i];
    if (inputs[i] && x->rank() != 0 && !known_equal(x->sizes, operands[0]->sizes))
      operands.push_back(x);
  }
  if (operands.size() > 1 && operands[0]->dense &&
      known_equal(broadcast_shape(operands), operands[0]->sizes)) {
    return operands[0];
  }
  return broadcast(operands);
}

}  // namespace torchops::detail::ops
