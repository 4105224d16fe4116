// Evaluates a program's layout operations on SymInts, and checks the shapes that they require.
#include "shapes.h"

#include "scale_layouts.h"

namespace torchops::detail::ops {
namespace {

using Op = LayoutNode::Op;
constexpr Argument kArgs{"transform", "args"};

// Division and remainder follow Python's rules, and so round towards negative infinity.
i64 arithmetic(Op op, i64 a, i64 b) {
  TORCH_CHECK_VALUE(b != 0 || (op != Op::floordiv && op != Op::mod),
                    "torchops.transform: fn divides a row's length by zero");
  __int128 result = a;
  if (op == Op::floordiv || op == Op::mod) result = a / b - (a % b != 0 && (a < 0) != (b < 0));
  if (op == Op::mod) result = a - result * b;
  if (op == Op::add) result += b;
  if (op == Op::sub) result -= b;
  if (op == Op::mul) result *= b;
  if (op == Op::min || op == Op::max) result = op == Op::min ? std::min(a, b) : std::max(a, b);
  TORCH_CHECK_VALUE(result > -(1ll << 62) && result < 1ll << 62,
                    "torchops.transform: fn's arithmetic on a row's length passes 2^62");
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

bool have_equal_rows(const Layout& a, const Layout& b) {
  const at::SymIntArrayRef first = leading(a.sizes), second = leading(b.sizes);
  return std::equal(first.begin(), first.end(), second.begin(), second.end(), expect_equal);
}

}  // namespace

Shapes::Shapes(const Program& program, TensorList inputs) {
  storage_.reserve(inputs.size() + program.layouts.size() + 2 * program.outputs.size());
  for (const Tensor& x : inputs) layouts.push_back(&storage_.emplace_back(x));
  for (const LayoutNode& node : program.layouts) layouts.push_back(evaluate(node));
  for (const Program::Output& output : program.outputs) {
    spaces.push_back(widened(output.space, output.broadcast_inputs, inputs.size()));
    const bool differ = output.is_cross_row || output.is_swizzled;
    results.push_back(differ ? broadcast({layouts[output.layout]}) : spaces.back());
  }
}

const Layout* Shapes::evaluate(const LayoutNode& node) {
  Operands x;
  for (const int earlier : node.args) x.push_back(layouts[earlier]);
  switch (node.op) {
    case Op::broadcast:
      return broadcast(x);
    case Op::size:
      return number(node.number);
    case Op::resize:
      return resize(x[0], length_of(*x[1]));
    case Op::join:
      return join(x);
    case Op::same:
      TORCH_CHECK_VALUE(expect_equal(length_of(*x[0]), length_of(*x[1])), kArgs,
                        " must have rows of length ", length_of(*x[1]),
                        " where fn normalises, splits or unpacks them, got ", length_of(*x[0]));
      return x[0];
    case Op::filled:
      TORCH_CHECK_VALUE(length_of(*x[0]).sym_ne(0).expect_true(__FILE__, __LINE__), kArgs,
                        " must not have empty rows where fn takes their largest or smallest "
                        "element, got shape ",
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
          " must have rows of even length where fn quantises them to float4, got shape ",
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

// Changes the last size. Like a view, the result keeps the strides of `x`, which then decide the
// dimension order of the layouts derived from it.
const Layout* Shapes::resize(const Layout* x, const c10::SymInt& length) {
  if (known_equal(length_of(*x), length)) return x;
  if (x->rank() == 0) return number(length);
  Layout& made = storage_.emplace_back(*x);
  made.sizes.back() = length, made.dense = false;
  return &made;
}

const Layout* Shapes::join(const Operands& parts) {
  at::SymDimVector sizes = parts[0]->sizes;
  c10::SymInt length = 0;
  for (const Layout* part : parts) {
    TORCH_CHECK_VALUE(part->rank() > 0 && have_equal_rows(*part, *parts[0]), kArgs,
                      " must differ only in their last dimension where fn joins them, got shapes ",
                      describe(sizes), " and ", describe(part->sizes));
    length = arithmetic(Op::add, length, length_of(*part));
  }
  sizes.back() = length;
  return &storage_.emplace_back(dense_layout(sizes));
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
