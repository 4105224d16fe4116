"""Tests ONNX's type codes, and the sharing of memory between tensors and OrtValues."""

import gc
import subprocess
import sys

import pytest
import torch
from helpers import onnx_models as models
from helpers.onnx_models import onnx, onnxruntime
from torch.multiprocessing.reductions import StorageWeakRef

from torchops import ort
from torchops._dtypes import DTYPES, name_of

ONNX_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_codes_are_onnxs(dtype):
    name = ONNX_NAMES.get(name_of(dtype), name_of(dtype).upper().replace("_", ""))
    code = getattr(onnx.TensorProto, name)
    assert ort.to_onnx_dtype(dtype) == code
    assert ort.from_onnx_dtype(code) == dtype


@pytest.mark.parametrize("dtype", [torch.complex64, torch.qint8, "float32", None, 1])
def test_unknown_dtype(dtype):
    with pytest.raises(TypeError, match="dtype must be"):
        ort.to_onnx_dtype(dtype)


@pytest.mark.parametrize("code", [0, 8, 14, 22, 999, -1, True, 1.0, "float"])
def test_unknown_code(code):
    with pytest.raises(TypeError, match="code must be"):
        ort.from_onnx_dtype(code)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("shape", [(3, 5), (), (0, 4)], ids=str)
def test_round_trip_shares_memory(device, dtype, shape):
    x = models.any_bits(dtype, *shape).to(device)
    value = ort.to_ortvalue(x)
    assert isinstance(value, onnxruntime.OrtValue)
    assert (value.element_type(), value.shape()) == (ort.to_onnx_dtype(dtype), list(shape))
    assert value.device_name().lower() == device
    back = ort.from_ortvalue(value)
    assert back.device == x.device
    assert models.same_bits(back, x)
    if x.numel():
        assert value.data_ptr() == back.data_ptr() == x.data_ptr()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e5m2], ids=name_of)
def test_device_index_is_kept(dtype):
    index = torch.cuda.device_count() - 1
    value = ort.to_ortvalue(torch.empty(4, dtype=dtype, device=f"cuda:{index}"))
    assert value._get_c_value().__dlpack_device__()[1] == index
    assert ort.from_ortvalue(value).device == torch.device("cuda", index)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.float8_e4m3fn], ids=name_of)
def test_owner_lives_as_long_as_its_views(device, dtype):
    x = models.any_bits(dtype, 64).to(device)
    storage = StorageWeakRef(x.untyped_storage())
    value = ort.to_ortvalue(x)
    del x
    gc.collect()
    assert not storage.expired()
    back = ort.from_ortvalue(value)
    del value
    gc.collect()
    assert not storage.expired()
    del back
    gc.collect()
    assert storage.expired()


def test_value_of_a_temporary_in_a_binding():
    plain = onnxruntime.InferenceSession(models.unary("Neg").SerializeToString(), models.quiet())
    x = torch.arange(100_000.0)
    binding = plain.io_binding()
    binding.bind_ortvalue_input("x", ort.to_ortvalue(x + 1))
    litter = [torch.zeros_like(x) for _ in range(4)]
    binding.bind_output("y")
    plain.run_with_iobinding(binding)
    y = ort.from_ortvalue(binding.get_outputs()[0])
    binding.bind_output("y")
    binding.bind_ortvalue_input("x", ort.to_ortvalue(litter[0]))
    plain.run_with_iobinding(binding)
    assert torch.equal(y, -(x + 1))


def test_value_made_by_onnx_runtime():
    array = torch.arange(6.0).view(2, 3).numpy()
    x = ort.from_ortvalue(onnxruntime.OrtValue.ortvalue_from_numpy(array))
    x[1, 2] = 50
    assert array[1, 2] == 50


def test_offset_view_and_parameter():
    x = torch.arange(12.0).view(4, 3)[1:2]
    assert torch.equal(ort.from_ortvalue(ort.to_ortvalue(x)), x)
    parameter = torch.nn.Parameter(torch.ones(3))
    assert ort.to_ortvalue(parameter).data_ptr() == parameter.data_ptr()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.ones(2, 8)[:, :5], ValueError, "not row-major"),
        (lambda: torch.ones(1).expand(4), ValueError, "not row-major"),
        (lambda: torch.ones(2, 3, 4, 4).to(memory_format=torch.channels_last), ValueError, "row"),
        (lambda: torch.ones(3)._neg_view(), ValueError, "negated"),
        (lambda: torch.ones(3, device="meta"), ValueError, "meta"),
        (lambda: torch.ones(3, dtype=torch.complex64), TypeError, "complex64"),
        (lambda: torch.ones(3).to_sparse(), TypeError, "sparse"),
        (lambda: [1.0], TypeError, "list"),
    ],
)
def test_to_ortvalue_never_copies(make, error, message):
    with pytest.raises(error, match=message):
        ort.to_ortvalue(make())


def test_from_ortvalue_refuses_other_things():
    with pytest.raises(TypeError, match="must be an onnxruntime.OrtValue, got Tensor"):
        ort.from_ortvalue(torch.ones(2))
    proto = models.model(
        [
            models.node("SequenceConstruct", ["x"], ["list"]),
            models.node("Cast", ["x"], ["text"], to=onnx.TensorProto.STRING),
        ],
        [models.value("x")],
        [
            models.helper.make_tensor_sequence_value_info("list", 1, None),
            models.helper.make_tensor_value_info("text", onnx.TensorProto.STRING, None),
        ],
    )
    plain = onnxruntime.InferenceSession(proto.SerializeToString(), models.quiet())
    results = plain.run_with_ort_values(None, {"x": ort.to_ortvalue(torch.ones(2))})
    for result, kind in zip(results, ["seq", "string"], strict=True):
        with pytest.raises(TypeError, match=kind):
            ort.from_ortvalue(result)


@pytest.mark.slow
def test_packages_are_optional():
    code = """
import sys
import torchops
assert not {"onnx", "onnxruntime", "onnxscript"} & sys.modules.keys()
sys.modules.update(onnxruntime=None, onnxscript=None)
for use in (lambda: torchops.ort.Session, lambda: torchops.onnx.translation_table()):
    try:
        use()
    except ImportError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "pip install onnxruntime," in done.stdout
    assert "pip install onnx onnxscript" in done.stdout
