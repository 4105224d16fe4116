"""Session: an ONNX model that takes and gives tensors."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._ort import destinations, memory, ports, values
from torchops._ort import providers as provider_list
from torchops._ort.feeds import prepare
from torchops._ort.ports import PREFIX, Port, TensorType
from torchops._ort.results import Collector
from torchops._ort.runtime import capi, onnxruntime, ort_device

_OUT_MISMATCH = re.compile(
    "shape verification failed|pre-?allocated|dimensions for output|for output:", re.I
)


class Session:
    """Runs an ONNX model on tensors. One session serves many threads.

    Args:
        path_or_bytes: the model. External data is found beside its file.
        device: where the inputs are read and the results are put: "cpu", "cuda" or "cuda:N".
        strict: refuses an input that would have to be copied.
        providers: as for ``onnxruntime.InferenceSession``, but one that cannot run is an error.
        options: an ``onnxruntime.SessionOptions``.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        device: str | torch.device = "cpu",
        *,
        strict: bool = False,
        providers: Sequence[provider_list.Provider] | None = None,
        options: onnxruntime.SessionOptions | None = None,
    ) -> None:
        model = _model(path_or_bytes)
        arguments.check("ort.Session", "strict", strict, bool, "a bool")
        if options is not None:
            wanted = "an onnxruntime.SessionOptions"
            arguments.check("ort.Session", "options", options, onnxruntime.SessionOptions, wanted)
        self._strict = strict
        self._device = provider_list.parse_device(device)
        self._stream: torch.cuda.Stream | None = None
        chosen = provider_list.choose(self._device, providers)
        if self._device.type == "cuda":
            self._device = provider_list.with_index(self._device)
            # The provider's stream is fixed now, and cannot be the default stream.
            self._stream = torch.cuda.Stream(self._device)
            provider_list.place(chosen, self._device.index, self._stream.cuda_stream)
            with torch.cuda.device(self._device):
                self._session = provider_list.open_session(model, options, chosen)
        else:
            self._session = provider_list.open_session(model, options, chosen)
        self._inputs, self._outputs = ports.read(self._session, model)
        self._required = {name for name, port in self._inputs.items() if not port.optional}
        self._all_outputs = list(self._outputs.values())
        self._ort_device = ort_device(self._device)
        self._collector = Collector(self._inputs, self._outputs, self._device)

    @property
    def inputs(self) -> dict[str, TensorType]:
        """``(dtype, shape)`` for each input, in model order; those with a default come last."""
        return ports.types(self._inputs)

    @property
    def outputs(self) -> dict[str, TensorType]:
        """``(dtype, shape)`` for each output, in model order."""
        return ports.types(self._outputs)

    def __call__(self, /, **feeds: Tensor | None) -> dict[str, Tensor]:
        """``run(feeds)``."""
        return self.run(feeds)

    def run(
        self,
        feeds: Mapping[str, Tensor | None],
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Runs the model. The results have no gradient, and no later call changes them.

        Args:
            feeds: a tensor for each input. An optional input may be left out, or be None.
            outputs: the names of the results to give; all of them by default.
            out: contiguous tensors to write some of the results into. One may be the very tensor
                fed as an input, if the model allows that.
        """
        if type(feeds) is not dict:
            arguments.check("ort.Session", "feeds", feeds, Mapping, "a dict of tensors")
        wanted = self._all_outputs if outputs is None else self._chosen(outputs)
        if out is not None:
            wanted = self._with_destinations(wanted, out)
        if self._stream is None:
            return self._run(feeds, wanted, out)
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"{PREFIX}: a call cannot be captured in a CUDA graph")
            return self._run(feeds, wanted, out)

    def _run(
        self,
        feeds: Mapping[str, Tensor | None],
        wanted: list[Port],
        out: Mapping[str, Tensor] | None,
    ) -> dict[str, Tensor]:
        # `ready` keeps every bound address valid until the run is over.
        ready = self._ready(feeds)
        if out:
            destinations.check_overlap(feeds, out)
        stream, device, session = self._stream, self._ort_device, self._session._sess
        if stream is not None:
            # An event would not do: binding copies the inputs of CPU nodes at once, on no stream.
            torch.cuda.current_stream().synchronize()

        # A binding that is used again overwrites its earlier results, and is not safe in threads.
        binding = capi.SessionIOBinding(session)
        bind_input, bind_output = binding.bind_input, binding.bind_output
        for port, _, shape, address in ready:
            bind_input(port.name, device, port.code, shape, address)
        for port in wanted:
            if out and port.name in out:
                self._bind_destination(binding, port, out[port.name])
            else:
                bind_output(port.name, device)
        try:
            session.run_with_iobinding(binding, None)
        except RuntimeError as error:
            self._explain(error, ready, out or {})
            raise
        finally:
            if stream is not None:
                stream.synchronize()
            if out:
                torch.autograd.graph.increment_version(list(out.values()))

        results = self._collector.collect(binding, wanted, out)
        if stream is not None:
            # The results were copied from memory that another thread's run may take next.
            torch.cuda.current_stream().synchronize()
        return results

    def _ready(self, feeds: Mapping[str, Any]) -> list[tuple[Port, Tensor, torch.Size, int]]:
        """Each input as ONNX Runtime can read it, with its shape and address."""
        inputs, on_cpu, ready = self._inputs, self._stream is None, []
        if not feeds.keys() >= self._required:
            self._refuse_names(feeds)
        for name, x in feeds.items():
            port = inputs.get(name)
            if port is None:
                self._refuse_names(feeds)
            try:
                if (
                    type(x) is Tensor
                    and x.dtype is port.dtype
                    and (x.is_cpu if on_cpu else x.device == self._device)
                    and x.is_contiguous()
                    and not x.is_neg()
                    and port.fits(shape := x.shape)
                    and (address := x.data_ptr())
                    # Its storage may have been freed or shrunk.
                    and x.storage_offset() * x.itemsize + x.nbytes <= x.untyped_storage().nbytes()
                ):
                    ready.append((port, x, shape, address))
                    continue
            except RuntimeError:
                pass  # a tensor without strides or storage, which `prepare` refuses by name
            if x is None:
                if port.optional:
                    continue
                self._refuse_names(feeds)
            x = prepare(port, x, self._device, self._strict)
            ready.append((port, x, x.shape, x.data_ptr() or memory.EMPTY_ADDRESS))
        return ready

    def _refuse_names(self, feeds: Mapping[str, Any]) -> NoReturn:
        if unknown := [name for name in feeds if name not in self._inputs]:
            raise ValueError(
                f"{PREFIX}: unknown input {', '.join(map(repr, unknown))}; "
                f"the model's inputs are {ports.listing(self._inputs.values())}"
            )
        missing = (p for p in self._inputs.values() if not p.optional and feeds.get(p.name) is None)
        raise ValueError(f"{PREFIX}: missing input {ports.listing(missing)}")

    def _output(self, argument: str, name: object) -> Port:
        if not isinstance(name, str) or name not in self._outputs:
            raise ValueError(
                f"{PREFIX}: {argument} names the unknown output {name!r}; "
                f"the model's outputs are {ports.listing(self._all_outputs)}"
            )
        return self._outputs[name]

    def _chosen(self, outputs: Sequence[str]) -> list[Port]:
        arguments.check("ort.Session", "outputs", outputs, (list, tuple), "a list of names")
        if not outputs:
            raise ValueError(f"{PREFIX}: outputs must name an output or be None, got {outputs!r}")
        return list(dict.fromkeys(self._output("outputs", name) for name in outputs))

    def _with_destinations(self, wanted: list[Port], out: Mapping[str, Tensor]) -> list[Port]:
        arguments.check("ort.Session", "out", out, Mapping, "a dict of tensors")
        written = [self._output("out", name) for name in out]
        for port in written:
            destinations.check(port, out[port.name], self._device)
        return list(dict.fromkeys([*wanted, *written]))

    def _bind_destination(self, binding: Any, port: Port, x: Tensor) -> None:
        if port.optional:  # these cannot be bound by address
            binding.bind_ortvalue_output(port.name, values.by_address(x))
        else:
            address = x.data_ptr() or memory.EMPTY_ADDRESS
            binding.bind_output(port.name, self._ort_device, port.code, x.shape, address)

    def _explain(
        self,
        error: RuntimeError,
        ready: list[tuple[Port, Tensor, torch.Size, int]],
        out: Mapping[str, Tensor],
    ) -> None:
        """Raises a ValueError if the shapes that were given account for a failed run."""
        given = [(f"input {port.name!r}", port, x) for port, x, _, _ in ready]
        given += [(f"out[{name!r}]", self._outputs[name], x) for name, x in out.items()]
        problem = ports.size_conflict(given)
        if problem is None and out and _OUT_MISMATCH.search(str(error)):
            shapes = ", ".join(
                f"out[{name!r}] has shape {list(x.shape)}" for name, x in out.items()
            )
            problem = f"out must have the shapes of the results; {shapes}"
        if problem is not None:
            raise ValueError(f"{PREFIX}: {problem}. ONNX Runtime says: {error}") from None


def _model(source: object) -> str | bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        if not source:
            raise ValueError(f"{PREFIX}: path_or_bytes must be a model, got no bytes")
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise TypeError(f"{PREFIX}: path_or_bytes must be a path or bytes, got {kind}")
    path = os.fsdecode(source)
    if not os.path.isfile(path):
        raise FileNotFoundError(errno.ENOENT, f"{PREFIX}: path_or_bytes is not a file", path)
    return path
