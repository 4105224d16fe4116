#include "blocked.h"

#include <ATen/ExpandUtils.h>

#include "scale_layouts.h"

namespace torchops::detail::ops {

i64 Blocked::block_of(int d) const {
  const i64 block = as_whole_ ? -1 : scheme_.block_at(model_.dim() - 1 - d);
  return block < 0 ? model_.size(d) : std::min<i64>(block, model_.size(d));
}

Blocked::View Blocked::view_of(Role role, const Tensor& x, bool is_per_block) const {
  const void* data = role == Role::output ? x.mutable_data_ptr() : x.const_data_ptr();
  View view{role, u64(data), int(x.element_size()), at::DimVector(model_.dim(), 0), is_per_block};
  for (int d = 0; x.dim() == model_.dim() && d < x.dim(); ++d)
    view.strides[d] = x.stride(d) * view.size;
  return view;
}

Blocked::Views Blocked::views_of(const Launch& launch, TensorList inputs, TensorList outs) const {
  Views views;
  for (const Launch::Operand& x : launch.operands) {
    if (x.role != Role::position) {
      views.push_back(
          view_of(x.role, (x.role == Role::output ? outs : inputs)[x.index], x.index == 1));
    } else if (model_.is_non_overlapping_and_dense()) {
      views.push_back({x.role, 0, 1, at::DimVector(model_.strides()), false});
    } else {
      const auto dense = at::infer_dense_strides(model_.sizes(), model_.strides());
      views.push_back({x.role, 0, 1, at::DimVector(at::IntArrayRef(dense)), false});
    }
  }
  return views;
}

// A region's blocks are all of one size: short ones at the edges make up to three more. Its loop
// has a dimension within the blocks and one across them, for each of the model's.
template <class Visit>
void Blocked::each_region(const Views& views, const Visit& visit) const {
  for (int edges = 0; edges < 4; ++edges) {
    RowLoop loop;
    for (const View& x : views) loop.add(x.role, x.address, x.size);
    bool is_empty = edges >> std::min<i64>(model_.dim(), 2);
    for (int d = model_.dim() - 1, rest = edges; d >= 0 && !is_empty; --d, rest /= 2) {
      const i64 block = block_of(d), whole = model_.size(d) / block;
      const i64 within = rest % 2 ? model_.size(d) % block : block, across = rest % 2 ? 1 : whole;
      is_empty = within == 0;
      const int inner = within > 1 ? loop.add_dim(within) : -1;
      const int outer = across > 1 ? loop.add_dim(across) : -1;
      for (int k = 0; k < loop.count; ++k) {
        const View& x = views[k];
        const i64 step = x.is_per_block ? x.strides[d] : x.strides[d] * block;
        loop.operand[k].address += rest % 2 * whole * step;
        if (inner >= 0 && !x.is_per_block) loop.operand[k].stride[inner] = x.strides[d];
        if (outer >= 0) loop.operand[k].stride[outer] = step;
      }
    }
    if (!is_empty) visit(loop);
  }
}

void Blocked::measure(const Tensor& largest) {
  if (model_.numel() == 0) return void(largest.zero_());
  const auto program = Program::find(scheme_.programs.largest);
  const Views views{view_of(Role::output, largest, true), view_of(Role::input, model_, false)};
  each_region(views, [&](RowLoop& loop) {
    if (loop.rank == 0) loop.add_dim(1);
    const i64* stride = loop.operand[1].stride;
    const auto is_nearer = [](i64 a, i64 b) { return u64(a - 1) < u64(b - 1); };  // 0 comes last
    loop.swap_dims(0, std::min_element(stride, stride + loop.rank, is_nearer) - stride);
    LaunchKey key{1, 0, 1, loop.operand[0].stride[0] == 0};
    key.takes_largest = loop.folds_largest = true;
    Launch& launch = program->launch(key, {});
    loop.length[loop.sweeps++] = loop.size[0];
    loop.piece[0] = {0, launch.operands[0].fold, DType::f32, sizeof(f32)};
    loop.piece[1] = {0, Fold::none};
    loop.arrange(1, true);
    starter_.start(launch, loop);
  });
}

void Blocked::map(const std::string& text, TensorList inputs, const Tensor& out) {
  if (model_.numel() == 0) return;
  const auto program = Program::find(text);
  Launch& launch = program->launch({1, members_where(inputs, is_number)}, {});
  starter_.set_numbers(*program, inputs);
  each_region(views_of(launch, inputs, out), [&](RowLoop& loop) {
    loop.simplify();
    starter_.start(launch, loop);
  });
}

bool Blocked::try_in_tiles(TensorList given, const Tensor& data, const Tensor& scale) {
  const int last = model_.dim() - 1;
  Tensors inputs = given.vec();
  inputs.insert(inputs.begin() + 1, scale);  // in place of the largest magnitudes
  const auto program = Program::find(scheme_.programs.given_largest);
  Launch& launch = program->launch({0b11, members_where(inputs, is_number)}, {});
  starter_.set_numbers(*program, inputs);

  cuda::BlockLoop loop;
  const Views views = views_of(launch, inputs, {data, scale});
  for (const View& x : views) loop.add(x.role, x.address, x.size);
  for (int d = last; d >= 0; --d) {
    if (d < last - 1 && model_.size(d) == 1) continue;
    const int added = loop.add_dim(model_.size(d));
    for (int k = 0; k < loop.count; ++k) loop.operand[k].stride[added] = views[k].strides[d];
  }
  loop.block[0] = block_of(last), loop.block[1] = block_of(last - 1);
  loop.pairs = scheme_.pairs;
  if ((loop.swizzles = scheme_.is_swizzled)) {
    const i64 columns = ceil_div(loop.size[0], loop.block[0]);
    loop.operand[cuda::Blocks::kScale].stride[1] = swizzled_band(columns);
    clear_padding(scale, loop.size[1] * columns);
  }
  loop.merge_matrices();
  return starter_.try_blocks(launch, loop);
}

}  // namespace torchops::detail::ops
