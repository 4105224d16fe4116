"""GPU tools for the benchmark: CUDA graph capture, launch counts and peak memory."""

from __future__ import annotations

import ctypes

import torch

from torchops._bench.case import Call, Deferred


def graphed(contender: Call | Deferred) -> Deferred:
    """Returns a contender that replays `contender` from a CUDA graph."""

    def make() -> Call:
        call = contender.make() if isinstance(contender, Deferred) else contender
        graph = torch.cuda.CUDAGraph()
        result = _capture(call, graph)

        # The graph holds only addresses: `call` keeps their owners alive.
        def replay(owner: Call = call) -> object:
            graph.replay()
            return result

        return replay

    return Deferred(make)


def launches(call: Call) -> int:
    """Counts the kernels and copies that a call queues, as the nodes of a captured CUDA graph.

    A profiler could count them too, but it would slow down all later launches.
    """
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    _capture(call, graph)
    count = ctypes.c_size_t()
    handle = ctypes.c_void_p(graph.raw_cuda_graph())
    if status := ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(handle, None, ctypes.byref(count)):
        raise RuntimeError(f"cuGraphGetNodes failed with error {status}")
    return count.value


def extra_bytes(call: Call) -> int:
    """Returns the peak of allocated memory during a call, beyond its inputs and its result."""
    torch.cuda.reset_peak_memory_stats()
    result = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return extra


def peak_bytes(call: Call) -> int:
    """Returns the peak of allocated memory during a call, above what was allocated before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def _capture(call: Call, graph: torch.cuda.CUDAGraph) -> object:
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):
            call()
    with torch.cuda.graph(graph, stream=stream):
        return call()
