// The argument checks that the operators share. They take real and fake tensors alike.
#pragma once

#include <map>

#include "../engine/aliasing.h"
#include "tensors.h"

namespace torchops::detail::ops {

// Prints as "torchops.cast: out", or with an index as "torchops.cast_many: out[2]".
struct Argument {
  const char* op;
  const char* name;
  i64 index = -1;

  std::string label() const;
};

std::ostream& operator<<(std::ostream& stream, const Argument& argument);

// As Python spells them.
std::string describe(ScalarType dtype);
std::string describe(at::SymIntArrayRef shape);

DType check_dtype(const Argument& argument, ScalarType dtype);

// An ordinary strided tensor on a supported device.
void check_tensor(const Argument& argument, const Tensor& x);

void check_device(const Argument& argument, const Tensor& x, at::Device device);

void check_like(const Argument& argument, const Tensor& x, at::SymIntArrayRef shape,
                ScalarType dtype, at::Device device);

// Collects what a call reads and writes, and refuses memory that is both.
class OverlapCheck {
 public:
  // An output may be the very same view as an input of equal `pair`, unless that is kNoPair.
  static constexpr i64 kNoPair = -1;

  void reads(const Argument& argument, const Tensor& x, i64 pair = 0) {
    add(argument, x, pair, false);
  }
  void writes(const Argument& argument, const Tensor& x, i64 pair = 0) {
    add(argument, x, pair, true);
  }
  void run();

 private:
  struct Use {
    Argument argument;
    const Tensor* tensor;
    u64 begin;
    i64 pair;
    bool written;
  };

  void add(const Argument& argument, const Tensor& x, i64 pair, bool written);
  static void check_apart(const Use& written, const Use& other);

  c10::SmallVector<Use, 8> uses_;
  c10::SmallVector<Stretch, 8> stretches_;
  std::map<const void*, u64> fake_addresses_;  // of storages without data
};

}  // namespace torchops::detail::ops
