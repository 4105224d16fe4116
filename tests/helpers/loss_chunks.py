"""Sets the size of a loss's chunks, and measures the work and the memory that a loss takes."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchops._loss import chunks

aten = torch.ops.aten


def chunk_by(monkeypatch, tokens):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 0)
    monkeypatch.setattr(chunks, "FEW_TOKENS", 0)
    monkeypatch.setattr(chunks, "MIN_CHUNK_TOKENS", tokens)


class Spy(TorchDispatchMode):
    """Counts the multiply-adds of all matrix products, and finds the largest tensor made."""

    def __init__(self):
        super().__init__()
        self.work = self.largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
            a, b = [x for x in args if isinstance(x, torch.Tensor)][-2:]
            self.work += a.numel() * b.shape[1]
        if type(result) is torch.Tensor and not op.is_view and not result.is_meta:
            stored = result.untyped_storage().nbytes() // result.element_size()
            self.largest = max(self.largest, min(stored, result.numel()))
        return result
