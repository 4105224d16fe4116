"""Lets files that earlier releases stored still load. test_released.py tests this module.

Pickle finds a class or a function by its module and name. So these names cannot move either, as
stored files hold them:

    torchops._fuse.classes   blank, and the keys of KINDS
    torchops._shufflenet     FusedBlock, FusedStage
    torchops._ops.explain    explain
    torchops._ort            session.Session, and the public functions of dtypes and values
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch

# Early pickles name the public functions by these modules.
_OLD_MODULES = ("_casts", "_shuffles", "_transform")


def register_old_modules(package: ModuleType) -> None:
    """Makes pickle look for the old modules' functions in the package itself."""
    for name in _OLD_MODULES:
        sys.modules[f"{package.__name__}.{name}"] = package


def upgrade_optimizer_group(group: dict[str, Any]) -> None:
    """Changes a loaded parameter group of AdamW, in place, to one that the optimizer accepts."""
    # float32 holds float16 moments exactly, and later ones do not underflow it.
    if group["state_dtype"] is torch.float16:
        group["state_dtype"] = torch.float32
