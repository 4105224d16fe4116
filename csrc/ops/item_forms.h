// Lets the items of transform_many that look alike share their checks, shape inference and plans. A
// model has hundreds of parameters but few shapes, and those steps take most of an item's time on
// the host.
#pragma once

#include <deque>
#include <unordered_map>

#include "item_groups.h"
#include "plan.h"
#include "transform.h"

namespace torchops::detail::ops {

// What items of one group have in common if their tensors differ only in their addresses. The first
// such item fills it in.
struct ItemForm {
  std::vector<size_t> items;
  at::Device device = at::kCPU;
  IndexSet in_place;  // Each of these inputs is exactly one of the item's outputs.
  bool has_work = false;

  // A contiguous item of an elementwise program has only a count of elements.
  i64 elements = 0;
  // Any other item needs shape inference. `call` refers to `inputs`, which are the first item's.
  Tensors inputs;
  std::unique_ptr<Transform> call;
  std::optional<PlannedCall> planned;  // A program with axes also needs a plan.
};

class ItemForms {
 public:
  // Adds an item to its form, which it returns. The tensors need not have passed any check. `outs`
  // is empty if the outputs are yet to be allocated.
  ItemForm& add(size_t item, const ItemGroup& group, TensorList inputs, TensorList outs) {
    ItemForm* alone = nullptr;
    ItemForm*& form = write_key(group, inputs, outs) ? known_[key_] : alone;
    if (!form) form = &all.emplace_back();
    form->items.push_back(item);
    return *form;
  }

  std::deque<ItemForm> all;

 private:
  using Key = c10::SmallVector<u64, 64>;
  struct Hash {
    size_t operator()(const Key& key) const {
      const char* const bytes = reinterpret_cast<const char*>(key.data());
      return std::hash<std::string_view>()({bytes, key.size_in_bytes()});
    }
  };

  // Writes all that the checks and the planners read of an item's own tensors. Returns false if one
  // of them is unusual, and so must be checked by itself.
  bool write_key(const ItemGroup& group, TensorList inputs, TensorList outs) {
    key_.assign(1, reinterpret_cast<u64>(&group));
    c10::SmallVector<u64, 8> written;
    for (const Tensor& out : outs) {
      if (!append(out, Role::output, written.emplace_back())) return false;
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (group.shared[i]) continue;
      const auto is_this = [&](const Tensor& out) { return out.is_same(inputs[i]); };
      const size_t same = std::find_if(outs.begin(), outs.end(), is_this) - outs.begin();
      key_.push_back(same);
      if (same < outs.size()) continue;
      u64 address;
      if (!append(inputs[i], Role::input, address)) return false;
      key_.push_back(std::find(written.begin(), written.end(), address) - written.begin());
    }
    return true;
  }

  bool append(const Tensor& x, Role role, u64& address) {
    const c10::TensorImpl& impl = *x.unsafeGetTensorImpl();
    c10::StorageImpl* const storage = impl.unsafe_storage().unsafeGetStorageImpl();
    // Resolving a negative view may change its strides.
    if (!storage || storage->device_type() == at::kMeta || x.is_nested() || x.is_neg() ||
        x.numel() == 0)
      return false;
    const size_t size = x.element_size(), offset = x.storage_offset() * size;
    if (storage->nbytes() < offset + span_of(x) * size) return false;
    const void* const base = role == Role::output ? storage->mutable_data() : storage->data();
    address = reinterpret_cast<u64>(base) + offset;
    const at::IntArrayRef sizes = x.sizes(), strides = x.strides();
    key_.push_back(impl.key_set().raw_repr());
    // No plan asks for more alignment than that of a whole vector.
    key_.push_back(sizes.size() << 32 | u64(x.scalar_type()) << 16 |
                   u64(u8(x.device().index())) << 8 | address % 16);
    for (size_t d = 0; d < sizes.size(); ++d) key_.push_back(sizes[d]), key_.push_back(strides[d]);
    return true;
  }

  Key key_;
  std::unordered_map<Key, ItemForm*, Hash> known_;
};

}  // namespace torchops::detail::ops
