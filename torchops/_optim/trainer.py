"""Reads an optimizer's settings from transformers' TrainingArguments."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping
from operator import attrgetter
from typing import Any

import torch

_OP = "torchops.optim.for_trainer"
_FIELDS = {
    "lr": attrgetter("learning_rate"),
    "betas": attrgetter("adam_beta1", "adam_beta2"),
    "eps": attrgetter("adam_epsilon"),
    "weight_decay": attrgetter("weight_decay"),
}


class _OfArguments(Mapping[str, Any]):
    """A live view of TrainingArguments, since a hyperparameter search changes them in place."""

    def __init__(self, args: Any) -> None:
        self._args = args

    def __getitem__(self, name: str) -> Any:
        return _FIELDS[name](self._args)

    def __iter__(self) -> Iterator[str]:
        return iter(_FIELDS)

    def __len__(self) -> int:
        return len(_FIELDS)

    def __repr__(self) -> str:
        return repr(dict(self))


def keywords(args: Any, optimizer: Any, settings: dict[str, Any]) -> MutableMapping[str, Any]:
    if not (isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer)):
        raise TypeError(f"{_OP}: optimizer must be a subclass of Optimizer, got {optimizer!r}")
    taken = _OfArguments(args)
    try:
        dict(taken)
    except AttributeError as error:
        raise TypeError(
            f"{_OP}: args must be a TrainingArguments, got {type(args).__name__}"
        ) from error
    if "weight_decay" in settings:
        raise ValueError(
            f"{_OP}: weight_decay must be set in TrainingArguments, since Trainer gives each "
            f"group that one; got weight_decay={settings['weight_decay']!r} here"
        )
    return ChainMap(settings, taken)  # type: ignore[arg-type]
