// One quantisation group of a row on the CPU. A functor loops over the group and reduces it as it
// would a row.
#pragma once

#include "../row_functor.h"
#include "../swizzle.h"

namespace torchops::detail::cpu {
inline namespace TORCHOPS_ISA {

template <class Row, class F, class Traits>
class QuantGroup {
  static constexpr int pack_size = Traits::pack_size;

 public:
  // This holds one value for each element of the group, from one pass over the group to the next.
  template <class T>
  using Cached = Pack<T, pack_size>[ceil_div<i64>(F::quant_group_size, pack_size)];

  // Calls `body(group)` for each group in `length` columns of the row. The last group may be short.
  template <class Body>
  TORCHOPS_HOST static void for_each(Row& row, i64 length, const Body& body) {
    for (i64 number = 0; number * F::quant_group_size < length; ++number) {
      const bool is_whole = !Traits::partial_packs && F::quant_group_size == pack_size;
      const QuantGroup quant_group(
          row, number,
          is_whole ? pack_size
                   : min_of(length - number * F::quant_group_size, F::quant_group_size));
      body(quant_group);
    }
  }

  template <class Body>
  TORCHOPS_HOST void for_each_pack(const Body& body) const {
    for (i64 done = 0; done < length_; done += pack_size) {
      const i64 column = number_ * F::quant_group_size + done;
      const int count = Traits::partial_packs ? min_of<i64>(length_ - done, pack_size) : pack_size;
      const typename Row::PackCursor io{row_, column, i64(u64(column) / pack_size),
                                        0,    count,  done / pack_size};
      body(io);
    }
  }

  template <class... Accumulators>
  TORCHOPS_HOST void all_reduce(Accumulators&... accumulators) const {
    row_.all_reduce(accumulators...);
  }

  template <class T, int K>
  TORCHOPS_HOST T load_scalar() const {
    return *entry<K, T>();
  }

  template <int K, class T>
  TORCHOPS_HOST void store_scalar(T value) const {
    *entry<K, T>() = value;
  }

 private:
  TORCHOPS_HOST QuantGroup(Row& row, i64 number, i64 length)
      : row_(row), number_(number), length_(length) {}

  // Returns the address of this group's entry in operand K, which has one for each group, such as a
  // scale.
  template <int K, class T>
  TORCHOPS_HOST T* entry() const {
    const i64 entry_offset =
        Traits::access(K) == Access::swizzled ? swizzle::of_column(number_) : number_;
    return reinterpret_cast<T*>(row_.template at<K, T>(entry_offset));
  }

  Row& row_;
  i64 number_, length_;
};

}  // namespace TORCHOPS_ISA
}  // namespace torchops::detail::cpu
