"""Tests the loss of a fused model, and its logits, which are computed only when they are read."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from helpers.decoders import both, decoder, tokens, transformers
from helpers.loss_chunks import Spy, chunk_by
from torch import nn
from torch.testing import assert_close

from torchops.nn import explain, fuse

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
SHAPE, CLASSES = (4, 16), 1003
LOGITS = 4 * 16 * CLASSES
SMALL = {"vocab_size": CLASSES, "pad_token_id": 0, "decoder_start_token_id": 0}
NARROW = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 4, "vocab_size": CLASSES}


def other(family, auto, **settings):
    config = transformers.AutoConfig.for_model(family, **SMALL | settings)
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()
    for name, x in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith("bias") and x.is_floating_point():
            x.data.normal_(std=0.1)
    return model


class Tiny(nn.Module):
    """A model in nanoGPT's style. `after` stands for whatever a model does with its logits."""

    def __init__(self, after=lambda logits: logits):
        super().__init__()
        self.embedding, self.head, self.after = (
            nn.Embedding(CLASSES, 8),
            nn.Linear(8, CLASSES),
            after,
        )

    def forward(self, ids, labels=None):
        logits = self.after(self.head(self.embedding(ids)))
        shifted = logits[..., :-1, :].contiguous().flatten(0, 1)
        loss = F.cross_entropy(shifted, labels[:, 1:].reshape(-1), label_smoothing=0.1)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def encoder_decoder():
    parts = [MODELS[name]().config for name in ("bert", "gpt2")]
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    config.pad_token_id = config.decoder_start_token_id = 0
    return transformers.EncoderDecoderModel(config).eval()


BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 16}
MODELS = {
    "llama": lambda: decoder("llama", **NARROW, tie_word_embeddings=True),
    "gemma2": lambda: decoder("gemma2", **NARROW, final_logit_softcapping=0.5),
    "cohere": lambda: decoder("cohere", **NARROW, logit_scale=0.25),
    "granite": lambda: decoder("granite", **NARROW, logits_scaling=3.0),
    "mixtral": lambda: decoder("mixtral", **NARROW, output_router_logits=True),
    "gpt2": lambda: other("gpt2", "CausalLM", n_embd=16, n_layer=1, n_head=2, n_positions=16),
    "t5": lambda: other("t5", "Seq2SeqLM", d_model=16, d_ff=16, d_kv=4, num_layers=1),
    "bert": lambda: other("bert", "MaskedLM", **NARROW, num_hidden_layers=1, num_attention_heads=2),
    "bart": lambda: other("bart", "Seq2SeqLM", **BART, encoder_ffn_dim=16, decoder_ffn_dim=16),
    "encoder and decoder": encoder_decoder,
    "plain torch": Tiny,
}


def pair(make, device="cpu"):
    stock = make().to(device)
    return fuse(copy.deepcopy(stock)), stock


def run(model, **options):
    ids = tokens(next(model.parameters()).device, SHAPE)
    return model(ids, labels=ids.where(ids % 3 > 0, -100), **options)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_materialises_no_logits_but_they_can_be_read(device, monkeypatch, name):
    chunk_by(monkeypatch, 8)
    fused, stock = pair(MODELS[name], device)
    with Spy() as spy:
        got = gradients(fused, run(fused).loss)
    assert spy.largest < LOGITS / 2
    assert_close(got, gradients(stock, run(stock).loss), **CLOSE)
    assert "x loss of" in explain(fused).partition("left alone")[0]

    ours, theirs = run(fused), run(stock)
    assert_close((ours.loss, ours.logits + 0), (theirs.loss, theirs.logits), **CLOSE)
    totals = (y.loss + y.logits.square().mean() for y in (ours, theirs))
    assert_close(*map(gradients, (fused, stock), totals), **CLOSE)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "t5"])
def test_dtypes_are_those_of_stock(device, name, autocast):
    models = pair(lambda: MODELS[name]().to(torch.float32 if autocast else torch.bfloat16), device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        ours, theirs = map(run, models)
    assert_close((ours.loss, ours.logits + 0), (theirs.loss, theirs.logits), rtol=0.03, atol=0.1)


def test_num_items_in_batch_and_shift_labels_are_honoured(device):
    shifted = tokens(device, SHAPE).roll(3)
    options = {"num_items_in_batch": torch.tensor(77), "shift_labels": shifted}
    assert_close(*(run(model, **options).loss for model in both(device=device)))


@pytest.mark.parametrize("update", ["optimizer", "by hand", "after evaluation"])
def test_logits_that_are_read_after_the_step_are_those_of_the_forward(device, update):
    fused, stock = pair(MODELS["llama"], device)
    with torch.set_grad_enabled(update != "after evaluation"):
        output = run(fused)
    if update == "after evaluation":
        for p in fused.parameters():
            p.grad = torch.ones_like(p)
    else:
        output.loss.backward()
    address = fused.lm_head.weight.data_ptr()
    if update == "by hand":
        for p in fused.parameters():
            p.data -= p.grad
    else:
        torch.optim.SGD(fused.parameters(), 1).step()
    assert fused.lm_head.weight.data_ptr() == address
    assert_close(output.logits + 0, run(stock).logits, **CLOSE)


@pytest.mark.parametrize("through_data", [False, True])
def test_reading_logits_after_the_weight_is_overwritten_is_an_error(device, through_data):
    model = fuse(Tiny().to(device))
    with torch.no_grad():
        output = run(model)
        (model.head.weight.data if through_data else model.head.weight).add_(1)
    with pytest.raises(RuntimeError, match="overwritten since the forward"):
        output.logits.sum()


def test_a_dropped_output_costs_no_copy_of_the_weight():
    model, copies = fuse(Tiny()), []

    class Clones(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            copies.extend([args[0].shape] if op is torch.ops.aten.clone.default else [])
            return op(*args, **(kwargs or {}))

    with Clones():
        run(model).loss.backward()
        torch.optim.SGD(model.parameters(), 1).step()
    assert copies and model.head.weight.shape not in copies


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 5


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def written(x):
    earlier = x.clone()
    x.mul_(3)
    return x - earlier


READS = {
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    "list": lambda x: torch.tensor(x[0, 0].tolist()),
    "save": saved_and_loaded,
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "float": lambda x: x.double().float().argmax(-1),
    "cat": lambda x: torch.cat([x, x]),
    "write": written,
    "compile": torch.compile(lambda x: x.sin(), backend="aot_eager"),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_way_to_read_lazy_logits(device, mode):
    fused, stock = pair(MODELS["gemma2"], device)
    with mode():
        for name, read in READS.items():
            got = read(run(fused).logits)
            assert type(got) is torch.Tensor, name
            assert_close(got, read(run(stock).logits), **CLOSE, msg=name)
        assert "tensor([[[" in repr(run(fused).logits)


def test_logits_work_in_an_autograd_function_and_the_loss_has_a_second_derivative(device):
    results = []
    for model in pair(Tiny, device):
        first = gradients(model, Halved.apply(run(model).logits).sum())
        (grad,) = torch.autograd.grad(run(model).loss, model.head.weight, create_graph=True)
        results.append((first, gradients(model, grad.square().sum())))
    assert_close(*results, **CLOSE)


def observed(logits):
    logits.register_hook(lambda grad: grad * 2)
    return logits


def copied_without_grad(logits):
    with torch.no_grad():
        return logits.clone().requires_grad_()


@pytest.mark.parametrize(
    "after",
    [
        torch.sigmoid,
        Halved.apply,
        observed,
        copied_without_grad,
        lambda x: x.mul_(2),
        lambda x: x * -3,
    ],
)
def test_a_loss_that_is_not_recognised_runs_as_stock(device, after):
    fused, stock = pair(lambda: Tiny(after), device)
    assert_close(*(gradients(model, run(model).loss) for model in (fused, stock)), **CLOSE)
    assert "loss of Tiny: in its last call" in explain(fused)


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.parametrize(
    "observe",
    [
        lambda y: y.logits.retain_grad(),
        lambda y: y.logits.register_hook(print),
        lambda y: torch.autograd.grad(y.loss, y.logits, allow_unused=True),
        lambda y: y.loss.backward(inputs=[y.logits]),
    ],
)
def test_the_losss_gradient_cannot_be_observed_on_the_logits(observe, is_read):
    output = run(fuse(Tiny()))
    if is_read:
        output.logits.sum()
    with pytest.raises(RuntimeError, match="loss=False"):
        observe(output)


def test_logits_that_a_metric_read_first_still_train(device):
    def total(model):
        output = run(model)
        with torch.inference_mode():
            output.logits.argmax(-1)
        return gradients(model, output.loss + output.logits.square().mean())

    assert_close(*map(total, pair(Tiny, device)), **CLOSE)


def test_kept_outputs_do_not_each_keep_a_copy_of_the_weight():
    kept = []
    for model in pair(lambda: decoder("llama", **NARROW)):
        optimizer, ids, outputs = torch.optim.SGD(model.parameters(), 1), tokens()[:1, :3], []
        for _ in range(6):
            outputs.append(model(ids, labels=ids))
            outputs[-1].loss.backward()
            optimizer.step()
        kept.append([y.logits for y in outputs])
    assert sum(x._compute is not None for x in kept[0]) <= 2
    assert_close([x + 0 for x in kept[0]], kept[1], rtol=1e-3, atol=1e-3)


def test_the_loss_can_be_fused_by_a_second_call():
    model = fuse(decoder(), loss=False)
    assert type(run(model).logits) is torch.Tensor and "was not asked" in explain(model)
    assert type(run(fuse(model)).logits) is not torch.Tensor
    assert type(model(tokens()).logits) is torch.Tensor
    assert type(model.lm_head) is nn.Linear and "forward" not in vars(model.lm_head)


def test_a_head_with_a_hook():
    models = pair(Tiny)
    for model in models:
        model.head.register_forward_hook(lambda module, args, logits: logits * logits)
    assert_close(*(run(model).loss for model in models))
    assert "its head head has hooks" in explain(models[0])


def test_a_checkpoint_around_the_head():
    def make():
        model = Tiny()
        model.head = Checkpointed(model.head)
        return model

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    assert_close(*(gradients(model, run(model).loss) for model in pair(make)), **CLOSE)


def test_a_resized_vocabulary_and_a_pickle():
    fused, stock = both()
    for model in (fused, stock):
        torch.manual_seed(0)
        model.resize_token_embeddings(120, mean_resizing=False)
    torch.save(fused, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(run(loaded).logits) is not torch.Tensor
    assert_close(run(loaded).loss, run(stock).loss)


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]])
def test_peft(device, targets):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    models = pair(lambda: peft.get_peft_model(decoder(), config), device)
    assert_close(*(gradients(model, run(model).loss) for model in models), **CLOSE)
    assert (type(run(models[0]).logits) is torch.Tensor) == ("lm_head" in targets)
    assert ("such as an adapter" in explain(models[0])) == ("lm_head" in targets)


def training_settings(folder, device):
    steps = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    return {"output_dir": str(folder), "use_cpu": device == "cpu", "bf16": True} | steps | quiet


@pytest.mark.slow
def test_trainer_in_mixed_precision(device, tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    from torchops._fuse.head_inputs import HeadInputs

    reads, logits = [], HeadInputs.logits
    monkeypatch.setattr(HeadInputs, "logits", lambda self: reads.append(1) or logits(self))
    data = [{"input_ids": ids, "labels": ids} for ids in tokens(shape=(8, 12))]
    results = []
    for model in both():
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**training_settings(tmp_path, device)),
            train_dataset=data,
            compute_metrics=lambda found: {"size": abs(found.predictions).mean()},
        )
        before, loss = len(reads), trainer.train().training_loss
        assert len(reads) == before
        found = trainer.evaluate(data)
        results.append([loss, found["eval_loss"], float(found["eval_size"])])
    assert len(reads) == 1
    assert_close(*results, rtol=0.01, atol=0)


@pytest.mark.slow
def test_trls_supervised_trainer(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(at): at for at in range(101)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    data = datasets.Dataset.from_dict({"input_ids": tokens(shape=(8, 12)).tolist()})
    results = []
    for model in both():
        settings = trl.SFTConfig(**training_settings(tmp_path, "cpu"))
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        loss, found = trainer.train().training_loss, trainer.evaluate(data)
        results.append([loss, found["eval_loss"], found["eval_entropy"]])
    assert_close(*results, rtol=0.01, atol=0)
