// The matrix products of linear layers that share inputs, with their low-rank adapters, for
// nn.fuse. A LoRA layer is a dozen small products, so in Python the host would bound it.
//
// Every sum is a product's accumulation and every scale its `alpha`, so nothing else passes over
// the activations. The small product comes first, since the large one hides the read of its result.
#pragma once

#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/mm.h>

#include "dispatch.h"

namespace torchops::detail::ops {

// Turns autocast off. Unless a second derivative is being recorded, it also skips autograd's
// layers, so that a result is no view and has not been written to.
struct ProductScope {
  c10::impl::ExcludeDispatchKeyGuard without_autocast{c10::autocast_dispatch_keyset};
  std::optional<at::AutoDispatchBelowADInplaceOrView> without_autograd;

  ProductScope() {
    if (!at::GradMode::is_enabled()) without_autograd.emplace();
  }
};

// An undefined tensor stands for a gradient that has not arrived, or for what nothing needs.
class Products {
 public:
  // The numbers are places among the inputs, the parameters and the layers. No bias is -1. So is
  // the weight of a layer whose own products the caller runs, in float8.
  struct Linear {
    int x, weight, bias;
  };
  struct Adapter {
    int linear, down, up;
  };
  // Adapters with one input and one scale. Their down projections are one product.
  struct Group {
    int x;
    double scale;
    std::vector<Adapter> members;
  };

  ScalarType dtype;
  std::vector<Linear> linears;
  std::vector<Group> groups;
  std::vector<bool> wants_input;

  // Returns each layer's result, and then what the backward holds besides the inputs: the
  // parameters in the products' dtype, and for each group its down projection and the result.
  // `ys` has the result of each layer without a weight, to which its adapters are added.
  std::pair<Tensors, Tensors> forward(const Tensors& xs, const Tensors& parameters,
                                      Tensors ys) const {
    const ProductScope scope;
    Tensors held = converted(parameters), matrices(xs.size());
    ys.resize(linears.size());
    // `xs` also has results that no product reads, and flattening one may copy it.
    const auto rows = [&](int at) -> const Tensor& {
      return matrices[at].defined() ? matrices[at] : matrices[at] = rows_of(xs[at]);
    };
    const auto add = [&](int at, const Tensor& a, const Tensor& b) {
      if (ys[at].defined()) rows_of(ys[at]).addmm_(a, b);
      else ys[at] = linears[at].bias < 0 ? at::mm(a, b) : at::addmm(held[linears[at].bias], a, b);
    };
    for (const Group& group : groups) {
      const Tensor down = stacked(group, held), low = scaled(rows(group.x), down.t(), group.scale);
      for_each_part(group, held, low, 1, [&](const Adapter& member, const Tensor& part) {
        add(member.linear, part, held[member.up].t());
      });
      held.insert(held.end(), {down, low});
    }
    for (size_t at = 0; at < linears.size(); ++at) {
      const Linear& linear = linears[at];
      if (linear.weight < 0) continue;
      add(at, rows(linear.x), held[linear.weight].t());
      ys[at] = in_shape_of(ys[at], xs[linear.x]);
      if (!wants_input[linear.x]) held[linear.weight].reset();
      if (linear.bias >= 0) held[linear.bias].reset();
    }
    for (const Group& group : groups) {
      for (const Adapter& member : group.members) held[member.down].reset();
    }
    return {ys, held};
  }

  // Returns what `forward` holds, as autograd can differentiate it, but for the groups' results.
  Tensors with_history(const Tensors& parameters) const {
    Tensors held;
    for (const Tensor& x : parameters) held.push_back(x.to(dtype));
    for (const Group& group : groups) held.insert(held.end(), {stacked(group, held), Tensor()});
    return held;
  }

  // Returns `dxs` with the inputs' gradients added, and the gradients of the groups' results.
  std::pair<Tensors, Tensors> input_gradients(const Tensors& held, const Tensors& dys,
                                              const Tensors& dxs) const {
    const ProductScope scope;
    Tensors rows, sums(dxs.size()), dlows(groups.size()), found = dxs;
    for (const Tensor& dy : dys) rows.push_back(dy.defined() ? rows_of(dy) : dy);
    const auto add = [&](int at, const Tensor& a, const Tensor& b) {
      if (sums[at].defined()) sums[at].addmm_(a, b);
      else sums[at] = dxs[at].defined() ? at::addmm(rows_of(dxs[at]), a, b) : at::mm(a, b);
    };
    for (size_t at = 0; at < groups.size(); ++at) {
      const Group& group = groups[at];
      const Tensor& down = held[first_of_groups(held) + 2 * at];
      const Tensor* arrived = nullptr;
      for (const Adapter& member : group.members) {
        if (dys[member.linear].defined()) arrived = &dys[member.linear];
      }
      if (!arrived) continue;
      dlows[at] = arrived->new_empty({arrived->numel() / arrived->size(-1), down.size(0)});
      for_each_part(group, held, dlows[at], 1, [&](const Adapter& member, const Tensor& part) {
        const Tensor& dy = rows[member.linear];
        dy.defined() ? part.addmm_(dy, held[member.up], 0, group.scale) : part.zero_();
      });
      if (!wants_input[group.x]) continue;
      add(group.x, dlows[at], down);
      found[group.x] = *arrived;
    }
    for (size_t at = 0; at < linears.size(); ++at) {
      if (!dys[at].defined() || !wants_input[linears[at].x] || linears[at].weight < 0) continue;
      add(linears[at].x, rows[at], held[linears[at].weight]);
      found[linears[at].x] = dys[at];
    }
    for (size_t at = 0; at < sums.size(); ++at) {
      if (sums[at].defined()) found[at] = in_shape_of(sums[at], found[at]);
    }
    return {found, dlows};
  }

  // Returns the gradient of each matrix among the `parameters` that requires one.
  Tensors matrix_gradients(const Tensors& held, const Tensors& xs, const Tensors& dys,
                           const Tensors& dlows, const Tensors& parameters,
                           const std::vector<bool>& wanted) const {
    const ProductScope scope;
    Tensors grads(parameters.size());
    for (size_t at = 0; at < linears.size(); ++at) {
      const int weight = linears[at].weight;
      if (weight >= 0 && dys[at].defined() && wanted[weight])
        grads[weight] = gradient(rows_of(dys[at]), rows_of(xs[linears[at].x]), parameters[weight]);
    }
    for (size_t at = 0; at < groups.size(); ++at) {
      const Group& group = groups[at];
      if (!dlows[at].defined() || !xs[group.x].defined()) continue;
      const Tensor x = rows_of(xs[group.x]), *down = &held[first_of_groups(held) + 2 * at];
      const auto is_live = [&](const Adapter& member, int matrix) {
        return wanted[matrix] && dys[member.linear].defined();
      };
      const auto trains_down = [&](const Adapter& member) { return is_live(member, member.down); };
      if (std::any_of(group.members.begin(), group.members.end(), trains_down)) {
        const Tensor all = gradient(dlows[at], x, parameters[group.members[0].down]);
        for_each_part(group, held, all, 0, [&](const Adapter& member, const Tensor& part) {
          if (trains_down(member)) grads[member.down] = part;
        });
      }
      const Tensor low = down[1].defined() ? down[1] : scaled(x, down->t(), group.scale);
      for_each_part(group, held, low, 1, [&](const Adapter& member, const Tensor& part) {
        if (is_live(member, member.up))
          grads[member.up] = gradient(rows_of(dys[member.linear]), part, parameters[member.up]);
      });
    }
    return grads;
  }

 private:
  size_t first_of_groups(const Tensors& held) const { return held.size() - 2 * groups.size(); }

  Tensors converted(const Tensors& parameters) const {
    Tensors others, held = parameters;
    std::copy_if(held.begin(), held.end(), std::back_inserter(others),
                 [&](const Tensor& x) { return x.scalar_type() != dtype; });
    if (others.empty()) return held;
    others = op<cast_many>().call(others, dtype, "default", "nearest", std::nullopt, std::nullopt);
    auto next = others.begin();
    for (Tensor& x : held) x = x.scalar_type() == dtype ? x : *next++;
    return held;
  }

  static Tensor rows_of(const Tensor& x) { return x.flatten(0, -2); }

  // Gives a matrix the leading dimensions of `like`.
  static Tensor in_shape_of(const Tensor& rows, const Tensor& like) {
    at::DimVector sizes(like.sizes());
    sizes.back() = rows.size(1);
    return rows.view(sizes);
  }

  static Tensor stacked(const Group& group, const Tensors& held) {
    Tensors downs;
    for (const Adapter& member : group.members) downs.push_back(held[member.down]);
    return downs.size() > 1 ? at::cat(downs) : downs[0];
  }

  // Visits each adapter with its part of `x`, whose dimension `dim` runs over all their ranks.
  template <class Visit>
  static void for_each_part(const Group& group, const Tensors& held, const Tensor& x, int dim,
                            Visit visit) {
    int64_t start = 0;
    for (const Adapter& member : group.members) {
      const int64_t rank = held[member.up].size(1);
      visit(member, group.members.size() > 1 ? x.narrow(dim, start, rank) : x);
      start += rank;
    }
  }

  static Tensor scaled(const Tensor& a, const Tensor& b, double scale) {
    return a.new_empty({a.size(0), b.size(1)}).addmm_(a, b, 0, scale);
  }

  // Returns `dy.T @ x`. With the parameter's dtype and layout, autograd need not copy it.
  static Tensor gradient(const Tensor& dy, const Tensor& x, const Tensor& like) {
    if (like.stride(0) < like.stride(1)) return gradient(x, dy, like.t()).t();
    // Only CUDA has products with a wider result, and they have no derivative.
    const bool is_wider = like.scalar_type() == at::kFloat && x.element_size() == 2;
    if (is_wider && x.is_cuda() && !at::GradMode::is_enabled())
      return at::mm(dy.t(), x, at::kFloat);
    return at::mm(dy.t(), x);
  }
};

}  // namespace torchops::detail::ops
