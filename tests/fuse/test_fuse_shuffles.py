"""Tests nn.ChannelShuffle, and nn.fuse_shuffles on a ShuffleNetV2."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchops.nn import ChannelShuffle, fuse_shuffles


def called_operators(model, x):
    names = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            names.add(func.name())
            return func(*args, **(kwargs or {}))

    with Watch():
        model(x)
    return names


@pytest.fixture
def stock(device):
    """Returns a small ShuffleNetV2, in float64 so that no convolution algorithm changes results."""
    models = pytest.importorskip("torchvision.models")
    return models.ShuffleNetV2([3, 2, 1], [8, 12, 20, 28, 16], num_classes=5).to(device).double()


@pytest.fixture
def fused(stock):
    return fuse_shuffles(copy.deepcopy(stock))


@pytest.fixture
def images(device):
    return torch.randn(3, 3, 64, 64, dtype=torch.float64, device=device)


def test_channel_shuffle(device):
    x = torch.randn(2, 12, 3, 3, device=device)
    module = ChannelShuffle(3)
    assert torch.equal(module(x), nn.ChannelShuffle(3)(x))
    assert repr(module) == "ChannelShuffle(groups=3)"
    assert not module.state_dict()


@pytest.mark.parametrize(("groups", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError)])
def test_channel_shuffle_checks_groups(groups, error):
    with pytest.raises(error, match="groups"):
        ChannelShuffle(groups)


def test_channels_last_is_kept_under_compile(device):
    x = torch.randn(2, 12, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    got = torch.compile(ChannelShuffle(3), backend="aot_eager", fullgraph=True, dynamic=True)(x)
    assert got.stride() == x.stride()
    assert torch.equal(got, nn.ChannelShuffle(3)(x))


def test_every_stock_shuffle_is_replaced(device):
    class Custom(nn.ChannelShuffle):
        pass

    shared, seen = nn.ChannelShuffle(2), []
    shared.register_forward_hook(lambda *_: seen.append(1))
    model = nn.Sequential(shared, nn.Sequential(nn.ChannelShuffle(3), shared), Custom(2))
    x = torch.randn(2, 12, 3, device=device)
    expected = model(x)
    assert fuse_shuffles(model) is model
    assert [type(m) for m in (model[0], *model[1], model[2])] == [ChannelShuffle] * 3 + [Custom]
    assert torch.equal(model(x), expected)
    assert len(seen) == 4
    assert type(fuse_shuffles(nn.ChannelShuffle(2))) is ChannelShuffle


def test_warns_when_there_is_nothing_to_change(fused):
    for model in (nn.Linear(2, 2), fused):
        with pytest.warns(UserWarning, match="nothing to change") as caught:
            assert fuse_shuffles(model) is model
        assert caught[0].filename == __file__


def test_refuses_what_is_not_a_module():
    with pytest.raises(TypeError, match="model must be a torch.nn.Module"):
        fuse_shuffles(len)


@pytest.mark.slow
def test_torchvision_is_not_imported():
    code = (
        "import sys, torch, torchops; torchops.nn.fuse_shuffles(torch.nn.ChannelShuffle(2));"
        "print('torchvision' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_outputs_gradients_and_state(stock, fused, images, memory_format, training):
    outcomes = []
    for model in (stock, fused):
        model.to(memory_format=memory_format).train(training)
        y = model(images.contiguous(memory_format=memory_format))
        y.square().sum().backward()
        outcomes.append((y, [p.grad for p in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*outcomes)
    assert list(fused.state_dict()) == list(stock.state_dict())


def test_no_stock_concatenation_is_left(fused, images):
    called = called_operators(fused, images[:2])
    assert "torchops::cat_shuffle" in called and "aten::cat" not in called


def test_a_block_and_a_slice_of_a_stage_run_alone(stock, fused, device):
    x = torch.randn(2, 12, 5, 5, dtype=torch.float64, device=device)
    torch.testing.assert_close(fused.stage2[1](x), stock.stage2[1](x))
    torch.testing.assert_close(fused.stage2[1:](x), stock.stage2[1:](x))


@pytest.mark.parametrize(
    "attach",
    [
        lambda block, seen: block.register_forward_hook(lambda m, x, y: seen.extend([*x, y])),
        lambda block, seen: block.register_forward_pre_hook(lambda m, x: seen.extend(x)),
        lambda block, seen: block.register_full_backward_hook(lambda m, x, y: seen.extend(x + y)),
        lambda block, seen: nn.modules.module.register_module_forward_hook(
            lambda m, x, y: seen.append(y) if m is block else None
        ),
    ],
    ids=["forward", "pre", "backward", "global"],
)
def test_hooks_see_the_same_tensors(stock, fused, images, attach):
    seen = [], []
    for model, tensors in zip((stock, fused), seen, strict=True):
        with attach(model.stage2[1], tensors):
            model(images).sum().backward()
    assert seen[0]
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_stay_fused_and_independent(stock, fused, images, duplicate):
    twin = duplicate(fused)
    for parameter in fused.parameters():
        parameter.detach().zero_()
    torch.testing.assert_close(twin(images), stock(images))
    assert "torchops::cat_shuffle" in called_operators(twin, images)


def test_autocast(stock, fused, images, device):
    x = torch.randn(2, 12, 5, 5, device=device)
    with torch.autocast(device, torch.bfloat16):
        got, expected = (model.float().stage2[1](x) for model in (fused, stock))
    assert got.dtype == expected.dtype
    torch.testing.assert_close(got, expected, atol=0.05, rtol=0.05)


def test_compile_keeps_cat_shuffle(stock, fused, images):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    got = torch.compile(fused, backend=backend, fullgraph=True)(images)
    torch.testing.assert_close(got, stock(images))
    assert len(graphs) == 1 and graphs[0].count("= torch.ops.torchops.cat_shuffle") == 6


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_cat_shuffle(stock, fused, images, strict):
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(fused.eval(), (images,), dynamic_shapes=sizes, strict=strict)
    targets = [node.target for node in program.graph.nodes]
    assert targets.count(torch.ops.torchops.cat_shuffle.default) == 6
    torch.testing.assert_close(program.module()(images[:2]), stock.eval()(images[:2]))


def test_symbolic_trace(stock, fused, images):
    """torchvision's feature extraction is built on symbolic_trace."""
    torch.testing.assert_close(torch.fx.symbolic_trace(fused)(images), stock(images))
