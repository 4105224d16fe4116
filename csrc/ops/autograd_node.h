// Records an operator in the autograd graph the way torch's generated operators do, with a Node of
// its own. Unlike a C++ autograd::Function, this also works under torch.func.
#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "tensors.h"

namespace torchops::detail::ops {

// The autograd node of every operator here. Its derivative is a closure.
class Backward : public torch::autograd::Node {
 public:
  using Wanted = std::vector<bool>;
  // Computes the inputs' gradients from the outputs' gradients, any of which may be undefined.
  using Formula =
      std::function<Tensors(const Wanted& wanted, const Tensors& grads, const Tensors& saved)>;
  // Returns a string that identifies all that the formula captures. It becomes part of compiled
  // autograd's cache key.
  using Key = std::function<std::string()>;

  Backward(const char* name, TensorList saved, Key key, Formula formula)
      : name_(name), key_(std::move(key)), formula_(std::move(formula)) {
    // A meta tensor only records a layout (unsaved_inputs.h). It is kept outside the
    // SavedVariables, so that saved-tensor hooks do not try to move its data.
    for (const Tensor& x : saved) {
      saved_.emplace_back(x.is_meta() ? Tensor() : x, false);
      layouts_.push_back(x.is_meta() ? x : Tensor());
      // `unpacked` checks the version of a tensor that is saved under hooks. Leaves are exempt: one
      // may be a weight that an offloader restores in place before the backward.
      if (saved_.back().has_hooks() && !x.is_leaf()) {
        const auto& counter = x.unsafeGetTensorImpl()->version_counter();
        hooked_.push_back({saved_.size() - 1, counter, counter.current_version()});
      }
    }
  }

  std::string name() const override { return name_; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& x : saved_) x.reset_data();
  }

 private:
  Tensors apply(Tensors&& grads) override {
    const std::lock_guard lock(mutex_);
    return formula_(wanted(), grads, unpacked());
  }

  void compiled_args(torch::autograd::CompiledNodeArgs& args) const override {
    args.collect(name_ + key_());
    args.collect(saved_, false);
    args.collect(layouts_);
    for (const bool is_wanted : wanted()) args.collect(is_wanted);
  }

  // Adds a call of the formula to compiled autograd's graph, which is traced later.
  Tensors apply_with_saved(const Tensors& grads,
                           torch::autograd::SwapSavedVariables& swap) override {
    namespace compiled = torch::dynamo::autograd;
    const auto call = [formula = formula_, wanted = wanted()](const Tensors& given,
                                                              const std::vector<c10::IValue>& x) {
      return formula(wanted, given, x[0].toTensorVector());
    };
    const auto& compiler = compiled::getPyCompilerInterface();
    const std::string function = compiler->bind_function(swap.get_py_compiler(), name_, call,
                                                         {c10::ListType::ofTensors()}, true);
    const auto metadata = compiled::get_input_metadata(next_edges());
    swap.before(saved_);
    swap.before(layouts_);
    const Tensors results = compiler->call_function(
        swap.get_py_compiler(), "apply_functional", function, grads, {unpacked()},
        compiled::IValuePacker<std::decay_t<decltype(metadata)>>::pack(metadata));
    swap.after(saved_);
    swap.after(layouts_);
    return results;
  }

  Wanted wanted() const {
    Wanted found(num_outputs());
    for (size_t i = 0; i < found.size(); ++i) found[i] = task_should_compute_output(i);
    return found;
  }

  Tensors unpacked() const {
    Tensors saved;
    for (size_t i = 0; i < saved_.size(); ++i)
      saved.push_back(layouts_[i].defined() ? layouts_[i] : saved_[i].unpack());
    // Autograd does not check version counters under saved-tensor hooks, so this does. An in-place
    // write is harmless if the hook made a copy. But activation checkpointing repeats the write
    // when it recomputes, and would return the overwritten values.
    for (const Hooked& x : hooked_) {
      TORCH_CHECK(
          x.counter.current_version() == x.version || saved[x.index]._version() <= x.version, name_,
          ": an input that is needed for the gradient has been modified by an inplace "
          "operation since the forward; pass a clone of it");
    }
    return saved;
  }

  struct Hooked {
    size_t index;
    c10::VariableVersion counter;
    int64_t version;  // the counter's value when the tensor was saved
  };

  const char* name_;
  Key key_;
  std::vector<torch::autograd::SavedVariable> saved_;
  Tensors layouts_;
  std::vector<Hooked> hooked_;
  Formula formula_;
};

// Graph nodes are held by shared_ptr in older torch versions and by intrusive_ptr in newer ones.
template <class Base, class... Args>
std::shared_ptr<Base> make_node(const std::shared_ptr<Base>*, Args&&... args) {
  return {new Backward(std::forward<Args>(args)...), [](Base* node) { deleteNode(node); }};
}

template <class Base, class... Args>
c10::intrusive_ptr<Base> make_node(const c10::intrusive_ptr<Base>*, Args&&... args) {
  return c10::make_intrusive<Backward>(std::forward<Args>(args)...);
}

// Makes a Backward node the grad_fn of each output j for which `differentiable(j)` holds.
template <class Predicate>
void record(const char* name, TensorList inputs, TensorList outputs, Predicate differentiable,
            TensorList saved, Backward::Key key, Backward::Formula formula) {
  const decltype(torch::autograd::Edge::function)* kind = nullptr;
  const auto node = make_node(kind, name, saved, std::move(key), std::move(formula));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  for (size_t j = 0; j < outputs.size(); ++j) {
    torch::autograd::set_history(differentiable(j) ? outputs[j] : Tensor(), node);
  }
}

inline bool needs_backward(TensorList tensors) {
  return torch::autograd::compute_requires_grad(tensors);
}

inline bool has_tangent(const Tensor& x) { return x.defined() && x._fw_grad(0).defined(); }

inline bool needs_tangent(TensorList tensors) {
  // Reading a tangent locks a mutex, so a long list first asks whether forward mode is on at all.
  if (tensors.size() > 8 && !torch::autograd::ForwardADLevel::try_get_by_idx(0)) return false;
  return std::any_of(tensors.begin(), tensors.end(), has_tangent);
}

inline void set_tangent(const Tensor& x, const Tensor& tangent) {
  x._set_fw_grad(tangent, 0, false);
}

}  // namespace torchops::detail::ops
