"""Caches compiled kernels on disk. Any trouble with the cache just means compiling again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from torchops._build import tools
from torchops._extension import build_record

_DEFAULT_LIMIT_MB = 256
_CHECKSUM_BYTES = 32
# The cache is trimmed about this often while as many bytes as its limit are written.
_TRIMS_PER_FILLING = 256


def cached(description: str, compile: Callable[[], bytes]) -> bytes:
    """Returns the cached code, or compiles it. `description` holds the source and all options."""
    name = hashlib.sha256((build_record["sources"] + description).encode()).hexdigest()
    path = folder() / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == _checksum(name, code):
            with contextlib.suppress(OSError):
                path.touch()
            return code
    limit, code = _limit(), compile()
    with contextlib.suppress(OSError):
        _write(path, _checksum(name, code) + code)
        # Listing a full cache takes as long as compiling, so only a sample of writes trims it.
        if int(name[:4], 16) / 2**16 * limit < len(code) * _TRIMS_PER_FILLING:
            _trim(path.parent, limit)
    return code


def folder() -> Path:
    return tools.cache_root() / "kernels"


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _write(path: Path, entry: bytes) -> None:
    """Writes an entry through an atomic rename, so that other processes see all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    with open(descriptor, "wb") as file:
        file.write(entry)
    os.replace(draft, path)


def _limit() -> float:
    setting = os.environ.get("TORCHOPS_CACHE_MB", str(_DEFAULT_LIMIT_MB))
    try:
        return float(setting) * 2**20
    except ValueError:
        raise ValueError(f"TORCHOPS_CACHE_MB must be a number of MiB, got {setting!r}") from None


def _trim(folder: Path, limit: float) -> None:
    """Deletes the least recently used entries until the rest fit in `limit` bytes."""
    entries = []
    for entry in os.scandir(folder):
        with contextlib.suppress(OSError):
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                os.unlink(path)
