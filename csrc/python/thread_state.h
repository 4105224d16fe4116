// A Python context manager that swaps all of torch's thread-local state: modes, functorch
// transforms, autocast and hooks. Tracing uses it to run apart from the caller's state.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <torch/csrc/utils/pybind.h>

#include <thread>

namespace torchops::detail::ops {

class ThreadState {
 public:
  // Returns the state that a new thread starts with.
  static ThreadState pristine() {
    static const at::ThreadLocalState& state = *[] {
      at::ThreadLocalState* made = nullptr;
      std::thread([&] { made = new at::ThreadLocalState; }).join();
      return made;
    }();
    return ThreadState(state);
  }
  static ThreadState current() { return ThreadState(at::ThreadLocalState()); }

  void enter() { guard_ = std::make_unique<at::ThreadLocalStateGuard>(state_); }
  void exit(const py::args&) { guard_.reset(); }

 private:
  explicit ThreadState(const at::ThreadLocalState& state) : state_(state) {}

  at::ThreadLocalState state_;
  std::unique_ptr<at::ThreadLocalStateGuard> guard_;
};

inline void bind_thread_state(py::module_& module) {
  py::class_<ThreadState>(module, "ThreadState")
      .def_static("pristine", &ThreadState::pristine)
      .def_static("current", &ThreadState::current)
      .def("__enter__", &ThreadState::enter)
      .def("__exit__", &ThreadState::exit);
}

}  // namespace torchops::detail::ops
