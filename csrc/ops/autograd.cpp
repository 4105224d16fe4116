// The operators' kernels for the Autograd dispatch key, in reverse and forward mode. Each
// derivative calls operators through the dispatcher, so it can be traced, run under vmap, and
// differentiated again to any order.
#include <ATen/ops/zeros_like.h>

#include "autograd_node.h"
#include "checks.h"
#include "dispatch.h"
#include "item_groups.h"
#include "shapes.h"
#include "unsaved_inputs.h"

namespace torchops::detail::ops {
namespace {

using Keys = c10::DispatchKeySet;
using Wanted = Backward::Wanted;

template <auto Kernel, class... Args>
auto below_autograd(Keys keys, const Args&... args) {
  const at::AutoDispatchBelowAutograd below;
  return op<Kernel>().redispatch(keys & c10::after_autograd_keyset, args...);
}

// Returns whether any tensor is differentiated, in reverse or in forward mode.
bool is_tracked(TensorList tensors) { return needs_backward(tensors) || needs_tangent(tensors); }

constexpr const char* kNoDerivative =
    " no derivative, but an argument requires grad or has a tangent; pass x.detach(), or in "
    "reverse mode call it under torch.no_grad(). For a straight-through gradient write "
    "x + (dequantize(quantize(x.detach(), ...)) - x).detach()";

// A cast's derivative is straight-through: it ignores rounding, and applies the same scale.

Tensor cast_by_default(const Tensor& x, ScalarType dtype, const OptionalTensor& scale = {}) {
  return op<cast>().call(x, dtype, "default", "nearest", scale, {}, {});
}

void check_constant_scale(const char* op, TensorList scales) {
  TORCH_CHECK_VALUE(!is_tracked(scales), (Argument{op, "scale"}),
                    " must not require grad; pass scale.detach()");
}

// Casts each defined `xs[i]` to `dtypes[i]`, with one operator call for each distinct dtype.
Tensors cast_derivatives(const Tensors& xs, c10::ArrayRef<ScalarType> dtypes, TensorList scales) {
  Tensors results(xs.size());
  for (size_t first = 0; first < xs.size(); ++first) {
    if (!xs[first].defined() || results[first].defined()) continue;
    std::vector<size_t> members;
    Tensors sources, factors;
    for (size_t i = first; i < xs.size(); ++i) {
      if (!xs[i].defined() || dtypes[i] != dtypes[first]) continue;
      TORCH_CHECK(
          scales.empty() ||
              !(c10::isFloat8Type(xs[i].scalar_type()) || c10::isFloat8Type(dtypes[i])),
          "torchops.cast: a scaled cast to or from float8 has no derivative, because a float8 "
          "gradient would underflow; for a straight-through gradient write x + (dequantised - "
          "x).detach()");
      members.push_back(i), sources.push_back(xs[i]);
      if (!scales.empty()) factors.push_back(scales[index_for(scales, i)]);
    }
    const Tensors converted =
        sources.size() > 1
            ? op<cast_many>().call(sources, dtypes[first], "default", "nearest",
                                   TensorList(factors), {})
            : Tensors{cast_by_default(sources[0], dtypes[first],
                                      factors.empty() ? OptionalTensor() : factors[0])};
    for (size_t m = 0; m < members.size(); ++m) results[members[m]] = converted[m];
  }
  return results;
}

// Records the backward of casts that have already run, and sets their results' tangents.
void differentiate_casts(TensorList sources, TensorList scales, TensorList results,
                         ScalarType dtype) {
  if (!c10::isFloatingType(dtype)) return;
  // A long list is spread over several nodes, because for each gradient that arrives at a node,
  // autograd searches all of the node's inputs for a stream.
  constexpr size_t kTensorsForOneNode = 448;
  for (size_t first = 0; first < sources.size(); first += kTensorsForOneNode) {
    const size_t count = std::min(kTensorsForOneNode, sources.size() - first);
    const TensorList part = sources.slice(first, count);
    if (!needs_backward(part)) continue;
    std::vector<ScalarType> dtypes;
    for (const Tensor& x : part) dtypes.push_back(x.scalar_type());
    record(
        "TorchopsCastBackward", part, results.slice(first, count),
        [&](size_t i) { return part[i].requires_grad(); },
        scales.size() > 1 ? scales.slice(first, count) : scales,
        [dtypes] { return c10::Join(" ", dtypes); },
        [dtypes](const Wanted&, const Tensors& grads, const Tensors& saved) {
          return cast_derivatives(grads, dtypes, saved);
        });
  }
  if (needs_tangent(sources)) {
    Tensors tangents;
    for (const Tensor& x : sources) tangents.push_back(x._fw_grad(0));
    tangents = cast_derivatives(tangents, std::vector(sources.size(), dtype), scales);
    for (size_t i = 0; i < results.size(); ++i) {
      if (tangents[i].defined()) set_tangent(results[i], tangents[i]);
    }
  }
}

Tensor cast_autograd(Keys keys, const Tensor& x, ScalarType dtype, Text overflow, Text rounding,
                     const OptionalTensor& scale, const OptionalTensor& seed,
                     OptionalFormat memory_format) {
  check_constant_scale("cast", as_list(scale));
  Tensor result =
      below_autograd<cast>(keys, x, dtype, overflow, rounding, scale, seed, memory_format);
  differentiate_casts(x, as_list(scale), result, dtype);
  return result;
}

Tensors cast_many_autograd(Keys keys, TensorList tensors, ScalarType dtype, Text overflow,
                           Text rounding, OptionalList scale, const OptionalTensor& seed) {
  check_constant_scale("cast_many", as_list(scale));
  Tensors results =
      below_autograd<cast_many>(keys, tensors, dtype, overflow, rounding, scale, seed);
  differentiate_casts(tensors, as_list(scale), results, dtype);
  return results;
}

Tensor convert_halfs_autograd(Keys keys, const Tensor& x, ScalarType dtype, Text overflow) {
  Tensor result = below_autograd<convert_halfs>(keys, x, dtype, overflow);
  differentiate_casts(x, {}, result, dtype);
  return result;
}

// A shuffle is a permutation. Its forward derivative is the same permutation, and its backward is
// the inverse one.

template <class Same, class Inverse>
void differentiate_permutation(TensorList sources, TensorList results, Backward::Key key, Same same,
                               Inverse inverse) {
  if (needs_backward(sources)) {
    record(
        "TorchopsShuffleBackward", sources, results, [](size_t) { return true; }, {},
        std::move(key),
        [inverse](const Wanted& wanted, Tensors grads, const Tensors&) {
          const auto given =
              std::find_if(grads.begin(), grads.end(), [](const Tensor& x) { return x.defined(); });
          if (given == grads.end()) return Tensors(wanted.size());
          for (Tensor& grad : grads) {
            if (!grad.defined()) grad = at::zeros_like(*given);
          }
          return inverse(grads);
        });
  }
  if (needs_tangent(sources)) {
    Tensors tangents;
    for (const Tensor& x : sources)
      tangents.push_back(has_tangent(x) ? x._fw_grad(0) : at::zeros_like(x));
    tangents = same(tangents);
    for (size_t j = 0; j < results.size(); ++j) set_tangent(results[j], tangents[j]);
  }
}

Tensor shuffle_channel_autograd(Keys keys, const Tensor& x, c10::SymInt groups) {
  Tensor result = below_autograd<shuffle_channel>(keys, x, groups);
  differentiate_permutation(
      x, result, [groups] { return c10::str(groups); },
      [&](const Tensors& xs) { return Tensors{op<shuffle_channel>().call(xs[0], groups)}; },
      [groups](const Tensors& xs) {
        const c10::SymInt group_size = xs[0].sym_size(1) / groups;
        return Tensors{op<shuffle_channel>().call(xs[0], group_size.max(1))};
      });
  return result;
}

// The autograd kernel of cat_shuffle and of unshuffle_split, each of which is the other's backward.
template <auto Kernel, auto Inverse, class Count>
Tensors regroup_autograd(Keys keys, TensorList given, Count count) {
  Tensors held;
  const TensorList sources = promoted(given, held);
  Tensors results = below_autograd<Kernel>(keys, sources, count);
  const int64_t back = sources.size();
  differentiate_permutation(
      sources, results, [back] { return c10::str(name_of<Kernel>(), back); },
      [&](const Tensors& xs) { return op<Kernel>().call(xs, count); },
      [back](const Tensors& xs) { return op<Inverse>().call(xs, back); });
  return results;
}

// The derivative of a transform is another program, which the same operator runs.

// Returns the inputs' gradients. `arguments` holds the inputs, and then any kept values.
Tensors transform_backward(Program& program, const Wanted& wanted, const Tensors& grads,
                           Tensors arguments) {
  const size_t count = program.inputs.size();
  DerivativeRequest request{true};
  request.size_classes =
      Shapes(program, TensorList(arguments).slice(0, count)).size_classes(program);
  for (size_t j = 0; j < grads.size(); ++j) {
    if (!grads[j].defined()) continue;
    request.given.set(j);
    request.wanted |= program.outputs[j].gradient_reaches;
    arguments.push_back(grads[j]);
  }
  for (size_t i = 0; i < count; ++i) request.wanted[i] = request.wanted[i] && wanted[i];
  Tensors results(count);
  if (request.wanted.none()) return results;
  const Tensors found = op<transform>().call(arguments, program.derivative(request));
  auto grad = found.begin();
  for (size_t i = 0; i < count; ++i) {
    if (!request.wanted[i]) continue;
    results[i] = grad->device() == arguments[i].device() ? *grad : grad->to(arguments[i].device());
    ++grad;
  }
  return results;
}

void transform_tangents(Program& program, TensorList inputs, TensorList results) {
  DerivativeRequest request{false, indices_where(inputs, has_tangent)};
  for (size_t j = 0; j < results.size(); ++j)
    request.wanted[j] = (program.outputs[j].tangent_from & request.given).any();
  if (request.wanted.none()) return;
  Tensors arguments;
  for (const Tensor& x : inputs) arguments.push_back(has_tangent(x) ? x._fw_primal(0) : x);
  for (const Tensor& x : inputs) {
    if (!has_tangent(x)) continue;
    const Tensor& tangent = x._fw_grad(0);
    const ScalarType dtype = x.scalar_type();
    arguments.push_back(tangent.scalar_type() == dtype ? tangent : cast_by_default(tangent, dtype));
  }
  const Tensors tangents = op<transform>().call(arguments, program.derivative(request));
  auto tangent = tangents.begin();
  for (size_t j = 0; j < results.size(); ++j) {
    if (request.wanted[j]) set_tangent(results[j], *tangent++);
  }
}

void check_not_quantised(const Program& program, TensorList inputs) {
  for (size_t i = 0; i < std::min(inputs.size(), program.inputs.size()); ++i) {
    const bool is_refused = (program.refused_gradients[i] && needs_backward(inputs[i])) ||
                            (program.refused_tangents[i] && has_tangent(inputs[i]));
    TORCH_CHECK(!is_refused, "torchops.transform: quantize and dequantize have", kNoDerivative);
  }
}

Tensors transform_autograd(Keys keys, TensorList inputs, Text text) {
  if (!is_tracked(inputs)) return below_autograd<transform>(keys, inputs, text);
  const auto program = Program::find(text);
  check_not_quantised(*program, inputs);
  const bool keeps = needs_backward(inputs) && !program->with_kept_values.empty();
  Tensors results =
      below_autograd<transform>(keys, inputs, keeps ? program->with_kept_values : text);
  Tensors saved;
  if (keeps) {
    saved = inputs.vec();
    saved.insert(saved.end(), results.begin() + program->outputs.size(), results.end());
    results.resize(program->outputs.size());
  }
  if (needs_backward(inputs)) {
    const IndexSet tracked =
        indices_where(inputs, [](const Tensor& x) { return x.requires_grad(); });
    const UnsavedInputs unsaved(*program, inputs, tracked);
    Tensors held;
    record(
        "TorchopsTransformBackward", inputs, results,
        [&](size_t j) { return (program->outputs[j].gradient_reaches & tracked).any(); },
        unsaved.without_data(keeps ? saved : inputs, held),
        [program, unsaved] { return c10::str(program->text, unsaved.inputs, unsaved.device); },
        [program, unsaved](const Wanted& wanted, const Tensors& grads, const Tensors& saved) {
          return transform_backward(*program, wanted, grads, unsaved.restored(saved));
        });
  }
  if (needs_tangent(inputs)) transform_tangents(*program, inputs, results);
  return results;
}

// transform_many has no derivative. It accepts a tracked input only if no output's derivative would
// depend on that input.
Tensors transform_many_autograd(Keys keys, TensorList inputs, Text programs, at::IntArrayRef counts,
                                at::IntArrayRef lengths, at::IntArrayRef places) {
  if (is_tracked(inputs)) {
    for (const ItemGroup& group : item_groups_of(inputs, programs, counts, lengths, places)) {
      for (size_t k = 0; k < group.columns.size(); ++k) {
        const TensorList column = inputs.slice(group.columns[k].first, group.columns[k].length);
        for (const Program::Output& output : group.program->outputs) {
          TORCH_CHECK(!(output.gradient_reaches[k] && needs_backward(column)) &&
                          !(output.tangent_from[k] && needs_tangent(column)),
                      "torchops.transform_many has no derivative, but an argument requires grad or "
                      "has a tangent; "
                      "detach it, in reverse mode call it under torch.no_grad(), or call "
                      "torchops.transform for each item");
        }
      }
    }
  }
  return below_autograd<transform_many>(keys, inputs, programs, counts, lengths, places);
}

// The out= overloads have no derivative, so they refuse tracked arguments if they write floats.
// Their last argument is the output.

template <class T>
TensorList tensors_in(const T& argument) {
  if constexpr (std::is_same_v<T, OptionalTensor> || std::is_same_v<T, OptionalList>)
    return as_list(argument);
  else if constexpr (std::is_convertible_v<const T&, TensorList>) return argument;
  else return {};
}

template <auto Kernel, class... Args>
void out_autograd(Keys keys, Args... args) {
  const TensorList outs = std::get<sizeof...(Args) - 1>(std::tie(args...));
  const auto is_float = [](const Tensor& x) { return x.defined() && x.is_floating_point(); };
  if (std::any_of(outs.begin(), outs.end(), is_float) && (is_tracked(tensors_in(args)) || ...)) {
    const std::string name = name_of<Kernel>();
    TORCH_CHECK(false, "torchops.", name.substr(0, name.find('.')),
                ": out= does not support automatic differentiation, but an argument requires grad "
                "or has a tangent; "
                "leave out= out, or in reverse mode call it under torch.no_grad()");
  }
  below_autograd<Kernel>(keys, args...);
}

void transform_out_autograd(Keys keys, TensorList inputs, Text text, TensorList out) {
  if (is_tracked(inputs)) check_not_quantised(*Program::find(text), inputs);
  out_autograd<transform_out>(keys, inputs, text, out);
}

// quantize and dequantize have no derivative in any overload, and refuse every tracked argument.
template <auto Kernel, class... Args>
auto non_differentiable(Keys keys, Args... args) {
  if ((is_tracked(tensors_in(args)) || ...)) {
    const std::string name = name_of<Kernel>();
    TORCH_CHECK(false, "torchops.", name.substr(0, name.find('.')), " has", kNoDerivative);
  }
  return below_autograd<Kernel>(keys, args...);
}

template <auto Kernel, auto Derivative>
void attach(torch::Library& library) {
  library.impl(name_of<Kernel>().c_str(), TORCH_FN(*Derivative));
}

template <auto Kernel, class... Args>
void attach_refusal(torch::Library& library, void (*)(Args...)) {
  attach<Kernel, &out_autograd<Kernel, Args...>>(library);
}

template <auto Kernel, class Result, class... Args>
void attach_non_differentiable(torch::Library& library, Result (*)(Args...)) {
  attach<Kernel, &non_differentiable<Kernel, Args...>>(library);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchops, Autograd, library) {
  attach<cast, cast_autograd>(library);
  attach<cast_many, cast_many_autograd>(library);
  attach<convert_halfs, convert_halfs_autograd>(library);
  attach<shuffle_channel, shuffle_channel_autograd>(library);
  attach<cat_shuffle, &regroup_autograd<cat_shuffle, unshuffle_split, std::optional<int64_t>>>(
      library);
  attach<unshuffle_split, &regroup_autograd<unshuffle_split, cat_shuffle, int64_t>>(library);
  attach<transform, transform_autograd>(library);
  attach<transform_many, transform_many_autograd>(library);
  attach_refusal<transform_many_out>(library, transform_many_out);
  attach_refusal<cast_out>(library, cast_out);
  attach_refusal<cast_many_out>(library, cast_many_out);
  attach_refusal<convert_halfs_out>(library, convert_halfs_out);
  attach<transform_out, transform_out_autograd>(library);
  attach_non_differentiable<quantize>(library, quantize);
  attach_non_differentiable<dequantize>(library, dequantize);
  attach_non_differentiable<dequantize_out>(library, dequantize_out);
}

}  // namespace torchops::detail::ops
