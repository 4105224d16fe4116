// Turns a loop over rows into a launch. Host code that needs no GPU.
//
// A *team* of threads takes a row: part of a warp, a warp, or a block. A longer row is cut into
// *parts*, one for each block of a cluster, or for blocks that never meet if nothing is reduced.
// What is added to what within a row follows from this alone, so it may depend on the row's
// lengths and dtypes, and never on strides, addresses or the number of rows.
//
// Without folds, a team takes one row. With them it is a *worker*, which takes a slice of a group's
// rows and has its own partial sums; there are as many as the GPU runs at once.
#pragma once

#include <cstring>

#include "../row_loop.h"
#include "geometry.h"

namespace torchops::detail::cuda {

struct Machine {
  int processors;
  bool has_clusters;
};

class RowLaunch {
 public:
  RowVariant variant;
  u32 blocks, threads, teams = 1, parts = 1;
  i64 slices = 1;

  RowLaunch(const RowLoop& loop, Machine machine) : loop_(loop) {
    choose_packs();
    choose_team(machine);
    describe_operands();
    share_rows(machine);
  }

  u32 cluster() const { return variant.clustered ? parts : 1; }

  // The kernel's argument, as a `Rows`. It holds until the next call.
  const void* geometry(const Scratch& scratch, std::vector<PartialSums>& folds) {
    u64* at = words_;
    const auto put = [&](const auto& field) {
      if (at + sizeof(field) / 8 > std::end(words_))
        throw std::invalid_argument("torchops.transform: too many dimensions and operands");
      std::memcpy(at, &field, sizeof(field));
      at += sizeof(field) / 8;
    };
    const u64 group_rows = loop_.rows() / loop_.groups();
    put(RowsHeader{workers_, group_rows, ceil_div<u64>(group_rows, slices), Dim::of(slices),
                   Divider::by(parts), loop_.rows() >= kHugeRows});
    for (int d = 1; d < loop_.rank; ++d) put(Dim::of(loop_.size[d]));
    for (int s = 0; s < std::max(loop_.sweeps, 1); ++s) put(s < loop_.sweeps ? loop_.length[s] : 0);
    for (int k = 0; k < loop_.count; ++k) {
      u64 address = loop_.operand[k].address;
      if (loop_.is_fold(k)) {
        const i64 count = PartialSums::count(loop_, k, slices, parts);
        address = reinterpret_cast<u64>(scratch(count * loop_.piece[k].summand_size));
        folds.push_back(PartialSums::of(loop_, k, slices, parts, address));
      }
      put(address);
      for (int d = 0; d < loop_.rank; ++d) put(loop_.operand[k].stride[d]);
    }
    return words_;
  }

 private:
  // Rows from which an index may be too large for a Divider.
  static constexpr i64 kHugeRows = (1ll << 31) - (1 << 16);

  bool is_swept(int k) const { return loop_.piece[k].sweep >= 0 && loop_.operand[k].in_memory(); }

  void choose_packs() {
    int narrowest = 8, read = 0;
    for (int k = 0; k < loop_.count; ++k) {
      if (!is_swept(k)) continue;
      narrowest = std::min(narrowest, loop_.operand[k].size);
      if (loop_.operand[k].role == Role::input) read += loop_.operand[k].size;
    }
    variant.lanes = std::min(kPackBytes / narrowest, kMostRowLanes);
    variant.ragged = std::any_of(loop_.length, loop_.length + loop_.sweeps,
                                 [&](i64 length) { return length % variant.lanes != 0; });
    read_bytes_ = read * variant.lanes;
    variant.packs = loop_.is_backward ? kBackwardPacks : kForwardPacks;
    while (variant.packs > 1 && variant.packs * read_bytes_ > kHeldBytes) variant.packs /= 2;
    variant.streamed = read_bytes_ > kHeldBytes;
  }

  void choose_team(Machine machine) {
    const i64 packs = ceil_div<i64>(loop_.longest(), variant.lanes);
    if (packs <= 32 * variant.packs) {
      variant.packs = std::min(variant.packs, packs <= 4 ? 1 : packs <= 64 ? 2 : variant.packs);
      variant.ragged |= packs == 1;
      for (threads = packs == 1 ? 1 : 4; threads * variant.packs < packs;) threads *= 2;
      variant.width = threads;
      teams = kShortRowThreads / threads;
      return;
    }
    variant.width = kWarps;
    variant.split = !loop_.reduces && !loop_.in_place;
    const i64 most = variant.split ? kSplitThreads : kTeamThreads;
    i64 most_parts = machine.has_clusters ? kMostCluster : 1;
    if (variant.split) most_parts = loop_.has(Fold::total) ? kMostSummedParts : 1 << 30;
    const auto holds = [&] { return packs <= most_parts * most * variant.packs; };
    if (!variant.split && !holds() && 2 * variant.packs * read_bytes_ <= kHeldBytes)
      variant.packs *= 2;
    if (!holds()) {
      variant.streamed = true;
      variant.packs = std::min(variant.packs, kForwardPacks);
    }
    const i64 needed = ceil_div<i64>(packs, variant.packs);
    parts = std::min(ceil_div(needed, most), most_parts);
    threads = std::min(round_up<i64>(ceil_div<i64>(needed, parts), 32), most);
    variant.clustered = !variant.split && parts > 1;
  }

  void describe_operands() {
    variant.rank = loop_.rank - 1;
    variant.in_place = loop_.in_place;
    variant.folds = loop_.folds();
    variant.prefetches = variant.folds && !variant.streamed;
    variant.keeps = loop_.reduces && !variant.streamed && variant.packs <= kForwardPacks;
    int held = 0;
    for (int k = 0; k < loop_.count; ++k) {
      const Operand& x = loop_.operand[k];
      variant.accesses[k] = loop_.access(k);
      if (!is_swept(k)) continue;
      if (loop_.is_fold(k)) {
        held += loop_.piece[k].fold == Fold::columns ? loop_.piece[k].summand_size : 0;
        continue;
      }
      u64 strides = 0;
      for (int d = 1; d < loop_.rank; ++d) strides |= x.stride[d];
      if (variant.accesses[k] == Access::adjacent && !variant.ragged &&
          (x.address | strides) % std::min(x.size * variant.lanes, 16) == 0) {
        variant.accesses[k] = Access::aligned;
      }
      if (x.role != Role::input) continue;
      variant.common[k] = strides == 0 && loop_.rows() > 1 && !loop_.in_place;
      if (!variant.common[k]) held += variant.ragged ? std::max(x.size, 4) : x.size;
    }
    // The launch bound is what limits a thread's registers.
    const int registers = held * variant.lanes * variant.packs / 4 + kSpareRegisters;
    variant.most_threads = std::clamp((1 << 16) / registers / 128 * 128, kMostTeamThreads, 1024);
    if (!variant.folds && variant.packs <= kForwardPacks) variant.most_threads = kMostTeamThreads;
  }

  void share_rows(Machine machine) {
    workers_ = loop_.rows();
    if (variant.folds) {
      const i64 groups = loop_.groups(), rows = loop_.rows() / groups;
      // Clusters do not fill every processor: each must lie within one group of them.
      const i64 processors = machine.processors - (cluster() > 2 ? machine.processors / 11 : 0);
      const i64 at_once = processors * (variant.most_threads / (threads * teams)) / parts * teams;
      slices = std::clamp<i64>(at_once / groups, 1, ceil_div(rows, kLeastRowsOfWorker));
      slices = ceil_div(rows, ceil_div(rows, slices));
      workers_ = groups * slices;
    }
    const u64 count = ceil_div<u64>(workers_, teams) * parts;
    if (count >= 1u << 31) throw std::invalid_argument("torchops.transform: too many rows");
    blocks = count;
  }

  const RowLoop& loop_;
  int read_bytes_;  // of one pack of every input
  u64 workers_;
  u64 words_[2048];
};

}  // namespace torchops::detail::cuda
