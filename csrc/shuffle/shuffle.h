// Describes a channel shuffle for the tuned kernels, with its index arithmetic and its entry
// points.
#pragma once

#include "../engine/cpu/dispatch.h"
#include "../numeric/divider.h"
#include "../numeric/dtype.h"

namespace torchops::detail {

constexpr int kMaxShuffleParts = 16;

// The sources are concatenated along their channels, shuffled, and split equally over the targets.
// Every tensor is `rows` rows of channels, and a channel is `plane` adjacent bytes: a row is an
// image in NCHW, and a pixel in channels_last. Targets are dense and 16-byte aligned.
struct Shuffle {
  i64 rows, channels, groups, plane;
  int sources, targets;
  const char* source[kMaxShuffleParts];
  i64 source_row_stride[kMaxShuffleParts];  // The strides are in bytes.
  char* target[kMaxShuffleParts];

  TORCHOPS_INLINE i64 source_row_bytes() const { return channels / sources * plane; }
  TORCHOPS_INLINE i64 target_row_bytes() const { return channels / targets * plane; }

  // Returns the largest power of two, up to 16, that divides the address and the length of every
  // plane.
  int alignment() const {
    u64 bits = plane | 16;
    for (int p = 0; p < sources; ++p) bits |= u64(source[p]) | source_row_stride[p];
    return bits & -bits;
  }

  // Returns the shuffle of rows [first, first + count).
  Shuffle slice(i64 first, i64 count) const {
    Shuffle part = *this;
    part.rows = count;
    for (int p = 0; p < sources; ++p) part.source[p] += first * source_row_stride[p];
    for (int t = 0; t < targets; ++t) part.target[t] += first * target_row_bytes();
    return part;
  }
};

// Finds where an output channel comes from, for fewer than 2^31 channels.
struct ChannelMap {
  Divider groups, source_channels;
  u32 group_size;

  explicit ChannelMap(const Shuffle& s)
      : groups(Divider::by(s.groups)),
        source_channels(Divider::by(s.channels / s.sources)),
        group_size(s.channels / s.groups) {}

  // Returns the index of an output channel's origin among the concatenated channels of the sources.
  TORCHOPS_INLINE u32 joined_origin(u32 channel) const {
    const Division divided = groups.divide(channel);
    return divided.remainder * group_size + divided.quotient;
  }

  // Returns the source tensor as the quotient, and the channel within it as the remainder.
  TORCHOPS_INLINE Division origin(u32 channel) const {
    return source_channels.divide(joined_origin(channel));
  }
};

namespace cpu {
void shuffle(const Shuffle& shuffle);
// Shuffles rows [begin, end), where each channel is a single element.
template <class Set>
void shuffle_rows(IsaTag<Set>, const Shuffle& shuffle, i64 begin, i64 end);
// Copies planes [begin, end) of any other shuffle, counted over all rows and output channels.
template <class Set>
void copy_planes(IsaTag<Set>, const Shuffle& shuffle, i64 begin, i64 end);
}  // namespace cpu

namespace cuda {
// Returns false, having done nothing, for a shape that the tuned kernels do not take.
bool shuffle(const Shuffle& shuffle, Stream stream);
}  // namespace cuda

}  // namespace torchops::detail
