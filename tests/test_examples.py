"""Tests that the examples do what they say, and that the manual's code blocks run."""

import re
import runpy

import pytest
import torch
from helpers.examples import example
from helpers.paths import ROOT

from torchops._build import recipe

BLOCKS = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for index, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
]


def test_swiglu_trains():
    losses = example("swiglu.py")["main"]()
    assert losses[-1] < losses[0] / 10


@pytest.mark.parametrize("name", ["residual_norm.py", "losses.py"])
def test_rows_agree_with_torch(name):
    assert example(name)["main"]() < 1e-4


def test_float8_linear():
    assert 0.01 < example("float8_linear.py")["main"]() < 0.05


@pytest.mark.slow
def test_quantized_checkpoint():
    pytest.importorskip("transformers")
    module = example("quantized_checkpoint.py")
    try:
        module["AutoTokenizer"].from_pretrained(module["MODEL"])
    except OSError as error:
        pytest.skip(f"{module['MODEL']} cannot be downloaded: {type(error).__name__}")
    losses = module["main"](["fp8", "int4"])
    original = losses.pop("bfloat16")
    for format, loss in losses.items():
        assert 0 < abs(loss / original - 1) < (0.3 if "4" in format else 0.05), format


def test_lion_trains_and_takes_its_step():
    module = example("lion.py")
    before, after = module["main"]()
    assert after < before / 20
    p = torch.tensor([1.0, 2.0], requires_grad=True)
    optimizer, p.grad = module["Lion"]([p], 0.125, 2.0), torch.tensor([3.0, -0.5])
    optimizer.step()
    assert p.tolist() == [0.625, 1.625]
    resumed = module["Lion"]([p.detach().bfloat16()])
    resumed.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(resumed.momentum_norms(), [p.grad.norm() / 100], rtol=0.01, atol=0)


@pytest.mark.slow
def test_finetuning_stalls_only_with_nearest_rounding(tmp_path):
    pytest.importorskip("accelerate")
    transformers, module = pytest.importorskip("transformers"), example("finetune.py")
    tokenizers = pytest.importorskip("tokenizers")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(at): at for at in range(128)}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    outcomes = module["main"](str(tmp_path), steps=60, length=32)
    wide, nearest, stochastic, coded = (x.losses[0] - x.losses[60] for x in outcomes.values())
    assert nearest < wide / 3 and stochastic == pytest.approx(wide, rel=0.1)
    assert coded == pytest.approx(wide, rel=0.1)
    held = [x.held_bytes for x in outcomes.values()]
    assert held[2] == pytest.approx(held[0] / 2, rel=0.001)
    assert held[3] == pytest.approx(held[0] * 6.0625 / 16, rel=0.01)


@pytest.mark.stress
def test_pretraining_with_bytes_follows_float32():
    pytest.importorskip("transformers")
    exact, coded = example("pretrain.py")["main"](steps=20, held_out_rows=4).values()
    assert exact[20] < exact[2] - 1 and coded == pytest.approx(exact, rel=0.01)


@pytest.mark.slow
def test_extension(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    plan = recipe.choose()
    with plan.applied():
        example("extension/build.py")["build"](with_cuda=plan.toolkit is not None)
    for device in ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]:
        x, y = torch.arange(1001.0, device=device), torch.ones(1001, device=device)
        torch.ops.example.saxpy_(2.0, x, y)
        assert torch.equal(y, 2 * x + 1) and y._version == 1


@pytest.mark.parametrize("code", BLOCKS)
def test_manual(code, tmp_path, monkeypatch):
    """The manual's code blocks hold their own assertions."""
    for word, package in (
        ("torchvision", "torchvision"),
        ("transformers", "transformers"),
        ("onnx", "onnxscript"),
        (".ort", "onnxruntime"),
    ):
        if word in code:
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "block.py").write_text(code)
    runpy.run_path("block.py")
