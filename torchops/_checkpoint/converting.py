"""Converts a checkpoint to another format, a few weights at a time, without building its model."""

from __future__ import annotations

import functools
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from torchops._checkpoint import destination, export, files, loading, saving
from torchops._checkpoint.files import refused
from torchops._checkpoint.source import Source
from torchops._fuse import quantized_layers, selection
from torchops._quantized import Block
from torchops._weights import encoding
from torchops._weights.lazy import LazyWeight, Packing

DENSE = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

_WORKERS = 4  # Their copies overlap. From 2 to 6 take equally long, and 12 take 40% longer.


def convert(
    name_or_folder: str,
    folder: str | os.PathLike[str],
    format: str,
    block: Block,
    skip: Sequence[str],
    device: torch.device,
) -> None:
    if format not in DENSE:
        sizes = encoding.checked_block("convert", format, block)
    elif block is not None or skip:
        raise ValueError(f"torchops.convert: block and skip do not apply to {format}")
    source = Source(name_or_folder)
    if Path(folder).expanduser().resolve() == source.folder.path:
        raise refused(f"{folder} is the source itself, whose weights would be lost")
    dtype = DENSE.get(format, source.dtype)
    config, schemes = _with_dtype(source.config, dtype), dict[str, tuple[str, export.Scheme]]()
    if format not in DENSE:
        schemes, config["quantization_config"] = _plan(source, format, sizes, skip)

    def is_changed(name: str) -> bool:
        return name in schemes or source.is_quantized(name)

    def dense(name: str) -> Tensor:
        x = source.read(
            name, dtype, device if is_changed(name) else torch.device("cpu"), copy=False
        )
        x = x.decoded() if type(x) is LazyWeight else x
        # A model may need its float32 vectors as they are, such as a router's bias.
        is_kept = not x.is_floating_point() or (x.dtype == torch.float32 and x.dim() < 2)
        return x if is_kept or (schemes and not is_changed(name)) else x.to(dtype)

    def converted(names: list[str]) -> dict[str, Tensor]:
        weights = {name: dense(name) for name in names}
        if names[0] in schemes:
            scale = encoding.shared_tensor_scale(format, weights.values())
            found: dict[str, Tensor] = {}
            for name, x in weights.items():
                key, scheme = schemes[name]
                matrix = encoding.encode(x, Packing(format, sizes, dtype), scale)
                found |= export.tensors(key, matrix, scheme)
            weights = found
        return {name: _on_host(x) for name, x in weights.items()}

    groups = defaultdict[str, list[str]](list)
    # The embeddings take the longest to write, so the weights that are only copied go first.
    for name in sorted(source.names, key=is_changed):
        groups[encoding.scale_group(name) if name in schemes else name].append(name)
    progress = tqdm(_ahead(converted, groups.values()), "Converting weights", len(groups))
    destination.write(folder, progress, config, _side_files(source.folder))


def _plan(
    source: Source, format: str, block: tuple[int, int], skip: Sequence[str]
) -> tuple[dict[str, tuple[str, export.Scheme]], dict[str, Any]]:
    """Returns the new name and the scheme of each weight to quantise, and the settings."""
    kind, config = source.model_class()
    with torch.device("meta"):
        model = kind(config)
    reasons = quantized_layers.reasons(model, format, selection.matching("convert", model, skip))
    chosen = {
        f"{path}.{name}": (format, block, getattr(module, name).shape[-1])
        for path, module in model.named_modules()
        if reasons.get(module, True) is None
        for name in quantized_layers.weight_names(module)
    }
    if not chosen:
        raise refused(f"{kind.__name__} has no Linear or stacked experts to quantise")
    experts = saving.names_of_experts(model)
    schemes = export.schemes_of(
        {name: x for name, x in chosen.items() if name not in experts},
        {name: chosen.get(name) for name in experts},
    )
    mapping, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [x for x in mapping if isinstance(x, conversions.WeightRenaming)]
    converters = [x for x in mapping if isinstance(x, conversions.WeightConverter)]
    rename = functools.partial(conversions.rename_source_key, meta_state_dict=state)
    stored, found = {}, set()
    for key in source.names:
        name, converter = rename(key, renamings, converters, model.base_model_prefix)
        name, converter = (key, None) if name not in state and key in state else (name, converter)
        if name in schemes:
            if not key.endswith(".weight") or (converter is None) == (name in experts):
                raise refused(
                    f"{key} is stacked or rearranged, and the format holds only single matrices"
                )
            # Some architectures rename a weight but not its scale, so both get the model's name.
            of_scale = rename(f"{key}_scale", renamings, [])[0]
            is_alike = of_scale == rename(key, renamings, [])[0] + "_scale"
            stored[key] = (key if is_alike or converter else name, schemes[name])
            found.add(name)
    loading.check_complete(schemes.keys() - found, (), ())
    return stored, export.config(schemes, experts, saving.dense_layers(model, schemes))


def _with_dtype(config: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    kept = {key: x for key, x in config.items() if key != "torch_dtype"}
    inner = {
        key: _with_dtype(x, dtype)
        for key, x in kept.items()
        if isinstance(x, dict) and "model_type" in x
    }
    return kept | inner | {"dtype": str(dtype).removeprefix("torch.")}


def _side_files(folder: files.Folder) -> dict[str, bytes]:
    names = {x.name for pattern in files.SIDE_FILES for x in folder.path.glob(pattern)}
    # The files of an index or a quantiser would describe the source's weights.
    names = {x for x in names - {files.CONFIG} if not re.search(r"\.index\.|quant\w*_config\.", x)}
    return {name: folder.file(name).read_bytes() for name in sorted(names) if folder.has(name)}


def _on_host(x: Tensor) -> Tensor:
    """Copies from a GPU into pinned memory, which torch reuses. Fresh pages would each fault."""
    x = x.contiguous()
    return torch.empty_like(x, device="cpu", pin_memory=True).copy_(x) if x.is_cuda else x


def _ahead(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Yields the results in order. Executor.map would hold them all at once."""
    pending = deque[Future[Any]]()
    with ThreadPoolExecutor(_WORKERS) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _WORKERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
