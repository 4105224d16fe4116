// transform: runs a program's generated kernel through the engine.
#include <ATen/ops/empty_strided.h>

#include "layout.h"
#include "operators.h"
#include "program.h"

#ifdef TORCHOPS_CUDA
#include "../cuda/driver.h"
#include "../cuda/plan.h"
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

  Tensors allocate() const {
    const bool real = std::all_of(inputs_.begin(), inputs_.end(), has_data);
    Tensors outs;
    for (size_t j = 0; j < results_.size(); ++j) {
      const Layout& layout = *results_[j];
      const ScalarType dtype = program_->outputs[j].dtype;
      outs.push_back(real ? ops::allocate(C10_AS_INTARRAYREF_SLOW(layout.sizes),
                                          C10_AS_INTARRAYREF_SLOW(layout.strides), dtype, device_)
                          : at::empty_strided_symint(layout.sizes, layout.strides,
                                                     at::TensorOptions(device_).dtype(dtype)));
    }
    return outs;
  }

  void check_outs(TensorList outs) const {
    TORCH_CHECK_VALUE(outs.size() == results_.size(), (Argument{kOp, "out"}), " must hold ",
                      results_.size(), " tensors, one for each result, got ", outs.size());
    OverlapCheck overlap;
    for (size_t j = 0; j < outs.size(); ++j) {
      const Argument name{kOp, "out", outs.size() > 1 ? i64(j) : -1};
      check_like(name, outs[j], results_[j]->sizes, program_->outputs[j].dtype, device_);
      overlap.writes(name, outs[j]);
    }
    for (size_t i = 0; i < inputs_.size(); ++i) overlap.reads({kOp, "args", i64(i)}, inputs_[i]);
    overlap.run();
  }

  // One launch for each shape among the results, the largest first: a result written in place can
  // be read only by results of its own shape or a larger one.
  void run(TensorList outs) const {
    if (!has_data(outs[0]) || !std::all_of(inputs_.begin(), inputs_.end(), has_data)) return;
    const OnDevice device(device_);
    Tensors held;
    const TensorList inputs = readable(inputs_, held);
    u64 slots[kMaxSlots];
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Tensor& x = inputs[i];
      slots[i] = 0;
      if (is_number(x)) std::memcpy(&slots[i], x.const_data_ptr(), x.element_size());
    }
    std::copy(program_->constants.begin(), program_->constants.end(), slots + inputs.size());
    const auto extent = [&](size_t j) { return std::pair(outs[j].numel(), outs[j].dim()); };
    for (Members done; done.count() < outs.size();) {
      size_t lead = outs.size();
      for (size_t j = 0; j < outs.size(); ++j) {
        if (!done[j] && (lead == outs.size() || extent(j) > extent(lead))) lead = j;
      }
      Members group;
      for (size_t j = 0; j < outs.size(); ++j) group[j] = outs[j].sizes() == outs[lead].sizes();
      if (outs[lead].numel() != 0) launch(device, inputs, outs, group, outs[lead].sizes(), slots);
      done |= group;
    }
    for (const Tensor& out : outs) finish_writing(out);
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
    const auto include = [&](const Layout& x) {
      if (x.rank() != 0 && !known_equal(x.sizes, operands[0]->sizes)) operands.push_back(&x);
    };
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (output.reads[i]) include(*layouts_[i]);
    }
    for (size_t p = 0; p < program_->positions.size(); ++p) {
      if (output.positions[p]) include(*layouts_[program_->positions[p]]);
    }
    if (operands.size() > 1 && operands[0]->dense &&
        known_equal(broadcast_shape(operands), operands[0]->sizes)) {
      return operands[0];
    }
    return combine(operands);
  }

  void launch(const OnDevice& device, TensorList inputs, TensorList outs, const Members& group,
              at::IntArrayRef shape, const u64* slots) const {
    TensorLoop loop(shape);
    Variant variant{device.is_cuda ? device_.index() : -1, 0, 0, 0, false, {}};
    constexpr char kInLoop = 'a';
    Members reads, positions;
    for (size_t j = 0; j < outs.size(); ++j) {
      variant.operands += group[j] ? kInLoop : '-';
      if (!group[j]) continue;
      loop.add_tensor(Role::output, outs[j]);
      reads |= program_->outputs[j].reads, positions |= program_->outputs[j].positions;
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      variant.operands += !reads[i] ? '-' : is_number(inputs[i]) ? 'n' : kInLoop;
      if (variant.operands.back() == kInLoop) loop.add_tensor(Role::input, inputs[i]);
    }
    for (size_t p = 0; p < program_->positions.size(); ++p) {
      variant.operands += positions[p] ? kInLoop : '-';
      if (!positions[p]) continue;
      const Layout dense = elementwise_layout({layouts_[program_->positions[p]]});
      loop.add_positions(C10_AS_INTARRAYREF_SLOW(dense.sizes),
                         C10_AS_INTARRAYREF_SLOW(dense.strides));
    }
    loop.simplify();
    if (device.is_cuda) return launch_cuda(device, loop, variant, slots);
    const auto kernel = program_->kernel(variant);
    cpu::run(reinterpret_cast<cpu::Kernel>(kernel->entry), slots, loop, program_->cost);
  }

#ifdef TORCHOPS_CUDA
  void launch_cuda(const OnDevice& device, const Loop& whole, Variant& variant,
                   const u64* slots) const {
    // A pack is 16 bytes of the widest operand, leaving out those that are mostly broadcast.
    int widest = 1;
    for (int k = 0; k < whole.count; ++k) {
      const Operand& x = whole.operand[k];
      const bool large =
          std::none_of(x.stride, x.stride + whole.rank, [](i64 stride) { return stride == 0; });
      widest = std::max(widest, large ? x.size : x.size / 2);
    }
    variant.lanes = 16 / widest;
    cuda::plan_launches(
        whole, variant.lanes, {true, true}, [&](const cuda::Launch& launch, const Loop& loop) {
          variant.walk = char(launch.walk), variant.rank = loop.rank,
          variant.ragged = launch.ragged;
          int k = 0;
          for (char& letter : variant.operands) {
            if (letter != '-' && letter != 'n') letter = char(cuda::access_of(launch, loop, k++));
          }
          const auto kernel = program_->kernel(variant);
          // A graph may be replayed at any later time, so its kernels stay loaded for good.
          if (!kernel->in_graph && device.is_capturing() && !kernel->in_graph.exchange(true))
            new auto(kernel);
          cuda::start_generated(kernel->entry, variant.device, launch.blocks, launch.shared_bytes,
                                device.stream, {slots, launch.geometry(), &launch.tiling});
        });
  }
#else
  void launch_cuda(const OnDevice&, const Loop&, Variant&, const u64*) const {}  // OnDevice refused
#endif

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

}  // namespace torchops::detail::ops
