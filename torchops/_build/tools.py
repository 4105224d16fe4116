"""Finds the C++ compiler, and the cache folder that keeps compiled code."""

from __future__ import annotations

import atexit
import functools
import os
import shlex
import shutil
import tempfile
from pathlib import Path


def cxx_compiler(purpose: str) -> list[str]:
    """The C++ compiler's command. `purpose` completes "torchops needs a C++ compiler ..."."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX is set to {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise RuntimeError(
        f"torchops needs a C++ compiler {purpose}, and {missing}. Install g++ "
        "(`sudo apt-get install g++` or `sudo dnf install gcc-c++`), or set CXX to a compiler."
    )


def fingerprint(command: list[str]) -> list[object]:
    """Identifies a command's programs by time and size, also those behind a wrapper like ccache."""
    programs = [os.stat(path) for path in map(shutil.which, command) if path]
    return [*command, *((each.st_mtime_ns, each.st_size) for each in programs)]


def cache_root() -> Path:
    if chosen := os.environ.get("TORCHOPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torchops")


def cache_folder(name: Path) -> Path:
    """Returns a writable folder in the cache, or else a temporary one for this process."""
    folder = cache_root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    folder = _private_root() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def _private_root() -> Path:
    root, owner = tempfile.mkdtemp(prefix="torchops-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child must not remove it.
            shutil.rmtree(root, ignore_errors=True)

    return Path(root)
