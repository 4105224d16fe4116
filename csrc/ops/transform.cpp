// The transform operator: it checks a call, allocates the results, and launches the program's
// generated kernels.
#include "transform.h"

#include <ATen/ops/empty_strided.h>

#include "../engine/cuda/row_plan.h"
#include "launcher.h"
#include "launches.h"
#include "operators.h"
#include "plan.h"

namespace torchops::detail::ops {
namespace {

constexpr const char* kOp = "transform";

// plan_transform has no GPU to ask, so it assumes the SM count of an H100.
constexpr int kH100SmCount = 132;

void check_all_outs(const Transform& call, TensorList outs) {
  call.check_outs(outs);
  check_overlap({{out_name(outs, 0), outs}, {{kOp, "args", 0}, call.inputs, Reuse::any}});
}

// Runs the kernels of a program with axes. `arguments` are the functor's slots for a kernel's own.
void run_plan(const Transform& call, TensorList inputs, TensorList outs, Launcher& launcher,
              u64* arguments) {
  const PlannedCall planned(*call.program, call.shapes, inputs, outs);
  Tensors buffers;
  size_t step = 0;
  for (Plan::Kernel& kernel : planned.plan().kernels) {
    planned.prepare(step++, inputs, outs, buffers, call.device);
    RowSpace space;
    planned.make_space(kernel, {inputs, outs, buffers}, space);
    const at::DimVector values = planned.arguments(kernel);
    std::copy(values.begin(), values.end(), arguments);
    launcher.run(kernel.launch, space);
  }
}

void run(const Transform& call, TensorList outs) {
  if (!has_data(outs[0]) || !std::all_of(call.inputs.begin(), call.inputs.end(), has_data)) return;
  Program& program = *call.program;
  Launcher launcher(call.device);
  Tensors held;
  const TensorList inputs = resolve_lazy_views(call.inputs, held);
  u64* const arguments = launcher.set_numbers(program, inputs);
  if (program.is_elementwise) {
    const Launches launches(program, call.shapes, inputs, outs);
    for (const Launches::Job& job : launches.jobs) {
      RowSpace space;
      launches.make_space(job, space);
      launcher.run(*job.launch, space);
    }
  } else {
    run_plan(call, inputs, outs, launcher, arguments);
  }
  for (const Tensor& out : outs) finish_writing(out);
}

PlannedLaunch described(const Launch& launch, const RowSpace& space, int max_cluster_size) {
  PlannedLaunch made{launch.python_launch};
  made.sizes.assign(space.size, space.size + space.rank);
  made.lengths.assign(space.length, space.length + space.loops);
  for (int k = 0; k < space.count; ++k)
    made.strides.emplace_back(space.operand[k].stride, space.operand[k].stride + space.rank);
  if (launch.uses_row_kernel) {
    made.on_cpu = cpu::variant_for(space);
    cuda::plan_rows(space, {kH100SmCount, max_cluster_size},
                    [&](const auto& pass) { made.variants.push_back(pass.variant); });
  } else {
    cuda::plan_variants(space, false, [&](const cuda::Variant& variant, const auto&) {
      made.variants.push_back(variant);
    });
  }
  return made;
}

std::vector<PlannedLaunch> plan(const Transform& call, TensorList outs, int max_cluster_size) {
  std::vector<PlannedLaunch> planned;
  if (call.program->is_elementwise) {
    const Launches launches(*call.program, call.shapes, call.inputs, outs);
    for (const Launches::Job& job : launches.jobs) {
      RowSpace space;
      launches.make_space(job, space);
      planned.push_back(described(*job.launch, space, max_cluster_size));
    }
    return planned;
  }
  const PlannedCall found(*call.program, call.shapes, call.inputs, outs);
  for (const Plan::Kernel& kernel : found.plan().kernels) {
    RowSpace space;
    found.make_space(kernel, {call.inputs, outs}, space);
    planned.push_back(described(kernel.launch, space, max_cluster_size));
    const at::DimVector arguments = found.arguments(kernel);
    planned.back().extents.assign(arguments.begin(), arguments.end());
  }
  return planned;
}

}  // namespace

at::Device check_inputs(const Program& program, TensorList inputs, const IndexSet& checked) {
  TORCH_CHECK_VALUE(inputs.size() == program.inputs.size(), (Argument{kOp, "inputs"}),
                    " must hold the program's ", program.inputs.size(), " tensors, got ",
                    inputs.size());
  std::optional<at::Device> device;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Argument name{kOp, "args", i64(i)};
    const Tensor& x = inputs[i];
    if (!checked[i]) check_tensor(name, x);
    TORCH_CHECK_TYPE(x.scalar_type() == program.inputs[i], name, " must have the program's dtype ",
                     describe(program.inputs[i]), ", got ", describe(x.scalar_type()));
    if (is_number(x)) continue;
    if (!device) device = x.device();
    check_device(name, x, *device);
  }
  return device.value_or(at::kCPU);
}

Transform::Transform(std::shared_ptr<Program> found, TensorList inputs)
    : program(std::move(found)),
      inputs(inputs),
      device(check_inputs(*program, inputs)),
      shapes(*program, inputs) {}

Tensors Transform::allocate(bool as_meta) const {
  const bool real = !as_meta && std::all_of(inputs.begin(), inputs.end(), has_data);
  const at::TensorOptions options(as_meta ? at::kMeta : device);
  Tensors outs;
  for (size_t j = 0; j < shapes.results.size(); ++j) {
    const Layout& layout = *shapes.results[j];
    const ScalarType dtype = program->outputs[j].dtype;
    outs.push_back(
        real ? ops::allocate(C10_AS_INTARRAYREF_SLOW(layout.sizes),
                             C10_AS_INTARRAYREF_SLOW(layout.strides), dtype, device)
             : at::empty_strided_symint(layout.sizes, layout.strides, options.dtype(dtype)));
  }
  return outs;
}

void Transform::check_outs(TensorList outs) const {
  TORCH_CHECK_VALUE(outs.size() == shapes.results.size(), (Argument{kOp, "out"}), " must hold ",
                    shapes.results.size(), " tensors, one for each result, got ", outs.size());
  for (size_t j = 0; j < outs.size(); ++j)
    check_like(out_name(outs, j), outs[j], shapes.results[j]->sizes, program->outputs[j].dtype,
               device);
}

Tensors transform(TensorList inputs, Text program) {
  const Transform call(Program::find(program), inputs);
  Tensors outs = call.allocate();
  run(call, outs);
  return outs;
}

void transform_out(TensorList inputs, Text program, TensorList out) {
  const Transform call(Program::find(program), inputs);
  check_all_outs(call, out);
  run(call, out);
}

std::vector<PlannedLaunch> plan_transform(const Tensors& inputs, const std::string& program,
                                          const std::optional<Tensors>& given,
                                          int max_cluster_size) {
  const Transform call(Program::find(program), inputs);
  if (given) check_all_outs(call, *given);
  return plan(call, given ? *given : call.allocate(true), max_cluster_size);
}

}  // namespace torchops::detail::ops
