"""Tests AdamW under transformers' Trainer, Lightning and accelerate."""

import math

import pytest
import torch
from helpers.optimizers import F16, assert_follows, assert_same, parameters

from torchops.optim import AdamW, AdamW8bit, for_trainer


@pytest.fixture
def accelerate():
    """Resets accelerate's settings around the test, because the whole process shares them."""
    module = pytest.importorskip("accelerate")
    module.state.AcceleratorState._reset_state(True)
    yield module
    module.state.AcceleratorState._reset_state(True)


@pytest.fixture
def transformers(accelerate):
    return pytest.importorskip("transformers")


class Regression(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(width, width)

    def forward(self, x):
        return {"loss": (self.layer(x).float() - 30 * x).square().mean()}


def test_trainer_takes_the_steps_of_its_own_adamw(transformers, device, tmp_path):
    data = [{"x": x} for x in torch.randn(16, 8)]

    def run(choose):
        settings = {"adam_beta1": 0.7, "adam_beta2": 0.8, "adam_epsilon": 1e-3, "weight_decay": 0.2}
        args = transformers.TrainingArguments(
            tmp_path,
            learning_rate=0.02,
            max_steps=4,
            save_strategy="no",
            use_cpu=device == "cpu",
            **settings,
        )
        trainer = transformers.Trainer(
            Regression(), args, train_dataset=data, optimizer_cls_and_kwargs=choose(args)
        )
        trainer.train()
        return trainer.optimizer.optimizer

    ours = run(for_trainer)
    assert type(ours) is AdamW
    assert_follows(ours, run(lambda args: None))


def test_trainer_resumes_with_bytes_and_clipping_in_the_step(transformers, device, tmp_path):
    data = [{"x": x} for x in torch.randn(48, 64)]

    def run(checkpoint):
        args = transformers.TrainingArguments(
            tmp_path, max_steps=6, save_steps=3, max_grad_norm=0, use_cpu=device == "cpu"
        )
        choice = for_trainer(args, AdamW8bit, max_grad_norm=1)
        trainer = transformers.Trainer(
            Regression(64), args, train_dataset=data, optimizer_cls_and_kwargs=choice
        )
        trainer.train(checkpoint)
        return trainer.optimizer.optimizer

    whole = run(None)
    assert whole.grad_norm > 1 and any("scales" in own for own in whole.state.values())
    assert_same(run(str(tmp_path / "checkpoint-3")), whole)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_resumes_with_bytes(device, tmp_path):
    lightning, data = pytest.importorskip("lightning.pytorch"), torch.randn(8, 64)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression(64)

        def training_step(self, x):
            return self.model(x)["loss"]

        def configure_optimizers(self):
            return AdamW8bit(self.parameters(), lr=0.01, max_grad_norm=1)

    def run(epochs, checkpoint=None):
        trainer = lightning.Trainer(
            accelerator=device, devices=1, precision="bf16-mixed", max_epochs=epochs, barebones=True
        )
        trainer.fit(Module(), torch.utils.data.DataLoader(data, 4), ckpt_path=checkpoint)
        return trainer

    run(1).save_checkpoint(tmp_path / "half.ckpt")
    assert_same(run(2, tmp_path / "half.ckpt").optimizers[0], run(2).optimizers[0])


def test_for_trainer_follows_the_arguments_and_adds_settings(transformers, tmp_path):
    args = transformers.TrainingArguments(tmp_path, learning_rate=2e-5, use_cpu=True)
    kind, keywords = for_trainer(args, torch.optim.AdamW, eps=0.5, amsgrad=True)
    wanted = {"lr": 2e-5, "betas": (0.9, 0.999), "eps": 0.5, "weight_decay": 0, "amsgrad": True}
    assert kind is torch.optim.AdamW and keywords == wanted
    args.learning_rate = 3e-4  # as a hyperparameter search does for each trial
    assert kind(parameters(), **keywords).defaults["lr"] == 3e-4
    with pytest.raises(ValueError, match="weight_decay must be set in TrainingArguments"):
        for_trainer(args, weight_decay=0.1)
    with pytest.raises(TypeError, match="optimizer must be a subclass of Optimizer"):
        for_trainer(args, AdamW(parameters()))
    with pytest.raises(TypeError, match="args must be a TrainingArguments, got dict"):
        for_trainer({"learning_rate": 2e-5})


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_lightning_clips_in_mixed_precision(device, precision, tmp_path):
    lightning, data = pytest.importorskip("lightning.pytorch"), torch.randn(16, 8)

    def run(kind):
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = Regression()

            def training_step(self, x):
                return self.model(x)["loss"]

            def configure_optimizers(self):
                return kind(self.parameters(), lr=0.01)

        # On the CPU Lightning takes float16 with a scaler only from a plugin.
        scaler = torch.amp.GradScaler(device, init_scale=4.0) if precision == "16-mixed" else None
        trainer = lightning.Trainer(
            accelerator=device,
            devices=1,
            plugins=lightning.plugins.MixedPrecision(precision, device, scaler),
            gradient_clip_val=1,
            max_steps=4,
            barebones=True,
            default_root_dir=tmp_path,
        )
        trainer.fit(Module(), torch.utils.data.DataLoader(data, 4))
        return trainer.optimizers[0]

    ours = run(AdamW)
    assert_follows(ours, run(torch.optim.AdamW))
    assert [own["step"] for own in ours.state.values()] == [4, 4]


def test_accelerate_sees_a_skipped_step(accelerate, device):
    def run(kind):
        accelerator = accelerate.Accelerator(cpu=device == "cpu")
        accelerator.scaler = torch.amp.GradScaler(device)  # it makes none on the CPU
        frozen = torch.ones(3, dtype=F16, device=device)
        optimizer = accelerator.prepare(kind([*(params := parameters(device)), frozen]))
        schedule = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
        skips = []
        for factor in (1, math.inf, 1):
            optimizer.zero_grad()
            accelerator.backward(sum(p.sum() for p in params) * factor)
            optimizer.step()
            schedule.step()
            skips.append(optimizer.step_was_skipped)
        return optimizer, skips, schedule.get_last_lr()

    ours, theirs = run(AdamW), run(torch.optim.AdamW)
    assert ours[1:] == ([False, True, False], [2.5e-4])
    assert_follows(ours[0], theirs[0])
