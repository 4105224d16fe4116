"""Chooses the execution providers, and opens a session that really uses them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchops._ort.ports import PREFIX
from torchops._ort.runtime import onnxruntime

Provider = str | tuple[str, Mapping[str, Any]]
Chosen = dict[str, dict[str, Any]]

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_ON_CUDA = (_CUDA, _TENSORRT)
_GRAPH_OPTIONS = ("enable_cuda_graph", "trt_cuda_graph_enable")


def parse_device(device: object) -> torch.device:
    if not isinstance(device, str | torch.device):
        kind = type(device).__name__
        raise TypeError(f"{PREFIX}: device must be a string or a torch.device, got {kind}")
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"{PREFIX}: device must be 'cpu', 'cuda' or 'cuda:N', got '{device}'")
    return torch.device("cpu") if parsed.type == "cpu" else parsed


def choose(device: torch.device, providers: Sequence[Provider] | None) -> Chosen:
    """Checks `providers`, or picks the device's default. Returns each one's options, in order."""
    if providers is None:
        providers = [_CPU] if device.type == "cpu" else [_CUDA, _CPU]
    if not isinstance(providers, list | tuple) or not all(map(_is_provider, providers)):
        raise TypeError(
            f"{PREFIX}: providers must be a list of names and (name, options) pairs, "
            f"got {providers!r}"
        )
    chosen = dict((p, {}) if isinstance(p, str) else (p[0], dict(p[1])) for p in providers)
    if not chosen:
        raise ValueError(f"{PREFIX}: providers must name a provider or be None, got {providers!r}")
    if device.type == "cuda" and not chosen.keys() & _ON_CUDA:
        raise ValueError(f"{PREFIX}: on {device}, providers must hold {_CUDA}, got {list(chosen)}")
    available = onnxruntime.get_available_providers()
    for name, options in chosen.items():
        for key in _GRAPH_OPTIONS:
            if str(options.get(key, 0)).lower() not in ("0", "false"):
                raise ValueError(
                    f"{PREFIX}: the option {key} of {name} must be off: it would replay the "
                    "addresses of the first call's tensors"
                )
        if name not in available:
            advice = "; install onnxruntime-gpu in place of onnxruntime" if name in _ON_CUDA else ""
            raise RuntimeError(
                f"{PREFIX}: this ONNX Runtime has no {name}, only {', '.join(available)}{advice}"
            )
    return chosen


def _is_provider(entry: object) -> bool:
    match entry:
        case str() | (str(), Mapping()):
            return True
    return False


def with_index(device: torch.device) -> torch.device:
    """Returns the CUDA device with an explicit index, which is the current device's by default."""
    if not torch.cuda.is_available():
        raise RuntimeError(f"{PREFIX}: device is {device}, but torch finds no GPU")
    index = torch.cuda.current_device() if device.index is None else device.index
    count = torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"{PREFIX}: device must be below cuda:{count}, got {device}")
    return torch.device("cuda", index)


def set_device(chosen: Chosen, index: int, stream: int) -> None:
    """Puts the CUDA providers on a device and a stream. Left alone they would take device 0."""
    for name in chosen.keys() & _ON_CUDA:
        options = chosen[name]
        if str(options.get("device_id", index)) != str(index):
            raise ValueError(
                f"{PREFIX}: the option device_id of {name} is {options['device_id']}, "
                f"but device is cuda:{index}"
            )
        if "user_compute_stream" in options:
            raise ValueError(
                f"{PREFIX}: leave out the option user_compute_stream of {name}; "
                "each call is ordered with torch's current stream"
            )
        options.update(device_id=str(index), user_compute_stream=str(stream))


def follow_torchs_precision(chosen: Chosen) -> None:
    """Allows TF32 only if torch does. By default the CUDA provider uses it for float32 matmuls."""
    if _CUDA in chosen:
        allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
        chosen[_CUDA].setdefault("use_tf32", str(int(allowed)))


def alignment(device: torch.device, chosen: Chosen) -> int:
    """Returns the alignment that tensors need: a misaligned vector load ends the process."""
    if device.type == "cpu":
        return 1
    if _TENSORRT in chosen:
        return 256
    return 32 if torch.cuda.get_device_capability(device) >= (10, 0) else 16


def open_session(model: str | bytes, options: Any, chosen: Chosen) -> Any:
    session = onnxruntime.InferenceSession(
        model, options, list(chosen.items()), enable_fallback=False
    )
    # A provider whose libraries fail to load is dropped with no more than a line in the log.
    if dropped := [name for name in chosen if name not in session.get_providers()]:
        raise RuntimeError(
            f"{PREFIX}: ONNX Runtime could not start {', '.join(dropped)}; its log says why"
        )
    return session
