#include "program.h"

#include <list>

namespace torchops::detail::ops {
namespace {

constexpr size_t kMaxPrograms = 512;

// The programs used last. Never destroyed: its kernels must not be released after Python is gone.
struct Cache {
  std::mutex mutex;
  std::list<std::shared_ptr<Program>> recent;
  std::unordered_map<std::string_view, decltype(recent)::iterator> by_text;
};

// Looks `key` up, or calls `make` without the lock. Of two threads that race, the first wins.
template <class Map, class Make>
typename Map::mapped_type memoised(std::mutex& mutex, Map& map, const std::string& key, Make make) {
  {
    const std::lock_guard lock(mutex);
    if (const auto found = map.find(key); found != map.end()) return found->second;
  }
  const auto made = make();
  const std::lock_guard lock(mutex);
  return map.emplace(key, made).first->second;
}

}  // namespace

std::shared_ptr<Program> Program::find(std::string_view text) {
  static Cache& cache = *new Cache;
  {
    const std::lock_guard lock(cache.mutex);
    if (const auto found = cache.by_text.find(text); found != cache.by_text.end()) {
      cache.recent.splice(cache.recent.begin(), cache.recent, found->second);
      return *found->second;
    }
  }
  const auto program = std::make_shared<Program>();
  program->text = text;
  python::describe(*program);
  std::shared_ptr<Program> evicted;  // released after the lock, because that takes the GIL
  const std::lock_guard lock(cache.mutex);
  if (cache.by_text.count(text)) return program;
  cache.recent.push_front(program);
  cache.by_text.emplace(program->text, cache.recent.begin());
  if (cache.recent.size() > kMaxPrograms) {
    evicted = std::move(cache.recent.back());
    cache.by_text.erase(evicted->text);
    cache.recent.pop_back();
  }
  return program;
}

std::shared_ptr<CompiledKernel> Program::kernel(const Variant& variant) {
  std::string key{char(variant.device), variant.walk, char(variant.rank), char(variant.lanes),
                  char(variant.ragged)};
  return memoised(mutex_, kernels_, key += variant.operands, [&] {
    const auto made = std::make_shared<CompiledKernel>();
    python::compile(*this, variant, *made);
    return made;
  });
}

std::string Program::derivative(const std::string& request) {
  return memoised(mutex_, derivatives_, request,
                  [&] { return python::differentiate(*this, request); });
}

}  // namespace torchops::detail::ops
