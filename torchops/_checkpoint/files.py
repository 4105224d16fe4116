"""Opens a checkpoint's folder. Its contents may come from anyone, so every path is checked."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
# Under this key, a config may name the weights' file or index. transformers reads it too.
WEIGHTS_KEY = "transformers_weights"
# These are the files of a tokenizer, a processor and a model card.
SIDE_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.md", "LICENSE*")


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

    def _existing(self, name: Any) -> Path:
        if not self.has(name):
            raise FileNotFoundError(f"torchops.checkpoint: {self.path} has no {name}")
        return self.file(name)

    def json(self, name: str) -> dict[str, Any]:
        try:
            found = json.loads(self._existing(name).read_bytes())
        except ValueError as error:
            raise refused(f"{self.file(name)} is not valid JSON: {error}") from None
        if not isinstance(found, dict):
            raise refused(f"{self.file(name)} does not hold a JSON object")
        return found

    def open_tensors(self) -> dict[str, Any]:
        """Returns the open file of each tensor. Only the files' headers are read."""
        is_sharded = self.has(INDEX) and not self.has(SINGLE_FILE)
        first = self.config.get(WEIGHTS_KEY, INDEX if is_sharded else SINGLE_FILE)
        if not str(first).endswith(".json"):
            return dict.fromkeys((file := self._open(first)).offset_keys(), file)
        if not isinstance(places := self.json(first).get("weight_map"), dict):
            raise refused(f"{self.file(first)} has no weight_map")
        paths = {self._existing(name): name for name in places.values()}
        found: dict[str, Any] = {}
        for _, name in sorted(paths.items()):
            for key in (file := self._open(name)).offset_keys():
                if places.get(key, name) == name:
                    found[key] = file
        if missing := next((key for key in places if key not in found), None):
            raise refused(f"{missing} is missing from {places[missing]}, where {first} has it")
        return found

    def _open(self, name: Any) -> Any:
        # A mapped file would stay in memory for as long as any one of its tensors.
        try:
            return safetensors.safe_open(self._existing(name), "pt", backend="pread")
        except safetensors.SafetensorError as error:
            raise refused(f"{self.file(name)} is truncated or damaged: {error}") from None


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
