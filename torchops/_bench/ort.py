"""Session beside ONNX Runtime's own two ways to run on tensors. Always on the CPU provider."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchops._bench.case import OURS, Call, Case, Config, Work, at_most, speedup
from torchops._ort.runtime import onnxruntime
from torchops.ort import Session, to_onnx_dtype

RUN = "InferenceSession.run"
BINDING = "IOBinding"

_MIB = 2**20
_LAYERS, _HEADS, _PAST, _WIDTH = 32, 4, 15, 16

Feeds = dict[str, Tensor]


def cases(config: Config) -> Iterator[Case]:
    small = [speedup("ONNX Runtime, small calls", 1 / 1.5, RUN)]
    flat = at_most("ONNX Runtime, bytes gained in 100,000 calls", _MIB, "growth_bytes")
    yield Case("tiny graph", partial(_tiny, config), [*small, flat])
    yield Case(f"decoder step, {2 * _LAYERS} KV tensors", _decoder, small)
    yield Case(
        "64 MiB in and out",
        partial(_large, config),
        [
            speedup("ONNX Runtime, 64 MiB", 1, RUN, BINDING),
            at_most("ONNX Runtime, bytes of input copied", 0, "copied_bytes"),
        ],
    )


def _tiny(config: Config) -> Work:
    feeds = {"x": torch.randn(2, 4, device="cpu")}
    calls = 1000 if config.quick else 100_000
    return _work(_relu(), feeds, growth_bytes=partial(_growth, calls))


def _large(config: Config) -> Work:
    feeds = {"x": torch.randn((_MIB if config.quick else 64 * _MIB) // 16, 4, device="cpu")}
    return _work(_relu(), feeds, copied_bytes=_copied)


def _relu() -> bytes:
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    return _model([node], {"x": ["rows", 4]}, {"y": ["rows", 4]})


def _decoder() -> Work:
    """Appends a token to each cache and computes nothing, which leaves the overhead in view."""
    nodes, inputs, outputs = [], {"token": _cache_shape(1)}, {}
    feeds = {"token": torch.randn(_cache_shape(1), device="cpu")}
    for index in range(2 * _LAYERS):
        past, present = f"past.{index}", f"present.{index}"
        nodes.append(onnx.helper.make_node("Concat", [past, "token"], [present], axis=2))
        inputs[past], outputs[present] = _cache_shape("past"), _cache_shape("total")
        feeds[past] = torch.randn(_cache_shape(_PAST), device="cpu")
    return _work(_model(nodes, inputs, outputs), feeds)


def _cache_shape(length: int | str) -> list[Any]:
    return [1, _HEADS, length, _WIDTH]


def _model(nodes: list[Any], *sides: dict[str, list[Any]]) -> bytes:
    helper, code = onnx.helper, to_onnx_dtype(torch.float32)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, code, shape) for name, shape in side.items()]
        for side in sides
    )
    graph = helper.make_graph(nodes, "benchmark", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return bytes(model.SerializeToString())


def _work(model: bytes, feeds: Feeds, **facts: Callable[[Call], float]) -> Work:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # idle pools spin, and would slow the next contender
    session = Session(model, options=options)
    # The peers use the same session, and so the same pages of the same arena.
    plain, names = session._session, list(session.outputs)

    def ours() -> Feeds:
        return session.run(feeds)

    def run() -> Feeds:
        arrays = plain.run(names, {name: x.numpy() for name, x in feeds.items()})
        return dict(zip(names, map(torch.from_numpy, arrays), strict=True))

    shapes = {name: y.shape for name, y in run().items()}
    code = to_onnx_dtype(torch.float32)

    def bind() -> Feeds:
        binding = plain.io_binding()
        for name, x in feeds.items():
            binding.bind_input(name, "cpu", 0, code, x.shape, x.data_ptr())
        results = {name: torch.empty(shape, device="cpu") for name, shape in shapes.items()}
        for name, y in results.items():
            binding.bind_output(name, "cpu", 0, code, y.shape, y.data_ptr())
        plain.run_with_iobinding(binding)
        return results

    return Work(
        {OURS: ours, RUN: run, BINDING: bind},
        lambda: torch.testing.assert_close([ours(), bind()], [run()] * 2, rtol=0, atol=0),
        clock="wall",
        lean=False,
        facts={name: partial(find, ours) for name, find in facts.items()},
    )


def _growth(calls: int, call: Call) -> float:
    """The resident bytes that the process gains in `calls` calls, once it is warm."""

    def resident_after(count: int) -> int:
        for _ in range(count):
            call()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_after(1000)
    return max(0, resident_after(calls) - before)


def _copied(call: Call) -> float:
    """The bytes that torch's operators write in a call, which is how an input would be copied."""
    with _Writes() as writes:
        call()
    return float(writes.total)


class _Writes(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not func.is_view:
            self.total += result.nbytes
        return result
