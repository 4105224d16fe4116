"""Tiny models with quantised weights, and the dense models that they must equal."""

import copy

import torch

import torchops
from helpers.decoders import decoder, tokens

EXPERTS = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "phimoe": {"num_local_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def model_of(family="llama", device="cpu", dtype=torch.bfloat16, **settings):
    model = decoder(family, device, **EXPERTS.get(family, {}) | settings)
    for name, p in model.named_parameters():
        p.data = (torch.randn_like(p) / 10 if name.endswith("bias") else p.data).to(dtype)
    return model.eval()


def weight_of(model, name):
    path, _, last = name.rpartition(".")
    return getattr(model.get_submodule(path), last).detach().clone()


def quantized_and_dense(stock, format, **options):
    """Returns a quantised copy of the model, and a dense one with the values that it decodes to."""
    model, dense = (
        torchops.nn.quantize(copy.deepcopy(stock), format, **options),
        copy.deepcopy(stock),
    )
    parameters = dict(model.named_parameters())
    for name, p in dense.named_parameters():
        p.data = weight_of(model, name)
        p.requires_grad_(name in parameters and parameters[name].requires_grad)
    return model, dense


def assert_same_weights(found, dense, **tolerance):
    for name, wanted in dense.named_parameters(remove_duplicate=False):
        got = weight_of(found, name).to(wanted.device)
        torch.testing.assert_close(got, wanted, **{"rtol": 0, "atol": 0} | tolerance, msg=name)


def logits(model):
    with torch.no_grad():
        return model(tokens(model.device)).logits


def quantized_names(model):
    names = (x.replace("quantized_", "") for x, _ in model.named_parameters())
    return {x.removesuffix("_data") for x in names if x.endswith("_data")}
