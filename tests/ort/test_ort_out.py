"""Tests ort.Session.run with `out`, which writes results into the caller's tensors."""

import pytest
import torch
from helpers import onnx_models as models
from helpers.onnx_models import model, node, session, unary, value

from torchops._dtypes import DTYPES, name_of


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("shape", [(3, 5), (), (0, 4)], ids=str)
def test_is_written_and_returned(device, dtype, shape):
    x, y = models.any_bits(dtype, *shape), torch.empty(shape, dtype=dtype)
    assert session(unary(dtype=dtype)).run({"x": x.to(device)}, out={"y": y})["y"] is y
    assert models.same_bits(y, x)
    assert y._version > 0


def test_some_outputs():
    run, x = session(models.sum_and_product()), torch.full((2, 4), 3.0)
    buffer = torch.zeros(4, 4)
    results = run.run({"a": x, "b": x}, out={"product": buffer[1:3]})
    assert results["sum"].eq(6).all()
    assert buffer[:, 0].tolist() == [0, 9, 9, 0]
    assert list(run.run({"a": x, "b": x}, ["product"], {"sum": buffer[:2]})) == ["product", "sum"]
    assert buffer[:, 0].tolist() == [6, 6, 9, 0]


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.view(5, 4)])
def test_kv_cache_in_place(alias):
    run, cache, rows = session(models.kv_cache(), strict=True), torch.zeros(5, 4), torch.randn(5, 4)
    for step in range(5):
        feeds = {"past": cache, "position": torch.tensor([[step]]), "row": rows[step : step + 1]}
        run.run(feeds, out={"present": alias(cache)})
    assert torch.equal(cache, rows)


def test_output_that_is_an_input():
    run = session(model([], [value("x", shape=["n"])], [value("x", shape=["n"])]))
    x, y = torch.arange(3.0), torch.zeros(3)
    run.run({"x": x}, out={"x": y})
    run.run({"x": x}, out={"x": x})
    assert x.tolist() == y.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"out\['x'\] has shape \[3\]"):
        run.run({"x": x[:1]}, out={"x": y})


@pytest.mark.parametrize(
    "arrange",
    [
        lambda t, x: (t[:4], x, {"sum": t[1:5]}),
        lambda t, x: (t[2:6], x, {"sum": t[:4]}),
        lambda t, x: (t[:4].T, x, {"sum": t[:4]}),
        lambda t, x: (t[::2], x, {"sum": t[4:]}),
        lambda t, x: (t[:4]._neg_view(), x, {"sum": t[:4]}),
        lambda t, x: (t[:4], t[3:7], {"sum": t[:4]}),
        lambda t, x: (x, x, {"sum": t[:4], "product": t[3:7]}),
        lambda t, x: (x, x, {"sum": t[:4], "product": t[:4]}),
    ],
)
def test_other_overlap_is_refused(arrange):
    buffer = torch.ones(8, 4)
    a, b, out = arrange(buffer, torch.full((4, 4), 5.0))
    with pytest.raises(ValueError, match=r"out\['sum'\].* overlaps|overlaps out\['sum'\]"):
        session(models.sum_and_product()).run({"a": a, "b": b}, out=out)
    assert buffer.eq(1).all()


def test_neighbours_and_overlapping_inputs_are_fine():
    t = torch.ones(7, 4)
    session(models.sum_and_product()).run(
        {"a": t[:2], "b": t[1:3]}, out={"sum": t[3:5], "product": t[5:]}
    )
    assert t[:, 0].tolist() == [1, 1, 1, 2, 2, 1, 1]


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.zeros(2, 4).double(), TypeError, "is float64.*gives float32"),
        (lambda: torch.zeros(2, 5), ValueError, r"has shape \[2, 5\]"),
        (lambda: torch.zeros(4, 2).T, ValueError, "not row-major"),
        (lambda: torch.zeros(2, 4)._neg_view(), ValueError, "negated"),
        (lambda: torch.zeros(2, 4, device="meta"), ValueError, "meta"),
        (lambda: torch.zeros(2, 4, requires_grad=True), ValueError, "requires grad"),
        (inference_tensor, ValueError, "inference tensor"),
        (lambda: None, TypeError, "must be a tensor"),
        pytest.param(
            lambda: torch.zeros(2, 4, device="cuda"), ValueError, "cuda", marks=pytest.mark.cuda
        ),
    ],
)
def test_bad_entry_leaves_the_others_alone(make, error, message):
    x, good = torch.ones(2, 4), torch.zeros(2, 4)
    with pytest.raises(error, match=rf"out\['product'\].*{message}"):
        session(models.sum_and_product()).run(
            {"a": x, "b": x}, out={"sum": good, "product": make()}
        )
    assert not good.any()


def test_bad_out():
    run, x = session(unary()), torch.ones(2)
    with pytest.raises(ValueError, match="out names the unknown output 'z'.*'y'"):
        run.run({"x": x}, out={"z": x})
    with pytest.raises(TypeError, match="out must be a dict"):
        run.run({"x": x}, out=x)


@pytest.mark.parametrize("shape", [["n"], None])
@pytest.mark.parametrize("size", [0, 2, 5])
def test_wrong_dynamic_size(shape, size):
    buffer = torch.zeros(8)
    with pytest.raises(ValueError, match=rf"out\['y'\] has shape \[{size}\]"):
        session(unary("Neg", shape=shape)).run({"x": torch.ones(3)}, out={"y": buffer[:size]})
    assert not buffer.any()


def test_constant_output():
    proto = model(
        [node("Neg", ["w"], ["y"])], [], [value("y")], [models.constant("w", torch.ones(3))]
    )
    assert session(proto).run({}, out={"y": torch.zeros(3)})["y"].tolist() == [-1, -1, -1]


def test_autograd_notices_the_write():
    run, weight, saved = session(unary()), torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * saved).sum()
    run.run({"x": torch.zeros(2)}, out={"y": saved})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(mode):
    with mode():
        y = torch.zeros(2, requires_grad=True)
        session(unary()).run({"x": torch.ones(2)}, out={"y": y})
    assert y.tolist() == [1, 1]
