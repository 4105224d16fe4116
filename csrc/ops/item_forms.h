// Lets the items of transform_many that look alike share their shape inference and their plan. A
// model has hundreds of parameters but few shapes, and those two steps take longer than the rest of
// an item's work on the host.
#pragma once

#include <list>
#include <map>

#include "item_groups.h"
#include "plan.h"
#include "transform.h"

namespace torchops::detail::ops {

// What the items of one group have in common if their inputs differ only in their addresses.
class ItemForm {
 public:
  using Key = c10::SmallVector<i64, 64>;

  ItemForm(const ItemGroup& group, TensorList inputs)
      : group_(group), inputs_(inputs.vec()), call_(group.program, inputs_) {}

  const Transform& call() const { return call_; }

  // Returns the plan for one item, all of whose tensors must have data.
  const PlannedCall& plan(TensorList inputs, TensorList outs) {
    Key key;
    for (const Tensor& out : outs) append_placement(key, out);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!group_.shared[i]) key.push_back(overwriting_output(inputs[i], outs));
    }
    return plans_.try_emplace(key, *group_.program, call_.shapes, inputs, outs).first->second;
  }

  // Appends a tensor's strides and alignment. No plan asks for more than that of a whole vector.
  static void append_placement(Key& key, const Tensor& x) {
    key.append(x.strides().begin(), x.strides().end());
    key.push_back(address_of(x, Role::input) % 16);
  }

 private:
  const ItemGroup& group_;
  Tensors inputs_;  // These are the first item's, to which `call_` refers.
  Transform call_;
  std::map<Key, PlannedCall> plans_;
};

class ItemForms {
 public:
  // Returns the form of an item whose inputs have passed check_inputs.
  ItemForm& of(const ItemGroup& group, TensorList inputs) {
    ItemForm::Key key{reinterpret_cast<i64>(&group)};
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensor& x = inputs[i];
      // Sizes may be symbolic without data, and resolving a negative view changes its strides.
      if (!has_data(x) || x.is_neg()) return forms_.emplace_back(group, inputs);
      if (group.shared[i]) continue;
      key.append({x.dim(), x.get_device()});
      key.append(x.sizes().begin(), x.sizes().end());
      ItemForm::append_placement(key, x);
    }
    ItemForm*& found = known_[key];
    return *(found = found ? found : &forms_.emplace_back(group, inputs));
  }

 private:
  std::list<ItemForm> forms_;
  std::map<ItemForm::Key, ItemForm*> known_;
};

}  // namespace torchops::detail::ops
