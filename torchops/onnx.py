"""Exports torchops' operators as standard ONNX operators. Needs onnx and onnxscript."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

__all__ = ["translation_table"]


def translation_table() -> dict[Callable[..., Any], Callable[..., Any]]:
    """Returns a new dict for ``torch.onnx.export(..., custom_translation_table=...)``."""
    try:
        import onnxscript  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "torchops.onnx needs two packages: pip install onnx onnxscript", name=error.name
        ) from error
    from torchops._onnx.operators import TRANSLATIONS

    return dict(TRANSLATIONS)
