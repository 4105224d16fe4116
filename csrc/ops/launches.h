// Divides one call of transform into launches, and builds their iteration spaces.
#pragma once

#include "../engine/row_space.h"
#include "shapes.h"

namespace torchops::detail::ops {

class Launches {
 public:
  // A cached Launch, with what this call adds to it.
  struct Job {
    Launch* launch;
    // `shape` is the iteration space's shape, less the last dimension if the program has rows.
    at::IntArrayRef shape;
    // If a program without rows has sums, `row_dim` (from the last) is its row; otherwise -1.
    int row_dim;
    bool in_place;
  };

  // Plans the jobs, and throws before anything is written if the call cannot run. The inputs for
  // which `is_passed_in_slot` holds reach the kernel in the functor's slots, not as operands.
  Launches(Program& program, const Shapes& shapes, TensorList inputs, TensorList outs,
           bool (*is_passed_in_slot)(const Tensor&) = is_number);

  // The jobs are in the order in which they must run, largest shape first. An input that is
  // overwritten in place can be read only for results of its own shape or a larger one.
  c10::SmallVector<Job, 4> jobs;
  // These outputs are sums over no elements. No job writes them, so the caller must zero them.
  IndexSet zeros;
  // If this is set, the jobs are incomplete, and the caller must use python::run_in_stages.
  bool needs_stages = false;

  // Fills `space` for a job. For an elementwise launch it fills only the IterSpace base.
  void make_space(const Job& job, RowSpace& space) const;
  i64 evaluate(const Extent& extent) const { return extent.at(lengths_); }
  Lengths lengths() const { return lengths_; }

 private:
  at::IntArrayRef shape_of(size_t output) const;
  void add_jobs(const IndexSet& outputs, at::IntArrayRef shape);
  void add_job(LaunchKey key, at::IntArrayRef shape, int row_dim);
  void check_in_place(const Launch& launch) const;
  void add_operand(const Job& job, const Launch::Operand& x, RowSpace& space) const;

  Program& program_;
  const Shapes& shapes_;
  TensorList inputs_, outs_;
  IndexSet scalar_inputs_;
  c10::SmallVector<i64, 32> lengths_;  // the last size of each of the program's layouts
};

}  // namespace torchops::detail::ops
