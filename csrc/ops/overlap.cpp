// Checks that a call's outputs overlap neither each other nor its inputs in memory.
#include <map>

#include "../engine/aliasing.h"
#include "checks.h"

namespace torchops::detail::ops {
namespace {

ByteView view_of(const Tensor& x, u64 address) {
  ByteView view{address, i64(x.element_size()), {}};
  for (int d = 0; d < x.dim(); ++d) {
    if (x.size(d) > 1) view.dims.push_back({x.stride(d) * view.element_size, x.size(d) - 1});
  }
  return view;
}

bool same_sizes_and_strides(const Tensor& a, const Tensor& b) {
  if (a.sizes() != b.sizes() || a.element_size() != b.element_size()) return false;
  for (int d = 0; d < a.dim(); ++d) {
    if (a.size(d) > 1 && a.stride(d) != b.stride(d)) return false;
  }
  return true;
}

// Returns the address of a tensor's first element. Each meta or fake storage is given a made-up
// address, far from the others, so that its views can be compared too.
u64 start_of(const Tensor& x, std::map<const void*, u64>& fakes) {
  if (has_data(x)) return reinterpret_cast<u64>(x.const_data_ptr());
  const auto fake = fakes.emplace(x.storage().unsafeGetStorageImpl(), u64(fakes.size()) << 44);
  return fake.first->second + x.storage_offset() * x.element_size();
}

// Refers to the tensor at index `at` of one argument's list.
struct ListEntry {
  const TensorArgument* list;
  size_t at;

  const Tensor& tensor() const { return list->tensors[at]; }
  Argument name() const {
    if (list->name_of) return list->name_of(at);
    return {list->argument.op, list->argument.name, list->argument.index < 0 ? -1 : i64(at)};
  }
};

}  // namespace

bool is_same_view(const Tensor& a, const Tensor& b) {
  if (a.is_same(b)) return true;
  for (const Tensor* x : {&a, &b}) {
    if (x->unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return false;
  }
  const bool starts_alike = has_data(a) && has_data(b)
                                ? a.const_data_ptr() == b.const_data_ptr()
                                : a.is_alias_of(b) && a.storage_offset() == b.storage_offset();
  return starts_alike && same_sizes_and_strides(a, b);
}

void check_overlap(c10::ArrayRef<TensorArgument> lists) {
  std::map<const void*, u64> fakes;
  c10::SmallVector<ByteRange, 8> ranges;
  u32 number = 0;  // the tensor's index in all the lists joined
  for (const TensorArgument& list : lists) {
    const bool written = &list == lists.data();
    for (ListEntry entry{&list, 0}; entry.at < list.tensors.size(); ++entry.at, ++number) {
      const Tensor& x = entry.tensor();
      TORCH_CHECK(!written || !x.is_inference() || c10::InferenceMode::is_enabled(), entry.name(),
                  " is an inference tensor, which can be written only under torch.inference_mode");
      // A tensor with symbolic sizes or strides is checked when the compiled code runs.
      if (x.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || x.numel() == 0) continue;
      const i64 begin = start_of(x, fakes), end = begin + span_of(x) * x.element_size();
      TORCH_CHECK_VALUE(
          !written || x.is_non_overlapping_and_dense() || !overlaps_itself(view_of(x, begin)),
          entry.name(), " must not overlap itself, got shape ", describe(x.sym_sizes()),
          " with strides ", describe(x.sym_strides()));
      // push_back would build the range on the stack, and stall on reading it back.
      ranges.emplace_back() = {begin, end, 0, number, written};
    }
  }
  const auto find = [&](size_t at) {
    const TensorArgument* list = lists.data();
    while (at >= list->tensors.size()) at -= list++->tensors.size();
    return ListEntry{list, at};
  };
  const auto view = [&](size_t at) {
    const Tensor& x = find(at).tensor();
    return view_of(x, start_of(x, fakes));
  };
  for_each_candidate_pair(ranges.begin(), ranges.end(), view, [&](size_t written, size_t other) {
    const ListEntry a = find(written), b = find(other);
    const Reuse reuse = b.list->reuse;
    const bool in_place = (reuse == Reuse::any || (reuse == Reuse::in_pairs && a.at == b.at)) &&
                          is_same_view(a.tensor(), b.tensor());
    TORCH_CHECK_VALUE(in_place || !share_memory(view(written), view(other)), a.name(), " overlaps ",
                      b.name().label(),
                      " in memory; an output must be apart from every other tensor, or be its own "
                      "input exactly (same address, shape, strides and element size)");
  });
}

}  // namespace torchops::detail::ops
