// Caches schemes by their options, so that a repeated call of quantize or dequantize needs no
// Python.
#include "scheme.h"

#include <mutex>
#include <unordered_map>

namespace torchops::detail::ops {
namespace {

constexpr size_t kMaxSchemes = 1024;

std::string key_of(const SchemeRequest& r) {
  std::string key{char(r.has_tensor_scale), char(r.block.has_value()),
                  char(r.scale_rounding.has_value())};
  key.reserve(128);
  key.append(1, char(r.dtypes.size()));
  for (const ScalarType dtype : r.dtypes) key.append(1, char(dtype));
  const at::IntArrayRef block = r.block.value_or(at::IntArrayRef());
  const Text sizes(reinterpret_cast<const char*>(block.data()), block.size() * sizeof(int64_t));
  for (const Text text :
       {r.format, r.scale_rounding.value_or(""), r.scale_layout, r.rounding, sizes})
    key.append(std::to_string(text.size())).append(":").append(text);
  return key;
}

}  // namespace

std::shared_ptr<const Scheme> Scheme::find(const SchemeRequest& request) {
  static std::mutex mutex;
  static std::unordered_map<std::string, std::shared_ptr<const Scheme>> known;
  const std::string key = key_of(request);
  {
    const std::lock_guard lock(mutex);
    if (const auto found = known.find(key); found != known.end()) return found->second;
  }
  const auto made = std::make_shared<Scheme>();
  python::describe(request, *made);
  const std::lock_guard lock(mutex);
  if (known.size() == kMaxSchemes) known.clear();
  return known[key] = made;
}

}  // namespace torchops::detail::ops
