"""Tests ort.Session: its inputs, the memory of its results, and its use from several threads."""

import gc
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import onnx_models as models
from helpers.onnx_models import helper, model, node, onnx, onnxruntime, session, unary, value
from torch._subclasses import FakeTensorMode

from torchops._dtypes import DTYPES, name_of
from torchops._ort import session as session_module
from torchops.ort import Session

# Results are copied out of ONNX Runtime's memory below some size, and shared above it.
SIZES = [4, 100_000]


@pytest.fixture
def bound(monkeypatch):
    """Records the addresses that ONNX Runtime is given, by input name."""
    addresses = {}

    class Binding(session_module.capi.SessionIOBinding):
        def bind_input(self, name, *args):
            addresses[name] = args[-1]
            super().bind_input(name, *args)

    monkeypatch.setattr(session_module, "capi", types.SimpleNamespace(SessionIOBinding=Binding))
    return addresses


def test_dynamic_shapes(device):
    run = session(models.sum_and_product())
    for batch in (1, 7, 0, 3):
        a, b = torch.randn(2, batch, 4)
        results = run(b=b.to(device), a=a.to(device))
        assert list(results) == ["sum", "product"]
        assert torch.equal(results["sum"], a + b)
        assert torch.equal(results["product"], a * b)


@pytest.mark.parametrize("from_file", [False, True])
def test_declared_types(from_file, tmp_path):
    shapes = {"z": ["batch", 3, None], "scalar": [], "any": None}
    proto = model(
        [node("Identity", [name], [name + "_out"]) for name in shapes],
        [value(name, torch.int16, shape) for name, shape in shapes.items()],
        [value(name + "_out", torch.int16, shape) for name, shape in shapes.items()],
    )
    onnx.save(proto, tmp_path / "model.onnx")
    run = Session(tmp_path / "model.onnx") if from_file else session(proto)
    expected = [(torch.int16, ("batch", 3, "?")), (torch.int16, ()), (torch.int16, None)]
    assert list(run.inputs.items()) == list(zip(shapes, expected, strict=True))
    assert list(run.outputs) == [name + "_out" for name in shapes]
    assert list(run.outputs.values()) == expected
    x = torch.ones(2, 3, 1, dtype=torch.int16)
    assert run(z=x, scalar=x[0, 0, 0], any=x)["scalar_out"].shape == ()
    with pytest.raises(ValueError, match=r"'scalar' has shape \[1\].*shape \[\]"):
        run(z=x, scalar=x[0, 0], any=x)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_every_dtype_in_and_out(device, dtype):
    run = session(unary(dtype=dtype))
    for shape in [(3, 5), (), (0, 4), (20_000,)]:
        x = models.any_bits(dtype, *shape)
        assert models.same_bits(run(x=x.to(device))["y"], x)
    x = models.any_bits(dtype, 3, 5)
    assert models.same_bits(run(x=x.to(device)[:, :2])["y"], x[:, :2])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("wrap", [lambda x: x, torch.nn.Parameter, lambda x: x[1:]])
def test_contiguous_input_is_not_copied(bound, strict, wrap):
    x = wrap(torch.randn(5, 3))
    y = session(unary("Neg"), strict=strict)(x=x)["y"]
    assert bound == {"x": x.data_ptr()}
    assert torch.equal(y, -x)
    assert not y.requires_grad


VIEWS = {
    "columns": lambda x: x[..., :5],
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT,
    "expanded": lambda x: x[:1].expand(x.shape),
    "negated": lambda x: x._neg_view(),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_other_layouts_are_gathered(device, view, dtype):
    x = VIEWS[view](torch.randn(2, 3, 4, 8).to(device, dtype))
    assert torch.equal(session(unary())(x=x)["y"], x.float().cpu())


@pytest.mark.parametrize("view", VIEWS)
def test_strict_refuses_other_layouts(view):
    with pytest.raises(ValueError, match="input 'x' is .*strict=True"):
        session(unary(), strict=True)(x=VIEWS[view](torch.randn(2, 3, 4, 8)))


def test_strict_refuses_other_widths():
    with pytest.raises(TypeError, match="'x' is int64.*expects int32.*strict=True"):
        session(unary(dtype=torch.int32), strict=True)(x=torch.arange(3))


@pytest.mark.cuda
def test_strict_refuses_other_devices():
    with pytest.raises(ValueError, match="'x' is on cuda:0.*strict=True"):
        session(unary(), strict=True)(x=torch.ones(3, device="cuda:0"))


@pytest.mark.cuda
def test_cuda_input_is_read_after_the_current_stream():
    run, stream = session(unary()), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.zeros(1000, device="cuda")
        torch.cuda._sleep(50_000_000)
        y = run(x=x.add_(1))["y"]
    assert torch.equal(y, torch.ones(1000))


def test_temporaries_outlive_the_run(device):
    run = session(models.sum_and_product())
    x = torch.randn(50_000, 4, device=device)
    for dtype in (torch.float32, torch.float64):
        total = run(a=(x + 1).to(dtype), b=(x + 2).to(dtype))["sum"]
        assert torch.equal(total, ((x + 1) + (x + 2)).cpu())


def test_int64_ids_for_an_int32_input(device):
    run = session(unary(dtype=torch.int32, shape=["batch", "length"]))
    ids = torch.arange(16, device=device).view(2, 8)
    y = run(x=ids[:, :5])["y"]
    assert y.dtype == torch.int32
    assert y.tolist() == ids[:, :5].tolist()
    ids[1, 2] = 2**40
    with pytest.raises(ValueError, match=f"input 'x' does not fit.*int32.*{2**40}"):
        run(x=ids[:, :5])


def test_float_that_overflows(device):
    with pytest.raises(ValueError, match="input 'x' does not fit.*float16"):
        session(unary(dtype=torch.float16))(x=torch.tensor([1.0, 1e5], device=device))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (torch.float32, torch.int64),
        (torch.int64, torch.float32),
        (torch.bool, torch.int64),
        (torch.uint8, torch.bool),
        (torch.complex64, torch.float32),
    ],
    ids=name_of,
)
def test_other_kinds_are_not_converted(given, wanted):
    with pytest.raises(TypeError, match=f"'x' is {name_of(given)}.*expects {name_of(wanted)}"):
        session(unary(dtype=wanted))(x=torch.ones(2, dtype=given))


def freed(offset):
    x = torch.ones(8)[offset:]
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: torch.ones(3, device="meta"), ValueError, "meta"),
        (lambda: FakeTensorMode().from_tensor(torch.ones(3)), TypeError, "FakeTensor"),
        (lambda: torch.ones(3).to_sparse(), TypeError, "sparse"),
        (lambda: torch.ones(3, 3).to_sparse_csr(), TypeError, "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)]), TypeError, "nested"),
        (lambda: freed(0), ValueError, "freed"),
        (lambda: freed(2), ValueError, "freed"),
        (lambda: torch.ones(3).numpy() * 1j, TypeError, "an array of complex"),
        (lambda: 1.0, TypeError, "float"),
    ],
)
def test_inputs_without_readable_data(make, error, message):
    with pytest.raises(error, match=f"input 'x' must .*{message}"):
        session(unary())(x=make())


def test_vmap_is_refused():
    run = session(unary())
    with pytest.raises(TypeError, match="input 'x' must .*torch.func"):
        torch.vmap(lambda x: run(x=x)["y"])(torch.ones(2, 3))


def test_wrong_names_and_shapes():
    run, x = session(models.sum_and_product()), torch.ones(2, 4)
    expects = r"float32 of shape \['batch', 4\]"
    for feeds, message in [
        ({"a": x}, rf"missing input 'b' \({expects}\)"),
        ({"a": x, "b": None}, "missing input 'b'"),
        ({"a": x, "c": x}, rf"unknown input 'c'.*'a' \({expects}\), 'b'"),
        ({"a": x, "b": x, "c": x}, "unknown input 'c'"),
        ({"a": x, "b": x.view(4, 2)}, rf"'b' has shape \[4, 2\].*{expects}"),
        ({"a": x, "b": x[0]}, rf"'b' has shape \[4\].*{expects}"),
        ({"a": x, "b": torch.ones(3, 4)}, r"'b' has shape \[3, 4\].*'batch' is 2 in input 'a'"),
    ]:
        with pytest.raises(ValueError, match=message):
            run.run(feeds)
    with pytest.raises(TypeError, match="feeds must be a dict"):
        run.run(x)


def test_failure_inside_the_model():
    run = session(models.kv_cache())
    feeds = {"past": torch.zeros(3, 4), "row": torch.ones(1, 4)}
    with pytest.raises(RuntimeError, match="ScatterND"):
        run(position=torch.tensor([[9]]), **feeds)
    assert run(position=torch.tensor([[2]]), **feeds)["present"].sum() == 4


def test_names_that_are_not_identifiers():
    proto = model(
        [node("Add", ["self", "past.0"], ["y"])], [value("self"), value("past.0")], [value("y")]
    )
    feeds = {"self": torch.ones(2), "past.0": torch.ones(2)}
    assert session(proto)(**feeds)["y"].tolist() == [2, 2]
    assert session(proto).run(types.MappingProxyType(feeds))["y"].tolist() == [2, 2]


def test_choice_of_outputs():
    run, x = session(models.sum_and_product()), torch.full((1, 4), 3.0)
    feeds = {"a": x, "b": x}
    results = run.run(feeds, ["product", "product", "sum"])
    assert [(name, y[0, 0].item()) for name, y in results.items()] == [("product", 9), ("sum", 6)]
    assert list(run.run(feeds, ("sum",))) == ["sum"]
    with pytest.raises(ValueError, match="unknown output 'total'.*'sum'.*'product'"):
        run.run(feeds, ["total"])
    with pytest.raises(ValueError, match="outputs must name"):
        run.run(feeds, [])
    with pytest.raises(TypeError, match="outputs must be a list"):
        run.run(feeds, "sum")


def test_input_with_a_default():
    proto = model(
        [node("Add", ["x", "bias"], ["y"])],
        [value("x", shape=[2]), value("bias", shape=[2])],
        [value("y")],
        [models.constant("bias", torch.full((2,), 10.0))],
    )
    run, x = session(proto), torch.ones(2)
    assert list(run.inputs) == ["x", "bias"]
    assert run(x=x, bias=x)["y"].tolist() == [2, 2]
    assert run(x=x)["y"].tolist() == run(x=x, bias=None)["y"].tolist() == [11, 11]


@pytest.mark.parametrize("size", SIZES)
def test_optional_input_and_output(size):
    kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(1, ["n"]))
    proto = model(
        [node("OptionalHasElement", ["x"], ["given"]), node("Identity", ["x"], ["y"])],
        [helper.make_value_info("x", kind)],
        [value("given", torch.bool, []), helper.make_value_info("y", kind)],
    )
    run, x = session(proto), torch.ones(size)
    assert run.inputs == {"x": (torch.float32, ("n",))}
    for results in (run(), run(x=None)):
        assert {name: y.item() for name, y in results.items()} == {"given": False}
    results = run(x=x)
    written = run.run({"x": x}, out={"y": torch.zeros(size)})["y"]
    x.zero_()
    assert results["given"]
    assert results["y"].sum() == written.sum() == size


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_results_outlive_later_calls_and_the_session(size, dtype):
    run = session(unary(dtype=dtype))
    results = [run(x=torch.full((size,), step, dtype=dtype))["y"] for step in range(4)]
    del run
    gc.collect()
    session(unary(dtype=dtype))(x=torch.full((size,), 9, dtype=dtype))
    assert [y.unique().tolist() for y in results] == [[0], [1], [2], [3]]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_results_share_nothing(size, dtype):
    """A result shares no memory with an input, another result, or the model's constants."""
    names = ["x", "same", "twin", "flat", "weight"]
    proto = model(
        [
            node("Identity", ["x"], ["same"]),
            node("Identity", ["same"], ["twin"]),
            node("Reshape", ["x", "shape"], ["flat"]),
        ],
        [value("x", dtype)],
        [value(name, torch.float32 if name == "weight" else dtype) for name in names],
        [models.constant("shape", torch.tensor([-1])), models.constant("weight", torch.ones(size))],
    )
    run = session(proto)
    for _ in range(2):
        x = torch.ones(size, dtype=dtype)
        results = run(x=x)
        x.zero_()
        for name in names:
            assert results[name].eq(1).all(), name
            results[name].zero_()


@pytest.mark.parametrize(
    ("sizes", "copied"),
    [
        ([100_000, 4, 100_000], [False, True, False]),
        ([4, 4, 100_000, 4, 100_000], [True, True, True, True, False]),
    ],
)
def test_small_results_leave_the_arena_and_large_ones_are_copied_once_at_most(
    monkeypatch, sizes, copied
):
    arrays = []
    monkeypatch.setattr(
        "torchops._ort.results.from_numpy", lambda a: arrays.append(a) or torch.from_numpy(a)
    )
    run = session(unary())
    for size in sizes:
        run(x=torch.ones(size))
    assert [array.flags.owndata for array in arrays] == copied


def test_calls_leave_no_objects_behind():
    run, x = session(models.sum_and_product()), torch.ones(2, 4)

    def objects_after(calls):
        for _ in range(calls):
            run.run({"a": x, "b": x.double()}, out={"sum": torch.empty(2, 4)})
        return len(gc.get_objects())

    gc.disable()
    try:
        before = objects_after(10)
        assert objects_after(1000) - before < 100
    finally:
        gc.enable()


def test_eight_threads(device):
    run = session(models.sum_and_product())

    def work(thread):
        kept = []
        for step in range(40):
            x = torch.full((1 + thread * 300, 4), thread * 100.0 + step, device=device)
            kept.append((run(a=x, b=x + 1)["sum"], 2 * (thread * 100 + step) + 1))
        return all(y.eq(expected).all() for y, expected in kept)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_default_device_does_not_move_results():
    run, x = session(unary(dtype=torch.bfloat16)), torch.ones(3, 2, dtype=torch.bfloat16)
    with torch.device("meta"):
        assert run(x=x.T)["y"].is_cpu
        assert run(x=x[:0])["y"].is_cpu


def test_external_data(tmp_path):
    weight = torch.randn(64, 64)
    proto = model(
        [node("Add", ["x", "w"], ["y"])], [value("x")], [value("y")], [models.constant("w", weight)]
    )
    path = tmp_path / "model.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="weights.bin")
    assert path.stat().st_size < 1000
    for source in (path, str(path)):
        assert torch.equal(Session(source)(x=torch.ones(64))["y"], weight + 1)


def test_options_and_providers_are_passed_on(tmp_path):
    options = models.quiet()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    providers = [("CPUExecutionProvider", {})]
    Session(bytearray(unary("Neg").SerializeToString()), options=options, providers=providers)
    assert Session(tmp_path / "model.ort")(x=torch.ones(1))["y"].item() == -1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"path_or_bytes": 3}, TypeError, "path or bytes, got int"),
        ({"path_or_bytes": b""}, ValueError, "no bytes"),
        ({"path_or_bytes": "absent.onnx"}, FileNotFoundError, "absent.onnx"),
        ({"device": "meta"}, ValueError, "device must be"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"device": 0}, TypeError, "device must be"),
        ({"strict": "yes"}, TypeError, "strict must be a bool"),
        ({"options": {}}, TypeError, "options must be"),
        ({"providers": "CPUExecutionProvider"}, TypeError, "providers must be a list"),
        ({"providers": [("CPUExecutionProvider",)]}, TypeError, "providers must be a list"),
        ({"providers": []}, ValueError, "providers must name"),
        ({"providers": ["Abacus"]}, RuntimeError, "has no Abacus"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Session(**{"path_or_bytes": unary().SerializeToString(), **arguments})


def test_results_equal_those_of_inference_session():
    proto, (a, b) = models.sum_and_product(), torch.randn(2, 5, 4)
    plain = onnxruntime.InferenceSession(proto.SerializeToString(), models.quiet())
    expected = plain.run(None, {"a": a.numpy(), "b": b.numpy()})
    assert [y.tolist() for y in session(proto)(a=a, b=b).values()] == [y.tolist() for y in expected]
