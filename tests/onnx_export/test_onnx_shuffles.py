"""Tests the export to ONNX of shuffle_channel and cat_shuffle."""

import torch
from helpers import onnx_models as models
from helpers.onnx_export import Exported

import torchops
from torchops._dtypes import DTYPES


def test_every_dtype():
    def shuffles(*tensors):
        return [torchops.cat_shuffle([torchops.shuffle_channel(x, 3), x]) for x in tensors]

    exported = Exported(shuffles, *(models.any_bits(dtype, 2, 6, 2) for dtype in DTYPES))
    exported.check(*(models.any_bits(dtype, 3, 6, 500) for dtype in DTYPES), labels=DTYPES)


def test_every_size_is_dynamic(device):
    def shuffles(rows, a, b):
        return [
            torchops.shuffle_channel(rows, 2),
            torchops.shuffle_channel(rows, 1),
            torchops.cat_shuffle([a]),
            torchops.cat_shuffle([a, b, a]),
            *torchops.cat_shuffle([a, b], chunks=2),
            *torchops.cat_shuffle([a, b], chunks=1),
        ]

    exported = Exported(shuffles, torch.ones(3, 8), *torch.ones(2, 2, 6, 3, 4, 5))
    for shape in [(1, 10, 2, 1, 3), (0, 4, 2, 2, 2), (2, 0, 2, 2, 2), (2, 4, 0, 2, 2)]:
        rows, a, b = (torch.randn(size, device=device) for size in (shape[:2], shape, shape))
        exported.check(rows, a.contiguous(memory_format=torch.channels_last_3d), b)


def test_fixed_channels_leave_one_node():
    x = torch.randn(2, 12, 3, 3)
    exported = Exported(torchops.nn.ChannelShuffle(3), x, dynamic=False)
    assert exported.operators == ["Gather"]
    assert torch.equal(exported(x)[0], torch.nn.functional.channel_shuffle(x, 3))
