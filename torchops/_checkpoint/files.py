"""Opens a checkpoint's folder. Its contents may come from anyone, so every path is checked."""

from __future__ import annotations

import json
import os
import threading
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
from torch import Tensor

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
# Under this key, a config may name the weights' file or index. transformers reads it too.
WEIGHTS_KEY = "transformers_weights"
# These are the files of a tokenizer, a processor and a model card.
SIDE_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.md", "LICENSE*")

_MAPPED_BYTES = 1 << 28


def refused(problem: str) -> ValueError:
    return ValueError(f"torchops.checkpoint: {problem}")


class Folder:
    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        self.path = Path(name_or_folder).expanduser()
        if not self.path.is_dir():
            self.path = _downloaded(name_or_folder)
        self.path = self.path.resolve()
        self.config = self.json(CONFIG)

    def file(self, name: Any) -> Path:
        """Returns the path of a file in the folder, which need not exist."""
        if not isinstance(name, str):
            raise refused(f"{self.path} names {name!r} as a file")
        path = self.path / name
        # A snapshot in the Hub's cache consists of links to that cache's blobs.
        is_snapshot = self.path.parent.name == "snapshots" and path.parent == self.path
        target = path.resolve()
        is_blob = is_snapshot and any(
            target.is_relative_to(root / "blobs") for root in self.path.parents[1:3]
        )
        if not (target.is_relative_to(self.path) or is_blob):
            raise refused(f"{name!r} is outside the folder {self.path}")
        return path

    def has(self, name: str) -> bool:
        return self.file(name).is_file()

    def existing(self, name: Any) -> Path:
        if not self.has(name):
            raise FileNotFoundError(f"torchops.checkpoint: {self.path} has no {name}")
        return self.file(name)

    def json(self, name: str) -> dict[str, Any]:
        try:
            found = json.loads(self.existing(name).read_bytes())
        except ValueError as error:
            raise refused(f"{self.file(name)} is not valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise refused(f"{self.file(name)} does not hold a JSON object")
        return found


class Tensors:
    """The tensors of a folder's safetensors files. Only the headers are read at first.

    Attributes:
        dtypes: safetensors' name for the dtype of each tensor, in the order of the files.
    """

    def __init__(self, folder: Folder) -> None:
        self._paths, self.dtypes = dict[str, Path](), dict[str, str]()
        self._lock, self._mapped, self._bytes_read = threading.Lock(), dict[Path, Any](), 0
        is_sharded = folder.has(INDEX) and not folder.has(SINGLE_FILE)
        first = folder.config.get(WEIGHTS_KEY, INDEX if is_sharded else SINGLE_FILE)
        places: Any = {}
        if str(first).endswith(".json"):
            places = folder.json(first).get("weight_map")
            if not (isinstance(places, dict) and all(isinstance(x, str) for x in places.values())):
                raise refused(f"{folder.file(first)} has no weight_map of names and files")
        for name in sorted(set(places.values())) or [first]:
            file = _opened(path := folder.existing(name))
            for key in file.offset_keys():
                if places.get(key, name) == name:
                    self._paths[key], self.dtypes[key] = path, file.get_slice(key).get_dtype()
        if missing := next((key for key in places if key not in self._paths), None):
            raise refused(f"{missing} is missing from {places[missing]}, where {first} has it")

    def mapped(self, key: str) -> Tensor:
        """Returns a view of the file. A read into fresh memory would be slow, under the GIL."""
        with self._lock:
            if (path := self._paths[key]) not in self._mapped:
                self._mapped[path] = _opened(path)
            x: Tensor = self._mapped[path].get_tensor(key)
            self._bytes_read += x.nbytes
            # The pages that were read stay in this process until their mapping ends.
            if self._bytes_read > _MAPPED_BYTES:
                self._mapped, self._bytes_read = {}, 0
        return x


def _opened(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "pt")
    except safetensors.SafetensorError as error:
        raise refused(f"{path} is truncated or damaged: {error}") from None


def _downloaded(name: str | os.PathLike[str]) -> Path:
    is_path = not isinstance(name, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1
    if is_path or os.path.exists(name):
        raise FileNotFoundError(f"torchops.checkpoint: {os.fspath(name)} is not a folder")
    # A repository may also hold the same weights in other forms, in subfolders or beside these.
    patterns = ["model*.safetensors", *SIDE_FILES]
    try:
        return Path(
            huggingface_hub.snapshot_download(
                str(name), allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except Exception as error:
        error.add_note(f"torchops.checkpoint: {name} is no folder, so it was sought on the Hub")
        raise
