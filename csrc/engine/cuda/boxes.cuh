// The boxed kernel, an elementwise kernel for inputs that lie in another order than the output.
// Unlike the tiled kernel, it handles any number of dimensions, however short, at any alignment.
// box_plan.h plans it, and box_params.h has its parameters.
//
// A block takes a *box*, an n-dimensional tile of the iteration space, chosen so that both the
// output and the staged inputs have long *runs* of adjacent memory in it. The block copies the
// aligned 16-byte chunks that cover the inputs' runs to shared memory, where each run keeps its
// distance from a 16-byte boundary. Those chunks may hold bytes between an input's elements, but
// none outside its span. Each thread then gathers packs that are aligned in the output.
#pragma once

#include "box_params.h"
#include "elementwise.cuh"

namespace torchops::detail::cuda {

// A pack that starts at element `first` of one run of the output. Its elements from `valid` on do
// not exist, and their reads of shared memory are clamped to the box.
template <int N, class Traits, class Box>
struct BoxCursor {
  static constexpr int pack_size = N;

  const Box& box;
  const char* shared;
  const u64* run;  // The run starts at these addresses, one for each operand.
  u32 run_offset;  // It starts at this offset in a staged input's region.
  u32 first;
  int valid;

  template <class T, int K>
  TORCHOPS_INLINE Pack<T, N> load() const {
    if (!box.template is_staged<K>())
      return bit_cast<Pack<T, N>>(locate<K>().template load<sizeof(T)>());
    const Side& out = box.box_params.out;
    const u32 start = box.template start<K>(), last = start + box.box_params.last_offset;
    u32 at[N];
    if (out.within == 1) {
      const u32 base = start + run_offset + first * out.along.shared;
      TORCHOPS_STATIC_FOR(e, N) at[e] = min_of(base + e * out.along.shared, last);
    } else {
      // The run spans several axes, so its offsets come from the table of Box::list_offsets.
      const Division divided = box.box_params.period.divide(first);
      const u32 base = start + run_offset + divided.quotient * out.along.shared;
      const u16* offsets = reinterpret_cast<const u16*>(shared) + divided.remainder;
      TORCHOPS_STATIC_FOR(e, N) at[e] = min_of(base + offsets[e], last);
    }
    Pack<T, N> values;
    TORCHOPS_STATIC_FOR(e, N)
      values[e] = *reinterpret_cast<const T*>(shared + pad_for_banks(at[e]));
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
    return box.strided.operand[K].address;
  }

 private:
  template <int K>
  TORCHOPS_INLINE PackAddress<N, Traits::access(K)> locate() const {
    const i64 step = box.strided.operand[K].stride[0];
    return {run[K] + first * step, step, 0, N, valid};
  }
};

// One block's box. Its two steps are `stage` and `compute`, with a barrier between them.
template <class F, class Traits>
struct Box {
  static constexpr int K = F::operands, N = F::gpu_pack_size;

  const StridedParamsOf<F, Traits>& strided;
  const BoxParams<K>& box_params;
  u32 cut_extent[2];     // This box has these extents along the two cut dimensions.
  bool at_seam = false;  // This box's output runs continue those of the box before.
  u64 origin[K];

  TORCHOPS_INLINE Box(const StridedParamsOf<F, Traits>& strided, const BoxParams<K>& box_params,
                      u32 block)
      : strided(strided), box_params(box_params) {
    TORCHOPS_STATIC_FOR(k, K) origin[k] = strided.operand[k].address;
    int d = 2 + box_params.out.axes - box_params.out.within;
    TORCHOPS_STATIC_FOR(cut, 2) {
      const u32 before = advance(d++, block, origin) * box_params.step[cut];
      at_seam |= before != 0 && u32(cut) == box_params.seam.cut;
      cut_extent[cut] = min_of(box_params.extent[cut], box_params.size[cut] - before);
    }
    TORCHOPS_UNROLL_BY(1)
    for (; d < strided.rank; ++d) advance(d, block, origin);
  }

  template <int I>
  TORCHOPS_INLINE bool is_staged() const {
    if constexpr (Traits::access(I) == Access::unknown)
      return I >= F::outputs && box_params.region[I];
    else return Traits::access(I) == Access::staged;
  }

  template <int I>
  TORCHOPS_INLINE u32 start() const {
    return box_params.region[I] + u32(origin[I]) % 16;
  }

  TORCHOPS_INLINE void stage(char* shared, u32 thread) const {
    if (is_near_an_end()) stage_runs<true>(shared, thread);
    else stage_runs<false>(shared, thread);
    if (box_params.out.within > 1) list_offsets(reinterpret_cast<u16*>(shared), thread);
  }

  // Calls the functor for each pack of the box. An item is one pack of one output run.
  TORCHOPS_INLINE void compute(const F& f, const char* shared, u32 thread) const {
    const Side& out = box_params.out;
    const int elements = box_params.period.divisor * length(out.along);
    const Divider chunks = at_seam ? box_params.seam.chunks : out.chunks;
    const int mask = box_params.seam.alignment - 1;
    const u32 items = out.runs * length(out.outermost) * chunks.divisor;
    TORCHOPS_UNROLL_BY(1)
    for (u32 item = thread; item < items; item += kThreads) {
      const Division chunk = chunks.divide(item);
      u32 rest = chunk.quotient, offset = 0;
      u64 run[K];
      TORCHOPS_STATIC_FOR(k, K) run[k] = origin[k];
      int present = elements;
      TORCHOPS_UNROLL_BY(1)
      for (int a = out.within; a < out.axes; ++a) {
        const u32 index = advance(2 + a - out.within, rest, run);
        offset += index * out.axis[a].shared;
        if (index >= length(out.axis[a])) present = 0;
      }
      move(1, rest, run);
      offset += rest * out.outermost.shared;
      // These all count elements from the run's start, which is `skew` past an aligned address. At
      // a seam, packs start at the next aligned address, since the box before wrote up to there.
      // Otherwise they start at the pack boundary before the run, and the first is cut short. They
      // end at the next seam, or with the run.
      const int skew = u32(run[0]) >> box_params.out_shift & mask;
      const int start = at_seam ? -skew & mask : -(skew & (N - 1));
      const int next_seam = ((skew + int(box_params.seam.elements) + mask) & ~mask) - skew;
      const int end = start + int(chunk.remainder + 1) * N, first = max_of(end - N, 0);
      const int valid = min_of(end, min_of(present, next_seam)) - first;
      if (valid > 0) f(BoxCursor<N, Traits, Box>{*this, shared, run, offset, u32(first), valid});
    }
  }

 private:
  // Moves every operand's address by `index` steps along dimension `d` of the StridedParams.
  TORCHOPS_INLINE void move(int d, u32 index, u64* address) const {
    TORCHOPS_STATIC_FOR(k, K) {
      if (Traits::access(k) != Access::uniform) address[k] += index * strided.operand[k].stride[d];
    }
  }

  // Takes the index along dimension `d` out of the linear index `rest`, moves by it, and returns
  // it.
  TORCHOPS_INLINE u32 advance(int d, u32& rest, u64* address) const {
    const Division divided = strided.dim[d].divide(rest);
    move(d, divided.remainder, address);
    rest = divided.quotient;
    return divided.remainder;
  }

  TORCHOPS_INLINE u32 length(const Axis& axis) const {
    return axis.cut == kUncut ? axis.extent.divisor : axis.cut == 0 ? cut_extent[0] : cut_extent[1];
  }

  // Returns whether an aligned chunk of this box could reach outside a staged input. They all have
  // the same layout, so the first one decides.
  template <int I = F::outputs>
  TORCHOPS_INLINE bool is_near_an_end() const {
    if constexpr (I < K) {
      const u64 before = origin[I] - strided.operand[I].address;
      if (!is_staged<I>()) return is_near_an_end<I + 1>();
      return before < 16 || before + box_params.box_span + 16 > box_params.span;
    } else {
      return false;
    }
  }

  template <bool NearEnd>
  TORCHOPS_INLINE void stage_runs(char* shared, u32 thread) const {
    const Side& in = box_params.in;
    const u32 bytes = box_params.first_bytes + (length(in.along) - 1) * in.along.shared;
    const u32 items = in.runs * length(in.outermost) * in.chunks.divisor;
    TORCHOPS_UNROLL_BY(1)
    for (u32 item = thread; item < items; item += kThreads) {
      const Division chunk = in.chunks.divide(item);
      u32 rest = chunk.quotient, offset = 0, present = bytes;
      i64 distance = 0;
      TORCHOPS_UNROLL_BY(1)
      for (int a = in.within; a < in.axes; ++a) {
        const Division divided = in.axis[a].extent.divide(rest);
        distance += divided.remainder * box_params.stride[a];
        offset += divided.remainder * in.axis[a].shared;
        if (divided.remainder >= length(in.axis[a])) present = 0;
        rest = divided.quotient;
      }
      if (present == 0) continue;
      copy<NearEnd>(shared, distance + rest * box_params.outermost_stride,
                    offset + rest * in.outermost.shared, 16 * chunk.remainder, bytes);
    }
  }

  // For each staged input, copies the 16 bytes at offset `chunk` of the aligned memory that covers
  // a run. The run has `bytes` bytes, and starts `distance` into the box in global memory and
  // `offset` into it in shared memory. A chunk that crosses an end of the input goes byte by byte.
  template <bool NearEnd, int I = F::outputs>
  TORCHOPS_INLINE void copy(char* shared, i64 distance, u32 offset, u32 chunk, u32 bytes) const {
    if constexpr (I < K) {
      const u32 skew = u32(origin[I] + distance) % 16;
      if (is_staged<I>() && chunk < skew + bytes) {
        const u64 from = ((origin[I] + distance) & ~15ull) + chunk;
        const u64 in_span = from - strided.operand[I].address;
        char* to = shared + pad_for_banks(start<I>() + offset - skew + chunk);
        if (!NearEnd || in_span < box_params.span - 15) {
          copy_unit<true, 16>(from, to);
        } else {
          TORCHOPS_UNROLL_BY(1)
          for (int byte = 0; byte < 16; ++byte) {
            if (in_span + byte < box_params.span) copy_unit<true, 1>(from + byte, to + byte);
          }
        }
      }
      copy<NearEnd, I + 1>(shared, distance, offset, chunk, bytes);
    }
  }

  // Writes the table of where each element of an output run is staged. The offsets repeat for each
  // step of the run's last axis, so the table covers one period, and one pack more.
  TORCHOPS_INLINE void list_offsets(u16* offsets, u32 thread) const {
    const Side& out = box_params.out;
    TORCHOPS_UNROLL_BY(1)
    for (u32 element = thread; element < box_params.period.divisor + N; element += kThreads) {
      u32 rest = element, offset = 0;
      TORCHOPS_UNROLL_BY(1)
      for (int a = 0; a < out.within - 1; ++a) {
        const Division divided = out.axis[a].extent.divide(rest);
        offset += divided.remainder * out.axis[a].shared;
        rest = divided.quotient;
      }
      offsets[element] = offset + rest * out.along.shared;
    }
  }
};

#ifdef __CUDACC__

template <class Traits, class F>
TORCHOPS_DEVICE void run_box(const F& f, const StridedParamsOf<F, Traits>& strided,
                             const BoxParams<F::operands>& box_params) {
  const Box<F, Traits> box(strided, box_params, blockIdx.x);
  box.stage(shared_memory(), threadIdx.x);
  wait_for_staging();
  box.compute(f, shared_memory(), threadIdx.x);
}

template <class F, class Traits>
TORCHOPS_KERNEL boxed_kernel(TORCHOPS_GRID_CONSTANT F f,
                             TORCHOPS_GRID_CONSTANT StridedParamsOf<F, Traits> strided,
                             TORCHOPS_GRID_CONSTANT BoxParams<F::operands> box_params) {
  run_box<Traits>(f, strided, box_params);
}

#endif

}  // namespace torchops::detail::cuda
