"""Tests the examples that use ONNX and ONNX Runtime."""

import runpy

import pytest
import torch
from helpers.paths import ROOT


def example(name, *packages):
    for package in ("onnxruntime", *packages):
        pytest.importorskip(package)
    return runpy.run_path(str(ROOT / "examples" / name))


@pytest.mark.slow
def test_embeddings():
    """The example itself asserts that Session equals InferenceSession.run."""
    module = example("onnx_embeddings.py", "huggingface_hub", "tokenizers")
    try:
        module["download"]()
    except Exception as error:  # the hub's errors and its HTTP client's have no common base
        pytest.skip(f"{module['REPOSITORY']} cannot be downloaded: {type(error).__name__}")
    similarity = module["main"]()
    assert similarity[0, 1] > 0.5 > similarity[0, 2]


@pytest.mark.stress
def test_shufflenet():
    logits, expected = example("onnx_shufflenet.py", "torchvision", "onnxscript")["main"]()
    assert expected.std(0).mean() > 0.01
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)
