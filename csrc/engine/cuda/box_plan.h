// Chooses the box of the boxed kernel, and fills in its parameters (box_params.h); boxes.cuh
// explains the terms. The box starts as one element, and doubles along the output's or the input's
// innermost dimensions until it fills its share of shared memory. This is host code that needs no
// GPU.
#pragma once

#include <algorithm>
#include <numeric>

#include "box_params.h"
#include "elementwise_launch.h"

namespace torchops::detail::cuda {

class BoxPlan {
 public:
  // Returns false if no input gains by being staged, or the operands allow no good box.
  static bool make(ElementwiseLaunch& launch, const IterSpace& space) {
    const Operand &out = space.operand[0], *end = space.operand + space.count;
    if (out.role != Role::output || out.stride[0] != out.size ||
        space.rank + kMoreDims > max_launch_rank(space.count))
      return false;
    const Operand* in = std::find_if(space.operand, end, [&](const Operand& x) {
      return gains_by_staging(space, x, launch.pack_size);
    });
    if (in == end) return false;
    BoxPlan plan(launch, space, *in);
    plan.grow();
    plan.add_halo();
    if (plan.output_run_ < kMinBoxRun || plan.shared_bytes_ > kMaxSharedBytes) return false;
    plan.finish();
    return true;
  }

 private:
  // The StridedParams has up to this many more dimensions than the iteration space: one along a
  // run, one between runs, and the two cut ones.
  static constexpr int kMoreDims = 4;
  // Memory is fetched in sectors, so gaps shorter than this cost nothing more to read.
  static constexpr i64 kSectorBytes = 32;

  // The dimensions in the order in which one side lies in memory. The box covers the whole of each
  // one before the index `growing`.
  struct Order {
    int dim[kMaxRank];
    int growing = 0;
  };

  static bool gains_by_staging(const IterSpace& space, const Operand& x, int pack_size) {
    if (x.role != Role::input || x.stride[0] == 0) return false;
    i64 elements = 1;
    bool has_runs = false;
    for (int d = 0; d < space.rank; ++d) {
      if (x.stride[d] == 0) continue;
      elements *= space.size[d];
      has_runs |= x.stride[d] - x.size < kSectorBytes;
    }
    if (!has_runs || elements < kMinBoxedElements) return false;
    if (is_stepped(space, x)) return x.size < kWideElement && space.size[0] < kShortRow;
    if (x.stride[0] != x.size) return true;
    // The input's rows are contiguous. It gains only if they are short, and do not follow each
    // other. Aligned rows of two sectors, as in half of an attention head of 64, do not.
    u64 bits = x.address | space.size[0] * x.size;
    for (int d = 1; d < space.rank; ++d) bits |= x.stride[d];
    if (bits % (2 * kSectorBytes) == 0) return false;
    const bool has_partial_byte_packs = x.size == 1 && space.size[0] % pack_size != 0;
    const bool is_short =
        space.size[0] * x.size < (has_partial_byte_packs ? kPartialPackRunBytes : kShortRunBytes);
    return space.rank > 1 && is_short && x.stride[1] != space.size[0] * x.size;
  }

  BoxPlan(ElementwiseLaunch& launch, const IterSpace& space, const Operand& in)
      : launch_(launch), box_params_(launch.box_params), space_(space), in_(in) {
    std::fill_n(extent_, space.rank, 1);
    std::iota(out_order_.dim, out_order_.dim + space.rank, 0);
    std::iota(in_order_.dim, in_order_.dim + space.rank, 0);
    // Subtracting 1 as unsigned sorts the broadcast dimensions, of stride 0, last.
    std::sort(in_order_.dim, in_order_.dim + space.rank, [&](int a, int b) {
      return std::pair(u64(in.stride[a]) - 1, a) < std::pair(u64(in.stride[b]) - 1, b);
    });
  }

  // Every input with the same element size and strides as `in_` is staged with it.
  bool is_staged(const Operand& x) const {
    return x.role == Role::input && x.size == in_.size &&
           std::equal(x.stride, x.stride + space_.rank, in_.stride);
  }

  // Returns the distance from one box to the next along dimension `d`.
  i64 step(int d) const { return extent_[d] - (d == halo_dim_ ? halo_ : 0); }

  bool is_whole(int d) const { return step(d) == space_.size[d]; }

  // Advances `order.growing` to the first dimension that the box does not cover whole. Returns the
  // box's elements in the dimensions up to and including that one.
  i64 reach(Order& order) const {
    while (order.growing < space_.rank && is_whole(order.dim[order.growing])) ++order.growing;
    i64 elements = 1;
    for (int at = 0; at <= order.growing && at < space_.rank; ++at)
      elements *= extent_[order.dim[at]];
    return elements;
  }

  // Doubles the box along the side whose runs are shorter, for as long as it fits.
  void grow() {
    bool may_grow[2] = {true, true};
    while (may_grow[0] || may_grow[1]) {
      const i64 out_bytes = reach(out_order_) * space_.operand[0].size;
      const i64 in_bytes = reach(in_order_) * in_.size;
      if (out_order_.growing == space_.rank) break;
      const bool input_is_short = in_bytes * kBoxOutputWeight < out_bytes ||
                                  (in_bytes < kShortRunBytes && out_bytes >= kShortRunBytes);
      const bool inward = !may_grow[0] || (may_grow[1] && input_is_short);
      const Order& order = inward ? in_order_ : out_order_;
      const int d = order.dim[order.growing];
      const i64 before = extent_[d];
      extent_[d] = std::min(2 * before, space_.size[d]);
      if (!lay_out()) extent_[d] = before, may_grow[inward] = false;
    }
    // Even out the boxes along each dimension, but keep extents multiples of an eighth of what they
    // were, which preserves most of their alignment.
    for (int d = 0; d < space_.rank; ++d) {
      if (is_whole(d)) continue;
      const i64 even = ceil_div(space_.size[d], ceil_div(space_.size[d], extent_[d]));
      extent_[d] = round_up(even, std::max<i64>(extent_[d] / 8, 1));
    }
    lay_out();
  }

  // Adds a halo if boxes would otherwise meet within a sector of the output. A sector that two
  // blocks write in parts costs far more than reading a few elements twice.
  void add_halo() {
    const Operand& out = space_.operand[0];
    const i64 alignment = std::max<i64>(launch_.pack_size, kSeamBytes / out.size);
    const i64 halo = ceil_div(alignment - 1, period_);
    const int d = out_within_ - 1;
    if (is_whole(d) || halo * kStepsForHalo > extent_[d] ||
        is_aligned(out, out_order_, out_within_, alignment * out.size))
      return;
    halo_dim_ = d, halo_ = halo, alignment_ = alignment;
    extent_[d] += halo;
    lay_out();
  }

  // Finds the runs, and the box's layout in shared memory. Returns whether it fits.
  bool lay_out() {
    i64 elements = 1;
    for (int d = 0; d < space_.rank; ++d) elements *= extent_[d];
    find_output_run();
    find_input_run();
    i64 bytes = input_run_ + (is_aligned(in_, in_order_, in_within_, 16) ? 0 : 2 * (16 - in_.size));
    last_offset_ = input_run_ - in_.size;
    for (int at = in_within_; at < space_.rank; ++at) {
      const int d = in_order_.dim[at];
      if (extent_[d] == 1) continue;
      // The stride in shared memory equals that in global memory modulo 16, as 16-byte copies need.
      shared_[d] = bytes + ((in_.stride[d] - bytes) & 15);
      bytes = shared_[d] * extent_[d];
      last_offset_ += shared_[d] * (extent_[d] - 1);
    }
    // Shared memory starts with the table that Box::list_offsets writes.
    i64 end = round_up<i64>(sizeof(u16) * (period_ + launch_.pack_size), 16);
    for (int k = 0; k < space_.count; ++k) {
      box_params_.region[k] = is_staged(space_.operand[k]) ? end : 0;
      if (box_params_.region[k]) end += round_up<i64>(last_offset_, 16) + 32;
    }
    shared_bytes_ = pad_for_banks(end);
    return elements <= kBoxElements && shared_bytes_ <= kBoxBytes;
  }

  // An output run takes in dimensions for as long as every operand that is not staged keeps a
  // constant stride along it.
  void find_output_run() {
    period_ = 1, output_run_ = extent_[0];
    for (out_within_ = 1; out_within_ < space_.rank; ++out_within_) {
      const int d = out_within_;
      const bool continues =
          std::all_of(space_.operand, space_.operand + space_.count, [&](const Operand& x) {
            return x.stride[d] == x.stride[0] * output_run_ || is_staged(x);
          });
      if (!continues || !is_whole(d - 1) || extent_[d] == 1 || output_run_ >= kLongBoxRun) break;
      period_ = output_run_;
      output_run_ *= extent_[d];
    }
  }

  // An input run may include gaps shorter than a sector. Within a run, shared memory has the
  // input's own layout.
  void find_input_run() {
    input_run_ = in_.size;
    for (in_within_ = 0; in_within_ < space_.rank; ++in_within_) {
      const int d = in_order_.dim[in_within_];
      const bool continues = in_.stride[d] - input_run_ < kSectorBytes && extent_[d] > 1;
      if (in_within_ > 0 && !(continues && is_whole(in_order_.dim[in_within_ - 1]))) break;
      shared_[d] = in_.stride[d];
      first_bytes_ = input_run_;
      input_run_ += (extent_[d] - 1) * in_.stride[d];
    }
  }

  // Returns whether every run of `x`, and of the inputs staged with it, starts at a multiple of
  // `bytes`.
  bool is_aligned(const Operand& x, const Order& order, int within, u64 bytes) const {
    u64 bits = x.address;
    for (int k = 0; k < space_.count && &x == &in_; ++k)
      bits |= is_staged(space_.operand[k]) ? space_.operand[k].address : 0;
    for (int at = 0; at < space_.rank; ++at) {
      const int d = order.dim[at];
      bits |= at >= within ? x.stride[d] : is_whole(d) ? 0 : x.stride[d] * step(d);
    }
    return bits % bytes == 0;
  }

  // Returns the index in `order` of the last axis from run to run, or the rank if there is none.
  int outermost(const Order& order, int within) const {
    int at = space_.rank - 1;
    while (at >= within && extent_[order.dim[at]] == 1) --at;
    return at >= within ? at : space_.rank;
  }

  void describe(Side& side, const Order& order, int within, const int (&cut)[2], i64 chunks) {
    side.within = within, side.axes = 0, side.runs = 1, side.chunks = Divider::by(chunks);
    side.outermost = {Divider::by(1), kUncut, 0};
    const bool is_input = &side == &box_params_.in;
    const int last = outermost(order, within);
    for (int at = 0; at < space_.rank; ++at) {
      const int d = order.dim[at];
      if (at >= within && extent_[d] == 1) continue;
      const u32 which = d == cut[0] ? 0 : d == cut[1] ? 1 : kUncut;
      const Axis axis{Divider::by(extent_[d]), which, u32(shared_[d])};
      if (at == last) {
        side.outermost = axis;
        if (is_input) box_params_.outermost_stride = in_.stride[d];
        break;
      }
      if (at == within - 1) side.along = axis;
      if (at >= within) side.runs *= extent_[d];
      if (is_input) box_params_.stride[side.axes] = in_.stride[d];
      side.axis[side.axes++] = axis;
    }
  }

  // Adds a dimension of `count` steps to the StridedParams. Each step moves `by` indices along the
  // iteration space's dimension `d`.
  void add_strided_dim(i64 count, int d, i64 by) {
    auto& strided = launch_.strided;
    strided.dim[strided.rank] = Divider::by(count);
    for (int k = 0; k < space_.count; ++k)
      strided.operand[k].stride[strided.rank] = space_.operand[k].stride[d] * by;
    ++strided.rank;
  }

  i64 boxes_along(int d) const { return d < 0 ? 1 : ceil_div(space_.size[d], step(d)); }

  // Writes the chosen box into the launch's parameters.
  void finish() {
    int cut[2] = {-1, -1};
    for (int d = 0; d < space_.rank; ++d) {
      if (extent_[d] > 1 && !is_whole(d)) cut[cut[0] >= 0] = d;
    }
    // Neighbouring boxes share sectors, and so should run close in time. The dimension with fewer
    // boxes therefore varies fastest.
    if (boxes_along(cut[0]) > boxes_along(cut[1])) std::swap(cut[0], cut[1]);

    const Operand& out = space_.operand[0];
    const int pack_size = launch_.pack_size;
    const i64 out_skew =
        is_aligned(out, out_order_, out_within_, pack_size * out.size) ? 0 : pack_size - 1;
    const i64 in_skew = is_aligned(in_, in_order_, in_within_, 16) ? 0 : 16 - in_.size;
    const i64 own = period_ * step(out_within_ - 1), beyond = halo_ ? alignment_ - pack_size : 0;
    box_params_.outermost_stride = 0;
    describe(
        box_params_.out, out_order_, out_within_, cut,
        ceil_div<i64>(own + (halo_ ? pack_size - 1 : out_skew), pack_size) + beyond / pack_size);
    describe(box_params_.in, in_order_, in_within_, cut, ceil_div<i64>(input_run_ + in_skew, 16));
    box_params_.period = Divider::by(period_);
    box_params_.out_shift = __builtin_ctz(out.size);
    box_params_.seam = {!halo_ ? kUncut : cut[1] == halo_dim_, u32(alignment_), u32(own),
                        Divider::by(round_up(own, alignment_) / pack_size)};
    box_params_.first_bytes = first_bytes_, box_params_.last_offset = last_offset_;
    box_params_.span = box_params_.box_span = in_.size;
    for (int d = 0; d < space_.rank; ++d) {
      box_params_.span += (space_.size[d] - 1) * in_.stride[d];
      box_params_.box_span += (extent_[d] - 1) * in_.stride[d];
    }

    launch_.strided.rank = 0;
    for (int k = 0; k < space_.count; ++k)
      launch_.strided.operand[k].address = space_.operand[k].address;
    add_strided_dim(1, 0, 1);
    const int last = outermost(out_order_, out_within_);
    if (last < space_.rank) add_strided_dim(extent_[last], last, 1);
    else add_strided_dim(1, 0, 0);
    for (int d = out_within_; d < last; ++d) {
      if (extent_[d] > 1) add_strided_dim(extent_[d], d, 1);
    }
    for (int which = 0; which < 2; ++which) {
      const int d = std::max(cut[which], 0);
      box_params_.size[which] = space_.size[d], box_params_.step[which] = step(d);
      box_params_.extent[which] = extent_[d];
      add_strided_dim(boxes_along(cut[which]), d, step(d));
    }
    launch_.blocks = 1;
    for (int d = 0; d < space_.rank; ++d) {
      if (extent_[d] == 1) add_strided_dim(space_.size[d], d, 1);
      launch_.blocks *= boxes_along(d);
    }
    launch_.strategy = Strategy::boxed;
    launch_.partial_packs = true;
    launch_.shared_bytes = shared_bytes_;
  }

  ElementwiseLaunch& launch_;
  BoxParams<kMaxOperands>& box_params_;
  const IterSpace& space_;
  const Operand& in_;
  Order out_order_, in_order_;
  // These are the box's extent along each dimension, and its byte stride in shared memory.
  i64 extent_[kMaxRank], shared_[kMaxRank] = {};
  int out_within_, in_within_;  // This many leading dimensions of each order lie within a run.
  int halo_dim_ = -1;
  i64 halo_ = 0, alignment_ = launch_.pack_size;
  i64 output_run_, period_;      // These count elements.
  i64 input_run_, first_bytes_;  // These count bytes.
  i64 last_offset_, shared_bytes_;
};

}  // namespace torchops::detail::cuda
