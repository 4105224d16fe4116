// Writes a row kernel's one-byte outputs in transposed layout, as a float8 matrix product needs for
// its second operand. row_plan.h decides which outputs are `staged` in this way.
//
// A row has only one byte of each 32-byte sector of such an output. So a cluster takes a *tile* of
// at least 32 consecutive rows, and each of its blocks first stores its own rows in shared memory.
// Each thread then reads a patch of 16 rows by 8 columns from those blocks, transposes it in
// registers, and writes 16 bytes to each column. Neighbouring threads fill a sector together.
#pragma once

#include "global_memory.cuh"
#include "params.h"

namespace torchops::detail::cuda {

// Picks four of the eight bytes of `high:low`, one for each hexadecimal digit of `selector`.
TORCHOPS_INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
#if TORCHOPS_ARCH
  return __byte_perm(low, high, selector);
#else
  u32 result = 0;
  for (int b = 0; b < 4; ++b)
    result |= u32(u8((u64(high) << 32 | low) >> 8 * (selector >> 4 * b & 7))) << 8 * b;
  return result;
#endif
}

// Transposes a matrix of 4 x 4 bytes, whose rows are words.
TORCHOPS_INLINE Pack<u32, 4> transpose_bytes(u32 a, u32 b, u32 c, u32 d) {
  const u32 ab_low = permute_bytes(a, b, 0x5140), ab_high = permute_bytes(a, b, 0x7362);
  const u32 cd_low = permute_bytes(c, d, 0x5140), cd_high = permute_bytes(c, d, 0x7362);
  return {{permute_bytes(ab_low, cd_low, 0x5410), permute_bytes(ab_low, cd_low, 0x7632),
           permute_bytes(ab_high, cd_high, 0x5410), permute_bytes(ab_high, cd_high, 0x7632)}};
}

// In shared memory, a block has an array [outputs][rows][P][threads] of packs of N bytes.
template <class ThreadGroup, int N, int P>
class TransposedStores {
  static constexpr int words_in_pack = N / 8, patch_rows = 16;

 public:
  // A block's thread groups take its rows in turn.
  TORCHOPS_COLLECTIVE static u32 rows_in_block() {
    return max_of(ThreadGroup::groups_per_block(), kMinStagedRows);
  }

  // Stores this thread's pack `p` of the block's row `row`. `slot` counts the staged outputs.
  template <class Values>
  TORCHOPS_COLLECTIVE static void stage(int slot, u32 row, int p, const Values& values) {
    u64* const to = row_of(slot, row) +
                    (p * ThreadGroup::num_threads() + ThreadGroup::thread_rank()) * words_in_pack;
    const auto words = bit_cast<Pack<u64, words_in_pack>>(values);
    TORCHOPS_STATIC_FOR(w, words_in_pack) to[w] = words[w];
  }

  // Writes this block's share of the tile, after the cluster has synchronised. The tile starts at
  // `address`, and the output has `rows` rows from there on. `column_of(p, t)` gives the first
  // column of pack p of a thread group's thread t.
  template <class ColumnOf>
  TORCHOPS_COLLECTIVE static void write(int slot, u64 address, i64 column_stride, u64 rows,
                                        i64 length, const ColumnOf& column_of) {
    const u32 threads = ThreadGroup::num_threads(), block_rows = rows_in_block();
    const u32 block_threads = ThreadGroup::groups_per_block() * threads;
    const u32 patches_down = kMaxClusterSize * block_rows / patch_rows;
    const u32 first = ThreadGroup::block_index() % kMaxClusterSize * block_threads +
                      ThreadGroup::group_rank() * threads + ThreadGroup::thread_rank();
    // `block_rows` and `patches_down` are powers of two.
    const int row_shift = log2_of(block_rows), patch_shift = log2_of(patches_down);
    TORCHOPS_UNROLL_BY(1)
    for (u32 patch = first; patch < patches_down * words_in_row();
         patch += kMaxClusterSize * block_threads) {
      const u32 word = patch >> patch_shift, top = (patch & (patches_down - 1)) * patch_rows;
      const u32 pack = word / words_in_pack;
      const i64 column = column_of(pack / threads, pack % threads) + word % words_in_pack * 8;
      if (column >= length || top >= rows) continue;
      u64 lines[patch_rows];
      TORCHOPS_STATIC_FOR(r, patch_rows) {
        const u64* const from = row_of(slot, (top + r) & (block_rows - 1)) + word;
        lines[r] = ThreadGroup::load_remote(from, (top + r) >> row_shift);
      }
      const u64 corner = address + column * column_stride + top;
      TORCHOPS_STATIC_FOR(half, 2)
        write_four_columns(lines, 32 * half, corner + 4 * half * column_stride, column_stride,
                           min_of<u64>(rows - top, patch_rows));
    }
  }

 private:
  TORCHOPS_COLLECTIVE static u32 words_in_row() {
    return P * ThreadGroup::num_threads() * words_in_pack;
  }

  TORCHOPS_COLLECTIVE static u64* row_of(int slot, u32 row) {
    return ThreadGroup::dynamic_shared() + (slot * rows_in_block() + row) * words_in_row();
  }

  TORCHOPS_INLINE static int log2_of(u32 power) {
#if TORCHOPS_ARCH
    return __ffs(power) - 1;
#else
    return __builtin_ctz(power);
#endif
  }

  // Writes the first `rows` rows of the four columns that start at bit `shift` of each line.
  TORCHOPS_INLINE static void write_four_columns(const u64 (&lines)[patch_rows], int shift,
                                                 u64 address, i64 column_stride, int rows) {
    Raw<patch_rows> columns[4];
    TORCHOPS_STATIC_FOR(w, patch_rows / 4) {
      const u64* const four = lines + 4 * w;
      const Pack<u32, 4> words =
          transpose_bytes(four[0] >> shift, four[1] >> shift, four[2] >> shift, four[3] >> shift);
      TORCHOPS_STATIC_FOR(c, 4) columns[c][w] = words[c];
    }
    if (rows == patch_rows) {
      TORCHOPS_STATIC_FOR(c, 4) store_units<16, 16>(address + c * column_stride, columns[c]);
      return;
    }
    TORCHOPS_STATIC_FOR(c, 4) {
      u64 low = u64(columns[c][1]) << 32 | columns[c][0];
      u64 high = u64(columns[c][3]) << 32 | columns[c][2];
      TORCHOPS_UNROLL_BY(1)
      for (int r = 0; r < rows; ++r, low = low >> 8 | high << 56, high >>= 8)
        *global_pointer<u8>(address + c * column_stride + r) = u8(low);
    }
  }
};

}  // namespace torchops::detail::cuda
