"""Records what the running torchops offers and stores, for test_released.py.

Run it once for a release, with the oldest supported torch, and never edit what it wrote:

    PYTHONPATH=.:tests python tests/released/record.py tests/released/<commit>
"""

import argparse
import copy
import functools
import inspect
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from released import layers
from torchvision.models import ShuffleNetV2
from transformers import LlamaConfig, LlamaForCausalLM

import torchops
from torchops._bench import cli
from torchops._dtypes import DTYPES, is_narrow_float, name_of
from torchops._program.primitives import PRIMITIVES


def interface():
    signatures = {}

    def add(name, value):
        if inspect.isclass(value):
            for member, inner in vars(value).items():
                if not member.startswith("_") or member in ("__init__", "__call__"):
                    add(f"{name}.{member}", inner)
        elif inspect.ismodule(value):
            for member in value.__all__:
                add(f"{value.__name__}.{member}", getattr(value, member))
        elif callable(value):
            parameters = inspect.signature(value).parameters.values()
            signatures[name] = [
                [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
                for p in parameters
            ]
        else:
            signatures[name] = None

    for module in (torchops, torchops.onnx, torchops.ort):
        add(module.__name__, module)
    schemas = [s for s in torch._C._jit_get_all_schemas() if s.name.startswith("torchops::")]
    commands = argparse.ArgumentParser().add_subparsers()
    cli.add_commands(commands)
    return {
        "signatures": signatures,
        "schemas": sorted(map(str, schemas)),
        "flags": {name: sorted(p._option_string_actions) for name, p in commands.choices.items()},
        "suites": cli.SUITES,
    }


def text_of(inputs, nodes, layouts, outputs):
    fields = {"inputs": inputs, "nodes": nodes, "layouts": layouts, "outputs": outputs}
    return json.dumps({"version": 1, **fields}, separators=(",", ":"))


def primitive_programs():
    """Yields a program of every primitive in a float, a signed, an unsigned and the bool type."""
    for dtype in (torch.float32, torch.float64, torch.int8, torch.uint64, torch.bool):
        if dtype.is_floating_point:
            a = torch.tensor([0.25, -0.625, 0.875, 1.5, -2.5, 3.25, 7.125, 2], dtype=dtype)
            b = torch.tensor([0.75, 0.5, -1.25, 2, 3, -0.375, 2.5, 2], dtype=dtype)
        else:
            a, b = torch.tensor([[0, 1, -1, 7, -7, 100, -128, 3], [0, 0, 3, 2, 2, 9, -1, 3]])
            a, b = a.to(dtype), b.to(dtype)
        inputs = [a, b, torch.arange(8) % 3 == 0]
        nodes = []
        for name, primitive in PRIMITIVES.items():
            args = [2, 0, 1] if primitive.selects else [0, 1][: primitive.arity]
            if result := primitive.result_type([inputs[i].dtype for i in args]):
                nodes.append([name, name_of(result), args])
        outputs = [[3 + at, 3] for at in range(len(nodes))]
        yield text_of([name_of(x.dtype) for x in inputs], nodes, [[0, 1, 2]], outputs), inputs


def conversion_program():
    """Returns a program of constants, literals, random bits, and both casts to every dtype."""
    nodes = [
        ["constant", "float64", [], (3.0).hex()],
        ["literal", "float64", [], (0.1).hex()],
        ["mul", "float64", [0, 2]],
        ["add", "float64", [4, 3]],
        ["noise", "uint32", [1], [2, 0]],
    ]
    first = 2 + len(nodes) - 1
    for dtype in DTYPES:
        nodes += [[op, name_of(dtype), [5]] for op in ("cast", "saturate")]
        nodes += [["cast", name_of(dtype), [5, 6]]] * is_narrow_float(dtype)
    outputs = [[at, 0] for at in range(first, 2 + len(nodes))]
    x = (torch.randn(4, 6, dtype=torch.float64) * torch.logspace(-3, 12, 6)).t()
    return text_of(["float64", "int64"], nodes, [], outputs), [x, torch.tensor(-11)]


def programs():
    return [
        {"text": text, "inputs": inputs, "results": torch.ops.torchops.transform(inputs, text)}
        for text, inputs in [*primitive_programs(), conversion_program()]
    ]


def stochastic_casts():
    cases = []
    sources = (torch.float32, torch.float64, torch.bfloat16, torch.int64)
    targets = [dtype for dtype in DTYPES if is_narrow_float(dtype)] + [torch.float32]
    for source in sources:
        wide = torch.randn(7, 11, dtype=torch.float64) * torch.logspace(-7, 9, 11)
        x = wide.to(source).t()
        for at, target in enumerate(targets):
            options = {"seed": [0, 7, -3, 2**64 - 5][at % 4], "scale": [None, 0.3][at % 2]}
            cast = functools.partial(torchops.cast, dtype=target, rounding="stochastic", **options)
            many = torchops.cast_many([x, x[1:, ::2]], target, rounding="stochastic", **options)
            fused = torchops.transform(lambda a, cast=cast: (cast(a), cast(a)), x)
            case = {"x": x, "dtype": name_of(target), "options": options}
            cases.append(case | {"cast": cast(x), "cast_many": many, "transform": list(fused)})
    torch.manual_seed(5)
    drawn = torchops.cast(cases[0]["x"], torch.bfloat16, rounding="stochastic")
    return {"cases": cases, "after manual_seed(5)": drawn}


class EveryOperator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x):
        y = torchops.transform(lambda a, w, s: F.silu(a) * w + s, x, self.weight, 0.5)
        y = torchops.shuffle_channel(y, 2)
        left, right = torchops.cat_shuffle([y, x], chunks=2)
        halves = torchops.cast_many([x, -x], torch.float16, scale=[2.0, 3.0])
        stochastic = torchops.cast(x, torch.bfloat16, rounding="stochastic", seed=9)
        written = torchops.cast(x, torch.int8, scale=20, out=torch.empty_like(x, dtype=torch.int8))
        return left, right, torchops.convert_halfs(halves[0]), halves[1], stochastic, written


class RowsAndLists(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(64))

    def forward(self, x, index):
        def rows(a, w, i):
            low, high = F.layer_norm(a, (64,), w).chunk(2, -1)
            joined = torch.cat([-high, low], -1) + a[..., 3:4]
            return joined.softmax(-1), a.gather(-1, i), a.amin(-1), (a > 2).any(-1)

        def round_trips(a):
            formats = ("fp8", "int8", "mxfp8", "mxfp4")
            return tuple(torchops.dequantize(torchops.quantize(a, name)) for name in formats)

        q = torchops.quantize(x, "fp8", block=(2, 16))
        many = torchops.transform_many(lambda a, k: a * k, [x, x[:, ::2].half()], [2.0, 0.5])
        exact = [*torchops.transform(round_trips, x), q.data, torchops.dequantize(q), *many]
        return list(torchops.transform(rows, x, self.weight, index)), exact


class Axes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(8))

    def forward(self, x):
        def axes(a, w):
            y = F.pixel_shuffle(F.group_norm(a, 2, w), 2)
            turned = torch.stack((-y[..., 1::2], y[..., ::2]), -1).flatten(-2)
            return turned.softmax(1), y.mean((0, 2)), a.argmax(1), a[1:] * torch.arange(a.shape[-1])

        return torchops.transform(axes, x, self.weight)


class Gathers(torch.nn.Module):
    def forward(self, rows, index, weights):
        def weighted_sum(rows, index, weights):
            return (rows[index] * weights[..., None]).sum(1)

        return torchops.transform(weighted_sum, rows, index, weights)


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(20, 8))

    def forward(self, x, labels):
        records = (torchops.quantize(y.detach(), "fp8") for y in (x, self.weight))
        product = torchops.linear(*records, dtype=torch.float32)
        return torchops.linear_cross_entropy(x, self.weight, labels, softcap=4.0), product


def quantised():
    x = torch.randn(6, 96) * torch.logspace(-3, 3, 96)
    calls = [(name, {}) for name in ("fp8", "fp8_e5m2", "int8", "mxfp8", "mxfp4", "nvfp4")]
    calls += [
        *((name, {}) for name in ("int4", "uint4", "uint8")),
        ("mxfp4", {"scale_rounding": "even"}),
        ("int8", {"block": "tensor"}),
        ("fp8", {"block": (4, 64), "scale_layout": "columns"}),
        ("mxfp8", {"scale_rounding": "floor", "scale_layout": "swizzled"}),
        ("fp8", {"rounding": "stochastic", "seed": 3}),
        ("nvfp4", {"rounding": "stochastic", "seed": 3, "tensor_scale": 0.5}),
    ]
    cases = []
    for name, options in calls:
        q = torchops.quantize(x, name, **options)
        cases.append({"x": x, "options": options, "q": q, "decoded": torchops.dequantize(q)})
    return cases


def quantised_model(folder):
    """Records a model's pickle, state and export, and the checkpoint of a language model."""
    model = torch.nn.Sequential(torch.nn.Linear(40, 32), torch.nn.Linear(32, 8))
    torchops.nn.quantize(torchops.nn.quantize(model, "uint4", block=16, skip="1"), "nvfp4")
    save_export(model, (x := torch.randn(3, 40),), folder / "weights.pt2")
    torch.save((model, model.state_dict(), x, model(x).detach()), folder / "weights.pickle.pt")

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 8}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))
    torchops.checkpoint.save(torchops.nn.quantize(model, "int4"), folder / "checkpoint")
    torch.save(model(torch.arange(8)[None]).logits.detach(), folder / "logits.pt")


def third_step(optimizer, spread=1):
    """Returns the weights and the state before and after the third step, and its gradients."""
    weights = [p for group in optimizer.param_groups for p in group["params"]]
    for _ in range(3):
        before = copy.deepcopy({"weights": weights, "state": optimizer.state_dict()})
        for weight in weights:
            weight.grad = torch.randn_like(weight).mul_(spread ** torch.rand(weight.shape))
        optimizer.step()
    after = {"weights": weights, "state": optimizer.state_dict()}
    return {"before": before, "gradients": [w.grad for w in weights], "after": after}


def adamw():
    dtypes = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
    weights = [torch.randn(5, 13).to(dtype) for dtype in dtypes]
    last = {"params": weights[1:], "amsgrad": True, "state_dtype": torch.bfloat16, "seed": -9}
    return torchops.optim.AdamW([{"params": weights[:1]}, last], lr=0.01)


def adamw8bit():
    weights = [torch.randn(67, 63).bfloat16(), torch.randn(63, 67).t(), torch.randn(9).bfloat16()]
    groups = [{"params": weights[:1]}, {"params": weights[1:], "amsgrad": True}]
    return torchops.optim.AdamW8bit(groups, lr=0.01, max_grad_norm=1e9)


def save_export(model, args, path, **options):
    exported = torch.export.export(model, args, **options)
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names this machine's folders
    torch.export.save(exported, path)


def main(folder):
    folder.mkdir()
    torch.manual_seed(0)
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    torch.save(programs(), folder / "programs.pt")
    torch.save(stochastic_casts(), folder / "stochastic.pt")

    model, x = EveryOperator(), torch.randn(3, 4, 2, 5)
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    save_export(model, (x,), folder / "exported.pt2", dynamic_shapes=shapes)
    results = model(x := torch.randn(5, 4, 2, 5))
    (gradient,) = torch.autograd.grad(results[0].sum(), model.weight)
    ran = {"exported": {"x": x, "results": [y.detach() for y in results], "gradient": gradient}}

    net = ShuffleNetV2([2, 1, 1], [4, 4, 4, 4, 4], num_classes=3).double().eval()
    net.conv1.append(torch.nn.ChannelShuffle(2))
    torch.save(torchops.nn.fuse_shuffles(net), folder / "shufflenet.pickle.pt")
    x = torch.randn(1, 3, 12, 12, dtype=torch.float64)
    ran["shufflenet"] = {"x": x, "result": net(x).detach()}

    model, args = RowsAndLists(), (torch.randn(5, 64), torch.randint(64, (5, 1)))
    save_export(model, args, folder / "rows.pt2")
    close, exact = model(*args)
    (gradient,) = torch.autograd.grad(close[0].square().sum(), model.weight)
    close = [y.detach() for y in close]
    ran["rows"] = {"args": args, "close": close, "exact": exact, "gradient": gradient}

    block, args = layers.Block(8), (torch.randn(2, 3, 5, 8), torch.randn(2, 5, 8))
    ran["fused"] = {"args": args, "result": block(*args).detach()}
    torch.save(torchops.nn.fuse(block), folder / "fused.pickle.pt")

    model, args = Products(), (torch.randn(6, 8), torch.randint(20, (6,)))
    save_export(model, args, folder / "products.pt2")
    loss, product = model(*args)
    (gradient,) = torch.autograd.grad(loss, model.weight)
    ran["products"] = {"args": args, "results": (loss.detach(), product), "gradient": gradient}

    model, x = Axes(), torch.randn(5, 8, 3, 4)
    save_export(model, (x[:3],), folder / "axes.pt2", dynamic_shapes=shapes)
    results = model(x)
    (gradient,) = torch.autograd.grad(results[0].square().sum(), model.weight)
    ran["axes"] = {"x": x, "results": [y.detach() for y in results], "gradient": gradient}

    gathered = (torch.randn(6, 8, requires_grad=True), torch.randint(6, (4, 2)), torch.randn(4, 2))
    save_export(Gathers(), gathered, folder / "gathers.pt2")
    result = Gathers()(*gathered)
    (gradient,) = torch.autograd.grad(result.square().sum(), gathered[0])
    ran["gathers"] = {"args": gathered, "result": result.detach(), "gradient": gradient}

    model = layers.Labelled(8)
    ran["labelled"] = {"args": args, "results": [y.detach() for y in model(*args)]}
    torch.save(torchops.nn.fuse(model), folder / "labelled.pickle.pt")
    torch.save(ran, folder / "model_results.pt")

    layer, x = torchops.nn.to_float8(torch.nn.Linear(512, 512)), torch.randn(2, 512)
    layer.weight = torch.nn.Parameter(
        (torch.randn(1, 512) / 32).expand(512, -1)
    )  # One row is stored.
    torch.save((layer, x, layer(x).detach()), folder / "float8.pickle.pt")

    quantised_model(folder)
    torch.save(quantised(), folder / "quantised.pt")
    for make, spread in ((adamw, 1), (adamw8bit, 1e-8)):
        torch.save(third_step(optimizer := make(), spread), folder / f"{make.__name__}.pt")
        torch.save(optimizer, folder / f"{make.__name__}.pickle.pt")

    # A pickled model may also hold any of these as an attribute.
    modules = (
        torchops,
        torchops.nn,
        torchops.optim,
        torchops.reference,
        torchops.onnx,
        torchops.ort,
    )
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    torch.save({k: v for k, v in public.items() if callable(v)}, folder / "functions.pickle.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
