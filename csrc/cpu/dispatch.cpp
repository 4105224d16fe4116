// The CPU entry points, which pick the instruction set once, at first use.
#include <cstdlib>
#include <cstring>
#include <string>

#include "isa.h"

namespace torchops::detail::cpu {
namespace {

constexpr i64 kGrainBytes = 64 << 10;

const InstructionSet& choose() {
  const char* setting = std::getenv("TORCHOPS_CPU");
  const std::string wanted = setting ? setting : "";
  if (wanted == "portable") return kPortable;
  if (!wanted.empty()) {
    throw std::invalid_argument("TORCHOPS_CPU must be 'portable' or unset, got '" + wanted + "'");
  }
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which some compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2;
#endif
  return kPortable;
}

const InstructionSet& chosen() {
  static const InstructionSet& set = choose();
  return set;
}

// Copies planes [begin, end), counted over all rows and output channels.
void copy_planes(const Shuffle& s, i64 begin, i64 end) {
  const ChannelMap map(s);
  const i64 per_target = s.channels / s.targets, plane = s.plane;
  const bool one_source = s.sources == 1;
  for (i64 at = begin; at < end;) {
    // The planes that lie together in one row of one target.
    const i64 row = at / s.channels, first = at % s.channels, skipped = first % per_target;
    const i64 count = lesser(per_target - skipped, end - at);
    char* to = s.target[first / per_target] + (row * per_target + skipped) * plane;
    for (i64 channel = first; channel < first + count; ++channel, to += plane) {
      const Division from =
          one_source ? Division{0, map.joined_origin(channel)} : map.origin(channel);
      const char* source = s.source[from.quotient] + row * s.source_row_stride[from.quotient];
      std::memcpy(to, source + from.remainder * plane, plane);
    }
    at += count;
  }
}

}  // namespace

const char* instruction_set() { return chosen().name; }

void cast(const CastRule& rule, const Loop& loop) { chosen().cast(rule, loop); }

void find_overflow(const CastRule& rule, const Loop& loop, u64* first) {
  chosen().find_overflow(rule, loop, first);
}

void shuffle(const Shuffle& s) {
  if (s.plane <= 8 && s.alignment() == s.plane) {
    const auto shuffle_rows = chosen().shuffle_rows;
    parallel_for(s.rows, ceil_div(kGrainBytes, s.channels * s.plane),
                 [&](i64 begin, i64 end) { shuffle_rows(s, begin, end); });
  } else {
    parallel_for(s.rows * s.channels, ceil_div(kGrainBytes, s.plane),
                 [&](i64 begin, i64 end) { copy_planes(s, begin, end); });
  }
}

}  // namespace torchops::detail::cpu
