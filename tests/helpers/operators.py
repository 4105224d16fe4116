"""Records calls of torch.ops.torchops, and compiles functions that make them."""

import pytest
import torch
import torch._inductor.config
from torch.utils._python_dispatch import TorchDispatchMode


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Inductor's pool of workers is slow to start, and can hang when it shuts down.
    with torch._inductor.config.patch(compile_threads=1):
        yield


def compiled(fn, backend="aot_eager"):
    return torch.compile(fn, backend=backend, fullgraph=True, dynamic=True)


class OperatorCalls(TorchDispatchMode):
    """Collects the calls that reach torch.ops.torchops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "torchops":
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))
