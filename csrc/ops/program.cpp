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

Launch& Program::launch(const LaunchKey& key) {
  return launches_.get(key, [&](Launch& made) { python::schedule(*this, key, made); });
}

Plan& Program::plan(Extents& extents) {
  const size_t facts = extents.size();
  const auto make = [&](Plan& made) {
    extents.resize(facts);
    python::schedule(*this, extents, made);
  };
  Plan& found = plans_.get(facts, make, [&](const Plan& x) { return x.evaluate(extents); });
  if (extents.size() == facts) TORCH_INTERNAL_ASSERT(found.evaluate(extents));
  return found;
}

bool Plan::evaluate(Extents& extents) const {
  extents.resize(facts + steps.size());
  const i64* const x = extents.data();
  i64* result = extents.data() + facts;
  for (const auto& [op, a, b] : steps) {
    bool holds = true;
    // clang-format off
    switch (op) {
      case Step::Op::constant: *result = a; break;
      case Step::Op::add:      *result = u64(x[a]) + x[b]; break;
      case Step::Op::sub:      *result = u64(x[a]) - x[b]; break;
      case Step::Op::mul:      *result = u64(x[a]) * x[b]; break;
      case Step::Op::floordiv: if ((holds = x[a] >= 0 && x[b] > 0)) *result = x[a] / x[b]; break;
      case Step::Op::mod:      if ((holds = x[a] >= 0 && x[b] > 0)) *result = x[a] % x[b]; break;
      case Step::Op::eq:       holds = x[a] == x[b]; break;
      case Step::Op::ne:       holds = x[a] != x[b]; break;
      case Step::Op::lt:       holds = x[a] < x[b]; break;
      case Step::Op::ge:       holds = x[a] >= x[b]; break;
    }
    // clang-format on
    if (!holds) return extents.resize(facts), false;
    ++result;
  }
  return true;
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
