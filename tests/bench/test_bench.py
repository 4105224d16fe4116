"""Tests the benchmark's harness, suites and reports. No test depends on how fast anything is."""

import argparse
import copy
import json
import sys
import types
import xml.etree.ElementTree as ElementTree

import pytest
import torch
from helpers.paths import ROOT

import torchops
from torchops._bench import (
    cli,
    comparison,
    data,
    demo,
    gpu,
    harness,
    page,
    report,
    results,
)
from torchops._bench.case import (
    COMPILE,
    COPY,
    EAGER,
    OURS,
    PEAK_BYTES,
    Case,
    Config,
    Deferred,
    Fastest,
    Unavailable,
    Workload,
)
from torchops._bench.suites import header
from torchops._bench.workloads import decoders
from torchops._build import recipe
from torchops._dtypes import DTYPES

CPU = Config(torch.device("cpu"), quick=True)


def command(*arguments):
    parser = argparse.ArgumentParser()
    cli.add_commands(parser.add_subparsers())
    options = parser.parse_args([str(each) for each in arguments])
    return options.run(options)


def raises(error):
    def call():
        raise error

    return call


def measure(contenders, *, check=lambda: None, config=CPU, **options):
    return harness.measure(
        "test", Case("case", lambda: Workload(contenders, check, **options)), config
    )


def timed(name, **seconds):
    """Returns the record of a case whose contenders report the given times."""
    contenders = {peer: lambda value=value: [value] for peer, value in seconds.items()}
    work = Workload(contenders, lambda: None, clock="own")
    return harness.measure("test", Case(name, lambda: work), CPU)


def run_of(*records):
    return results.Run(results.Run.start(CPU).machine, list(records))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "results.json"
    options = ("--quick", "--device", "cpu", "--only", "^float16", "--skip", COMPILE)
    assert command("bench", "cast", *options, "--json", path) == 0
    return path


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("suite", [suite for suite in cli.SUITES if suite != "ort"])
def test_listing_cases_needs_no_device_and_gives_distinct_names(suite, kind):
    if (suite, kind) == ("header", "cpu"):
        assert "needs a GPU" in report.summary(harness.run_suites([suite], CPU, "", None))
        return
    names = [case.name for case in harness.cases_of(suite, Config(torch.device(kind)))]
    assert 0 < len(names) == len(set(names))
    assert suite != "pairs" or len(names) == 289 * (3 if kind == "cpu" else 1)


@pytest.mark.parametrize(
    ("suite", "only"),
    [
        ("cast", "^int"),
        ("pairs", "^(bool|float8_e5m2fnuz) "),
        ("shuffle", "7x7"),
        ("calls", "cast|shuffle"),
        ("fused", "scale|saturate|stochastic|transposed"),
        ("many", ""),
        ("sweep", "1 KiB|8 groups"),
        pytest.param("fused", "normalised|AdamW", marks=pytest.mark.slow),
        pytest.param("transform", "erf|backward|row|disk", marks=pytest.mark.slow),
        pytest.param("rows", "64|rotary|SwiGLU|small", marks=pytest.mark.slow),
        pytest.param("loss", "ignored|token|z-loss", marks=pytest.mark.slow),
        pytest.param("optim", "8bit, 135M, (b|clip)", marks=pytest.mark.slow),
        pytest.param("decoder", "backward|LoRA$", marks=pytest.mark.slow),
        pytest.param("float8", "SwiGLU", marks=pytest.mark.slow),
        pytest.param("weights", "convert bfloat16 to int4", marks=pytest.mark.slow),
        pytest.param("architectures", "ViT", marks=pytest.mark.slow),
        pytest.param("models", "NCHW|training", marks=pytest.mark.slow),
    ],
)
def test_each_suite_passes_its_checks_and_is_timed(suite, only, device):
    if needed := {"models": "torchvision", "decoder": "peft", "architectures": "transformers"}.get(
        suite
    ):
        pytest.importorskip(needed)
    config = Config(torch.device(device), quick=True, skip=frozenset({COMPILE}))
    run = harness.run_suites([suite], config, only, None)
    assert run.cases
    for case in run.cases:
        assert case["status"] == "ok", case
        assert results.seconds(case) > 0
        assert COMPILE not in case["contenders"]
        assert all(each["status"] != "failed" for each in case["contenders"].values()), case
    assert page.markdown(run)


def test_json_records_the_machine_and_each_contender(saved):
    content = json.loads(saved.read_text())
    assert content["machine"]["threads"] == torch.get_num_threads()
    assert content["machine"]["versions"]["torch"] == torch.__version__
    assert content["machine"]["cpu"] and content["machine"]["skipped"] == [COMPILE]
    for case in content["cases"]:
        assert list(case["contenders"]) == [OURS, EAGER, "plain", COPY]
        for outcome in case["contenders"].values():
            assert outcome["seconds"] > 0 and outcome["spread"] >= 0


def test_an_interrupted_run_keeps_its_results(tmp_path, monkeypatch):
    work = Workload({OURS: lambda: None}, lambda: None)
    cases = [Case("first", lambda: work), Case("second", raises(KeyboardInterrupt()))]
    monkeypatch.setattr(harness, "cases_of", lambda *_: cases)
    with pytest.raises(KeyboardInterrupt):
        harness.run_suites(["cast"], CPU, "", tmp_path / "results.json")
    [run] = results.load([tmp_path / "results.json"])
    assert [case["name"] for case in run.cases] == ["first"]


def test_contenders_take_turns_in_both_orders(monkeypatch):
    order = []

    def contender(name):
        return lambda: order[-1:] == [name] or order.append(name)

    monkeypatch.setattr(harness, "_copy", lambda *_: contender(COPY))
    measure({OURS: contender(OURS), EAGER: contender(EAGER)}, traffic=8)
    assert order == [OURS, EAGER, COPY] * 2 + [EAGER, OURS, COPY]


def test_a_trial_picks_the_fastest_alternative(monkeypatch):
    monkeypatch.setattr(harness, "_timer", lambda call, *_: types.SimpleNamespace(sample=call))
    record = measure({OURS: lambda: 1, EAGER: Fastest([lambda: 5, lambda: 2, lambda: 3])})
    assert results.seconds(record, EAGER) == 2


@pytest.mark.parametrize(
    ("suite", "only"),
    [
        ("shuffle", "7x7"),
        ("fused", "(row|block) scale|uint8"),
        ("many", "bfloat16$"),
        ("transform", "tanh|erf"),
    ],
)
def test_the_eager_alternatives_give_the_same_result(suite, only, device):
    cases = harness.cases_of(suite, Config(torch.device(device), quick=True), only)
    assert cases
    for case in cases:
        first, *others = case.prepare().contenders[EAGER].alternatives
        wanted = copy.deepcopy(first())
        for way in others:
            exact = suite in ("shuffle", "many") or "scale" in case.name
            tolerances = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-2, "atol": 1e-2}
            torch.testing.assert_close(way(), wanted, **tolerances)


def test_ligers_patch_reaches_no_other_contender(monkeypatch):
    home = pytest.importorskip("transformers.models.llama.modeling_llama")
    rotary, model = home.apply_rotary_pos_emb, decoders.new_model(CPU)

    def patch(model):
        home.apply_rotary_pos_emb = model.mark = "patched"

    liger = types.SimpleNamespace(apply_liger_kernel_to_llama=patch)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", liger)
    call = decoders.with_liger(model, lambda own, _: (own.mark, home.apply_rotary_pos_emb), None)
    assert home.apply_rotary_pos_emb is rotary and not hasattr(model, "mark")
    assert call() == ("patched", "patched") and home.apply_rotary_pos_emb is rotary


def test_peak_memory_is_shown():
    record = timed("a", torchops=1, eager=2, other=3)
    for outcome, peak in zip(record["contenders"].values(), (2e9, 4e9, 1e9), strict=True):
        outcome[PEAK_BYTES] = peak
    assert "peak: torchops 2.00 GB, eager 4.00 GB, other 1.00 GB" in report.line(record)
    assert "| test: a | other | 3.00 s | 1.00 GB |" in page.markdown(run_of(record))


def test_other_measurements_are_shown_even_if_zero():
    first, second = timed("a", torchops=1), timed("b", torchops=1)
    first["facts"] = {"extra_bytes": 0, "launches": 1, "error": 0.002}
    second["facts"] = {"extra_bytes": 4096, "launches": 1}
    assert "memory beyond the outputs 0 bytes | launches 1" in report.line(first)
    assert "4,096 bytes" in report.summary(run_of(first, second))
    text = page.markdown(run_of(first, second))
    assert "| memory beyond the outputs | test | 2 | 4,096 bytes | b |" in text
    assert "| launches | test | 2 | 1 | all |" in text
    assert "| relative error of the gradients | test | 1 | 0.002 | a |" in text


def test_metrics_are_saved_under_the_released_key():
    assert measure({OURS: lambda: None}, metrics={"error": lambda: 0.5})["facts"] == {"error": 0.5}


@pytest.mark.cuda
def test_peak_memory_is_recorded_for_each_contender():
    x = torch.rand(2**17, device="cuda")
    config = Config(x.device, quick=True)
    contenders = {OURS: lambda: x + 1, EAGER: lambda: (x + 1) * 2, "broken": raises(OSError())}
    record = measure(contenders, config=config, record_peak_bytes=True)
    assert results.peaks(record) == {OURS: x.nbytes, EAGER: 2 * x.nbytes}


def test_a_failing_peer_is_recorded_and_the_others_are_timed():
    record = measure(
        {
            OURS: lambda: None,
            "broken": raises(RuntimeError("no luck")),
            "absent": Deferred(raises(ImportError("no such module"))),
            "unsuited": raises(Unavailable("no toolkit")),
            "skipped": Deferred(pytest.fail),
        },
        config=Config(torch.device("cpu"), True, frozenset({"skipped"})),
    )
    statuses = {name: each["status"] for name, each in record["contenders"].items()}
    assert statuses == {
        OURS: "ok",
        "broken": "failed",
        "absent": "unavailable",
        "unsuited": "unavailable",
    }
    assert "no luck" in report.summary(run_of(record))


def test_a_wrong_result_is_not_timed_and_still_closes():
    closed = []
    record = measure(
        {OURS: pytest.fail},
        check=lambda: data.assert_same(torch.ones(3), torch.tensor([1.0, 2.0, 1.0])),
        close=lambda: closed.append(True),
    )
    assert record["status"] == "failed" and "1 of 3 elements" in record["reason"]
    assert closed and results.seconds(record) is None


def test_the_compiler_is_reset_for_each_case_that_uses_it(monkeypatch):
    resets = []
    monkeypatch.setattr(torch.compiler, "reset", lambda: resets.append(True))
    for peer in (COMPILE, EAGER, COMPILE):
        measure({OURS: lambda: None, peer: lambda: None})
    assert len(resets) == 2


def test_the_fastest_peer_wins_a_case_only_beyond_the_margin():
    run = run_of(
        timed("close", torchops=1.02, eager=1),
        timed("to a baseline", torchops=2, eager=3, plain=1),
        timed("to eager", torchops=1.04, eager=1),
        timed("to both", torchops=2, eager=1.5, **{COMPILE: 1}),
        timed("to another", torchops=3, eager=4, other=1),
    )
    found = [(case["name"], peer) for _, peer, case in comparison.won_by_peers(run.cases)]
    assert found == [("to another", "other"), ("to both", COMPILE), ("to eager", EAGER)]
    assert "test: to another" in report.summary(run)


def test_a_later_file_replaces_the_same_case(tmp_path):
    run_of(timed("a", torchops=1), timed("b", torchops=2)).save(tmp_path / "first")
    run_of(timed("b", torchops=3)).save(tmp_path / "second")
    [run] = results.load([tmp_path / "first", tmp_path / "second"])
    assert [results.seconds(case) for case in run.cases] == [1, 3]


def test_runs_of_different_instruction_sets_stay_apart(tmp_path):
    for number, name in enumerate(("avx2", "avx512"), 1):
        run = run_of(timed("a", torchops=number))
        run.machine["instruction_set"] = name
        run.save(tmp_path / name)
    runs = results.load([tmp_path / "avx2", tmp_path / "avx512"])
    assert [results.seconds(case) for run in runs for case in run.cases] == [1, 2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_large_inputs_vary_up_to_their_last_elements(dtype):
    assert len(data.random(2**21 + 5, dtype, CPU.device)[-64:].float().unique()) > 1


def test_saved_results_list_each_case(saved, capsys):
    assert command("bench", "--from", saved) == 0
    text = capsys.readouterr().out
    assert all(f"[cast] {case['name']} " in text for case in results.load([saved])[0].cases)


def test_results_saved_by_version_0_1_load_whole(tmp_path, capsys):
    run = run_of(timed("a", torchops=1, eager=2))
    target = {"label": "cast", "limit": 1.5, "peers": [EAGER], "figure": "speedup", "mean": False}
    run.cases[0]["targets"] = [target]  # Version 0.1 saved this key, which nothing reads.
    run.save(tmp_path / "old.json")
    assert results.load([tmp_path / "old.json"]) == [run]
    assert command("bench", "--from", tmp_path / "old.json") == 0
    assert "eager 2.00x" in capsys.readouterr().out


def test_the_page_shows_the_best_peer_and_the_cases_that_peers_win():
    text = page.markdown(
        run_of(
            timed("a", torchops=1, eager=9, other=8, plain=0.1),
            timed("b", torchops=2, eager=1, other=3),
            timed("c", torchops=1, eager=2),
        )
    )
    assert "| test | 3 | 1.00 s to 2.00 s |  | eager | 2.00× | 0.50× |" in text
    assert "| test | 1 of 3 | test: b | 2.00 s | eager | 100% |" in text


def test_the_manuals_figures_come_from_the_saved_results(capsys):
    runs = sorted((ROOT / "benchmarks" / "results").glob("*.json"))
    assert runs
    for path in runs:
        assert command("bench", "--from", path, "--markdown") == 0
        assert capsys.readouterr().out == (ROOT / "docs" / f"figures-{path.stem}.md").read_text()


def test_the_chart_is_written_as_svg(saved, tmp_path):
    pytest.importorskip("matplotlib")
    assert command("bench", "--from", saved, "--chart", tmp_path / "chart.svg") == 0
    assert ElementTree.parse(tmp_path / "chart.svg").getroot().tag.endswith("svg")


def test_chart_says_what_to_install(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert command("bench", "--from", saved, "--chart", tmp_path / "chart.svg") == 2
    assert "pip install matplotlib" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [["casts"], ["--only", "("], ["--skip", OURS], ["--device", "tpu"], ["--device", "cuda:99"]],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        command("bench", *arguments)


def test_bad_files_and_empty_selections_are_errors(tmp_path, capsys):
    (tmp_path / "other.json").write_text("[1]")
    assert command("bench", "--from", tmp_path / "other.json") == 2
    assert command("bench", "--from", tmp_path / "missing.json") == 2
    assert command("bench", "cast", "--only", "no such case") == 2
    assert len(capsys.readouterr().err.splitlines()) == 3


def test_a_mismatch_fails_the_demo_and_the_benchmark(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_SUITES", ("cast",))
    assert command("demo", "--device", "cpu") == 0
    assert "match torch" in capsys.readouterr().out
    monkeypatch.setattr(torchops, "cast", lambda x, dtype, out: torch.ones_like(x, dtype=dtype))
    assert command("demo", "--device", "cpu") == 1
    assert "differ from torch" in capsys.readouterr().out
    assert command("bench", "cast", "--quick", "--only", "^int64") == 1


@pytest.mark.stress
def test_the_header_benchmark_compiles():
    if recipe.find_toolkit() is None:
        pytest.skip("no CUDA toolkit")
    try:
        entry = header.build("sm_90")
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert entry(0, 0, None, 0, None, None, None) is None  # No elements means no launch.


@pytest.mark.cuda
def test_launches_and_temporaries_are_counted():
    x = torch.rand(2**20, device="cuda")
    assert gpu.launches(lambda: x + 1) == 1
    assert gpu.launches(lambda: (x + 1) * 2) == 2
    assert gpu.extra_bytes(lambda: x + 1) == 0
    assert gpu.extra_bytes(lambda: (x + 1) * 2) >= x.nbytes
