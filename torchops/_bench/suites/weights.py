"""Times quantised models: `nn.quantize`, the `convert` command, and LoRA on int4 weights."""

from __future__ import annotations

import copy
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import torchops
from torchops._bench import data, gpu, timing
from torchops._bench.case import FILES, FUSED, OURS, Call, Case, Config, Deferred, Workload
from torchops._bench.workloads import ct_writer, decoders
from torchops._bench.workloads.decoders import Model, Variant

_PEER = "compressed-tensors"
_PRESETS = {"int4": "W4A16", "fp8": "FP8_DYNAMIC"}
_SAMPLES = 3


def cases(config: Config) -> Iterator[Case]:
    yield Case("nn.quantize to int4", partial(_quantize, config))
    yield Case("nn.quantize to int4, first use", partial(_first_use, config))
    for source, format in (("bfloat16", "int4"), ("bfloat16", "fp8"), ("int4", "bfloat16")):
        yield Case(f"convert {source} to {format}", partial(_convert, config, source, format))
    yield Case("LoRA on int4", partial(_lora, config))


def _large_model(config: Config, layers: int) -> Model:
    if not config.cuda or config.quick:
        return decoders.new_model(config, Variant(decoders.CPU_MODEL))
    return decoders.new_model(config, Variant(decoders.WIDE_MODEL), layers)


def _seconds(config: Config, call: Call) -> float:
    timing.wait(config)
    start = time.perf_counter()
    call()
    timing.wait(config)
    return time.perf_counter() - start


def _assert_near(model: Model, stock: Model) -> None:
    found, wanted = (x.model.layers[-1].mlp.down_proj.weight.float() for x in (model, stock))
    if not 0 < (found - wanted.to(found.device)).norm() < 0.12 * wanted.norm().item():
        raise AssertionError("a weight does not decode to its source")


def _quantize(config: Config) -> Workload:
    stock = _large_model(config, 32)

    def job() -> Call:
        return partial(torchops.nn.quantize, copy.deepcopy(stock), "int4")

    return Workload(
        {OURS: lambda: [_seconds(config, job()) for _ in range(_SAMPLES)]},
        lambda: _assert_near(job()(), stock),
        "own",
        record_extra_bytes=False,
        metrics={"beyond_dense_bytes": lambda: gpu.peak_bytes(job())} if config.cuda else {},
    )


def _first_use(config: Config) -> Workload:
    samples = partial(timing.in_new_process, __name__, str(config.device), str(config.quick))
    return Workload({OURS: samples}, lambda: None, "own", record_extra_bytes=False)


def _convert(config: Config, source_format: str, format: str) -> Workload:
    """All contenders find the source in the page cache, and none waits for the disk."""
    from torchops._checkpoint.converting import convert

    root, stock = Path(tempfile.mkdtemp()), _large_model(config, 8).bfloat16()
    source, target = root / "source", root / "target"
    if source_format == "int4":
        torchops.checkpoint.save(torchops.nn.quantize(copy.deepcopy(stock), "int4"), source)
    else:
        stock.save_pretrained(source, max_shard_size="2GB")
    sizes: list[int] = []

    def ours() -> None:
        convert(str(source), target, format, None, (), config.device)

    def check() -> None:
        ours()
        sizes.extend(x.stat().st_size for x in target.iterdir())
        _assert_near(torchops.checkpoint.load(target, device=config.device), stock)

    def files() -> None:
        """Reads the source's files and writes as many bytes as we do, through one buffer."""
        buffer = memoryview(bytearray(1 << 24))
        for file in source.iterdir():
            with file.open("rb", buffering=0) as opened:
                while opened.readinto(buffer):
                    pass
        target.mkdir()
        for at, size in enumerate(sizes):
            with (target / str(at)).open("wb") as written:
                for start in range(0, size, len(buffer)):
                    written.write(buffer[: size - start])

    def peer() -> None:
        from compressed_tensors.entrypoints import convert as theirs

        if format in _PRESETS:
            model = type(stock).from_pretrained(source, device_map=config.device)
            return ct_writer.save(
                ct_writer.round_to_nearest(model, {_PRESETS[format]: ["Linear"]}), target
            )
        theirs.convert_checkpoint(source, target, theirs.CompressedTensorsDequantizer(str(source)))

    def samples(job: Callable[[], None]) -> list[float]:
        def sample() -> float:
            shutil.rmtree(target, ignore_errors=True)
            return _seconds(config, job)

        return [sample() for _ in range(1 if config.quick else _SAMPLES)]

    jobs = {OURS: ours, FILES: files, _PEER: peer}
    contenders = {name: partial(samples, job) for name, job in jobs.items()}
    close = partial(shutil.rmtree, root)
    return Workload(contenders, check, "own", record_extra_bytes=False, close=close)


def _with_nf4(stock: Model, ids: Tensor) -> Call:
    from transformers import BitsAndBytesConfig

    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = type(stock).from_pretrained(
        None,
        config=stock.config,
        state_dict=stock.state_dict(),
        dtype=stock.dtype,
        quantization_config=settings,
        device_map=stock.device,
    )
    model = decoders.with_adapters(model).train()
    return decoders.with_liger(model, decoders.train_with_autocast, ids)


def _lora(config: Config) -> Workload:
    stock, job = decoders.new_model(config), decoders.train_with_autocast
    ids = decoders.new_tokens(config, stock, job)
    plain = decoders.with_adapters(torchops.nn.quantize(copy.deepcopy(stock), "int4"))
    ours = partial(job, torchops.nn.fuse(copy.deepcopy(plain)), ids)
    dense = torchops.nn.fuse(decoders.with_adapters(copy.deepcopy(stock)))
    contenders = {OURS: ours, FUSED: partial(job, dense, ids)}
    peers = {"NF4 and Liger": Deferred(partial(_with_nf4, stock, ids))} if config.cuda else {}

    def check() -> None:
        wide = copy.deepcopy(plain).float()
        exact = torch.stack([job(wide, sequence) for sequence in ids.split(1)]).mean(0)
        data.assert_as_close(ours(), job(plain, ids), exact)

    return Workload(
        {**contenders, **peers},
        check,
        "wall",
        record_extra_bytes=False,
        record_peak_bytes=True,
        metrics={"weight_bytes": lambda: sum(x.nbytes for x in plain.parameters())},
    )


if __name__ == "__main__":
    _config = Config(torch.device(sys.argv[1]), quick=sys.argv[2] == "True")
    _job = partial(torchops.nn.quantize, _large_model(_config, 32), "int4")
    with tempfile.TemporaryDirectory() as os.environ["TORCHOPS_CACHE_DIR"]:
        print(_seconds(_config, _job))
