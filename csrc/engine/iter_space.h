// The host's description of an elementwise iteration space: a shape, and operands with byte strides
// over it. The CPU and GPU planners both start from it, and row_space.h extends it for rows.
#pragma once

#include <stdexcept>
#include <utility>

#include "../numeric/base.h"

namespace torchops::detail {

constexpr int kMaxOperands = 160;
constexpr int kMaxRank = 40;

enum class Role : u8 {
  output,
  input,
  position,   // The operand has no memory: its "address" numbers the elements.
  immediate,  // The operand has no memory: its "address" is one value for all elements.
};

struct Operand {
  u64 address;
  int size;  // An element has this many bytes.
  Role role;
  i64 stride[kMaxRank];

  bool in_memory() const { return role == Role::output || role == Role::input; }
};

// Dimension 0 is the innermost, and every size is at least 1. The arrays are left uninitialised
// past `rank` and `count`, which keeps a small call cheap.
struct IterSpace {
  int rank = 0;
  int count = 0;
  i64 size[kMaxRank];
  Operand operand[kMaxOperands];

  IterSpace() {}
  IterSpace(const IterSpace& other) : rank(other.rank), count(other.count) {
    for (int d = 0; d < rank; ++d) size[d] = other.size[d];
    for (int k = 0; k < count; ++k) {
      const Operand& from = other.operand[k];
      operand[k].address = from.address, operand[k].size = from.size, operand[k].role = from.role;
      for (int d = 0; d < rank; ++d) operand[k].stride[d] = from.stride[d];
    }
  }
  IterSpace& operator=(const IterSpace&) = delete;

  // Adds an outer dimension, along which the operands added so far do not move.
  int add_dim(i64 extent) {
    if (rank == kMaxRank) throw std::invalid_argument("torchops: too many dimensions");
    for (int k = 0; k < count; ++k) operand[k].stride[rank] = 0;
    size[rank] = extent;
    return rank++;
  }

  // Adds an operand with every stride 0.
  Operand& add(Role role, u64 address, int element_size) {
    Operand& added = operand[count++];
    added.address = address, added.size = element_size, added.role = role;
    for (int d = 0; d < rank; ++d) added.stride[d] = 0;
    return added;
  }

  i64 elements() const {
    i64 product = 1;
    for (int d = 0; d < rank; ++d) product *= size[d];
    return product;
  }

  i64 bytes_moved() const {
    i64 each = 0;
    for (int k = 0; k < count; ++k) each += operand[k].in_memory() * operand[k].size;
    return each * elements();
  }

  bool overwrites_an_input() const {
    for (int k = 0; k < count; ++k) {
      for (int j = 0; j < count && operand[k].role == Role::output; ++j) {
        if (operand[j].role == Role::input && operand[j].address == operand[k].address) return true;
      }
    }
    return false;
  }

  void swap_dims(int a, int b) {
    std::swap(size[a], size[b]);
    for (int k = 0; k < count; ++k) std::swap(operand[k].stride[a], operand[k].stride[b]);
  }

  // Keeps only `extent` indices of dimension `d`, starting at `first`.
  void narrow(int d, i64 first, i64 extent) {
    size[d] = extent;
    for (int k = 0; k < count; ++k) operand[k].address += first * operand[k].stride[d];
  }

  // Orders the dimensions as operand `lead` lies in memory, and merges those that every operand
  // traverses as one. At least one dimension remains.
  void simplify(int lead = 0) {
    const i64* order = operand[lead].stride;
    for (int d = 1; d < rank; ++d) {
      for (int e = d; e > 0 && order[e] < order[e - 1]; --e) swap_dims(e, e - 1);
    }
    int kept = 0;
    for (int d = 0; d < rank; ++d) {
      if (size[d] == 1) continue;
      if (kept > 0 && continues(kept - 1, d)) size[kept - 1] *= size[d];
      else swap_dims(kept++, d);
    }
    rank = kept;
    if (rank == 0) {
      add_dim(1);
      for (int k = 0; k < count; ++k) {
        if (operand[k].role != Role::immediate) operand[k].stride[0] = operand[k].size;
      }
    }
  }

  // Returns whether there is one dimension, along which every operand is contiguous.
  bool is_flat() const {
    if (rank != 1) return false;
    for (int k = 0; k < count; ++k) {
      const Operand& x = operand[k];
      if (x.role != Role::immediate && x.stride[0] != x.size) return false;
    }
    return true;
  }

  // Returns a dimension along which some operand is contiguous although it is scattered along
  // dimension 0, or 0 if there is none. Such an iteration space is best traversed in tiles.
  int transposed_dim() const {
    for (int k = 0; k < count; ++k) {
      const Operand& x = operand[k];
      if (!x.in_memory() || x.stride[0] <= x.size) continue;
      for (int d = 1; d < rank; ++d) {
        if (x.stride[d] == x.size) return d;
      }
    }
    return 0;
  }

 protected:
  // Returns whether two dimensions can be merged into one, for every operand.
  bool continues(int inner, int outer) const {
    for (int k = 0; k < count; ++k) {
      if (operand[k].stride[outer] != operand[k].stride[inner] * size[inner]) return false;
    }
    return true;
  }
};

}  // namespace torchops::detail
