// The walk over boxes, for inputs that lie in another order than the output: in any number of
// dimensions, however short, and at any alignment.
//
// A block takes a box of the loop that has long runs on both sides. It copies the aligned 16 bytes
// that cover the inputs' runs to shared memory, where each keeps its distance from a 16-byte
// boundary. Those may hold bytes between an input's elements, but none outside its span. Each
// thread then gathers packs that are aligned in the output.
#pragma once

#include "box_geometry.h"
#include "walks.cuh"

namespace torchops::detail::cuda {

template <int N, class Hints, class Box>
struct BoxCursor {
  static constexpr int lanes = N;

  const Box& box;
  const char* shared;
  const u64* run;  // where the run starts, in each operand
  u32 run_offset;  // and in shared memory
  u32 first;
  int valid;

  template <class T, int K>
  TORCHOPS_INLINE Pack<T, N> load() const {
    if (!box.template is_staged<K>())
      return bit_cast<Pack<T, N>>(locate<K>().template load<sizeof(T)>());
    const Side& out = box.boxing.out;
    const u32 start = box.template start<K>(), last = start + box.boxing.last_offset;
    u32 at[N];
    if (out.within == 1) {
      const u32 base = start + run_offset + first * out.along.shared;
      TORCHOPS_EACH_LANE(e, N) at[e] = lesser(base + e * out.along.shared, last);
    } else {
      const Division place = box.boxing.period.divide(first);
      const u32 base = start + run_offset + place.quotient * out.along.shared;
      const u16* offsets = reinterpret_cast<const u16*>(shared) + place.remainder;
      TORCHOPS_EACH_LANE(e, N) at[e] = lesser(base + offsets[e], last);
    }
    Pack<T, N> values;
    TORCHOPS_EACH_LANE(e, N) values[e] = *reinterpret_cast<const T*>(shared + spread(at[e]));
    return values;
  }

  template <int K, class T>
  TORCHOPS_INLINE void store(const Pack<T, N>& values) const {
    locate<K>().store(values);
  }

  template <int K, class T>
  TORCHOPS_INLINE bool load_if_uniform(T& value) const {
    return !box.template is_staged<K>() && locate<K>().load_if_uniform(value);
  }

  template <int K>
  TORCHOPS_INLINE Pack<u64, N> positions() const {
    return locate<K>().positions();
  }

  template <int K>
  TORCHOPS_INLINE u64 immediate() const {
    return box.nest.operand[K].address;
  }

 private:
  template <int K>
  TORCHOPS_INLINE Lanes<N, Hints::access(K)> locate() const {
    const i64 step = box.nest.operand[K].stride[0];
    return {run[K] + first * step, step, 0, N, valid};
  }
};

// One block's box. Its two steps are `stage` and `compute`, with a barrier between them.
template <class F, class Hints>
struct Box {
  static constexpr int K = F::operands, N = F::gpu_lanes;

  const NestOf<F, Hints>& nest;
  const Boxing<K>& boxing;
  u32 left[2];  // of the cut dimensions
  bool at_seam = false;
  u64 origin[K];

  TORCHOPS_INLINE Box(const NestOf<F, Hints>& nest, const Boxing<K>& boxing, u32 block)
      : nest(nest), boxing(boxing) {
    TORCHOPS_EACH_LANE(k, K) origin[k] = nest.operand[k].address;
    int d = 2 + boxing.out.axes - boxing.out.within;
    TORCHOPS_EACH_LANE(cut, 2) {
      const u32 before = step(d++, block, origin) * boxing.step[cut];
      at_seam |= before != 0 && u32(cut) == boxing.seam.cut;
      left[cut] = lesser(boxing.extent[cut], boxing.size[cut] - before);
    }
    TORCHOPS_UNROLL_BY(1)
    for (; d < nest.rank; ++d) step(d, block, origin);
  }

  template <int I>
  TORCHOPS_INLINE bool is_staged() const {
    if constexpr (Hints::access(I) == Access::unknown) return I >= F::outputs && boxing.region[I];
    else return Hints::access(I) == Access::staged;
  }

  template <int I>
  TORCHOPS_INLINE u32 start() const {
    return boxing.region[I] + u32(origin[I]) % 16;
  }

  TORCHOPS_INLINE void stage(char* shared, u32 thread) const {
    if (is_near_an_end()) stage_runs<true>(shared, thread);
    else stage_runs<false>(shared, thread);
    if (boxing.out.within > 1) list_offsets(reinterpret_cast<u16*>(shared), thread);
  }

  TORCHOPS_INLINE void compute(const F& f, const char* shared, u32 thread) const {
    const Side& out = boxing.out;
    const int elements = boxing.period.divisor * length(out.along);
    const Divider pieces = at_seam ? boxing.seam.pieces : out.pieces;
    const int mask = boxing.seam.alignment - 1;
    const u32 items = out.runs * length(out.outermost) * pieces.divisor;
    TORCHOPS_UNROLL_BY(1)
    for (u32 item = thread; item < items; item += kThreads) {
      const Division piece = pieces.divide(item);
      u32 rest = piece.quotient, offset = 0;
      u64 run[K];
      TORCHOPS_EACH_LANE(k, K) run[k] = origin[k];
      int present = elements;
      TORCHOPS_UNROLL_BY(1)
      for (int a = out.within; a < out.axes; ++a) {
        const u32 index = step(2 + a - out.within, rest, run);
        offset += index * out.axis[a].shared;
        if (index >= length(out.axis[a])) present = 0;
      }
      move(1, rest, run);
      offset += rest * out.outermost.shared;
      const int skew = u32(run[0]) >> boxing.out_shift & mask;
      const int start = at_seam ? -skew & mask : -(skew & (N - 1));
      const int next_seam = ((skew + int(boxing.seam.elements) + mask) & ~mask) - skew;
      const int end = start + int(piece.remainder + 1) * N, first = greater(end - N, 0);
      const int valid = lesser(end, lesser(present, next_seam)) - first;
      if (valid > 0) f(BoxCursor<N, Hints, Box>{*this, shared, run, offset, u32(first), valid});
    }
  }

 private:
  // Moves the addresses along the nest's dimension `d`.
  TORCHOPS_INLINE void move(int d, u32 index, u64* address) const {
    TORCHOPS_EACH_LANE(k, K) {
      if (Hints::access(k) != Access::uniform) address[k] += index * nest.operand[k].stride[d];
    }
  }

  // Takes the index along that dimension out of `rest`, and moves by it.
  TORCHOPS_INLINE u32 step(int d, u32& rest, u64* address) const {
    const Division place = nest.dim[d].divide(rest);
    move(d, place.remainder, address);
    rest = place.quotient;
    return place.remainder;
  }

  TORCHOPS_INLINE u32 length(const Axis& axis) const {
    return axis.cut == kUncut ? axis.extent.divisor : axis.cut == 0 ? left[0] : left[1];
  }

  // Whether aligned pieces could reach outside the staged inputs, which all lie alike.
  template <int I = F::outputs>
  TORCHOPS_INLINE bool is_near_an_end() const {
    if constexpr (I < K) {
      const u64 before = origin[I] - nest.operand[I].address;
      if (!is_staged<I>()) return is_near_an_end<I + 1>();
      return before < 16 || before + boxing.box_span + 16 > boxing.span;
    } else {
      return false;
    }
  }

  template <bool NearEnd>
  TORCHOPS_INLINE void stage_runs(char* shared, u32 thread) const {
    const Side& in = boxing.in;
    const u32 bytes = boxing.first_bytes + (length(in.along) - 1) * in.along.shared;
    const u32 items = in.runs * length(in.outermost) * in.pieces.divisor;
    TORCHOPS_UNROLL_BY(1)
    for (u32 item = thread; item < items; item += kThreads) {
      const Division piece = in.pieces.divide(item);
      u32 rest = piece.quotient, offset = 0, present = bytes;
      i64 distance = 0;
      TORCHOPS_UNROLL_BY(1)
      for (int a = in.within; a < in.axes; ++a) {
        const Division place = in.axis[a].extent.divide(rest);
        distance += place.remainder * boxing.stride[a];
        offset += place.remainder * in.axis[a].shared;
        if (place.remainder >= length(in.axis[a])) present = 0;
        rest = place.quotient;
      }
      if (present == 0) continue;
      copy<NearEnd>(shared, distance + rest * boxing.outermost_stride,
                    offset + rest * in.outermost.shared, 16 * piece.remainder, bytes);
    }
  }

  // Copies one piece of a run of so many bytes, for each staged input.
  template <bool NearEnd, int I = F::outputs>
  TORCHOPS_INLINE void copy(char* shared, i64 distance, u32 offset, u32 piece, u32 bytes) const {
    if constexpr (I < K) {
      const u32 skew = u32(origin[I] + distance) % 16;
      if (is_staged<I>() && piece < skew + bytes) {
        const u64 from = ((origin[I] + distance) & ~15ull) + piece;
        const u64 in_span = from - nest.operand[I].address;
        char* to = shared + spread(start<I>() + offset - skew + piece);
        if (!NearEnd || in_span < boxing.span - 15) {
          copy_unit<true, 16>(from, to);
        } else {
          TORCHOPS_UNROLL_BY(1)
          for (int byte = 0; byte < 16; ++byte) {
            if (in_span + byte < boxing.span) copy_unit<true, 1>(from + byte, to + byte);
          }
        }
      }
      copy<NearEnd, I + 1>(shared, distance, offset, piece, bytes);
    }
  }

  // Where the elements of an output's run are staged: for one period, and a pack more.
  TORCHOPS_INLINE void list_offsets(u16* offsets, u32 thread) const {
    const Side& out = boxing.out;
    TORCHOPS_UNROLL_BY(1)
    for (u32 element = thread; element < boxing.period.divisor + N; element += kThreads) {
      u32 rest = element, offset = 0;
      TORCHOPS_UNROLL_BY(1)
      for (int a = 0; a < out.within - 1; ++a) {
        const Division place = out.axis[a].extent.divide(rest);
        offset += place.remainder * out.axis[a].shared;
        rest = place.quotient;
      }
      offsets[element] = offset + rest * out.along.shared;
    }
  }
};

#ifdef __CUDACC__

template <class Hints, class F>
TORCHOPS_DEVICE void run_box(const F& f, const NestOf<F, Hints>& nest,
                             const Boxing<F::operands>& boxing) {
  const Box<F, Hints> box(nest, boxing, blockIdx.x);
  box.stage(shared_memory(), threadIdx.x);
  await_staging();
  box.compute(f, shared_memory(), threadIdx.x);
}

template <class F, class Hints>
TORCHOPS_KERNEL boxed_kernel(TORCHOPS_ARGUMENT F f, TORCHOPS_ARGUMENT NestOf<F, Hints> nest,
                             TORCHOPS_ARGUMENT Boxing<F::operands> boxing) {
  run_box<Hints>(f, nest, boxing);
}

#endif

}  // namespace torchops::detail::cuda
