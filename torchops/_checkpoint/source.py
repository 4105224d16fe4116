"""Presents a checkpoint as its model's weights, each of which is read only when it is asked for."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict
from typing import Any

import torch
import transformers
from torch import Tensor

from torchops._checkpoint import files
from torchops._checkpoint.files import refused
from torchops._checkpoint.readers import READERS
from torchops._checkpoint.stored import Stored, setting, unknown
from torchops._weights.lazy import LazyWeight

# Activations and the KV cache are not quantised here, so their static scales have no use.
_OF_ACTIVATIONS = re.compile(
    r"(\.((input|output)_(global_)?(scale|zero_point)|[qkv]_(scale|zero_point)|kv_scale)"
    r"|[._]activation_scale)$"
)
# A config could name attention code on the Hub under these keys, and transformers would run it.
_NAMES_CODE = re.compile(r"_?(attn|experts)_implementation|auto_map")
_QUANTIZATION = ("quantization_config", "compression_config")
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_DTYPES |= {str(x).removeprefix("torch."): x for x in _DTYPES.values()}
_CODES = ("F8_E4M3", "F8_E5M2", "I8", "U8")


class Source:
    """A checkpoint that is open for reading.

    Attributes:
        config: its config.json, as that of a dense model.
        names: the names of its weights, dense or quantised, in the order of its files.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.folder = files.Folder(name_or_folder)
        self.config = _without(self.folder.config, "|".join([*_QUANTIZATION, files.WEIGHTS_KEY]))
        self._settings, self._reader = _settings(self.folder), None
        if self._settings:
            self._reader = READERS[setting(self._settings, "quant_method", list(READERS))]
            self._reader.check(self._settings)
        self._tensors = files.Tensors(self.folder)
        # This has each quantised weight's stem, and the endings of its tensors.
        self._quantized: dict[str, tuple[str, list[str]]] = {}
        self.names = self._grouped()

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """That of the config; or else that of the first dense weight, as transformers takes it."""
        configs = (self.config, self.config.get("text_config") or {})
        stated = (str(x.get(key)) for x in configs for key in ("dtype", "torch_dtype"))
        stored = (self._tensors.dtypes[x] for x in self.names if x not in self._quantized)
        return next((_DTYPES[x] for x in (*stated, *stored) if x in _DTYPES), torch.bfloat16)

    def model_class(self) -> tuple[Any, Any]:
        """Returns transformers' own class for the model, and its config."""
        names = self.config.get("architectures") or [None]
        kind = getattr(transformers, str(names[0]), None)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            raise unknown("architecture", names[0], "the models of transformers itself")
        config_class: Any = kind.config_class
        return kind, config_class.from_dict(_without(self.config, _NAMES_CODE.pattern))

    def is_quantized(self, name: str) -> bool:
        return name in self._quantized

    def read(self, name: str, dtype: torch.dtype, device: torch.device, copy: bool) -> Tensor:
        """Returns a dense tensor as it is stored, or a LazyWeight of `dtype`.

        Without `copy`, a result on the CPU may be a view of its file.
        """

        def tensor(key: str) -> Tensor:
            return self._tensors.mapped(key).to(device, copy=copy)

        if name not in self._quantized:
            return tensor(name)
        stored = Stored(*self._quantized[name], tensor)
        weight = LazyWeight.of(*self._reader.read(self._settings, stored, dtype))  # type: ignore[union-attr]
        for suffix in sorted(stored.left):
            # Some writers store the zero points of a symmetric scheme.
            if not suffix.endswith("zero_point") or tensor(stored.stem + suffix).float().any():
                raise refused(f"{stored.stem}{suffix} is no part of the checkpoint's scheme")
        return weight

    def _grouped(self) -> list[str]:
        keys = [x for x in self._tensors.dtypes if not (self._reader and _OF_ACTIVATIONS.search(x))]
        endings, owners = defaultdict[str, list[str]](list), dict[str, str]()
        for key in keys:
            for ending in filter(key.endswith, getattr(self._reader, "PARTS", ())):
                stem = key.removesuffix(ending)
                # A parameter of the model may end as a part does, such as a "logit_scale".
                if ending[0] == "." or stem.endswith(("weight", "proj")):
                    endings[stem].append(ending)
                    owners[key] = stem + self._reader.WEIGHT  # type: ignore[union-attr]
        for stem, found in endings.items():
            name = stem + self._reader.WEIGHT  # type: ignore[union-attr]
            self._quantized[name] = (
                stem,
                found + [name[len(stem) :]] * (name in self._tensors.dtypes),
            )
        names = list(dict.fromkeys(owners.get(key, key) for key in keys))
        for name in names:
            module, _, last = name.rpartition(".")
            if name in self._quantized or last == "bias":
                continue
            if f"{module}.weight" in self._quantized:
                raise refused(f"{name} is no part of the checkpoint's scheme")
            holds_codes = self._tensors.dtypes[name] in _CODES
            if last in ("qweight", "weight_packed") or (
                holds_codes and last.endswith(("weight", "proj"))
            ):
                raise refused(f"{name} is quantised, but its scale or its scheme is missing")
        return names


def _settings(folder: files.Folder) -> dict[str, Any]:
    """Returns the settings of the checkpoint's quantisation, which are empty if it is dense."""
    configs = (folder.config, folder.config.get("text_config") or {})
    found: Any = next(filter(None, (x.get(key) for x in configs for key in _QUANTIZATION)), {})
    if not isinstance(found, dict):
        raise unknown("quantization_config", found, "a JSON object")
    if found.get("quant_method", "modelopt") == "modelopt" and folder.has(files.MODELOPT_CONFIG):
        own = folder.json(files.MODELOPT_CONFIG).get("quantization", {})
        return {"quant_method": "modelopt", **own, **found}
    return found


def _without(config: dict[str, Any], pattern: str) -> dict[str, Any]:
    """Returns a config without the keys that match, at any depth."""
    kept = {key: x for key, x in config.items() if not re.match(pattern, key)}
    return {key: _without(x, pattern) if isinstance(x, dict) else x for key, x in kept.items()}
