// Groups a transform's outputs into launches, and lays each launch's operands over its iteration
// space.
#include "launches.h"

#include "scale_layouts.h"

namespace torchops::detail::ops {
namespace {

// Cross-row reductions that keep different dimensions share a launch only up to this many row sets,
// because the one that keeps fewer would need partial sums for every set.
constexpr i64 kMaxSharedRowSets = 1024;

// A set of dimensions, in which bit 0 is the last dimension.
using Dims = u64;

at::IntArrayRef concrete(at::SymIntArrayRef sizes) { return C10_AS_INTARRAYREF_SLOW(sizes); }

// Returns the size of dimension `back`, counted from the last. As in broadcasting, missing leading
// dimensions have size 1.
i64 size_at(at::IntArrayRef sizes, size_t back) {
  return back < sizes.size() ? sizes[sizes.size() - 1 - back] : 1;
}

void require(bool holds, const char* problem) {
  TORCH_CHECK_VALUE(holds, "torchops.transform: program is not valid: ", problem);
}

bool is_same_memory(const Tensor& a, const Tensor& b) {
  if (!has_data(a) || !has_data(b))
    return a.is_alias_of(b) && a.storage_offset() == b.storage_offset();
  return a.const_data_ptr() == b.const_data_ptr() && a.numel() != 0 && b.numel() != 0;
}

}  // namespace

Launches::Launches(Program& program, const Shapes& shapes, TensorList inputs, TensorList outs,
                   bool (*is_passed_in_slot)(const Tensor&))
    : program_(program),
      shapes_(shapes),
      inputs_(inputs),
      outs_(outs),
      scalar_inputs_(indices_where(inputs, is_passed_in_slot)) {
  if (program.has_rows) {
    for (const Layout* x : shapes.layouts) lengths_.push_back(length_of(*x).expect_int());
  }
  const auto extent = [&](size_t j) {
    return std::pair(c10::multiply_integers(shape_of(j)), shape_of(j).size());
  };
  for (IndexSet done; done.count() < outs.size();) {
    size_t lead = outs.size();
    for (size_t j = 0; j < outs.size(); ++j) {
      if (!done[j] && (lead == outs.size() || extent(j) > extent(lead))) lead = j;
    }
    const at::IntArrayRef shape = shape_of(lead);
    IndexSet alike;
    for (size_t j = 0; j < outs.size(); ++j) alike[j] = j == lead || shape_of(j) == shape;
    done |= alike;
    if (c10::multiply_integers(shape) == 0) zeros |= alike & program.cross_row_outputs;
    else add_jobs(alike, shape);
  }
}

at::IntArrayRef Launches::shape_of(size_t output) const {
  const at::SymIntArrayRef sizes = shapes_.spaces[output]->sizes;
  return concrete(program_.has_rows ? leading(sizes) : sizes);
}

// Adds the jobs for outputs that share an iteration space. One job is enough unless their cross-row
// reductions keep dimensions that cannot share a launch.
void Launches::add_jobs(const IndexSet& outputs, at::IntArrayRef shape) {
  LaunchKey first{outputs, scalar_inputs_};
  if ((outputs & program_.cross_row_outputs).none()) return add_job(first, shape, -1);

  TORCH_CHECK_VALUE(shape.size() < 64, "torchops.transform: too many dimensions");
  const auto non_unit_dims = [&](at::IntArrayRef sizes) {
    Dims dims = 0;
    for (size_t d = 0; d < shape.size(); ++d) dims |= Dims(size_at(sizes, d) != 1) << d;
    return dims;
  };
  const auto kept = [&](size_t j) {
    const at::IntArrayRef sizes = outs_[j].sizes();
    return non_unit_dims(sizes.slice(0, sizes.size() - (program_.has_rows && !sizes.empty())));
  };
  IndexSet summed;
  const Layout* lead = nullptr;
  for (size_t j = 0; j < outs_.size(); ++j) {
    if (!outputs[j]) continue;
    summed[j] = kept(j) != non_unit_dims(shape);
    if (!lead || !summed[j]) lead = summed[j] ? shapes_.spaces[j] : shapes_.results[j];
    require(!program_.has_rows || length_of(*shapes_.results[j]) == length_of(*shapes_.spaces[j]),
            "a cross-row reduction changes a row's length");
  }
  if (summed.none()) return add_job(first, shape, -1);

  // A program without rows still needs the row kernel for its sums. Its row is the dimension with
  // the smallest stride.
  int row_dim = -1;
  for (int d = 0; d < int(shape.size()) && !program_.has_rows; ++d) {
    const auto stride = [&](int back) { return size_at(concrete(lead->strides), back); };
    if (size_at(shape, d) != 1 && (row_dim < 0 || stride(d) < stride(row_dim))) row_dim = d;
  }
  const Dims along = row_dim < 0 ? 0 : Dims(1) << row_dim;
  // Two reductions can share a launch if the dimensions that one keeps include the other's.
  const auto go_together = [&](size_t a, size_t b) {
    const Dims x = kept(a) & ~along, y = kept(b) & ~along;
    i64 row_sets = 1;
    for (size_t d = 0; d < shape.size(); ++d) row_sets *= (x | y) >> d & 1 ? size_at(shape, d) : 1;
    return x == y || (((x | y) == x || (x | y) == y) && row_sets <= kMaxSharedRowSets);
  };
  // The outputs that sum nothing go in the first job.
  for (first.outputs &= ~summed; summed.any(); first.outputs.reset()) {
    LaunchKey key = first;
    for (size_t j = 0; j < outs_.size(); ++j) {
      bool fits = summed[j];
      for (size_t other = 0; other < j && fits; ++other)
        fits = !key.summed[other] || go_together(j, other);
      key.summed[j] = fits;
      key.along[j] = fits && along && !(kept(j) & along);
    }
    key.outputs |= key.summed, summed &= ~key.summed;
    add_job(key, shape, row_dim);
  }
}

void Launches::add_job(LaunchKey key, at::IntArrayRef shape, int row_dim) {
  if (program_.has_rows || program_.cross_row_outputs.any()) {
    for (size_t j = 0; j < outs_.size(); ++j) {
      for (const Tensor& x : inputs_) key.in_place |= key.outputs[j] && is_same_memory(outs_[j], x);
    }
  }
  Launch& launch = program_.launch(key, lengths_);
  needs_stages |= launch.needs_stages;
  if (key.in_place) check_in_place(launch);
  if (!launch.operands.empty()) jobs.push_back({&launch, shape, row_dim, key.in_place});
}

// Checks a launch that writes over an input. A segment that is still being read while results are
// written must either be disjoint from the written segment, or coincide with it in the same loop,
// so that each element is overwritten by the iteration that read it.
void Launches::check_in_place(const Launch& launch) const {
  TORCH_CHECK_VALUE(program_.cross_row_outputs.none(), (Argument{"transform", "out"}),
                    " must not be an input of a program that sums over rows");
  for (const Launch::Operand& read : launch.operands) {
    if (read.role != Role::input) continue;
    for (const Launch::Operand& written : launch.operands) {
      if (written.role != Role::output ||
          !is_same_memory(outs_[written.index], inputs_[read.index])) {
        continue;
      }
      const auto is_scale = [](const Launch::Operand& x) {
        return x.granularity != Granularity::element || x.unswizzled_layout >= 0;
      };
      const Argument out{"transform", "out", outs_.size() > 1 ? written.index : -1};
      TORCH_CHECK_VALUE(
          !is_scale(read) && !is_scale(written), out,
          " is also an argument, which scales and float4 data cannot be; give out= other memory");
      if (!read.is_read_while_writing) continue;
      const i64 a = evaluate(read.start), b = evaluate(written.start);
      const bool apart = a + evaluate(read.length) <= b || b + evaluate(written.length) <= a;
      TORCH_CHECK_VALUE(apart || (a == b && read.loop == written.loop), out,
                        " is also an argument, whose elements fn moves along the row, so some "
                        "would be overwritten before they are read; give out= other memory");
    }
  }
}

void Launches::make_space(const Job& job, RowSpace& space) const {
  const Launch& launch = *job.launch;
  if (program_.has_rows) {
    for (const Extent& length : launch.loops) space.length[space.loops++] = evaluate(length);
    space.add_dim(space.longest());
  } else if (job.row_dim >= 0) {
    space.add_dim(space.length[space.loops++] = size_at(job.shape, job.row_dim));
  }
  for (int d = 0; d < int(job.shape.size()); ++d) {
    if (size_at(job.shape, d) != 1 && d != job.row_dim) space.add_dim(size_at(job.shape, d));
  }
  space.quant_group_size = launch.quant_group_size,
  space.reduces_quant_groups = launch.reduces_quant_groups;
  for (const Launch::Operand& x : launch.operands) add_operand(job, x, space);
  if (!launch.uses_row_kernel) return space.simplify();

  space.reductions = launch.reductions,
  space.program_reduces_across_rows = launch.program_reduces_across_rows;
  space.in_place = job.in_place;
  int lead = 0;
  while (lead < space.count - 1 && (space.is_cross_row(lead) || !space.is_packed(lead))) ++lead;
  space.arrange(lead, !program_.has_rows || space.may_join_rows());
}

void Launches::add_operand(const Job& job, const Launch::Operand& x, RowSpace& space) const {
  static constexpr int64_t kEndless = std::numeric_limits<int64_t>::max(), kOne = 1;
  // A position operand without a layout numbers the columns, which these defaults describe.
  at::IntArrayRef sizes = kEndless, strides = kOne;
  std::optional<Layout> dense;
  u64 address = 0;
  int size = 1;
  RowSpace::Segment& segment = space.segment[space.count] = {
      x.loop, x.cross_row, {}, x.accumulator_size, x.granularity, x.unswizzled_layout >= 0};
  if (x.role != Role::position) {
    const Tensor& tensor = (x.role == Role::output ? outs_ : inputs_)[x.index];
    address = reinterpret_cast<u64>(x.role == Role::output ? tensor.mutable_data_ptr()
                                                           : tensor.const_data_ptr());
    sizes = tensor.sizes(), strides = tensor.strides(), size = tensor.element_size();
    if (x.cross_row != CrossRow::none) segment.dtype = *find_dtype(tensor.scalar_type());
  } else if (x.index >= 0) {
    dense = elementwise_layout({shapes_.layouts[x.index]});
    sizes = concrete(dense->sizes), strides = concrete(dense->strides);
  }

  const int k = space.count;
  Operand& added = space.add(x.role, address, size);
  if (segment.is_swizzled) {
    const at::IntArrayRef matrix = concrete(shapes_.layouts[x.unswizzled_layout]->sizes);
    const i64 start = evaluate(x.start), end = start + evaluate(x.length);
    require(matrix.size() == 2 && job.shape == matrix.slice(0, 1) && sizes.size() == 1 &&
                sizes[0] == ceil_div<i64>(matrix[0], swizzle::kRows) * swizzled_band(matrix[1]) &&
                start >= 0 && ceil_div(end, space.elements_per_entry(k)) <= matrix[1],
            "swizzled scales do not have the shape of their iteration space");
    added.stride[0] = strides[0] * size;
    added.address += space.offset(k, start);
    if (space.rank > 1) added.stride[1] = swizzled_band(matrix[1]) * added.stride[0];
    return;
  }
  if (program_.has_rows) {
    const i64 per_entry = space.elements_per_entry(k), start = evaluate(x.start) / per_entry,
              length = ceil_div(evaluate(x.length), per_entry);
    const i64 step = sizes.empty() ? 0 : strides.back() * size;
    require(start >= 0 && length > 0 && start <= size_at(sizes, 0) - length,
            "a slice lies outside its row");
    added.address += start * step;
    added.stride[0] = x.loop == kPerRow ? 0 : step;
    if (!sizes.empty()) sizes = sizes.slice(0, sizes.size() - 1);
  }
  int next = program_.has_rows || job.row_dim >= 0;
  for (int d = 0; d < int(std::max(job.shape.size(), sizes.size())); ++d) {
    const i64 own = size_at(sizes, d), whole = size_at(job.shape, d);
    require(own == whole || (own == 1 && (x.role != Role::output || x.cross_row != CrossRow::none)),
            "an operand does not have the shape of its iteration space");
    if (whole == 1) continue;
    const int dim = d == job.row_dim ? 0 : next++;
    if (own != 1) added.stride[dim] = strides[sizes.size() - 1 - d] * size;
  }
}

}  // namespace torchops::detail::ops
