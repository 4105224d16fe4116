// The operators shuffle_channel, cat_shuffle and unshuffle_split. All three concatenate tensors
// along the channels, shuffle the channels, and split the result.
#include <ATen/ops/empty.h>

#include "../shuffle/shuffle.h"
#include "checks.h"
#include "device.h"
#include "dispatch.h"
#include "layout.h"

namespace torchops::detail::ops {
namespace {

void check_images(const Argument& argument, const Tensor& x) {
  check_tensor(argument, x);
  TORCH_CHECK_VALUE(x.dim() >= 2, argument,
                    " must have at least 2 dimensions, with channels on dimension 1, got shape ",
                    describe(x.sym_sizes()));
}

void check_divisor(const Argument& argument, const c10::SymInt& divisor,
                   const c10::SymInt& channels) {
  TORCH_CHECK_VALUE(divisor > 0 && (channels % divisor).sym_eq(0).expect_true(__FILE__, __LINE__),
                    argument, " must be a positive divisor of the ", channels, " channels, got ",
                    divisor);
}

// Checks that the tensors agree in shape, dtype and device, and returns their total channel count.
c10::SymInt check_parts(const char* op, const char* name, TensorList parts) {
  TORCH_CHECK_VALUE(!parts.empty(), (Argument{op, name}),
                    " must hold at least one tensor, got none");
  const Tensor& first = parts[0];
  check_images({op, name, 0}, first);
  for (size_t i = 1; i < parts.size(); ++i) {
    check_like({op, name, i64(i)}, parts[i], first.sym_sizes(), first.scalar_type(),
               first.device());
  }
  return first.sym_size(1) * int64_t(parts.size());
}

// Returns the stride, in elements, between the rows that the shuffle kernels see: images in NCHW,
// and pixels in channels_last. It is empty unless the rows are dense and evenly spaced.
std::optional<i64> row_stride(const Tensor& x, bool channels_last) {
  const int last = x.dim() - 1;
  i64 expected = 1;
  const auto follows = [&](int d) {
    const bool fits = x.size(d) == 1 || x.stride(d) == expected;
    expected *= x.size(d);
    return fits;
  };
  if (!channels_last) {
    for (int d = last; d >= 1; --d) {
      if (!follows(d)) return {};
    }
    return x.size(0) == 1 ? expected : x.stride(0);
  }
  if (!follows(1)) return {};
  std::optional<i64> stride;
  for (int d = last; d >= 0; --d) {
    if (d == 1 || x.size(d) == 1) continue;
    if (!stride) stride = expected = x.stride(d);
    if (!follows(d)) return {};
  }
  return stride.value_or(expected);
}

// Runs a dedicated shuffle kernel. Returns false if none supports these tensors.
bool run_tuned(const OnDevice& device, TensorList sources, i64 groups, TensorList targets) {
  const Tensor& first = sources[0];
  const bool channels_last = !targets[0].is_contiguous();
  const i64 size = first.element_size(), pixels = first.numel() / first.size(0) / first.size(1);
  Shuffle s;
  s.rows = first.size(0) * (channels_last ? pixels : 1),
  s.plane = size * (channels_last ? 1 : pixels);
  s.channels = first.size(1) * sources.size(), s.groups = groups;
  s.sources = sources.size(), s.targets = targets.size();
  if (std::max(s.sources, s.targets) > kMaxShuffleParts || s.channels >= 1ll << 31) return false;
  for (int p = 0; p < s.sources; ++p) {
    const auto stride = row_stride(sources[p], channels_last);
    if (!stride) return false;
    s.source[p] = static_cast<const char*>(sources[p].const_data_ptr());
    s.source_row_stride[p] = *stride * size;
  }
  for (int t = 0; t < s.targets; ++t)
    s.target[t] = static_cast<char*>(targets[t].mutable_data_ptr());
  if constexpr (kHasCuda) {
    if (device.is_cuda) return cuda::shuffle(s, device.stream);
  }
  cpu::shuffle(s);
  return true;
}

// Selects channel `first + i * inner_step + j * outer_step` of a tensor for each i and j.
struct Channels {
  const Tensor& tensor;
  i64 first, inner_step, outer_step;
};

// Copies `inner` by `outer` channels through the elementwise engine, which takes any strides.
void copy_channels(const OnDevice& device, Channels to, Channels from, i64 inner, i64 outer) {
  if (inner <= 0) return;
  const i64 size = to.tensor.element_size(), word = std::min<i64>(size, 8);
  IterSpace space;
  space.add(
      Role::output,
      reinterpret_cast<u64>(to.tensor.mutable_data_ptr()) + to.first * to.tensor.stride(1) * size,
      word);
  space.add(Role::input,
            reinterpret_cast<u64>(from.tensor.const_data_ptr()) +
                from.first * from.tensor.stride(1) * size,
            word);
  while (space.count < kCastOperands) space.add(Role::immediate, 0, 0);
  const auto add_dim = [&](i64 extent, i64 to_bytes, i64 from_bytes) {
    if (extent == 1) return;
    const int d = space.add_dim(extent);
    space.operand[kCastOut].stride[d] = to_bytes, space.operand[kCastIn].stride[d] = from_bytes;
  };
  add_dim(size / word, word, word);
  for (int d = 0; d < to.tensor.dim(); ++d) {
    const i64 to_bytes = to.tensor.stride(d) * size, from_bytes = from.tensor.stride(d) * size;
    if (d != 1) {
      add_dim(to.tensor.size(d), to_bytes, from_bytes);
    } else {
      add_dim(inner, to.inner_step * to_bytes, from.inner_step * from_bytes);
      add_dim(outer, to.outer_step * to_bytes, from.outer_step * from_bytes);
    }
  }
  space.simplify();
  with_size(word, [&](auto tag) { device.cast({tag.dtype, tag.dtype}, space); });
}

// Interleaves the parts into the chunks, or the reverse, with one copy for each part and chunk.
// Channel j of part i is channel j * parts + i of the concatenated chunks.
void copy_between(const OnDevice& device, TensorList parts, TensorList chunks, bool to_chunks) {
  const i64 count = parts.size(), per_chunk = chunks[0].size(1);
  for (i64 i = 0; i < count; ++i) {
    for (i64 c = 0; c < i64(chunks.size()); ++c) {
      const i64 begin = ceil_div(c * per_chunk - i, count),
                end = ceil_div((c + 1) * per_chunk - i, count);
      const Channels part{parts[i], begin, 1, 0},
          chunk{chunks[c], begin * count + i - c * per_chunk, count, 0};
      copy_channels(device, to_chunks ? chunk : part, to_chunks ? part : chunk, end - begin, 1);
    }
  }
}

// Extends suggest_memory_format to recognise an empty channels_last tensor by its strides.
at::MemoryFormat memory_format_of(const Tensor& x) {
  const bool empty_and_last = (x.dim() == 4 || x.dim() == 5) && known_equal(x.sym_numel(), 0) &&
                              known_equal(x.sym_stride(1), 1) && !known_equal(x.sym_stride(-1), 1);
  if (!empty_and_last) return x.suggest_memory_format();
  return x.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
}

// Concatenates the sources, shuffles them in `groups`, and splits the result into `count` tensors.
// With several sources or targets, either each source must be one group (cat_shuffle), or each
// target must be one group of the inverse shuffle (unshuffle_split).
Tensors regroup(TensorList sources, const c10::SymInt& groups, i64 count) {
  const Tensor& first = sources[0];
  at::MemoryFormat layout = memory_format_of(first);
  for (const Tensor& x : sources.slice(1)) {
    if (memory_format_of(x) != layout) layout = at::MemoryFormat::Contiguous;
  }
  at::SymDimVector shape(first.sym_sizes());
  if (i64(sources.size()) != count) shape[1] = shape[1] * int64_t(sources.size()) / int64_t(count);
  Tensors targets;
  for (i64 t = 0; t < count; ++t)
    targets.push_back(at::empty_symint(shape, first.options(), layout));
  if (!has_data(first) || first.numel() == 0) return targets;

  const OnDevice device(first.device());
  Tensors held;
  sources = resolve_lazy_views(sources, held);
  const i64 g = groups.expect_int();
  if (run_tuned(device, sources, g, targets)) return targets;
  if (sources.size() == 1 && count == 1) {
    const i64 n = first.size(1) / g;
    copy_channels(device, {targets[0], 0, 1, g}, {sources[0], 0, n, 1}, g, n);
  } else if (g == i64(sources.size())) {
    copy_between(device, sources, targets, true);
  } else {
    copy_between(device, targets, sources, false);
  }
  return targets;
}

}  // namespace

void check_groups(const char* op, const Tensor& x, const c10::SymInt& groups) {
  check_images({op, "x"}, x);
  check_divisor({op, "groups"}, groups, x.sym_size(1));
}

Tensor shuffle_channel(const Tensor& x, c10::SymInt groups) {
  check_groups("shuffle_channel", x, groups);
  return std::move(regroup(x, groups, 1)[0]);
}

TensorList promoted(TensorList tensors, Tensors& held) {
  const auto differs = [&](const Tensor& x) { return x.dtype() != tensors[0].dtype(); };
  if (std::none_of(tensors.begin(), tensors.end(), differs)) return tensors;
  ScalarType dtype = tensors[0].scalar_type();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Argument argument{"cat_shuffle", "tensors", i64(i)};
    TORCH_CHECK_TYPE(tensors[i].defined(), argument, " must be a tensor, got None");
    try {
      dtype = c10::promoteTypes(dtype, tensors[i].scalar_type());
    } catch (const c10::Error&) {
      TORCH_CHECK_TYPE(false, argument, " must have a dtype that torch can promote with ",
                       describe(dtype), ", got ", describe(tensors[i].scalar_type()));
    }
  }
  for (const Tensor& x : tensors) {
    if (x.scalar_type() == dtype) held.push_back(x);
    else if (!find_dtype(dtype)) held.push_back(x.to(dtype));
    else held.push_back(op<cast>().call(x, dtype, "default", "nearest", {}, {}, {}));
  }
  return held;
}

Tensors cat_shuffle(TensorList given, std::optional<int64_t> chunks) {
  Tensors held;
  const TensorList tensors = promoted(given, held);
  const c10::SymInt channels = check_parts("cat_shuffle", "tensors", tensors);
  if (chunks) check_divisor({"cat_shuffle", "chunks"}, *chunks, channels);
  return regroup(tensors, int64_t(tensors.size()), chunks.value_or(1));
}

Tensors unshuffle_split(TensorList chunks, int64_t parts) {
  const c10::SymInt channels = check_parts("_unshuffle_split", "chunks", chunks);
  check_divisor({"_unshuffle_split", "parts"}, parts, channels);
  return regroup(chunks, channels / parts, parts);
}

}  // namespace torchops::detail::ops
