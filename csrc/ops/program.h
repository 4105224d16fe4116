// A transform's program as the operator needs it. Parsing, differentiating and compiling are done
// in Python (torchops/_jit), once for each program; this is the cache in front of them.
#pragma once

#include <atomic>
#include <bitset>
#include <mutex>
#include <unordered_map>

#include "tensors.h"

namespace torchops::detail::ops {

using Members = std::bitset<kMaxOperands>;

// Number slots in a kernel's functor: one for each input, then one for each constant.
constexpr int kMaxSlots = 1024;

struct CompiledKernel {
  void* entry;
  std::shared_ptr<void> owner;  // the code is unloaded once nothing holds this
  std::atomic<bool> in_graph{false};
};

// All that a kernel depends on besides its program.
struct Variant {
  int device;  // -1 for the CPU, where the rest, but for `operands`, is unused
  char walk;
  int rank, lanes;
  bool ragged;
  // A letter for each output, input and position: '-' unused, 'n' a number, else a cuda::Access.
  std::string operands;
};

class Program {
 public:
  struct Output {
    ScalarType dtype;
    int layout;
    Members reads;                           // inputs
    Members gradient_reaches, tangent_from;  // inputs
    Members positions;                       // entries of `positions`
  };

  std::string text;
  std::vector<ScalarType> inputs;
  std::vector<Output> outputs;
  // Layouts are numbered from the inputs on. Each further one is that of an elementwise operation
  // on earlier ones.
  std::vector<std::vector<int>> layouts;
  std::vector<int> positions;  // the layouts whose dense order numbers the elements for noise
  std::vector<u64> constants;
  int cost;

  static std::shared_ptr<Program> find(std::string_view text);

  std::shared_ptr<CompiledKernel> kernel(const Variant& variant);

  // The text of a derivative; see torchops/_jit/derivative.py for the requests.
  std::string derivative(const std::string& request);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<CompiledKernel>> kernels_;
  std::unordered_map<std::string, std::string> derivatives_;
};

// Defined with the bindings. They take the GIL, so no lock may be held around them.
namespace python {
void describe(Program& program);
void compile(const Program& program, const Variant& variant, CompiledKernel& kernel);
std::string differentiate(const Program& program, const std::string& request);
}  // namespace python

}  // namespace torchops::detail::ops
