"""Session, which runs an ONNX model on torch tensors through ONNX Runtime's IOBinding."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchops import _arguments as arguments
from torchops._ort import destinations, memory, non_tensors, ports, values
from torchops._ort import providers as provider_list
from torchops._ort.destinations import Ready
from torchops._ort.gpu import CudaContext
from torchops._ort.inputs import Inputs
from torchops._ort.ports import PREFIX, Port, TensorType
from torchops._ort.results import Collector
from torchops._ort.runtime import capi, onnxruntime, ort_device

if TYPE_CHECKING:
    from onnx import ModelProto

_OUT_MISMATCH = re.compile(
    "shape verification failed|pre-?allocated|dimensions for output|for output:", re.I
)


class Session:
    """Runs an ONNX model on tensors. One session serves many threads.

    Args:
        path_or_bytes: the model, or an ``onnx.ModelProto``. External data is found beside its file.
        device: where the inputs are read and the results are put: "cpu", "cuda" or "cuda:N".
        strict: refuses an input that would have to be copied.
        providers: as for ``onnxruntime.InferenceSession``, but one that cannot run is an error.
        options: an ``onnxruntime.SessionOptions``.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | ModelProto,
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
        self._gpu: CudaContext | None = None
        chosen = provider_list.choose(self._device, providers)
        provider_list.follow_torchs_precision(chosen)
        if self._device.type == "cuda":
            self._device = provider_list.with_index(self._device)
            self._gpu = CudaContext(self._device)
            provider_list.set_device(chosen, self._device.index, self._gpu.stream.cuda_stream)
            with torch.cuda.device(self._device):
                self._session = provider_list.open_session(model, options, chosen)
        else:
            self._session = provider_list.open_session(model, options, chosen)
        self._inputs, self._outputs = ports.read(self._session, model)
        self._all_outputs = list(self._outputs.values())
        self._ort_device = ort_device(self._device)
        self._collector = Collector(self._inputs, self._outputs, self._gpu)
        self._alignment = provider_list.alignment(self._device, chosen)
        self._feeder = Inputs(self._inputs, self._device, strict, self._alignment)
        all_ports = (*self._inputs.values(), *self._all_outputs)
        self._has_non_tensors = not all(port.is_tensor for port in all_ports)

    @property
    def inputs(self) -> dict[str, TensorType]:
        """Maps each input to ``(dtype, shape)``, in model order; those with a default come last."""
        return ports.types(self._inputs)

    @property
    def outputs(self) -> dict[str, TensorType]:
        """Maps each output to ``(dtype, shape)``, in model order."""
        return ports.types(self._outputs)

    def get_modelmeta(self) -> onnxruntime.ModelMetadata:
        """Returns the model's producer, description, version and ``custom_metadata_map``."""
        return self._session.get_modelmeta()

    def end_profiling(self) -> str:
        """Ends the profile that ``options.enable_profiling`` began, and returns its path."""
        return self._session.end_profiling()  # type: ignore[no-any-return]

    def __call__(self, /, *inputs: Any, **feeds: Any) -> dict[str, Any]:
        """Calls ``run`` with positional inputs in model order, and keyword inputs by name."""
        return self.run(self._feeder.named(inputs, feeds) if inputs else feeds)

    def run(
        self,
        feeds: Mapping[str, Any] | Sequence[Any],
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Tensor] | None = None,
        *,
        run_options: onnxruntime.RunOptions | None = None,
    ) -> dict[str, Any]:
        """Runs the model. The results have no gradient, and no later call changes them.

        Args:
            feeds: the inputs by name, or as a list in model order. A tensor may be a NumPy array,
                and a sequence of them is a list. An optional input may be left out, or be None.
            outputs: the names of the results to give; all of them by default.
            out: contiguous tensors to write some of the results into. One may be the very tensor
                fed as an input, if the model allows that.
            run_options: an ``onnxruntime.RunOptions``.
        """
        if type(feeds) is not dict:
            if isinstance(feeds, list | tuple):
                feeds = self._feeder.named(feeds, {})
            kind = "a dict or a list of tensors, and comes before outputs"
            arguments.check("ort.Session", "feeds", feeds, Mapping, kind)
        if run_options is not None:
            kind = "an onnxruntime.RunOptions"
            arguments.check("ort.Session", "run_options", run_options, onnxruntime.RunOptions, kind)
        wanted = self._all_outputs if outputs is None else self._chosen(outputs)
        if out is not None:
            wanted = self._with_destinations(wanted, out)
        # ONNX Runtime makes its device current, and leaves it so.
        if self._gpu is None or torch.cuda.current_device() == self._gpu.index:
            return self._run(feeds, wanted, out, run_options)  # type: ignore[arg-type]
        with torch.cuda.device(self._device):
            return self._run(feeds, wanted, out, run_options)  # type: ignore[arg-type]

    def _run(
        self,
        feeds: Mapping[str, Any],
        wanted: list[Port],
        out: Mapping[str, Tensor] | None,
        options: onnxruntime.RunOptions | None,
    ) -> dict[str, Any]:
        # `ready` keeps every bound address valid until the run is over.
        ready, rest = self._feeder.ready(feeds)
        gpu, bound = self._gpu, out
        if out:
            arrays = {
                port.name: x for port, x, *_ in ready if not isinstance(feeds[port.name], Tensor)
            }
            destinations.check_overlap({**feeds, **arrays}, out)
            if gpu:
                bound = destinations.aligned(out, feeds, ready, self._alignment)
        if gpu:
            gpu.wait_for_torch()
            gpu.release()
        if rest or (self._has_non_tensors and not all(port.is_tensor for port in wanted)):
            for port in wanted:
                non_tensors.check_numpy_dtype("output", port)
            rest |= {port.name: onnxruntime.OrtValue(values.by_address(x)) for port, x, *_ in ready}
            fetched = self._session._sess.run([port.name for port in wanted], rest, options)
            return non_tensors.collect(wanted, fetched, out or {}, self._device)

        # Each run has its own binding: a reused one overwrites earlier results, and is not
        # thread-safe.
        device, session = self._ort_device, self._session._sess
        binding = capi.SessionIOBinding(session)
        bind_input, bind_output = binding.bind_input, binding.bind_output
        for port, _, shape, address in ready:
            bind_input(port.name, device, port.code, shape, address)
        for port in wanted:
            if bound and port.name in bound:
                self._bind_destination(binding, port, bound[port.name])
            else:
                bind_output(port.name, device)
        has_waited = False
        try:
            session.run_with_iobinding(binding, options)
            has_waited = options is None  # RunOptions can turn the run's final sync off.
        except RuntimeError as error:
            self._explain(error, ready, out or {})
            raise
        finally:
            if gpu and not has_waited:
                gpu.stream.synchronize()
            if out:
                torch.autograd.graph.increment_version(list(out.values()))

        results = self._collector.collect(binding, wanted, bound)
        for name, x in out.items() if out and gpu else ():
            if results.get(name, x) is not x:
                x.detach().copy_(results[name])
                results[name] = x
        return results

    def _output(self, argument: str, name: object) -> Port:
        if not isinstance(name, str) or name not in self._outputs:
            raise ValueError(
                f"{PREFIX}: {argument} names the unknown output {name!r}; "
                f"the model's outputs are {ports.listing(self._all_outputs)}"
            )
        return self._outputs[name]

    def _chosen(self, outputs: Sequence[str]) -> list[Port]:
        arguments.check(
            "ort.Session", "outputs", outputs, (list, tuple), "a list of names, after feeds"
        )
        if not outputs:
            raise ValueError(f"{PREFIX}: outputs must name an output or be None, got {outputs!r}")
        return list(dict.fromkeys(self._output("outputs", name) for name in outputs))

    def _with_destinations(self, wanted: list[Port], out: Mapping[str, Tensor]) -> list[Port]:
        arguments.check("ort.Session", "out", out, Mapping, "a dict of tensors")
        written = [self._output("out", name) for name in out]
        for port in written:
            destinations.check(
                port, out[port.name], self._device, self._alignment if self._strict else 1
            )
        return list(dict.fromkeys([*wanted, *written]))

    def _bind_destination(self, binding: Any, port: Port, x: Tensor) -> None:
        if port.optional:  # An optional output cannot be bound by address.
            binding.bind_ortvalue_output(port.name, values.by_address(x))
        else:
            address = x.data_ptr() or memory.EMPTY_ADDRESS
            binding.bind_output(port.name, self._ort_device, port.code, x.shape, address)

    def _explain(
        self,
        error: RuntimeError,
        ready: Ready,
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


def _model(source: Any) -> str | bytes:
    if type(source).__name__ == "ModelProto":
        source = source.SerializeToString()
    if isinstance(source, bytes | bytearray | memoryview):
        if not source:
            raise ValueError(f"{PREFIX}: path_or_bytes must be a model, got no bytes")
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise TypeError(
            f"{PREFIX}: path_or_bytes must be a ModelProto, a path or bytes, got {kind}"
        )
    path = os.fsdecode(source)
    if not os.path.isfile(path):
        raise FileNotFoundError(errno.ENOENT, f"{PREFIX}: path_or_bytes is not a file", path)
    return path
