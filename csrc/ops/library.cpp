// Registers the operators' schemas and kernels with the dispatcher. The Autograd kernels are in
// autograd.cpp, and the rules for fake tensors and vmap are in torchops/_interop/.
#include "dispatch.h"

namespace torchops::detail::ops {
namespace {

template <auto Kernel>
void define(torch::Library& library) {
  // There is no tag that constrains strides, because with one Inductor would materialise the
  // operands even where it fuses the call.
  library.def(kSchema<Kernel>, {at::Tag::pt2_compliant_tag});
  library.impl(name_of<Kernel>().c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(*Kernel)));
  // The kernels resolve negative and conjugate views themselves, after their checks. torch's
  // fallbacks would copy them first, which would hide an overlap or read a freed storage.
  for (const auto key : {c10::DispatchKey::Negative, c10::DispatchKey::Conjugate}) {
    library.impl(name_of<Kernel>().c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

// The ADInplaceOrView kernel of an out= overload. It bumps the version counters of the last
// argument's tensors, so that autograd notices if it had saved one of them.
template <auto Kernel, class... Args>
void bump_versions(c10::DispatchKeySet keys, Args... args) {
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    op<Kernel>().redispatch(keys & c10::after_ADInplaceOrView_keyset, args...);
  }
  for (const Tensor& out : TensorList(std::get<sizeof...(Args) - 1>(std::tie(args...)))) {
    out.unsafeGetTensorImpl()->bump_version();
  }
}

template <auto Kernel, class... Args>
void define_writing(torch::Library& library, void (*)(Args...)) {
  define<Kernel>(library);
  const std::string name = name_of<Kernel>();
  constexpr auto bump = &bump_versions<Kernel, Args...>;
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::ADInplaceOrView, TORCH_FN(*bump)));
}

}  // namespace

TORCH_LIBRARY(torchops, library) {
  define<cast>(library);
  define<cast_many>(library);
  define<convert_halfs>(library);
  define<shuffle_channel>(library);
  define<cat_shuffle>(library);
  define<unshuffle_split>(library);
  define<transform>(library);
  define<transform_many>(library);
  define<quantize>(library);
  define<dequantize>(library);
  define_writing<cast_out>(library, cast_out);
  define_writing<cast_many_out>(library, cast_many_out);
  define_writing<convert_halfs_out>(library, convert_halfs_out);
  define_writing<transform_out>(library, transform_out);
  define_writing<transform_many_out>(library, transform_many_out);
  define_writing<dequantize_out>(library, dequantize_out);
}

}  // namespace torchops::detail::ops
