// Divides one call of an elementwise program into launches, one for each shape of its results, and
// builds their iteration spaces. plan.h does this for programs with axes.
#pragma once

#include "shapes.h"

namespace torchops::detail::ops {

class Launches {
 public:
  struct Job {
    Launch* launch;
    at::IntArrayRef shape;
  };

  // The inputs for which `is_passed_in_slot` holds reach the kernel in the functor's slots, not as
  // operands.
  Launches(Program& program, const Shapes& shapes, TensorList inputs, TensorList outs,
           bool (*is_passed_in_slot)(const Tensor&) = is_number);

  // The jobs are in the order in which they must run, largest shape first. An input that is
  // overwritten in place can be read only for results of its own shape or a larger one.
  c10::SmallVector<Job, 4> jobs;

  void make_space(const Job& job, IterSpace& space) const;

 private:
  const Shapes& shapes_;
  TensorList inputs_, outs_;
};

}  // namespace torchops::detail::ops
