// The cache of programs, and the look-ups that call into Python on a miss.
#include "program.h"

#include <list>
#include <unordered_map>

namespace torchops::detail::ops {
namespace {

constexpr size_t kMaxPrograms = 512;

// An LRU cache of programs. It is leaked, because its kernels must not be released after the
// interpreter has shut down.
struct Cache {
  std::mutex mutex;
  std::list<std::shared_ptr<Program>> recent;
  std::unordered_map<std::string_view, decltype(recent)::iterator> by_text;
};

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
  // `evicted` is declared first so that it dies after the lock: destroying a program takes the GIL.
  std::shared_ptr<Program> evicted;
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

Launch& Program::launch(const LaunchKey& key, Lengths lengths) {
  const auto holds = [&](const Launch::LengthGuard& guard) {
    const i64 whole = guard.extent.at(lengths),
              value = guard.modulus ? whole % guard.modulus : whole;
    return (guard.tests_equal ? value == 0 : value < 0) == guard.outcome;
  };
  return launches_.get(
      key, [&](Launch& made) { python::schedule(*this, key, lengths, made); },
      [&](const Launch& x) { return std::all_of(x.guards.begin(), x.guards.end(), holds); });
}

CompiledKernel& Launch::kernel(const KernelKey& target) {
  return kernels.get(target, [&](auto& made) { python::compile(*this, target, made); });
}

const std::string& Program::derivative(const DerivativeRequest& request) {
  return derivatives_.get(request,
                          [&](auto& made) { made = python::differentiate(*this, request); });
}

const IndexSet& Program::read_by_backward(const IndexSet& tracked) {
  return read_by_backward_.get(
      tracked, [&](auto& made) { made = python::read_by_backward(*this, tracked); });
}

}  // namespace torchops::detail::ops
