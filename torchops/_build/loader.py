"""Loads the extension that matches the running torch, and builds one if there is none."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.util
import json
import os
import shutil
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from torchops._build import recipe, tools


def load() -> tuple[ModuleType, dict[str, Any]]:
    """Returns the extension and the record of its build."""
    wanted = recipe.identity()
    library = recipe.PACKAGE / ("_C" + sysconfig.get_config_var("EXT_SUFFIX"))
    if record := _matching_record(library, wanted):
        return _import(library), record

    library = _cache_folder(wanted) / "_C.so"
    with _locked(library.parent):
        if record := _matching_record(library, wanted):
            return _import(library), record
        module = _build(library.parent, wanted)
        return module, json.loads((library.parent / recipe.RECORD_NAME).read_text())


def _matching_record(library: Path, wanted: dict[str, str]) -> dict[str, Any] | None:
    try:
        record: dict[str, Any] = json.loads((library.parent / recipe.RECORD_NAME).read_text())
    except (OSError, ValueError):
        return None
    return record if library.is_file() and wanted.items() <= record.items() else None


def _cache_folder(wanted: dict[str, str]) -> Path:
    """One folder for each installation and toolchain: changed sources build on the last build."""
    toolchain = (recipe.find_toolkit(), os.environ.get("TORCH_CUDA_ARCH_LIST"))
    key = repr((recipe.SOURCES, wanted["torch_commit"], toolchain)).encode()
    name = f"torch-{wanted['torch']}-{wanted['python']}-{hashlib.sha256(key).hexdigest()[:8]}"
    return tools.cache_folder(Path("builds", name))


def _import(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("torchops._C", library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system drops this lock when its holder dies, unlike cpp_extension's lock file."""
    with open(folder / "build.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not (folder / recipe.RECORD_NAME).exists():
                _say("waiting for another process that is building the extension")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _build(folder: Path, wanted: dict[str, str]) -> ModuleType:
    purpose = f"to build its extension for torch {wanted['torch']}"
    try:
        tools.cxx_compiler(purpose)
    except RuntimeError as error:
        raise ImportError(str(error)) from None
    if not shutil.which("ninja", path=recipe.search_path()) or not importlib.util.find_spec(
        "setuptools"
    ):
        raise ImportError(
            f"torchops needs ninja and setuptools {purpose}: run `pip install ninja setuptools`"
        )
    from torch.utils import cpp_extension

    plan = recipe.choose()
    _say(f"no build matches these sources and torch {wanted['torch']}; building once, in {folder}")
    _say(plan.summary())
    for stale in (recipe.RECORD_NAME, "lock"):
        (folder / stale).unlink(missing_ok=True)
    with plan.applied(), _progress(folder, len(plan.sources)):
        module: ModuleType = cpp_extension.load(
            "_C",
            [str(path) for path in plan.sources],
            extra_cflags=plan.cxx_flags,
            extra_cuda_cflags=plan.nvcc_flags,
            extra_ldflags=plan.link_flags,
            build_directory=str(folder),
        )
    plan.write_record(folder)
    return module


@contextlib.contextmanager
def _progress(folder: Path, files: int) -> Iterator[None]:
    start, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(20):
            compiled = len(list(folder.glob("*.o")))
            _say(f"compiled {compiled} of {files} files, {time.monotonic() - start:.0f} s")

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    _say(f"built in {time.monotonic() - start:.0f} s")


def _say(message: str) -> None:
    print(f"torchops: {message}", file=sys.stderr, flush=True)
