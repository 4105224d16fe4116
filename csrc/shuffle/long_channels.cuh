// The GPU's channel shuffle for channels of 16 bytes or more, as in NCHW. A thread writes 16
// aligned bytes of a target, which come from one source plane, or from the end of one and the start
// of another.
#pragma once

#include <type_traits>

#include "../engine/cuda/global_memory.cuh"
#include "shuffle.h"

namespace torchops::detail::cuda {

struct LongChannelShuffle {
  Shuffle parts;
  u64 source_end[kMaxShuffleParts];
  ChannelMap map;
  Divider plane, target_channels;
  u32 bytes;  // Each target has this many bytes, which must be below 2^31.

  explicit LongChannelShuffle(const Shuffle& s)
      : parts(s),
        map(s),
        plane(Divider::by(s.plane)),
        target_channels(Divider::by(s.channels / s.targets)),
        bytes(s.rows * s.target_row_bytes()) {
    for (int p = 0; p < s.sources; ++p) {
      source_end[p] =
          u64(s.source[p]) + (s.rows - 1) * s.source_row_stride[p] + s.source_row_bytes();
    }
  }

  u32 blocks() const { return ceil_div<u32>(bytes, 16 * kThreads); }

  // `Unit` is the shuffle's alignment, or 1 where that is below 4. `Single` promises one source and
  // one target. Both only save instructions, which matters for tensors that fit the L2 cache.
  template <int Unit, bool Single>
  TORCHOPS_INLINE void run(u32 target, u32 block, u32 thread) const {
    const u32 byte = (block * kThreads + thread) * 16;
    if (byte >= bytes) return;
    if (Single) target = 0;
    const u64 to = u64(parts.target[target]) + byte;
    const Division divided = plane.divide(byte);
    const Origin first = origin<Single>(target, divided.quotient, divided.remainder);
    if constexpr (Unit == 16) return store_units<16, 16>(to, load_units<16, 16>(first.address));

    // The thread writes `wanted` bytes, of which the first `split` come from the first plane.
    const u32 wanted = min_of(bytes - byte, 16u),
              split = min_of(plane.divisor - divided.remainder, 16u);
    // `second` is offset so that its bytes from `split` on are the start of the next plane.
    const Origin second =
        split < wanted ? origin<Single>(target, divided.quotient + 1, -i64(split)) : first;
    const auto source_of = [&](u32 b) { return (b < split ? first.address : second.address) + b; };
    if (wanted < 16 || (Unit == 1 && (near_an_end(first) || near_an_end(second)))) {
      TORCHOPS_UNROLL_BY(1)
      for (u32 b = 0; b < wanted; ++b)
        *global_pointer<u8>(to + b) = *global_pointer<const u8>(source_of(b));
    } else if constexpr (Unit > 1) {
      Pack<Raw<Unit>, 16 / Unit> units;
      TORCHOPS_STATIC_FOR(u, 16 / Unit) units[u] = load_units<Unit, Unit>(source_of(u * Unit));
      store_units<16, 16>(to, bit_cast<Raw<16>>(units));
    } else {
      const Window a(first.address, 0, split), b(second.address, split, 16);
      const Raw<16> front = a.shifted(), back = b.shifted();
      Raw<16> result;
      TORCHOPS_STATIC_FOR(w, 4) {
        const i32 from_front = i32(split) - 4 * w;
        const u32 back_mask = from_front >= 4 ? 0 : ~0u << 8 * max_of(from_front, 0);
        result[w] = (front[w] & ~back_mask) | (back[w] & back_mask);
      }
      store_units<16, 16>(to, result);
    }
  }

  // Calls `visit(unit, single)` with the template arguments of `run`, as integral constants.
  template <class Visit>
  void with_variant(Visit visit) const {
    const auto with_unit = [&](auto unit) {
      if (parts.sources == 1 && parts.targets == 1) visit(unit, std::true_type{});
      else visit(unit, std::false_type{});
    };
    const int unit = parts.alignment();
    if (unit == 16) with_unit(std::integral_constant<int, 16>{});
    else if (unit == 8) with_unit(std::integral_constant<int, 8>{});
    else if (unit == 4) with_unit(std::integral_constant<int, 4>{});
    else with_unit(std::integral_constant<int, 1>{});
  }

 private:
  struct Origin {
    u64 address;
    u32 source;
  };

  // Reads 16 bytes at any address, by shifting the two aligned vectors around them. A vector is
  // loaded only if it holds some of the bytes [begin, end) of those 16.
  struct Window {
    Raw<16> low{}, high{};
    u32 skew;

    TORCHOPS_INLINE Window(u64 address, u32 begin, u32 end) : skew(address % 16) {
      if (skew + begin < 16) low = load_units<16, 16>(address - skew);
      if (begin < end && skew + end > 16) high = load_units<16, 16>(address - skew + 16);
    }

    // Shifts by 8 bytes, by 4, and then within words. Constant indices keep `word` in registers.
    TORCHOPS_INLINE Raw<16> shifted() const {
      Pack<u32, 8> word;
      TORCHOPS_STATIC_FOR(w, 4) word[w] = low[w], word[w + 4] = high[w];
      TORCHOPS_STATIC_FOR(w, 6) word[w] = skew & 8 ? word[w + 2] : word[w];
      TORCHOPS_STATIC_FOR(w, 5) word[w] = skew & 4 ? word[w + 1] : word[w];
      Raw<16> result;
      TORCHOPS_STATIC_FOR(w, 4) result[w] = funnel_shift(word[w], word[w + 1], skew % 4 * 8);
      return result;
    }
  };

  // Finds the source of the byte at `offset` in a target's plane. Planes are counted over all rows.
  template <bool Single>
  TORCHOPS_INLINE Origin origin(u32 target, u32 target_plane, i64 offset) const {
    const Division divided = target_channels.divide(target_plane);
    const u32 channel = target * target_channels.divisor + divided.remainder;
    const Division from = Single ? Division{0, map.joined_origin(channel)} : map.origin(channel);
    const u64 row = u64(parts.source[from.quotient]) +
                    divided.quotient * parts.source_row_stride[from.quotient];
    return {row + u64(from.remainder) * plane.divisor + offset, from.quotient};
  }

  // Returns whether a Window at `origin` could read outside its source tensor.
  TORCHOPS_INLINE bool near_an_end(const Origin& origin) const {
    const u64 start = origin.address & ~15ull;
    return start < u64(parts.source[origin.source]) || start + 32 > source_end[origin.source];
  }
};

}  // namespace torchops::detail::cuda
