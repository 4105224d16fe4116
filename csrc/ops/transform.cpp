// transform: runs a program's generated kernel through the engine.
#include <ATen/ops/empty_strided.h>

#include "device.h"
#include "layout.h"
#include "operators.h"
#include "program.h"
#include "tensor_loop.h"

#ifdef TORCHOPS_CUDA
#include "../engine/cuda/driver.h"
#endif

namespace torchops::detail::ops {
namespace {

constexpr const char* kOp = "transform";

class Transform {
 public:
  Transform(TensorList inputs, Text text) : program_(Program::find(text)), inputs_(inputs) {
    check_inputs();
    storage_.reserve(inputs.size() + program_->layouts.size() + program_->outputs.size());
    for (const Tensor& x : inputs) layouts_.push_back(&storage_.emplace_back(x));
    for (const auto& step : program_->layouts) {
      Operands operands;
      for (const int earlier : step) operands.push_back(layouts_[earlier]);
      layouts_.push_back(combine(operands));
    }
    for (const Program::Output& output : program_->outputs)
      results_.push_back(result_layout(output));
  }

  Tensors allocate(bool as_meta = false) const {
    const bool real = !as_meta && std::all_of(inputs_.begin(), inputs_.end(), has_data);
    const at::TensorOptions options(as_meta ? at::kMeta : device_);
    Tensors outs;
    for (size_t j = 0; j < results_.size(); ++j) {
      const Layout& layout = *results_[j];
      const ScalarType dtype = program_->outputs[j].dtype;
      outs.push_back(
          real ? ops::allocate(C10_AS_INTARRAYREF_SLOW(layout.sizes),
                               C10_AS_INTARRAYREF_SLOW(layout.strides), dtype, device_)
               : at::empty_strided_symint(layout.sizes, layout.strides, options.dtype(dtype)));
    }
    return outs;
  }

  void check_outs(TensorList outs) const {
    TORCH_CHECK_VALUE(outs.size() == results_.size(), (Argument{kOp, "out"}), " must hold ",
                      results_.size(), " tensors, one for each result, got ", outs.size());
    const auto name = [&](i64 j) { return Argument{kOp, "out", outs.size() > 1 ? j : -1}; };
    for (size_t j = 0; j < outs.size(); ++j)
      check_like(name(j), outs[j], results_[j]->sizes, program_->outputs[j].dtype, device_);
    check_overlap({{name(0), outs}, {{kOp, "args", 0}, inputs_, Reuse::any}});
  }

  void run(TensorList outs) const {
    if (!has_data(outs[0]) || !std::all_of(inputs_.begin(), inputs_.end(), has_data)) return;
    const OnDevice device(device_);
    Tensors held;
    const TensorList inputs = readable(inputs_, held);
    u64 slots[kMaxSlots];
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Tensor& x = inputs[i];
      slots[i] = 0;
      if (is_number(x)) std::memcpy(&slots[i], x.const_data_ptr(), x.element_size());
    }
    std::copy(program_->constants.begin(), program_->constants.end(), slots + inputs.size());
    each_launch(inputs, outs, [&](const LaunchKey& key, Launch& launch, const Loop& loop) {
      if (device.is_cuda) return start_on_cuda(device, key, launch, loop, slots);
      void* entry = program_->kernel(key, launch, {}).entry;
      cpu::run(reinterpret_cast<cpu::Kernel>(entry), slots, loop, launch.cost);
    });
    for (const Tensor& out : outs) finish_writing(out);
  }

  // One launch for each shape among the results, the largest first: a result written in place can
  // be read only by results of its own shape or a larger one.
  template <class Visit>
  void each_launch(TensorList inputs, TensorList outs, Visit visit) const {
    const Members numbers = members_where(inputs, is_number);
    const auto extent = [&](size_t j) { return std::pair(outs[j].numel(), outs[j].dim()); };
    Members done;
    for (size_t left = outs.size(); left > 0;) {
      size_t lead = outs.size();
      for (size_t j = 0; j < outs.size(); ++j) {
        if (!done[j] && (lead == outs.size() || extent(j) > extent(lead))) lead = j;
      }
      const at::IntArrayRef shape = outs[lead].sizes();
      const auto has_shape = [&](const Tensor& out) { return out.sizes() == shape; };
      const LaunchKey key{members_where(outs, has_shape), numbers};
      done |= key.first, left -= key.first.count();
      if (outs[lead].numel() == 0) continue;
      Launch& launch = program_->launch(key);
      TensorLoop loop(shape);
      for (const auto [role, index] : launch.operands) {
        if (role != Role::position) {
          loop.add_tensor(role, (role == Role::output ? outs : inputs)[index]);
          continue;
        }
        const Layout dense = elementwise_layout({layouts_[index]});
        loop.add_positions(C10_AS_INTARRAYREF_SLOW(dense.sizes),
                           C10_AS_INTARRAYREF_SLOW(dense.strides));
      }
      loop.simplify();
      visit(key, launch, loop);
    }
  }

 private:
  using Operands = c10::SmallVector<const Layout*, 8>;

  void check_inputs() {
    TORCH_CHECK_VALUE(inputs_.size() == program_->inputs.size(), (Argument{kOp, "inputs"}),
                      " must hold the program's ", program_->inputs.size(), " tensors, got ",
                      inputs_.size());
    bool placed = false;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Argument name{kOp, "args", i64(i)};
      const Tensor& x = inputs_[i];
      check_tensor(name, x);
      TORCH_CHECK_TYPE(x.scalar_type() == program_->inputs[i], name,
                       " must have the program's dtype ", describe(program_->inputs[i]), ", got ",
                       describe(x.scalar_type()));
      if (is_number(x)) continue;
      if (!placed) device_ = x.device(), placed = true;
      check_device(name, x, device_);
    }
  }

  const Layout* combine(const Operands& operands) {
    const Layout* shared = shared_layout(operands);
    return shared ? shared : &storage_.emplace_back(elementwise_layout(operands));
  }

  // The program names a layout; whatever else the result reads can only widen it.
  const Layout* result_layout(const Program::Output& output) {
    Operands operands{layouts_[output.layout]};
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Layout* x = layouts_[i];
      if (output.shaped_by[i] && x->rank() != 0 && !known_equal(x->sizes, operands[0]->sizes))
        operands.push_back(x);
    }
    if (operands.size() > 1 && operands[0]->dense &&
        known_equal(broadcast_shape(operands), operands[0]->sizes)) {
      return operands[0];
    }
    return combine(operands);
  }

  void start_on_cuda([[maybe_unused]] const OnDevice& device, const LaunchKey& key, Launch& launch,
                     const Loop& loop, [[maybe_unused]] const u64* slots) const {
    cuda::plan_variants(loop, [&](const cuda::Variant& variant, [[maybe_unused]] const auto& grid) {
      CompiledKernel& kernel = program_->kernel(key, launch, {device_.index(), variant});
      // A graph may be replayed at any later time, so its kernels stay loaded for good.
      if (!kernel.in_graph && device.is_capturing() && !kernel.in_graph.exchange(true))
        new auto(kernel.owner);
#ifdef TORCHOPS_CUDA
      cuda::start_generated(kernel.entry, device_.index(), grid.blocks, grid.shared_bytes,
                            device.stream, {slots, grid.geometry(), &grid.tiling});
#endif
    });
  }

  std::shared_ptr<Program> program_;
  TensorList inputs_;
  at::Device device_ = at::kCPU;
  c10::SmallVector<Layout, 12> storage_;  // reserved in full, so that the pointers below stay valid
  c10::SmallVector<const Layout*, 16> layouts_, results_;
};

}  // namespace

Tensors transform(TensorList inputs, Text program) {
  const Transform call(inputs, program);
  Tensors outs = call.allocate();
  call.run(outs);
  return outs;
}

void transform_out(TensorList inputs, Text program, TensorList out) {
  const Transform call(inputs, program);
  call.check_outs(out);
  call.run(out);
}

std::vector<PlannedLaunch> plan_transform(const Tensors& inputs, const std::string& program,
                                          const std::optional<Tensors>& given) {
  const Transform call(inputs, program);
  if (given) call.check_outs(*given);
  const Tensors outs = given ? *given : call.allocate(true);
  std::vector<PlannedLaunch> planned;
  call.each_launch(inputs, outs, [&](const LaunchKey& key, Launch&, const Loop& loop) {
    planned.push_back({key, std::make_shared<Loop>(loop), {}});
    cuda::plan_variants(loop, [&](const cuda::Variant& variant, const auto&) {
      planned.back().variants.push_back(variant);
    });
  });
  return planned;
}

}  // namespace torchops::detail::ops
