// What the transform operator knows about a program. Python parses, schedules, differentiates and
// compiles the program, and the classes here cache each answer, so that a repeated call needs no
// Python. The structs mirror those of torchops/_program/schedule.py.
#pragma once

#include <atomic>
#include <bitset>
#include <mutex>
#include <variant>

#include "../engine/cuda/batch_plan.h"
#include "../engine/cuda/block_quant_plan.h"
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

using AnyVariant =
    std::variant<cuda::Variant, RowVariant, cuda::BlockQuantVariant, cuda::BatchVariant>;

// Identifies one of the compiled kernels of a Launch.
struct KernelKey {
  int device = -1;  // -1 is the CPU, where only row kernels have variants
  AnyVariant variant;

  bool operator==(const KernelKey& other) const {
    return device == other.device && variant == other.variant;
  }
};

// The length (the last size) of each of a program's layouts, in one call.
using Lengths = c10::ArrayRef<i64>;

// A length or an offset along a row, as a linear function of the layouts' lengths. Each term is a
// layout's index and its coefficient.
struct Extent {
  i64 constant;
  std::vector<std::pair<int, i64>> terms;

  i64 at(Lengths lengths) const {
    u64 sum = constant;
    for (const auto& [layout, factor] : terms) sum += u64(lengths[layout]) * factor;
    return sum;
  }
};

// The plan for one kernel, which computes outputs that have one shape or the same rows. It holds no
// sizes, so it serves many calls.
struct Launch {
  // A tensor or, in a program with rows, a segment of each of its rows.
  struct Operand {
    Role role;
    // `index` selects an output or an input. For a position operand it is the layout that numbers
    // the elements, or -1 to number the columns.
    int index;
    // `loop` indexes `loops`, or is kPerRow or kGathered.
    int loop;
    Extent start, length;
    CrossRow cross_row;
    int accumulator_size;
    // `is_read_while_writing` is set if the operand is still being read while results are written.
    bool is_read_while_writing;
    Granularity granularity;
    // For swizzled scales, `unswizzled_layout` is the layout of their unswizzled matrix; otherwise
    // it is -1.
    int unswizzled_layout;
  };

  // An assumption that scheduling made about the lengths. The launch serves only calls in which
  // `extent == 0` (with `tests_equal`) or `extent < 0` (without) evaluates to `outcome`.
  struct LengthGuard {
    Extent extent;
    i64 modulus;  // if not 0, the test is of `extent % modulus`
    bool tests_equal, outcome;
  };

  std::vector<Operand> operands;
  // `loops` are the loops' lengths, and `extents` are the values for the functor's last slots.
  std::vector<Extent> loops, extents;
  std::vector<LengthGuard> guards;
  // `cost` is the CPU's work for one element, where a cast is 1.
  int cost;
  bool uses_row_kernel, program_reduces_across_rows;
  int reductions;
  i64 quant_group_size;
  bool reduces_quant_groups;
  // With `needs_stages` the launch is empty: the work is too large or deep for one kernel.
  bool needs_stages;
  std::shared_ptr<void> python_launch;  // the Python Launch, from which kernels are generated
  Memo<KernelKey, CompiledKernel> kernels;

  CompiledKernel& kernel(const KernelKey& target);
};

// What a call decides about a launch. It mirrors Request in schedule.py.
struct LaunchKey {
  // The launch computes `outputs`, and takes the inputs in `scalar_inputs` through its slots.
  // `summed` are the outputs whose cross-row reductions have something to sum, and `along` are
  // those of them that also sum along the row.
  IndexSet outputs, scalar_inputs, summed, along;
  bool in_place = false, cross_row_is_max = false;

  bool operator==(const LaunchKey& k) const {
    return outputs == k.outputs && scalar_inputs == k.scalar_inputs && summed == k.summed &&
           along == k.along && in_place == k.in_place && cross_row_is_max == k.cross_row_is_max;
  }
};

// Identifies a derivative of a program. In a backward, `given` are the outputs that have gradients,
// `wanted` the inputs that need them, and `broadcast` the inputs whose shape differs from the
// iteration space's. In forward mode, `given` are the inputs that have tangents, and `wanted` the
// outputs that need them.
struct DerivativeRequest {
  bool backward;
  IndexSet given, wanted, broadcast;
  // For the backward of a program with rows, these are the layouts whose length is 1.
  std::vector<int> of_length_one;

  bool operator==(const DerivativeRequest& r) const {
    return backward == r.backward && given == r.given && wanted == r.wanted &&
           broadcast == r.broadcast && of_length_one == r.of_length_one;
  }
};

#define TORCHOPS_EACH_LAYOUT_OP(X) \
  X(broadcast)                     \
  X(size)                          \
  X(add)                           \
  X(sub)                           \
  X(mul)                           \
  X(floordiv)                      \
  X(mod)                           \
  X(min)                           \
  X(max) X(resize) X(join) X(same) X(filled) X(aligned) X(even) X(scales) X(columns) X(swizzled)

// Derives a layout from earlier ones, which `args` index. torchops/_program/layouts.py defines the
// operations.
struct LayoutNode {
#define TORCHOPS_ENUMERATOR(name) name,
  enum class Op { TORCHOPS_EACH_LAYOUT_OP(TORCHOPS_ENUMERATOR) } op;
#undef TORCHOPS_ENUMERATOR
  std::vector<int> args;
  i64 number;
};

class Program {
 public:
  struct Output {
    ScalarType dtype;
    // `layout` indexes the result's layout, and `space` that of the elements it is computed from.
    int layout, space;
    bool is_cross_row, is_swizzled;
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
  bool has_rows, has_random_bits;
  IndexSet cross_row_outputs;
  // These inputs' derivatives would have to pass through quantisation, which has none.
  IndexSet refused_gradients, refused_tangents;

  // Returns the cached program with this text, which Python parses on first use.
  static std::shared_ptr<Program> find(std::string_view text);

  Launch& launch(const LaunchKey& key, Lengths lengths);
  const std::string& derivative(const DerivativeRequest& request);
  // Returns the inputs whose values are needed for the gradients of the `tracked` inputs.
  const IndexSet& read_by_backward(const IndexSet& tracked);

 private:
  Memo<LaunchKey, Launch> launches_;
  Memo<DerivativeRequest, std::string> derivatives_;
  Memo<IndexSet, IndexSet> read_by_backward_;
};

// These calls into Python are defined in python/compiler.h. Each takes the GIL.
namespace python {
void describe(Program& program);
void schedule(const Program& program, const LaunchKey& key, Lengths lengths, Launch& launch);
void compile(const Launch& launch, const KernelKey& target, CompiledKernel& kernel);
std::string differentiate(const Program& program, const DerivativeRequest& request);
IndexSet read_by_backward(const Program& program, const IndexSet& tracked);
void run_in_stages(const Program& program, Lengths lengths, TensorList inputs, TensorList outs);
}  // namespace python

// Describes a launch that a call would make, for torchops.explain and the tests. A call that runs
// in stages has a single entry, whose `launch` is null and whose `lengths` are those of the
// program's layouts.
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
