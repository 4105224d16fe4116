// Registers the operators. Fake tensors and vmap are added in torchops/_interop/.
#include "dispatch.h"

namespace torchops::detail::ops {
namespace {

template <auto Kernel>
void define(torch::Library& library) {
  // With a tag for their strides, Inductor would store the operands even where it fuses the call.
  library.def(kSchema<Kernel>, {at::Tag::pt2_compliant_tag});
  library.impl(name_of<Kernel>().c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(*Kernel)));
  // The kernels resolve lazy views after their checks. torch would do it before, and so hide an
  // overlap, or read a storage that was freed.
  for (const auto key : {c10::DispatchKey::Negative, c10::DispatchKey::Conjugate}) {
    library.impl(name_of<Kernel>().c_str(),
                 torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

// Marks the last argument as changed, which is how autograd notices stale saved tensors.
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
