"""Loads the extension that suits the running torch and the GPUs, or builds one."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import json
import os
import platform
import shutil
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from . import gpus, recipe, tools


def load() -> tuple[ModuleType, dict[str, Any]]:
    """Returns the extension and the record of its build."""
    wanted = recipe.identity()
    library = recipe.PACKAGE / ("_C" + sysconfig.get_config_var("EXT_SUFFIX"))
    record = _matching_record(library, wanted)
    if record and not _needs_rebuild_for_gpu(record):
        return _import(library), record

    plan = recipe.choose()
    library = _cache_folder(plan) / "_C.so"
    if not (record := _matching_record(library, wanted)):
        with _locked(library.parent):
            if not (record := _matching_record(library, wanted)):
                module = _build(library.parent, plan)
                return module, json.loads((library.parent / recipe.RECORD_NAME).read_text())
    return _import(library), record


def _matching_record(library: Path, wanted: dict[str, str]) -> dict[str, Any] | None:
    """Returns the build record beside `library`, if the library exists and matches `wanted`."""
    try:
        record: dict[str, Any] = json.loads((library.parent / recipe.RECORD_NAME).read_text())
    except (OSError, ValueError):
        return None
    return record if library.is_file() and wanted.items() <= record.items() else None


def _needs_rebuild_for_gpu(record: dict[str, Any]) -> bool:
    """Whether to rebuild: a GPU that is new to the build cannot run it, and there is a toolkit."""
    if torch.version.cuda is None:
        return False
    unseen = [gpu for gpu in gpus.visible() if list(gpu) not in record["gpus"]]
    if all(gpus.can_run(gpu, record["architectures"]) for gpu in unseen):
        return False
    return recipe.choose().toolkit is not None


def _cache_folder(plan: recipe.Recipe) -> Path:
    """Returns the build's folder. Its key omits the sources, so that builds are incremental."""
    built_from = {name: value for name, value in plan.built_from.items() if name != "sources"}
    nvcc = plan.toolkit and tools.fingerprint([str(plan.toolkit / "bin" / "nvcc")])
    compilers = [os.environ.get(name) for name in ("CXX", "CC")]
    key = repr(
        (recipe.SOURCES, built_from, nvcc, plan.architectures, compilers, platform.libc_ver())
    )
    digest = hashlib.sha256(key.encode()).hexdigest()[:8]
    name = f"torch-{built_from['torch']}-{built_from['python']}-{digest}"
    return tools.cache_folder(Path("builds", name))


def _import(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("torchops._C", library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds the folder's build lock. Unlike cpp_extension's, it is released if its holder dies."""
    import filelock  # The import takes 50 ms, so only a build pays for it.

    lock = filelock.FileLock(folder / "build.lock")
    try:
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            _say("waiting for another process that is building the extension")
            lock.acquire()
    except (OSError, NotImplementedError) as error:
        raise ImportError(
            f"torchops cannot lock {folder} to build its extension there ({error}); set "
            "TORCHOPS_CACHE_DIR to a folder on a local disk"
        ) from error
    try:
        yield
    finally:
        lock.release()


def _build(folder: Path, plan: recipe.Recipe) -> ModuleType:
    purpose = f"to build its extension for torch {torch.__version__}"
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise ImportError(
            f"torchops needs a folder that code can run from {purpose}, and {folder} is mounted "
            "noexec; set TORCHOPS_CACHE_DIR to another"
        )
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

    _say(f"no build matches these sources, this torch and these GPUs; building once, in {folder}")
    _say(plan.summary())
    for stale in (recipe.RECORD_NAME, "lock"):
        (folder / stale).unlink(missing_ok=True)
    with plan.applied(), _progress(folder, len(plan.sources)):
        module: ModuleType = cpp_extension.load(
            "_C",
            [str(path) for path in plan.sources],
            extra_cflags=plan.cxx_flags,
            extra_cuda_cflags=plan.nvcc_flags,
            build_directory=str(folder),
        )
    plan.write_record(folder)
    return module


@contextlib.contextmanager
def _progress(folder: Path, files: int) -> Iterator[None]:
    start, done = time.time(), threading.Event()

    def report() -> None:
        while not done.wait(20):
            compiled = sum(x.stat().st_mtime >= start for x in folder.glob("*.o"))
            _say(f"compiled {compiled} of up to {files} files, {time.time() - start:.0f} s")

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    _say(f"built in {time.time() - start:.0f} s")


def _say(message: str) -> None:
    print(f"torchops: {message}", file=sys.stderr, flush=True)
