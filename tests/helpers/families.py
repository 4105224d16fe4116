"""Builds a tiny model of each family of transformers and diffusers, with inputs for it."""

import copy
import inspect
import warnings

import pytest
import torch

transformers = pytest.importorskip("transformers")

# Each of these settings is shrunk in every config that has it.
TINY = {
    **dict.fromkeys("hidden_size d_model n_embd embed_dim dim emb_dim embedding_size".split(), 32),
    **dict.fromkeys("intermediate_size d_ff n_inner ffn_dim hidden_dim dff mlp_dim".split(), 48),
    **dict.fromkeys("encoder_ffn_dim decoder_ffn_dim ffn_hidden_size".split(), 48),
    **dict.fromkeys("moe_intermediate_size shared_expert_intermediate_size".split(), 16),
    **dict.fromkeys("num_hidden_layers n_layer n_layers num_layers num_decoder_layers".split(), 2),
    **dict.fromkeys("encoder_layers decoder_layers depth".split(), 2),
    **dict.fromkeys("num_attention_heads n_head n_heads num_heads num_key_value_heads".split(), 2),
    **dict.fromkeys("encoder_attention_heads decoder_attention_heads".split(), 2),
    **dict.fromkeys("head_dim d_kv v_head_dim kv_lora_rank q_lora_rank".split(), 16),
    **dict.fromkeys("qk_rope_head_dim qk_nope_head_dim rotary_dim".split(), 8),
    **dict.fromkeys("num_experts num_local_experts n_routed_experts".split(), 4),
    **dict.fromkeys("n_group topk_group first_k_dense_replace".split(), 1),
    **dict.fromkeys(
        "vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input".split(), 128
    ),
    "num_experts_per_tok": 2,
    "word_embed_proj_dim": 32,
    "image_size": 32,
    "patch_size": 8,
    "max_source_positions": 8,
    "num_mel_bins": 8,
}
MAX_PARAMETERS = 3e7


def transformers_families():
    return sorted(transformers.models.auto.modeling_auto.MODEL_MAPPING_NAMES)


def shrunk(settings):
    made = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            made[name] = value | shrunk(value)
        elif name in TINY and type(value) is int:
            made[name] = TINY[name]
        elif name.endswith("layer_types") and value:
            made[name] = [value[0], value[-1]]
        elif name.endswith("token_id") and type(value) is int and value >= 128:
            made[name] = 1
    return made


def transformers_model(family):
    """Returns a model and its inputs. Raises if the tiny settings do not suit the family."""
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**shrunk(kind().to_dict()))
    with torch.device("meta"):
        count = sum(p.numel() for p in transformers.AutoModel.from_config(config).parameters())
    if count > MAX_PARAMETERS:
        raise ValueError(f"it has {count} parameters")
    model = transformers.AutoModel.from_config(config)
    accepted = inspect.signature(model.forward).parameters
    ids = torch.randint(3, 100, (2, 8))
    mask = torch.ones_like(ids)
    mask[0, 6:] = 0
    side = getattr(getattr(config, "vision_config", config), "image_size", 32)
    side = side if type(side) is int else 32
    candidates = {
        "input_ids": {"input_ids": ids, "attention_mask": mask},
        "pixel_values": {"pixel_values": torch.randn(2, 3, side, side)},
        "input_values": {"input_values": torch.randn(2, 2000)},
        "input_features": {"input_features": torch.randn(2, 8, 16)},
    }
    inputs = dict(candidates[model.main_input_name])
    if hasattr(model, "text_projection") and "pixel_values" in accepted:
        inputs |= candidates["pixel_values"]
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = ids[:, :5]
    return model, inputs


def _diffusers_cases():
    def latents(*shape):
        return {"hidden_states": torch.randn(2, *shape), "timestep": torch.tensor([3, 500])}

    text = {"encoder_hidden_states": torch.randn(2, 5, 32)}
    pooled = text | {"pooled_projections": torch.randn(2, 32)}
    sample = {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.tensor([3, 500])}
    blocks = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8}
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2, "in_channels": 4}
    joint = heads | {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    return {
        "UNet2DModel": (
            blocks
            | {"in_channels": 4, "out_channels": 4}
            | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
            | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
            sample,
        ),
        "UNet2DConditionModel": (
            blocks
            | {"cross_attention_dim": 32}
            | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D")}
            | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
            sample | text,
        ),
        "AutoencoderKL": (
            blocks
            | {"down_block_types": ("DownEncoderBlock2D",) * 2}
            | {"up_block_types": ("UpDecoderBlock2D",) * 2},
            {"sample": torch.randn(2, 3, 16, 16)},
        ),
        "DiTTransformer2DModel": (
            heads | {"sample_size": 8},
            latents(4, 8, 8) | {"class_labels": torch.tensor([1, 7])},
        ),
        "PixArtTransformer2DModel": (
            heads | {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 32},
            latents(4, 8, 8)
            | text
            | {"added_cond_kwargs": dict.fromkeys(["resolution", "aspect_ratio"])},
        ),
        "SD3Transformer2DModel": (
            joint | {"sample_size": 8, "caption_projection_dim": 32, "out_channels": 4},
            latents(4, 8, 8) | pooled,
        ),
        "FluxTransformer2DModel": (
            joint | {"num_single_layers": 2, "axes_dims_rope": (4, 6, 6)},
            latents(16, 4) | pooled | {"img_ids": torch.rand(16, 3), "txt_ids": torch.rand(5, 3)},
        ),
        "WanTransformer3DModel": (
            heads | {"out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 48},
            latents(4, 2, 8, 8) | text,
        ),
    }


DIFFUSERS = list(_diffusers_cases())


def tiny_model(family, seed=0):
    """Returns a model in evaluation mode, so that it draws nothing, and inputs for it."""
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):
        if family in DIFFUSERS:
            settings, inputs = _diffusers_cases()[family]
            model = getattr(pytest.importorskip("diffusers"), family)(**settings)
        else:
            model, inputs = transformers_model(family)
    for p in model.parameters():
        if p.is_floating_point():  # Norms start as identities, and many gates at zero.
            p.data += 0.05 * torch.randn_like(p)
    return model.eval(), inputs


def results_and_gradients(model, inputs, autocasts=False):
    """Returns the model's first result, and the gradient of a fixed projection of it."""
    first = next(model.parameters())

    def moved(x):
        is_tensor = isinstance(x, torch.Tensor)
        return (
            x.to(first.device, first.dtype if x.is_floating_point() else None)
            if is_tensor
            else copy.copy(x)
        )

    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(first.device.type, torch.bfloat16, enabled=autocasts):
        result = model(**{name: moved(x) for name, x in inputs.items()})[0]
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(2))
    (result * weights.to(result.device)).sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"result": result.detach(), **grads}


def assert_as_exact_as_stock(ours, theirs, exact):
    """Compares with the errors of stock torch, for the result and for all gradients together."""
    assert {k: (x.dtype, x.shape) for k, x in ours.items()} == {
        k: (x.dtype, x.shape) for k, x in theirs.items()
    }
    for names in (["result"], [name for name in exact if name != "result" and name in ours]):
        got, stock, wanted = (
            torch.cat([each[name].flatten().double() for name in names])
            for each in (ours, theirs, exact)
        )
        error, allowed = ((x - wanted).norm() / wanted.norm() for x in (got, stock))
        assert error <= 2 * allowed + (1e-4 if theirs is exact else 0.01), (
            names[0],
            error,
            allowed,
        )
    if theirs is exact:
        scale = max(x.abs().max() for name, x in exact.items() if name != "result" and x.numel())
        for name, wanted in exact.items():
            assert (ours[name] - wanted).norm() <= 2e-3 * wanted.norm() + 1e-4 * scale, name
