// What the transform operator knows about a program. Python parses, schedules, differentiates and
// compiles the program, and the classes here cache each answer, so that a repeated call needs no
// Python. The structs mirror those of torchops/_program/launch.py and signature.py.
#pragma once

#include <atomic>
#include <bitset>
#include <deque>
#include <mutex>
#include <variant>

#include "../engine/cuda/batch_plan.h"
#include "../engine/cuda/block_quant_plan.h"
#include "../engine/cuda/row_batch_plan.h"
#include "../engine/row_space.h"
#include "tensors.h"

namespace torchops::detail::ops {

// A set of a program's inputs or outputs, by index.
using IndexSet = std::bitset<kMaxOperands>;

template <class Predicate>
IndexSet indices_where(TensorList tensors, Predicate predicate) {
  IndexSet found;
  for (size_t i = 0; i < tensors.size(); ++i) found[i] = predicate(tensors[i]);
  return found;
}

// A generated functor has at most this many 8-byte slots: one for each input, constant and extent,
// in that order.
constexpr int kMaxSlots = 1024;

// A thread-safe cache that never evicts, for a few keys. It holds no lock while it makes a value,
// because making one takes the GIL. If two threads race, the first to finish wins.
template <class Key, class Value>
class Memo {
 public:
  template <class Make>
  Value& get(const Key& key, Make make) {
    return get(key, make, [](const Value&) { return true; });
  }

  // A key may have several values. This overload returns the one for which `serves` holds.
  template <class Make, class Serves>
  Value& get(const Key& key, Make make, Serves serves) {
    if (Value* found = find(key, serves, nullptr)) return *found;
    auto made = std::make_unique<Value>();
    make(*made);
    return *find(key, serves, &made);
  }

 private:
  template <class Serves>
  Value* find(const Key& key, Serves serves, std::unique_ptr<Value>* made) {
    const std::lock_guard lock(mutex_);
    for (const auto& [known, value] : entries_) {
      if (known == key && serves(*value)) return value.get();
    }
    return made ? entries_.emplace_back(key, std::move(*made)).second.get() : nullptr;
  }

  std::mutex mutex_;
  std::vector<std::pair<Key, std::unique_ptr<Value>>> entries_;
};

struct CompiledKernel {
  void* entry;
  std::shared_ptr<void> owner;  // the code is unloaded when the last reference goes
  // `in_graph` is set once a CUDA graph has captured the kernel.
  std::atomic<bool> in_graph{false};
};

using AnyVariant = std::variant<cuda::Variant, RowVariant, cuda::BlockQuantVariant,
                                cuda::BatchVariant, cuda::RowBatchVariant>;

// Identifies one of the compiled kernels of a Launch.
struct KernelKey {
  int device = -1;  // -1 is the CPU, where only row kernels have variants
  AnyVariant variant;

  bool operator==(const KernelKey& other) const {
    return device == other.device && variant == other.variant;
  }
};

// These positions are an index along an axis, as from torch.arange. All others select random bits.
constexpr int kIndexPositions = -2;

// The description of one kernel. It holds no sizes, so it serves many calls.
struct Launch {
  struct Operand {
    Role role;
    // In an elementwise program, `index` selects an output, an input, or the layout that numbers
    // the elements. In a Plan it selects one of the plan's tensors, or is kIndexPositions.
    int index, element_size;
    RowSpace::Segment segment;
  };

  std::vector<Operand> operands;
  // `cost` is the CPU's work for one element, where a cast is 1.
  int cost;
  bool uses_row_kernel, plans_as_backward, in_place, syncs_before_stores, may_join_rows,
      may_transpose;
  int reductions;
  i64 quant_group_size;
  int quant_group_reductions;
  std::shared_ptr<void> python_launch;  // the Python Launch, from which kernels are generated
  Memo<KernelKey, CompiledKernel> kernels;

  CompiledKernel& kernel(const KernelKey& target);
};

// Identifies a launch of an elementwise program. It computes `outputs`, and takes `scalar_inputs`
// through its slots.
struct LaunchKey {
  IndexSet outputs, scalar_inputs;

  bool operator==(const LaunchKey& k) const {
    return outputs == k.outputs && scalar_inputs == k.scalar_inputs;
  }
};

// A call's *facts* (plan.cpp), followed by the result of each step of a plan's arithmetic on them.
using Extents = c10::SmallVector<i64, 256>;

// The launches of a program with axes. Its sizes and strides are indices into the Extents, so it
// serves every call that passes the checks among its steps.
struct Plan {
  struct Step {
    enum class Op { constant, add, sub, mul, floordiv, mod, eq, ne, lt, ge } op;
    i64 a, b;
  };
  // A scatter-add from two of the plan's buffers into a third. `sizes` are as in scatter_add.h.
  struct Scatter {
    ScalarType dtype;
    int terms, indices, sums;
    std::array<int, 4> sizes;
  };
  struct Kernel {
    Launch launch;
    // `sizes` are those of the dimensions that count the rows, innermost first. `arguments` fill
    // the functor's last slots.
    std::vector<int> sizes, loops, arguments;
    // Each operand has an offset, a stride along the row, and one for each of `sizes`, in entries.
    std::vector<std::vector<int>> addresses;
    std::vector<int> padded;  // These tensors are swizzled scales, which must be zeroed first.
    std::vector<Scatter> scatters;  // These run before the kernel, which reads their sums.
  };
  // A buffer passes values between kernels. It exists from kernel `first` to kernel `last`.
  struct Buffer {
    int bytes, first, last;
  };

  size_t facts;
  std::vector<Step> steps;
  std::deque<Kernel> kernels;
  // The plan's tensors are the inputs, the outputs, and then these.
  std::vector<Buffer> buffers;

  // Appends the steps' results to the facts in `extents`. Returns false if a check fails.
  bool evaluate(Extents& extents) const;
};

// Identifies a derivative of a program. In a backward, `given` are the outputs that have gradients,
// and `wanted` the inputs that need them. In forward mode, `given` are the inputs that have
// tangents, and `wanted` the outputs that need them.
struct DerivativeRequest {
  bool backward;
  IndexSet given, wanted;
  c10::SmallVector<int, 64> size_classes;  // A backward needs Shapes::size_classes.

  bool operator==(const DerivativeRequest& r) const {
    return backward == r.backward && given == r.given && wanted == r.wanted &&
           size_classes == r.size_classes;
  }
};

// The operations from `size` to `max` give a number.
// clang-format off
#define TORCHOPS_EACH_LAYOUT_OP(X)                                                 \
  X(size) X(dim) X(add) X(sub) X(mul) X(floordiv) X(mod) X(min) X(max)             \
  X(broadcast) X(resize) X(join) X(reshape) X(permute) X(columns) X(swizzled)      \
  X(same) X(filled) X(aligned) X(even) X(scales)
// clang-format on

// Derives a layout from earlier ones, which `args` index. torchops/_program/layouts.py defines the
// operations.
struct LayoutNode {
#define TORCHOPS_ENUMERATOR(name) name,
  enum class Op { TORCHOPS_EACH_LAYOUT_OP(TORCHOPS_ENUMERATOR) } op;
#undef TORCHOPS_ENUMERATOR
  std::vector<int> args;
  std::vector<i64> numbers;
};

class Program {
 public:
  struct Output {
    ScalarType dtype;
    int layout;
    // These are the inputs that may widen the output by broadcasting, that its gradient flows to,
    // and that its tangent depends on.
    IndexSet broadcast_inputs, gradient_reaches, tangent_from;
  };

  std::string text;
  std::vector<ScalarType> inputs;
  std::vector<Output> outputs;
  // The inputs' layouts are numbered first, so `layouts[i]` defines layout `inputs.size() + i`.
  std::vector<LayoutNode> layouts;
  // For each layout, the inputs' own included, this holds the inputs that it is derived from.
  std::vector<IndexSet> source_inputs;
  std::vector<u64> constants;
  bool is_elementwise;
  std::vector<int> random_layouts;  // These layouts number the elements for random bits.
  // Unless this is empty, it is the program with further outputs, which the backward takes after
  // the inputs.
  std::string with_kept_values;
  // These inputs' derivatives would have to pass through quantisation, which has none.
  IndexSet refused_gradients, refused_tangents;

  // Returns the cached program with this text, which Python parses on first use.
  static std::shared_ptr<Program> find(std::string_view text);

  Launch& launch(const LaunchKey& key);
  // Returns the plan for the facts in `extents`, and evaluates it there.
  Plan& plan(Extents& extents);
  const std::string& derivative(const DerivativeRequest& request);
  // Returns the inputs whose values are needed for the gradients of the `tracked` inputs.
  const IndexSet& read_by_backward(const IndexSet& tracked);

 private:
  Memo<LaunchKey, Launch> launches_;
  Memo<size_t, Plan> plans_;
  Memo<DerivativeRequest, std::string> derivatives_;
  Memo<IndexSet, IndexSet> read_by_backward_;
};

// These calls into Python are defined in python/compiler.h. Each takes the GIL.
namespace python {
void describe(Program& program);
void schedule(const Program& program, const LaunchKey& key, Launch& launch);
void schedule(const Program& program, const Extents& facts, Plan& plan);
void compile(const Launch& launch, const KernelKey& target, CompiledKernel& kernel);
std::string differentiate(const Program& program, const DerivativeRequest& request);
IndexSet read_by_backward(const Program& program, const IndexSet& tracked);
}  // namespace python

// Describes a launch that a call would make, for torchops.explain and the tests.
struct PlannedLaunch {
  std::shared_ptr<void> launch;
  std::vector<i64> sizes, lengths;  // the iteration space's sizes, and its loops' lengths
  std::vector<i64> extents;
  std::vector<std::vector<i64>> strides;
  AnyVariant on_cpu;
  std::vector<AnyVariant> variants;  // one for each kernel that a GPU would launch
};

// Plans a call without running it, and needs no GPU. Without `outs`, it plans for newly allocated
// results.
std::vector<PlannedLaunch> plan_transform(const Tensors& inputs, const std::string& program,
                                          const std::optional<Tensors>& outs, int max_cluster_size);

}  // namespace torchops::detail::ops
