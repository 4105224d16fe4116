// A transform's program as the operator needs it. Reading, scheduling, differentiating and
// compiling are done in Python, once each; this is the cache in front of them. The structures
// mirror those of torchops/_program/schedule.py.
#pragma once

#include <atomic>
#include <bitset>
#include <mutex>

#include "../engine/cuda/plan.h"
#include "tensors.h"

namespace torchops::detail::ops {

// Some of a program's inputs or outputs.
using Members = std::bitset<kMaxOperands>;

template <class Predicate>
Members members_where(TensorList tensors, Predicate predicate) {
  Members members;
  for (size_t i = 0; i < tensors.size(); ++i) members[i] = predicate(tensors[i]);
  return members;
}

// Number slots in a kernel's functor: one for each input, then one for each constant.
constexpr int kMaxSlots = 1024;

// Makes each value once. It holds no lock meanwhile, as making takes the GIL; of two threads that
// race, the first wins. There are few keys, and none is dropped.
template <class Key, class Value>
class Memo {
 public:
  template <class Make>
  Value& get(const Key& key, Make make) {
    if (Value* found = find(key, nullptr)) return *found;
    auto made = std::make_unique<Value>();
    make(*made);
    return *find(key, &made);
  }

 private:
  Value* find(const Key& key, std::unique_ptr<Value>* made) {
    const std::lock_guard lock(mutex_);
    for (const auto& [known, value] : entries_) {
      if (known == key) return value.get();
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

// What a kernel depends on besides its launch.
struct Target {
  int device = -1;  // the CPU, where `variant` is unused
  cuda::Variant variant;

  bool operator==(const Target& other) const {
    return device == other.device && variant == other.variant;
  }
};

// One loop that computes some outputs, all of one shape.
struct Launch {
  struct Operand {
    Role role;
    int index;  // of an output, an input, or the layout that numbers the positions
  };

  std::vector<Operand> operands;
  int cost;
  Memo<Target, CompiledKernel> kernels;
};

// The outputs of a launch, and the inputs that are numbers.
using LaunchKey = std::pair<Members, Members>;

// A backward has gradients `given` for outputs and `wanted` for inputs, of which the `broadcast`
// ones have another shape. Forward mode has tangents `given` for inputs and `wanted` for outputs.
struct Request {
  bool backward;
  Members given, wanted, broadcast;

  bool operator==(const Request& r) const {
    return backward == r.backward && given == r.given && wanted == r.wanted &&
           broadcast == r.broadcast;
  }
};

class Program {
 public:
  struct Output {
    ScalarType dtype;
    int layout;
    Members shaped_by, gradient_reaches, tangent_from;  // inputs
  };

  std::string text;
  std::vector<ScalarType> inputs;
  std::vector<Output> outputs;
  // Layouts are numbered from the inputs on. Each further one is that of an elementwise operation
  // on earlier ones.
  std::vector<std::vector<int>> layouts;
  std::vector<u64> constants;

  static std::shared_ptr<Program> find(std::string_view text);

  Launch& launch(const LaunchKey& key);
  CompiledKernel& kernel(const LaunchKey& key, Launch& launch, const Target& target);
  const std::string& derivative(const Request& request);

 private:
  Memo<LaunchKey, Launch> launches_;
  Memo<Request, std::string> derivatives_;
};

// Defined in python/compiler.h. They take the GIL.
namespace python {
void describe(Program& program);
void schedule(const Program& program, const LaunchKey& key, Launch& launch);
void compile(const Program& program, const LaunchKey& key, const Target& target,
             CompiledKernel& kernel);
std::string differentiate(const Program& program, const Request& request);
}  // namespace python

// A launch as a call would make it, and its kernels' variants on a GPU.
struct PlannedLaunch {
  LaunchKey key;
  std::shared_ptr<Loop> loop;
  std::vector<cuda::Variant> variants;
};

// Runs nothing, and needs no GPU. Without `outs`, it plans for new results.
std::vector<PlannedLaunch> plan_transform(const Tensors& inputs, const std::string& program,
                                          const std::optional<Tensors>& outs);

}  // namespace torchops::detail::ops
