// Turns a loop over rows into a launch. Host code that needs no GPU.
//
// A *team* of threads takes a row: part of a warp, a warp, or a block. A longer row is cut into
// *parts*, one for each block of a cluster, or for blocks that never meet if nothing is reduced.
// What is added to what within a row follows from this alone, so it may depend on the row's
// lengths and dtypes, and never on strides, addresses or the number of rows.
//
// Without folds, a team takes one row. With them it is a *worker*, which takes a slice of a batch's
// rows and has its own partial sums; there are as many as the GPU runs at once.
//
// Where a row and its partial sums are too much for a cluster, there are two passes. The first
// saves each row's totals, and the second, which then reduces nothing, does the rest.
#pragma once

#include <cstring>

#include "../row_loop.h"
#include "machine.h"

namespace torchops::detail::cuda {

// What the launches of one loop keep in scratch memory.
struct RowMemory {
  const Scratch& scratch;
  u64 totals = 0;
  std::vector<PartialSums> folds[2];  // to be added up, the first list first

  u64 take(i64 bytes) const { return reinterpret_cast<u64>(scratch(bytes)); }

  // Few columns would keep few blocks busy, so their terms are first summed several side by side.
  void add(PartialSums sums) {
    if (sums.terms >= kTwoSummingsFrom && sums.terms % kTermsAbreast == 0) {
      const i64 width = sums.width * kTermsAbreast, size = sums.summand_size;
      const u64 between = take(sums.results * width * size);
      folds[0].push_back({sums.partial,
                          between,
                          sums.results,
                          sums.terms / kTermsAbreast,
                          width,
                          size,
                          size == 4 ? DType::f32 : DType::f64,
                          sums.summand_size,
                          sums.takes_largest,
                          1,
                          {sums.results},
                          {width * size}});
      sums.partial = between, sums.terms = kTermsAbreast;
    }
    folds[1].push_back(sums);
  }
};

class RowLaunch {
 public:
  enum class Pass { only, first, second };

  RowVariant variant;
  u32 blocks, threads, teams = 1, parts = 1;
  i64 slices = 1;

  RowLaunch(const RowLoop& loop, Machine machine, Pass pass) : loop_(loop), machine_(machine) {
    variant.saves_totals = pass == Pass::first, variant.loads_totals = pass == Pass::second;
    variant.folds = loop.folds() && pass != Pass::first;
    reduces_ = loop.reductions && pass != Pass::second;
    choose_packs();
    choose_team();
    if (loop.group) share_groups();
    describe_operands();
    share_rows();
  }

  bool wants_two_passes() const {
    return (variant.streamed || variant.packs > kPacks) && reduces_ && loop_.has(Fold::columns) &&
           !loop_.in_place && loop_.longest() > kTeamThreads * variant.lanes;
  }

  u32 cluster() const { return variant.clustered ? parts : 1; }

  // The kernel's argument, as a `Rows`. It holds until the next call.
  const void* geometry(RowMemory& memory) {
    u64* at = words_;
    const auto put = [&](const auto& field) {
      if (at + sizeof(field) / 8 > std::end(words_))
        throw std::invalid_argument("torchops.transform: too many dimensions and operands");
      std::memcpy(at, &field, sizeof(field));
      at += sizeof(field) / 8;
    };
    if (variant.saves_totals) memory.totals = memory.take(loop_.rows() * loop_.reductions * 8);
    const u64 batch_rows = loop_.rows() / loop_.batches();
    put(RowsHeader{workers_, ahead_, batch_rows, ceil_div<u64>(batch_rows, slices), Dim::of(slices),
                   Divider::by(parts), loop_.rows() >= kHugeRows, memory.totals,
                   u64(loop_.reductions)});
    for (int d = 1; d < loop_.rank; ++d) put(Dim::of(loop_.size[d]));
    for (int s = 0; s < std::max(loop_.sweeps, 1); ++s) put(s < loop_.sweeps ? loop_.length[s] : 0);
    for (int k = 0; k < loop_.count; ++k) {
      u64 address = loop_.operand[k].address;
      if (variant.folds && loop_.is_fold(k)) {
        const i64 count = PartialSums::count(loop_, k, slices, parts);
        address = memory.take(count * loop_.piece[k].summand_size);
        memory.add(PartialSums::of(loop_, k, slices, parts, address));
      }
      put(address);
      for (int d = 0; d < loop_.rank; ++d) put(loop_.operand[k].stride[d]);
    }
    return words_;
  }

 private:
  // Rows from which an index may be too large for a Divider.
  static constexpr i64 kHugeRows = (1ll << 31) - (1 << 16);

  void choose_packs() {
    int narrowest = 8, widest = 1, read = 0;
    for (int k = 0; k < loop_.count; ++k) {
      if (!loop_.is_packed(k) || !loop_.operand[k].in_memory()) continue;
      narrowest = std::min(narrowest, loop_.operand[k].size);
      widest = std::max(widest, loop_.operand[k].size);
      writes_bytes_ |= loop_.operand[k].role == Role::output && loop_.operand[k].size == 1;
      if (loop_.operand[k].role == Role::input) read += loop_.operand[k].size;
    }
    variant.lanes = std::min(kPackBytes / narrowest, kMostRowLanes);
    const auto divides_rows = [&](int lanes) {
      return std::all_of(loop_.length, loop_.length + loop_.sweeps,
                         [&](i64 length) { return length % lanes == 0; });
    };
    const bool only_groups = loop_.reduces_groups && !loop_.reductions && !variant.folds &&
                             widest <= 2 && loop_.group % kGroupLanes == 0 &&
                             divides_rows(kGroupLanes);
    if (only_groups) variant.lanes = kGroupLanes;
    variant.ragged = !divides_rows(variant.lanes);
    read_bytes_ = read * variant.lanes;
    variant.packs = variant.folds && !reduces_ ? kPacksUnreduced : kPacks;
    if (loop_.group && !loop_.reductions) variant.packs = kGroupPacks;
    while (variant.packs > 1 && variant.packs * read_bytes_ > kReadBytes) variant.packs /= 2;
    variant.streamed = read_bytes_ > kReadBytes;
  }

  void choose_team() {
    const i64 packs = ceil_div<i64>(loop_.longest(), variant.lanes);
    const bool may_split = !reduces_ && !loop_.in_place;
    const bool never_meet = may_split && variant.folds && !loop_.has(Fold::total) && !loop_.group;
    if (packs <= 32 * variant.packs && (!never_meet || variant.ragged)) choose_short_team(packs);
    else if (may_split) choose_split_team(packs, never_meet);
    else choose_long_team(packs);

    const i64 shortest = *std::min_element(loop_.length, loop_.length + std::max(loop_.sweeps, 1));
    // A forward on short rows gains too little from it to have twice the kernels, unless it
    // moves so few bytes that instructions count.
    variant.tight = variant.width >= 32 && !variant.streamed &&
                    (variant.folds || is_wide() || writes_bytes_) &&
                    shortest >= i64(variant.packs - 1) * variant.lanes * threads * parts;
  }

  void choose_short_team(i64 packs) {
    const bool is_fitted = loop_.is_backward && packs > 4;
    const int usual = packs <= 4 ? 1 : packs <= 64 ? 2 : kPacks;
    variant.packs = std::min(variant.packs, !is_fitted ? usual : packs <= 64 ? 3 : kPacks);
    variant.ragged |= packs == 1;
    for (threads = packs == 1 ? 1 : 4; threads * variant.packs < packs;) threads *= 2;
    if (is_fitted) variant.packs = ceil_div<i64>(packs, threads);
    variant.width = threads;
    teams = kShortRowThreads / threads;
  }

  // Threads that `never_meet` need not have a block to themselves, nor be whole warps.
  void choose_split_team(i64 packs, bool never_meet) {
    variant.split = true;
    const i64 most_parts = loop_.has(Fold::total) ? kMostSummedParts : 1 << 30;
    if (!never_meet)
      return spread(packs, variant.folds ? kTeamThreads : kSplitThreads, most_parts, 32);
    // A processor runs one block, and every part of a row needs one, so some may be left over.
    const auto pace = [&](i64 most, int held) {
      variant.packs = held;
      const bool fits = packs <= most * held;
      spread(packs, most, most_parts, variant.ragged ? 32 : fits ? 1 : 8);
      teams = kTeamThreads / threads;
      return f64(machine_.processors / parts * teams) / held;
    };
    const int usual = variant.packs,
              most_held = usual + (variant.ragged && usual == kPacksUnreduced);
    std::pair<i64, int> best{kTeamThreads, usual};
    for (int held = usual; held <= most_held; ++held) {
      for (i64 most = kTeamThreads; most >= 32; most /= 2) {
        if (pace(most, held) > 1.04 * pace(best.first, best.second)) best = {most, held};
      }
    }
    pace(best.first, best.second);
  }

  void choose_long_team(i64 packs) {
    const i64 most_parts = machine_.most_cluster;
    const auto holds = [&](i64 all) { return packs <= all * variant.packs; };
    // A forward takes more packs rather than larger blocks; a backward has no registers to spare.
    const i64 at_ease = most_parts * (loop_.is_backward ? kTeamThreads : kClusterThreads);
    if (!holds(std::max<i64>(at_ease, kTeamThreads)) && holds(2 * most_parts * kTeamThreads) &&
        2 * variant.packs * read_bytes_ <= kMostReadBytes) {
      variant.packs *= 2;
    }
    const bool is_small = !holds(kTeamThreads) && holds(most_parts * kClusterThreads) &&
                          (!loop_.is_backward || variant.ragged);
    const i64 usual = is_small ? kClusterThreads : kTeamThreads;
    spread(packs, would_run_alone(packs) ? kWorkerThreads / 3 : usual, most_parts, 32);
    // Fewer clusters of another size run at once than share_rows counts on.
    while (loop_.is_backward && (parts & (parts - 1)))
      threads = round_up<i64>(ceil_div<i64>(packs, ++parts * variant.packs), 32);
    variant.clustered = parts > 1;
  }

  // Whether one block of a backward would leave a processor's registers too full for a second, and
  // so wait with nothing else to run. A cluster of small blocks lets three rows share it.
  bool would_run_alone(i64 packs) const {
    if (!loop_.is_backward || machine_.most_cluster < 4 || variant.ragged ||
        variant.packs != kPacks)
      return false;
    const auto is_output = [](const Operand& x) { return x.role == Role::output; };
    const bool is_heavy = std::count_if(loop_.operand, loop_.operand + loop_.count, is_output) > 2;
    const i64 needed = ceil_div<i64>(packs, kPacks);
    return (kWorkerThreads < needed && needed <= kTeamThreads) ||
           (is_heavy && kWorkerThreads / 2 < needed && needed <= kTeamThreads / 2);
  }

  void spread(i64 packs, i64 most_threads, i64 most_parts, i64 multiple) {
    const i64 needed = std::max<i64>(ceil_div<i64>(packs, variant.packs), 1);
    variant.width = kWarps;
    variant.streamed |= needed > most_parts * most_threads;
    parts = std::min(ceil_div(needed, most_threads), most_parts);
    threads = std::min(round_up<i64>(ceil_div<i64>(needed, parts), multiple), most_threads);
  }

  // A group is held where it is the packs of a few neighbouring threads.
  void share_groups() {
    const i64 size = loop_.group;
    int& width = variant.group_width = 1;
    while (width < std::min(variant.width, 32) && width * variant.lanes < size) width *= 2;
    variant.carries = size <= width * variant.lanes;
    variant.holds_groups = size == width * variant.lanes && !variant.ragged && !variant.streamed;
    variant.streamed |= variant.folds && !variant.holds_groups;
    variant.tight &= variant.holds_groups;
  }

  bool is_wide() const { return threads * parts * variant.packs * variant.lanes > kWideRow; }

  void describe_operands() {
    variant.rank = loop_.rank - 1;
    variant.in_place = loop_.in_place;
    variant.keeps = reduces_ && !variant.streamed && !loop_.group &&
                    (variant.packs <= kPacks || loop_.is_backward);
    int held = 0, row_bytes = 0;
    for (int k = 0; k < loop_.count; ++k) {
      const Operand& x = loop_.operand[k];
      variant.accesses[k] = loop_.access(k);
      if (!loop_.is_packed(k) || loop_.is_fold(k)) continue;
      u64 strides = 0;
      for (int d = 1; d < loop_.rank; ++d) strides |= x.stride[d];
      if (variant.accesses[k] == Access::adjacent && !variant.ragged &&
          loop_.group % variant.lanes == 0 &&
          (x.address | strides) % std::min<i64>(x.size * variant.lanes / loop_.per(k), 16) == 0) {
        variant.accesses[k] = Access::aligned;
      }
      if (x.role != Role::input) continue;
      variant.common[k] = strides == 0 && loop_.rows() > 1 && !loop_.in_place;
      if (variant.common[k]) continue;
      held += variant.ragged ? std::max(x.size, 4) : x.size;
      row_bytes += variant.streamed || !reduces_ ? 0 : x.size * loop_.length[loop_.piece[k].sweep];
    }
    variant.looks_ahead = !loop_.is_backward && !variant.folds && row_bytes != 0 &&
                          variant.width == kWarps && (variant.clustered || variant.ragged);
    if (variant.looks_ahead)
      ahead_ = (variant.ragged ? kRaggedAhead : kClusterAhead) / row_bytes + 1;
    variant.most_threads = launch_bound(held * variant.lanes * variant.packs / 4);
  }

  // It limits a thread's registers, of which `held` are for its packs.
  int launch_bound(int held) const {
    if (variant.folds) {
      const bool fills = kWorkerThreads / threads * threads >= 2 * kWorkerThreads / 3;
      return reduces_ && fills ? kWorkerThreads : kTeamThreads;
    }
    const bool is_heavy = is_wide() && (loop_.is_backward || variant.packs > kPacks);
    return is_heavy && held <= 32 ? 2 * kMostTeamThreads : kMostTeamThreads;
  }

  void share_rows() {
    workers_ = loop_.rows();
    if (variant.folds) {
      const i64 batches = loop_.batches(), rows = loop_.rows() / batches;
      // Clusters do not fill every processor: each must lie within one group of them.
      const i64 processors = machine_.processors - (cluster() > 2 ? machine_.processors / 11 : 0);
      const i64 resident = variant.most_threads / round_up<u32>(threads * teams, 32);
      const i64 at_once = processors * resident / parts * teams;
      slices = std::clamp<i64>(at_once / batches, 1, ceil_div(rows, kLeastRowsOfWorker));
      slices = ceil_div(rows, ceil_div(rows, slices));
      if (slices >= kTwoSummingsFrom) {
        slices = std::min(round_up(slices, kTermsAbreast), at_once / batches);
        slices -= slices % kTermsAbreast;
      }
      workers_ = batches * slices;
    }
    const u64 count = ceil_div<u64>(workers_, teams) * parts;
    if (count >= 1u << 31) throw std::invalid_argument("torchops.transform: too many rows");
    blocks = count;
  }

  const RowLoop& loop_;
  Machine machine_;
  bool reduces_, writes_bytes_ = false;
  int read_bytes_;  // of one pack of every input
  u64 workers_, ahead_ = 0;
  u64 words_[2048];
};

template <class Start>
void plan_rows(const RowLoop& loop, Machine machine, const Start& start) {
  RowLaunch only(loop, machine, RowLaunch::Pass::only);
  if (!only.wants_two_passes()) return start(only);
  for (const auto pass : {RowLaunch::Pass::first, RowLaunch::Pass::second}) {
    RowLaunch launch(loop, machine, pass);
    start(launch);
  }
}

}  // namespace torchops::detail::cuda
