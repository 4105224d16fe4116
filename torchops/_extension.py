"""Loads the compiled extension as `native`, which registers torch.ops.torchops."""

from typing import Any

from torchops._build import loader

_module, build_record = loader.load()
native: Any = _module
