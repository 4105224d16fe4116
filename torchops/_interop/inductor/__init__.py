"""Lets Inductor fuse the operators with their neighbours. This file does not import Inductor."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import warnings
from pathlib import Path

import torch

_CHECKED_BELOW = "2.15"


def prepare() -> None:
    """Registers the lowerings if Inductor is loaded, and adds them to its cache key.

    Every call on fake tensors runs this, and such a call comes before Inductor lowers the operator.
    """
    if config := sys.modules.get("torch._inductor.config"):
        fuses = os.environ.get("TORCHOPS_FUSE") != "0" and torch.__version__ < _CHECKED_BELOW
        # Inductor's cache keys cover only the graph and the config, so the digest goes into the
        # config.
        marks = config.unsafe_marked_cacheable_functions | {"torchops": _digest() * fuses}
        if marks != config.unsafe_marked_cacheable_functions:
            config.unsafe_marked_cacheable_functions = marks  # type: ignore[attr-defined]
        if "torch._inductor.compile_fx" in sys.modules:
            _register(fuses)


@functools.cache
def _digest() -> str:
    """Returns a hash of the source files that decide what the lowerings generate."""
    here = Path(__file__).parent
    paths = sorted([*here.glob("*.py"), *here.parents[1].glob("_program/*.py")])
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


@functools.lru_cache(maxsize=1)
def _register(fuses: bool) -> None:
    try:
        from torchops._interop.inductor import lowerings

        lowerings.register(fuses)
    except (ImportError, AttributeError, TypeError) as error:
        warnings.warn(
            f"torchops: this torch's Inductor has changed ({error}), so it will call the operators "
            "and not fuse them",
            stacklevel=1,
        )
