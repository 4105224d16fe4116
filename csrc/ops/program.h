// A transform's program as the operator needs it. Reading, scheduling, differentiating and
// compiling are done in Python, once each; this is the cache in front of them. The structures
// mirror those of torchops/_program/schedule.py.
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

// Some of a program's inputs or outputs.
using IndexSet = std::bitset<kMaxOperands>;

template <class Predicate>
IndexSet indices_where(TensorList tensors, Predicate predicate) {
  IndexSet found;
  for (size_t i = 0; i < tensors.size(); ++i) found[i] = predicate(tensors[i]);
  return found;
}

// Number slots in a kernel's functor: one for each input, constant and extent, in that order.
constexpr int kMaxSlots = 1024;

// Makes each value once. It holds no lock meanwhile, as making takes the GIL; of two threads that
// race, the first wins. There are few keys, and none is dropped.
template <class Key, class Value>
class Memo {
 public:
  template <class Make>
  Value& get(const Key& key, Make make) {
    return get(key, make, [](const Value&) { return true; });
  }

  // A key may have several values, of which this gives the one that `serves`.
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
  std::shared_ptr<void> owner;  // the code is unloaded once nothing holds this
  std::atomic<bool> in_graph{false};
};

using AnyVariant =
    std::variant<cuda::Variant, RowVariant, cuda::BlockQuantVariant, cuda::BatchVariant>;

// What a kernel depends on besides its launch.
struct KernelKey {
  int device = -1;  // the CPU, where only rows have variants
  AnyVariant variant;

  bool operator==(const KernelKey& other) const {
    return device == other.device && variant == other.variant;
  }
};

using Lengths = c10::ArrayRef<i64>;  // of a program's layouts

// A constant and multiples of layouts' lengths.
struct Extent {
  i64 constant;
  std::vector<std::pair<int, i64>> terms;

  i64 at(Lengths lengths) const {
    u64 sum = constant;
    for (const auto& [layout, factor] : terms) sum += u64(lengths[layout]) * factor;
    return sum;
  }
};

// One iteration space that computes some outputs, all of one shape or with the same rows.
struct Launch {
  struct Operand {
    Role role;
    int index;  // of an output, an input, or the layout that numbers the positions (-1: columns)
    int loop;
    Extent start, length;
    CrossRow cross_row;
    int accumulator_size;
    bool is_read_late;
    Granularity granularity;
    int swizzles;  // if it is swizzled, the layout of its matrix; else -1
  };

  // The launch serves only calls in which `extent` compares with 0 as it did.
  struct Guard {
    Extent extent;
    i64 modulus;  // unless it is 0, the remainder is compared
    bool tests_equal, outcome;
  };

  std::vector<Operand> operands;
  std::vector<Extent> loops, extents;
  std::vector<Guard> guards;
  int cost;
  bool uses_row_kernel, program_reduces_across_rows;
  int reductions;
  i64 quant_group_size;
  bool reduces_quant_groups;
  bool needs_stages;  // it stands for an iteration space that is too large or too deep for one
                      // kernel
  std::shared_ptr<void> planned;  // as Python has it
  Memo<KernelKey, CompiledKernel> kernels;

  CompiledKernel& kernel(const KernelKey& target);
};

// As schedule.Request.
struct LaunchKey {
  IndexSet outputs, numbers, summed, along;
  bool in_place = false, cross_row_is_max = false;

  bool operator==(const LaunchKey& k) const {
    return outputs == k.outputs && numbers == k.numbers && summed == k.summed && along == k.along &&
           in_place == k.in_place && cross_row_is_max == k.cross_row_is_max;
  }
};

// A backward has gradients `given` for outputs and `wanted` for inputs, of which the `broadcast`
// ones have another shape. Forward mode has tangents `given` for inputs and `wanted` for outputs.
struct DerivativeRequest {
  bool backward;
  IndexSet given, wanted, broadcast;
  std::vector<int> of_length_one;  // layouts, for a backward with rows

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
    int layout, space;
    bool is_cross_row, is_swizzled;
    IndexSet shaped_by, gradient_reaches, tangent_from;  // inputs
  };

  std::string text;
  std::vector<ScalarType> inputs;
  std::vector<Output> outputs;
  std::vector<LayoutNode> layouts;  // numbered on from the inputs
  // For each input and each layout, these are the inputs that it is made from.
  std::vector<IndexSet> source_inputs;
  std::vector<u64> constants;
  bool has_rows, has_random_bits;
  IndexSet cross_row_outputs;
  // The inputs whose derivatives would have to pass through quantisation.
  IndexSet refused_gradients, refused_tangents;

  static std::shared_ptr<Program> find(std::string_view text);

  Launch& launch(const LaunchKey& key, Lengths lengths);
  const std::string& derivative(const DerivativeRequest& request);
  // The inputs whose values any gradient of the `tracked` ones is computed from.
  const IndexSet& read_by_backward(const IndexSet& tracked);

 private:
  Memo<LaunchKey, Launch> launches_;
  Memo<DerivativeRequest, std::string> derivatives_;
  Memo<IndexSet, IndexSet> read_by_backward_;
};

// Defined in python/compiler.h. They take the GIL.
namespace python {
void describe(Program& program);
void schedule(const Program& program, const LaunchKey& key, Lengths lengths, Launch& launch);
void compile(const Launch& launch, const KernelKey& target, CompiledKernel& kernel);
std::string differentiate(const Program& program, const DerivativeRequest& request);
IndexSet read_by_backward(const Program& program, const IndexSet& tracked);
void run_in_stages(const Program& program, Lengths lengths, TensorList inputs, TensorList outs);
}  // namespace python

// A launch as a call would make it. A call that runs in stages has one with no `launch`, whose
// `lengths` are those of the program's layouts.
struct PlannedLaunch {
  std::shared_ptr<void> launch;
  std::vector<i64> sizes, lengths;  // of the iteration space, and of its loops
  std::vector<i64> extents;
  std::vector<std::vector<i64>> strides;
  AnyVariant on_cpu;
  std::vector<AnyVariant> variants;  // on a GPU
};

// Runs nothing, and needs no GPU. Without `outs`, it plans for new results.
std::vector<PlannedLaunch> plan_transform(const Tensors& inputs, const std::string& program,
                                          const std::optional<Tensors>& outs, int max_cluster_size);

}  // namespace torchops::detail::ops
