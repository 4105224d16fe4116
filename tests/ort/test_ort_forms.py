"""Tests what ort.Session takes besides tensors by name: arrays, sequences, strings and maps."""

import json
from pathlib import Path

import numpy
import pytest
import torch
from helpers import onnx_models as models
from helpers.onnx_models import onnx, onnxruntime, session, unary
from torch.testing import assert_close

from torchops._dtypes import DTYPES
from torchops.ort import Session


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=models.ON_CUDA)])
def device(request):
    return request.param


def parsed(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text)


def test_scikit_learns_default_export(device):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.linear_model import LogisticRegression

    x = numpy.random.default_rng(0).normal(size=(40, 3)).astype("float32")
    for labels in (numpy.where(x[:, 0] > 0, "high", "low"), (x[:, 0] > 0) * 5):
        fitted = LogisticRegression().fit(x, labels)
        results = Session(skl2onnx.to_onnx(fitted, x[:1]), device)(torch.from_numpy(x).to(device))
        found, odds = results.values()
        assert isinstance(found, torch.Tensor) == (labels.dtype.kind == "i")
        assert found.tolist() == fitted.predict(x).tolist()
        assert list(odds[0]) == fitted.classes_.tolist()
        assert numpy.allclose(
            [list(row.values()) for row in odds], fitted.predict_proba(x), atol=1e-5
        )


def test_a_sequence_is_a_list_of_tensors(device):
    text = "g (seq(float[n]) s, float[n] x) => (seq(float[n]) t, float[n] y)"
    run = session(parsed(text + "{t = SequenceInsert(s, x) y = Neg(x)}"), device)
    assert run.inputs["s"] == run.outputs["t"] == ("seq(tensor(float))", None)
    x, out = torch.arange(6.0, device=device), torch.zeros(6, device=device)
    for given in ([], [x[::2], x.double().requires_grad_(), numpy.ones(2, "float32")]):
        results = run.run({"s": given, "x": x}, out={"y": out})
        wanted = [torch.as_tensor(each).detach().to(device, x.dtype) for each in (*given, x)]
        assert_close(results, {"t": wanted, "y": -x})
        assert results["y"] is out
    results["t"][-1].zero_()
    assert x.sum() == 15
    for feeds, out, error, message in [
        ({"s": x}, {}, TypeError, "input 's' must be a list of tensors"),
        ({"s": [x.long()]}, {}, TypeError, "input 's' is int64"),
        ({"s": []}, {"t": x}, TypeError, r"out\['t'\] cannot be given"),
        ({"s": []}, {"y": x[:2].clone()}, ValueError, r"out\['y'\] has shape \[2\]"),
    ]:
        with pytest.raises(error, match=message):
            run.run(feeds | {"x": x}, out=out)


@pytest.mark.parametrize("dtype", [torch.uint64, torch.bool, torch.float16])
def test_strings_and_maps_pass_through(device, dtype):
    proto = unary(dtype=dtype)
    words = parsed("g (string[n] s) => (string[n] t) {t = Identity(s)}").graph
    for field in ("node", "input", "output"):
        getattr(proto.graph, field).extend(getattr(words, field))
    odds = models.helper.make_map_type_proto(7, models.helper.make_tensor_type_proto(1, []))
    proto.graph.input.append(models.helper.make_value_info("m", odds))
    run, x = session(proto, device), models.any_bits(dtype, 3)
    assert run.inputs["s"] == ("tensor(string)", ("n",))
    for strings in (["a", "é"], numpy.array(["a", "é"])):
        results = run(x, strings, {1: 0.5})
        assert results["t"].tolist() == ["a", "é"] and models.same_bits(results["y"], x)
        assert results["y"].device.type == device


def test_a_run_that_asks_only_for_tensors_still_uses_io_binding():
    text = "g (bfloat16[n] x) => (bfloat16[n] y, string[1] s)"
    run = session(parsed(text + '{y = Identity(x) s = Constant<value_strings = ["a"]>()}'))
    x = torch.randn(3).bfloat16()
    assert_close(run.run([x], ["y"]), {"y": x})
    assert run.run([x], ["s"])["s"].tolist() == ["a"]
    with pytest.raises(TypeError, match="output 'y' is bfloat16.*NumPy"):
        run(x)


ARRAYS = {
    "plain": lambda x: x,
    "reversed": lambda x: x[::-1, ::2],
    "read-only": lambda x: numpy.frombuffer(x.tobytes(), x.dtype),
    "broadcast": lambda x: numpy.broadcast_to(x[0], (2, 4)),
    "big-endian": lambda x: x.astype(">f4"),
    "misaligned": lambda x: numpy.frombuffer(b"x" + x.tobytes(), x.dtype, offset=1),
    "float64": lambda x: x.astype("float64"),
    "scalar": lambda x: x[1, 1],
    "empty": lambda x: x[:0],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ARRAYS)
def test_numpy_arrays(device, form):
    x = ARRAYS[form](numpy.arange(12, dtype="float32").reshape(3, 4))
    wanted = -torch.tensor(x.tolist(), device=device).view(x.shape)
    assert_close(session(unary("Neg"), device)(x=x)["y"], wanted)
    strict = session(unary("Neg"), strict=True)
    if form in ("plain", "read-only", "scalar", "empty"):
        assert_close(strict(x)["y"], wanted.cpu())
    else:
        with pytest.raises((TypeError, ValueError), match="strict=True refuses"):
            strict(x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_arrays_of_every_dtype(dtype):
    pytest.importorskip("ml_dtypes")
    x = models.any_bits(dtype, 5)
    array = x.view(torch.uint8).numpy().view(str(dtype).removeprefix("torch."))
    assert models.same_bits(session(unary(dtype=dtype))(array)["y"], x)


def test_an_array_that_overlaps_out_is_refused():
    x = torch.ones(4)
    with pytest.raises(ValueError, match="overlaps input 'x'"):
        session(unary()).run([x.numpy()[:3]], out={"y": x[1:]})


def test_inputs_in_model_order(device):
    run = session(parsed("g (float[n] b, float[n] a) => (float[n] y) {y = Sub(b, a)}"), device)
    b, a = torch.randn(2, 4, device=device)
    for results in (run(b, a), run(b, a=a), run.run([b, a]), run.run((b, a), ["y"])):
        assert_close(results, {"y": b - a})
    with pytest.raises(TypeError, match="'b' is given by position and by name"):
        run(b, b=a)
    with pytest.raises(ValueError, match="got 3 inputs, but the model's are 'b'"):
        run(b, a, a)
    with pytest.raises(ValueError, match="missing input 'a'"):
        run(b)


def test_a_model_proto_with_metadata_and_profiling(device, tmp_path):
    proto, options = unary("Neg"), models.quiet()
    models.helper.set_model_props(proto, {"labels": "cat dog"})
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    run = Session(proto, device, options=options)
    assert run(torch.ones(1))["y"].item() == -1
    assert run.get_modelmeta().custom_metadata_map == {"labels": "cat dog"}
    assert "model_run" in {
        event["name"] for event in json.loads(Path(run.end_profiling()).read_text())
    }


def test_run_options(device):
    run, options = session(unary("Neg"), device), onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    x = torch.ones(1 << 20, device=device)
    assert_close(run.run([x], run_options=options)["y"], -x)
    options.terminate = True
    with pytest.raises(Exception, match="terminate"):
        run.run([x], run_options=options)
    with pytest.raises(TypeError, match="run_options must be an onnxruntime.RunOptions"):
        run.run([x], run_options={})
