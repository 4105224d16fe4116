// Cuts a call of transform into launches, and makes their iteration spaces.
#pragma once

#include "../engine/row_space.h"
#include "shapes.h"

namespace torchops::detail::ops {

class Launches {
 public:
  struct Job {
    Launch* launch;
    at::IntArrayRef shape;  // of the iteration space; with rows, without the last dimension
    int row_dim;            // where a program without rows has sums, the one that it loops
    bool in_place;
  };

  // Refuses, before anything is written, what cannot be run. The inputs for which
  // `is_argument` holds reach the kernel in its slots.
  Launches(Program& program, const Shapes& shapes, TensorList inputs, TensorList outs,
           bool (*is_argument)(const Tensor&) = is_number);

  // The largest first: a result written in place can be read only by results of its own shape or
  // a larger one.
  c10::SmallVector<Job, 4> jobs;
  IndexSet zeros;             // the outputs that are sums of nothing
  bool needs_stages = false;  // the jobs are then incomplete (torchops/_program/stages.py)

  // Unless the launch uses the row kernel, only the IterSpace is filled in.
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
  IndexSet numbers_;
  c10::SmallVector<i64, 32> lengths_;  // of the layouts
};

}  // namespace torchops::detail::ops
