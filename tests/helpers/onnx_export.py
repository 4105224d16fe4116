"""Exports a function and runs it in ONNX Runtime. A test module without onnxscript skips."""

import functools
import warnings

import pytest
import torch

import torchops
from helpers.onnx_models import onnx, session

pytest.importorskip("onnxscript")

from torch.onnx._internal.exporter._registration import onnxscript_apis

# Each export would parse the source of all of torch's own translations again.
onnxscript_apis.get_torchlib_ops = functools.cache(onnxscript_apis.get_torchlib_ops)


class Function(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


class Exported:
    """Exports `fn`, which returns a tensor or a flat sequence. Every size above 1 is dynamic."""

    def __init__(self, fn, *args, dynamic=True, **options):
        self.fn = fn
        shapes = tuple(dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in args)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.proto = torch.onnx.export(
                Function(fn).eval(),
                args,
                dynamic_shapes=(shapes,) if dynamic else None,
                custom_translation_table=torchops.onnx.translation_table(),
                verbose=False,
                **options,
            ).model_proto
        onnx.checker.check_model(self.proto, full_check=True)
        assert {node.domain for node in self.proto.graph.node} <= {""}
        assert not self.proto.functions
        self.session = session(self.proto)

    @property
    def operators(self):
        return [node.op_type for node in self.proto.graph.node]

    def __call__(self, *args):
        return list(self.session.run(dict(zip(self.session.inputs, args, strict=True))).values())

    def check(self, *args, labels=None, ulps=0):
        """Compares the exported model with `fn` itself, which runs on the arguments' device."""
        expected = self.fn(*args)
        expected = [expected] if isinstance(expected, torch.Tensor) else expected
        problems = [
            f"{label}: {problem}"
            for label, got, want in zip(
                labels or range(len(expected)), self(*args), expected, strict=True
            )
            if (problem := difference(got, want.cpu(), args, ulps))
        ]
        assert not problems, "\n".join(problems)


def difference(got, want, args, ulps):
    """Describes how the tensors differ, or returns None. A zero's sign counts, a NaN's does not."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype} {got.shape} for {want.dtype} {want.shape}"
    if want.is_floating_point():
        info, a, b = torch.finfo(want.dtype), got.double(), want.double()
        same = (a == b) & (a.signbit() == b.signbit()) | a.isnan() & b.isnan()
        if ulps:
            same |= (
                b.isfinite() & ((a - b).abs() <= ulps * info.eps * b.abs() + info.tiny) & (b != 0)
            )
    else:
        same = got == want
    if same.all():
        return None
    at = tuple((~same).nonzero()[0].tolist())
    given = [x[at].item() for x in args if x.shape == want.shape]
    return f"{(~same).sum()} differ, first {got[at].item()} for {want[at].item()} at {given}"
