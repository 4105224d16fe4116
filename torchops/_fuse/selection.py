"""Finds the modules that the `skip` argument of torchops.nn's functions names."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

from torch.nn import Module

from torchops import _arguments as arguments


def matching(op: str, model: Module, skip: str | Iterable[str]) -> set[Module]:
    """Returns the modules whose names match a pattern, and all their descendants."""
    wanted = "module names or patterns, as strings"
    arguments.check(op, "skip", skip, Iterable, wanted)  # type: ignore[type-abstract]
    named, found = list(model.named_modules(remove_duplicate=False)), set[Module]()
    for pattern in [skip] if isinstance(skip, str) else skip:
        arguments.check(op, "skip", pattern, str, wanted)
        matches = [x for name, x in named if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            longer = next((name for name, _ in named if name.endswith(f".{pattern}")), None)
            hint = f"; write '*.{pattern}' to match {longer!r}" if longer else ""
            raise ValueError(
                f"torchops.{op}: skip has {pattern!r}, which matches no name of "
                f"model.named_modules(){hint}"
            )
        found.update(child for x in matches for child in x.modules())
    return found
