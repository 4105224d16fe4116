// Decides exactly whether strided views share memory, so that interleaved views such as x[::2] and
// x[1::2] are told from overlapping ones. The operators' overlap checks (ops/overlap.cpp) use it.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "../numeric/base.h"

namespace torchops::detail {

// A term stands for `step` times any whole number from 0 to `max`.
struct Term {
  i64 step, max;
};

// Decides whether some choice of the terms adds up to a target. The problem is NP-hard, so the
// search has a budget, past which it answers yes. Views made by slicing and permuting need only a
// few steps.
class SumSearch {
 public:
  explicit SumSearch(std::vector<Term> terms) {
    std::sort(terms.begin(), terms.end(), [](Term a, Term b) { return a.step < b.step; });
    for (const Term term : terms) {
      if (term.step == 0 || term.max == 0) continue;
      Level* last = levels_.empty() ? nullptr : &levels_.back();
      const i64 reach = (last ? last->reach : 0) + term.step * term.max;
      if (last && term.step % last->term.step == 0 &&
          term.step / last->term.step <= last->term.max + 1) {
        // Together the two terms give every multiple of the smaller step, and so merge into one.
        last->term.max += term.step / last->term.step * term.max;
        last->reach = reach;
      } else {
        levels_.push_back({term, reach, std::gcd(last ? last->divisor : 0, term.step)});
      }
    }
  }

  bool reaches(i64 target) { return search(int(levels_.size()) - 1, target); }

 private:
  struct Level {
    Term term;
    // These are the largest sum and the greatest common divisor of this term and those below it.
    i64 reach, divisor;
  };

  bool search(int level, i64 target) {
    if (level < 0) return target == 0;
    const Level& at = levels_[level];
    if (target < 0 || target > at.reach || target % at.divisor != 0) return false;
    const i64 below = at.reach - at.term.step * at.term.max;
    for (i64 n = std::min(at.term.max, target / at.term.step); n >= 0; --n) {
      const i64 rest = target - n * at.term.step;
      if (rest > below) break;
      if (--budget_ < 0 || search(level - 1, rest)) return true;
    }
    return false;
  }

  std::vector<Level> levels_;
  i64 budget_ = 1 << 20;
};

// A non-empty view. It has a term, in bytes, for each dimension of more than one element.
struct ByteView {
  u64 address;
  i64 element_size;
  std::vector<Term> dims;
};

// The views share a byte if an offset from the start of `a` and an offset back from the end of `b`
// add up to the distance between those two points.
inline bool share_memory(const ByteView& a, const ByteView& b) {
  std::vector<Term> terms = a.dims;
  i64 distance = i64(b.address - a.address) + b.element_size - 1;
  for (const Term dim : b.dims) terms.push_back(dim), distance += dim.step * dim.max;
  terms.push_back({1, a.element_size + b.element_size - 2});
  return SumSearch(std::move(terms)).reaches(distance);
}

// Returns whether two indices of a view have the same address. That is so if the later dimensions
// can cancel the offset along the first dimension in which the indices differ. Each later index can
// differ by -max to max, which is shifted here to 0 to 2 * max.
inline bool overlaps_itself(const ByteView& view) {
  for (size_t d = 0; d < view.dims.size(); ++d) {
    const Term first = view.dims[d];
    std::vector<Term> terms{{first.step, first.max - 1}};
    i64 target = -first.step;
    for (size_t e = d + 1; e < view.dims.size(); ++e) {
      terms.push_back({view.dims[e].step, 2 * view.dims[e].max});
      target += view.dims[e].step * view.dims[e].max;
    }
    if (SumSearch(std::move(terms)).reaches(target)) return true;
  }
  return false;
}

// The bytes from a view's first to its last. modulo_period takes the addresses modulo a period, and
// so leaves out the dimensions whose steps are multiples of it.
struct ByteRange {
  i64 begin, end;
  u64 left_out;  // This has a bit for each dimension that is left out.
  u32 view;
  bool written;
};

// Interleaved views, such as the columns of a matrix, all span the same addresses, but modulo their
// common step they lie side by side. This returns the ranges modulo that step, or nothing if they
// have no such step.
template <class ViewOf>
std::vector<ByteRange> modulo_period(const ByteRange* first, const ByteRange* last,
                                     ViewOf view_of) {
  std::vector<ByteView> views;
  i64 period = 0;
  for (const ByteRange* x = first; x != last; ++x) {
    ByteView& view = views.emplace_back(view_of(x->view));
    Term outer{0, 0};
    for (size_t d = 0; d < view.dims.size(); ++d) {
      if (x->left_out >> d & 1) view.dims[d].step = 0;
      if (view.dims[d].step > outer.step) outer = view.dims[d];
    }
    const bool has_gaps = outer.step > x->end - x->begin - outer.step * outer.max;
    if (has_gaps) period = std::gcd(period, outer.step);
  }
  if (period == 0) return {};
  std::vector<ByteRange> result;
  for (const ByteRange* x = first; x != last; ++x) {
    const ByteView& view = views[x - first];
    ByteRange part = *x;
    part.begin = (x->begin - first->begin) % period;
    part.end = part.begin + view.element_size;
    for (size_t d = 0; d < view.dims.size(); ++d) {
      if (view.dims[d].step % period == 0) part.left_out |= 1ull << d;
      else part.end += view.dims[d].step * view.dims[d].max;
    }
    if (part.end - part.begin > period) return {};
    result.push_back(part);
    if (part.end <= period) continue;
    // A range that wraps around the period is listed a second time, one period lower.
    part.begin -= period, part.end -= period;
    result.push_back(part);
  }
  return result;
}

// Calls `visit(written, other)` for the pairs of views that may share memory, one of them written.
template <class ViewOf, class Visit>
void for_each_candidate_pair(ByteRange* first, ByteRange* last, ViewOf view_of, Visit visit) {
  constexpr int kModuloAbove = 16;
  std::sort(first, last, [](const ByteRange& a, const ByteRange& b) { return a.begin < b.begin; });
  // Each iteration takes one chain of overlapping ranges. A long chain is first taken modulo its
  // period, to avoid trying every pair.
  for (ByteRange* stop = first; first != last; first = stop) {
    bool written = false;
    for (i64 end = first->end; stop != last && stop->begin < end; ++stop) {
      end = std::max(end, stop->end);
      written |= stop->written;
    }
    if (!written || stop - first == 1) continue;
    if (stop - first > kModuloAbove) {
      if (std::vector<ByteRange> parts = modulo_period(first, stop, view_of); !parts.empty()) {
        for_each_candidate_pair(parts.data(), parts.data() + parts.size(), view_of, visit);
        continue;
      }
    }
    for (const ByteRange* a = first; a != stop; ++a) {
      for (const ByteRange* b = a + 1; b != stop && b->begin < a->end; ++b) {
        if (a->view != b->view && (a->written || b->written))
          visit(a->written ? a->view : b->view, a->written ? b->view : a->view);
      }
    }
  }
}

}  // namespace torchops::detail
