// One group of a row on the CPU. Its functor sweeps and combines it as it would a row.
#pragma once

#include "../swizzle.h"
#include "../uses.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

template <class Row, class F, class Hints>
class Group {
  static constexpr int lanes = Hints::lanes;

 public:
  // A value of each pack, from one sweep to the next.
  template <class T>
  using Carried = Pack<T, lanes>[ceil_div<i64>(F::group, lanes)];

  template <class Body>
  TORCHOPS_HOST static void each(Row& row, i64 length, const Body& body) {
    for (i64 number = 0; number * F::group < length; ++number) {
      const bool is_whole = !Hints::ragged && F::group == lanes;
      const Group group(row, number,
                        is_whole ? lanes : lesser(length - number * F::group, F::group));
      body(group);
    }
  }

  template <class Body>
  TORCHOPS_HOST void sweep(const Body& body) const {
    for (i64 done = 0; done < length_; done += lanes) {
      const i64 column = number_ * F::group + done;
      const int count = Hints::ragged ? lesser<i64>(length_ - done, lanes) : lanes;
      const typename Row::Step io{row_, column, i64(u64(column) / lanes), 0, count, done / lanes};
      body(io);
    }
  }

  template <class... Totals>
  TORCHOPS_HOST void combine(Totals&... totals) const {
    row_.combine(totals...);
  }

  template <class T, int K>
  TORCHOPS_HOST T fetch() const {
    return *entry<K, T>();
  }

  template <int K, class T>
  TORCHOPS_HOST void put(T value) const {
    *entry<K, T>() = value;
  }

 private:
  TORCHOPS_HOST Group(Row& row, i64 number, i64 length)
      : row_(row), number_(number), length_(length) {}

  template <int K, class T>
  TORCHOPS_HOST T* entry() const {
    const i64 place = Hints::access(K) == Access::swizzled ? swizzle::of_column(number_) : number_;
    return reinterpret_cast<T*>(row_.template at<K, T>(place));
  }

  Row& row_;
  i64 number_, length_;
};

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
