"""Writes a checkpoint's files, so that the folder holds a whole checkpoint at every moment."""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from torchops._checkpoint.files import CONFIG, INDEX, MODELOPT_CONFIG, SINGLE_FILE, WEIGHTS_KEY

# A file is written from memory, so these bound what a save holds besides the model.
SHARD_BYTES = 1 << 29
_WRITERS = 4

_WEIGHTS = re.compile(r"model(-[0-9a-f]{8})?(-\d+(-of-\d+)?)?\.safetensors(\.index\.json)?")


def write(
    folder: str | os.PathLike[str],
    weights: Iterable[Mapping[str, Tensor]],
    config: dict[str, Any],
    side_files: Mapping[str, bytes],
) -> None:
    """Each entry of `weights` has the tensors of one weight, which stay in one file.

    New files get names that no earlier checkpoint has. Replacing config.json, which then names the
    new index, is the one step that goes from the earlier checkpoint to this one.
    """
    path, tag = Path(folder).expanduser(), secrets.token_hex(4)
    path.mkdir(parents=True, exist_ok=True)
    replaces, staged_index = (path / CONFIG).exists(), f"model-{tag}.safetensors.index.json"
    try:
        places, size = _write_shards(path, tag, weights, syncs=replaces)
        if replaces:
            _put(path / staged_index, _index(places, size))
    except BaseException:
        for file in path.glob(f"model-{tag}*"):
            file.unlink()
        raise
    if replaces:
        _put(path / CONFIG, _json(config | {WEIGHTS_KEY: staged_index}))
    else:
        places = _with_usual_names(path, places)
    kept = {staged_index, *places.values()}
    for file in path.iterdir():
        if file.name == MODELOPT_CONFIG or (
            _WEIGHTS.fullmatch(file.name) and file.name not in kept
        ):
            file.unlink()
    if SINGLE_FILE not in kept:
        _put(path / INDEX, _index(places, size))
    for name, contents in {**side_files, CONFIG: _json(config)}.items():
        _put(path / name, contents)
    (path / staged_index).unlink(missing_ok=True)


def _write_shards(
    path: Path, tag: str, weights: Iterable[Mapping[str, Tensor]], syncs: bool
) -> tuple[dict[str, str], int]:
    """Returns each tensor's file, and the bytes of all."""

    # safetensors makes its files private, so they get the mode of one that the umask has shaped.
    (probe := path / f"model-{tag}").touch()
    mode = probe.stat().st_mode
    probe.unlink()

    def save(shard: dict[str, Tensor], file: Path) -> None:
        save_file(shard, file, {"format": "pt"})
        file.chmod(mode)
        if syncs:  # The earlier files are about to go, so these must survive a loss of power.
            with file.open("rb") as opened:
                os.fsync(opened.fileno())

    places, size, pending = dict[str, str](), 0, set[Future[None]]()
    with ThreadPoolExecutor(_WRITERS) as pool:
        for number, shard in enumerate(_shards(weights), 1):
            name = f"model-{tag}-{number:05}.safetensors"
            places |= dict.fromkeys(shard, name)
            size += sum(x.nbytes for x in shard.values())
            pending.add(pool.submit(save, shard, path / name))
            if len(pending) >= _WRITERS:
                pending.remove(finished := next(as_completed(pending)))
                finished.result()
        for future in pending:
            future.result()
    return places, size


def _shards(weights: Iterable[Mapping[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard, size, storages = dict[str, Tensor](), 0, set[int]()
    for tensors in weights:
        more = sum(x.nbytes for x in tensors.values())
        if shard and size + more > SHARD_BYTES:
            yield shard
            shard, size, storages = {}, 0, set()
        size += more
        for name, x in tensors.items():
            x = x.detach().contiguous().cpu()
            # safetensors refuses tensors that share memory.
            shard[name] = x.clone() if (at := x.untyped_storage().data_ptr()) in storages else x
            storages.add(at)
    yield shard


def _with_usual_names(path: Path, places: dict[str, str]) -> dict[str, str]:
    staged = sorted(set(places.values()))
    usual = [f"model-{at + 1:05}-of-{len(staged):05}.safetensors" for at in range(len(staged))]
    names = dict(zip(staged, [SINGLE_FILE] if len(staged) == 1 else usual, strict=True))
    for old, new in names.items():
        (path / old).replace(path / new)
    return {key: names[old] for key, old in places.items()}


def _index(places: dict[str, str], size: int) -> bytes:
    return _json({"metadata": {"total_size": size}, "weight_map": places})


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _put(file: Path, contents: bytes) -> None:
    draft = file.with_name(f".{file.name}.draft")
    with draft.open("wb") as opened:
        opened.write(contents)
        opened.flush()
        os.fsync(opened.fileno())
    draft.replace(file)
