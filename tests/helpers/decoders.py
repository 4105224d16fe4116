"""Builds small random language models. Importing it skips a test module without transformers."""

import copy

import pytest
import torch

import torchops

transformers = pytest.importorskip("transformers")

# Maps each family of models to the number of norms in one of its layers.
FAMILIES = {"llama": 2, "mistral": 2, "qwen2": 2, "qwen3": 4, "gemma2": 4, "phi3": 2}
LAYERS = 2


def decoder(family="llama", device="cpu", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 101}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": LAYERS}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **sizes | heads | tokens | {"initializer_range": 0.1} | settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, p in model.named_parameters():
        if "norm" in name:
            p.data += 0.2 * torch.randn_like(p)
    return model.to(device, dtype)


def both(*args, **settings):
    """Returns a fused model, and an unfused (stock) one with the same weights."""
    stock = decoder(*args, **settings)
    return torchops.nn.fuse(copy.deepcopy(stock)), stock


def tokens(device="cpu", shape=(2, 9)):
    return torch.randint(2, 101, shape, generator=torch.Generator().manual_seed(1)).to(device)


def outcome(model):
    """Runs a forward and a backward, and returns the logits and each parameter's gradient."""
    ids = tokens(next(model.parameters()).device)
    model.zero_grad()
    result = model(ids, labels=ids)
    result.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"logits": result.logits.detach(), **grads}


def assert_agree(fused, stock):
    torch.testing.assert_close(outcome(fused), outcome(stock), rtol=1e-4, atol=2e-5)


def calls(run):
    """Counts how many times `run` calls torch.ops.torchops.transform."""

    class Count(torch.utils._python_dispatch.TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.total += op is torch.ops.torchops.transform.default
            return op(*args, **(kwargs or {}))

    with Count() as count, torch.no_grad():
        run()
    return count.total


def calls_of(model):
    return calls(lambda: model(tokens(next(model.parameters()).device)))
