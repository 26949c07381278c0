import shutil
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest

import relufy
import tiny
from relufy.calibration.optimize import candidates, trials
from relufy.evaluation.repetition import ends_in_loop
from relufy.formats.manifest import Manifest
from relufy.models.checkpoint.loading import open_blocks

QUICK = "--tokens", 1024, "--device", "cpu"


@pytest.fixture(scope="module")
def optimized(cli, checkpoint, text_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("optimized")
    return cli("optimize", checkpoint(), "--out", out, "--data", text_file, *QUICK)


def tensors_of(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


def test_the_default_budget_is_spent_and_kept_on_other_text(cli, checkpoint, optimized, tmp_path):
    assert 0.8 * optimized["max_kl"] < optimized["kl"] <= optimized["max_kl"] <= 0.1
    (other := tmp_path / "other.txt").write_text(" ".join(tiny.documents(40, seed=1)))
    found = cli("evaluate", optimized["out"], "--baseline", checkpoint(), "--data", other, "--tokens", 2048)
    assert found["kl"] == pytest.approx(optimized["kl"], rel=0.3)


def test_a_larger_budget_reads_less(cli, checkpoint, text_file, optimized, tmp_path):
    loose = cli("optimize", checkpoint(), "--out", tmp_path, "--data", text_file, "--max-kl", 0.5, *QUICK)
    assert 0.4 < loose["kl"] <= loose["max_kl"] == 0.5
    assert (
        loose["bytes_per_token"] < optimized["bytes_per_token"]
        and loose["blocks_skipped"] > optimized["blocks_skipped"]
    )
    assert [each.name for each in (tmp_path / ".relufy").iterdir() if each.is_dir()] == []


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_sparsity_is_reached_with_no_data(cli, checkpoint, tmp_path, family):
    result = cli("optimize", checkpoint(family), "--out", tmp_path, "--sparsity", 0.4, *QUICK)
    assert result["max_kl"] is None and result["blocks_skipped"] == pytest.approx(0.4, abs=0.04)
    ids = tiny.token_ids()
    found, expected = (
        relufy.Engine.load(tmp_path, dtype="float32", backend=each).logits(ids) for each in ("cpu", "reference")
    )
    assert (found.argmax(1) == expected.argmax(1)).float().mean() > 0.9


def test_a_budget_beats_a_sparsity(cli, checkpoint, text_file, tmp_path):
    result = cli(
        "optimize", checkpoint(), "--out", tmp_path, "--data", text_file, "--sparsity", 0.8, "--max-kl", 0.2, *QUICK
    )
    assert result["kl"] <= 0.2 and result["blocks_skipped"] < 0.5


def test_every_level_has_the_kl_that_it_states_and_is_picked_by_max_kl(cli, checkpoint, text_file, optimized):
    levels, out = optimized["levels"], optimized["out"]
    assert len(levels) >= 3 and optimized["kl"] in [each["kl"] for each in levels]
    assert all(a["kl"] < b["kl"] and a["bytes_per_token"] > b["bytes_per_token"] for a, b in pairwise(levels))
    evaluate = "evaluate", out, "--baseline", checkpoint(), "--data", text_file, "--tokens", 2048
    for level in levels[0], levels[-1]:
        assert cli(*evaluate, "--max-kl", 1.01 * level["kl"])["kl"] == pytest.approx(level["kl"], rel=0.3)

    def loaded(**options):
        return relufy.Engine.load(out, **options).manifest.level.kl

    assert loaded() == optimized["kl"] and loaded(max_kl=9) == levels[-1]["kl"]
    assert (
        loaded(max_kl=levels[2]["kl"]) == levels[2]["kl"] and loaded(max_kl=0.99 * levels[2]["kl"]) == levels[1]["kl"]
    )
    shown = cli.raw("run", out, "--prompt", "the", "--max-new-tokens", 2, "--max-kl", 1e-9)
    assert not shown.exit_code and "its most accurate one" in shown.stderr


def test_a_level_does_not_apply_to_the_baseline_or_to_a_model_without_levels(cli, checkpoint, optimized):
    assert "has none" in cli.error("run", checkpoint(), "--prompt", "the", "--max-kl", 0.1)
    assert "has none" in cli.error("evaluate", checkpoint(), "--tokens", 64, "--max-kl", 0.1)
    for bad in 0, -1, float("nan"), "0.1", True:
        with pytest.raises(relufy.UserError, match="positive number"):
            relufy.Engine.load(optimized["out"], max_kl=bad)
    assert cli("evaluate", optimized["out"], "--baseline", optimized["out"], "--tokens", 64, "--max-kl", 9)["kl"] > 0


def test_a_size_limit_drops_planes(cli, checkpoint, text_file, optimized, tmp_path):
    command, limit = ("optimize", checkpoint(), "--data", text_file, *QUICK), optimized["bytes"] - 8000
    result = cli(*command, "--out", tmp_path / "small", "--max-size", limit)
    formats = Manifest.read(tmp_path / "small/manifest.json").formats
    assert result["bytes"] <= limit and "planes2" in formats["layer-001"].values() and result["kl"] <= result["max_kl"]
    assert "lowest KL" in cli.error(*command, "--out", tmp_path / "both", "--max-size", limit, "--max-kl", 0.005)


def test_it_backs_off_until_the_answers_hold(cli, checkpoint, text_file, optimized, tmp_path, monkeypatch):
    marks = iter([20 * [True], 20 * [False], 20 * [False]])  # int8's, and then those of two exports
    monkeypatch.setattr(trials.Trials, "_answers", lambda *_: next(marks, 20 * [True]))
    result = cli("optimize", checkpoint(), "--out", tmp_path, "--data", text_file, *QUICK)
    assert result["kl"] < 0.6 * optimized["kl"] and result["answers"] == {"questions": 20, "right": 1, "int8_right": 1}


@pytest.mark.slow
def test_a_mixture_backs_off_from_repetition_loops(cli, text_file, tmp_path, monkeypatch):
    source = tiny.make_model(tmp_path / "source", "mixtral", max_position_embeddings=128)
    command = "optimize", source, "--data", text_file, *QUICK
    plain = cli(*command, "--out", tmp_path / "plain")
    assert plain["loops"]["prompts"] > 8
    marks = iter([8 * [False], 8 * [True], 8 * [True]])
    monkeypatch.setattr(trials, "loops", lambda *_: next(marks, 8 * [False]))
    result = cli(*command, "--out", tmp_path / "careful")
    assert result["kl"] < 0.7 * plain["kl"] and result["loops"] == {"prompts": 8, "count": 0, "int8_count": 0}


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([1, 2, 3] * 16, True),
        ([9, *range(16)] * 4, False),
        ([*range(16)] * 3, True),
        ([7] * 47, False),
        ([7] * 60 + [8], False),
    ],
)
def test_a_loop_is_a_short_period_that_fills_the_end(ids, expected):
    assert ends_in_loop(ids) == expected


def test_it_goes_on_where_it_was_stopped(cli, checkpoint, text_file, optimized, tmp_path, monkeypatch):
    command, calls, observe = (
        ("optimize", checkpoint(), "--out", tmp_path / "out", "--data", text_file, *QUICK),
        [],
        candidates.observe_backward,
    )

    def stopping_once(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return observe(*arguments)

    monkeypatch.setattr(candidates, "observe_backward", stopping_once)
    assert cli.raw(*command).exit_code and not (tmp_path / "out/manifest.json").exists()
    assert "Even 8-bit" in cli.error(*command, "--max-kl", 1e-9)
    assert cli(*command) == optimized | {"out": str(tmp_path / "out")}
    assert len(calls) == 3  # One of the two layers was not quantized again.
    assert tensors_of(tmp_path / "out") == tensors_of(Path(optimized["out"]))


@pytest.mark.slow
def test_it_goes_on_after_a_kill(cli, checkpoint, text_file, optimized, tmp_path):
    command = ["optimize", checkpoint(), "--out", tmp_path, "--data", text_file, *QUICK]
    with subprocess.Popen([sys.executable, "-m", "relufy.cli", *map(str, command)]) as job:
        while job.poll() is None and not list(tmp_path.glob(".relufy/work/*/*/planes-*/result-0")):
            time.sleep(0.005)
        job.kill()
    assert not (tmp_path / "manifest.json").exists()
    assert cli(*command)["kl"] == pytest.approx(optimized["kl"], rel=0.05)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--max-kl", 0], "positive"),
        (["--max-kl", "nan"], "positive"),
        (["--max-kl", 1e-9], "Even 8-bit"),
        (["--max-size", "10kB"], "The smallest export"),
        (["--max-size", "0"], "positive size"),
        (["--max-size", "large"], "not a size"),
        (["--sparsity", 40], "between 0 and 1"),
        (["--tokens", 10], "too few"),
    ],
)
def test_a_mistake_leaves_nothing(cli, checkpoint, tmp_path, options, words):
    assert words in cli.error("optimize", checkpoint(), "--out", tmp_path / "out", *QUICK, *options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("variant", "stage", "activation"),
    [
        ("llama", 1, "threshold"),
        ("llama", 1, "relu"),
        ("llama", 2, "relu"),
        ("gpt2", 1, "shifted-relu"),
        ("qwen3_moe-dense-layer", 1, "drelu"),
    ],
)
def test_a_converted_checkpoint_keeps_its_rules(cli, checkpoint, text_file, tmp_path, variant, stage, activation):
    source, data = checkpoint(variant, stage, activation=activation), ("--data", text_file)
    result = cli("optimize", source, "--out", tmp_path, *data, *QUICK)
    assert result["baseline"] == str(checkpoint(variant))
    added, allowed = (result[key] - result["checkpoint_kl"] for key in ("kl", "max_kl"))
    assert 0 < 0.7 * allowed < added <= allowed <= 0.1 + 1e-9
    plans = open_blocks(str(source)).history.plan, Manifest.read(tmp_path / "manifest.json").history.plan
    for before, after in zip(*(plan.layers for plan in plans), strict=True):
        for site, rule in before.items():
            assert after[site].threshold >= rule.threshold if rule.kind == "threshold" else after[site] == rule
    skipped = [cli("measure-sparsity", each, *data, *QUICK)["blocks_skipped"] for each in (source, tmp_path)]
    assert skipped[0] < skipped[1] == pytest.approx(result["blocks_skipped"], abs=0.03)
    found = cli("evaluate", tmp_path, "--baseline", checkpoint(variant), *data, "--tokens", 2048)
    assert found["kl"] == pytest.approx(result["kl"], rel=0.3)


def test_a_repaired_checkpoint_is_not_measured_on_the_text_that_it_was_repaired_on(
    cli, checkpoint, text_file, tmp_path
):
    data = "--data", text_file, "--device", "cpu"
    unseen = cli("convert", checkpoint(), "--out", tmp_path / "relu", *data, "--tokens", 3072)["perplexity_before"]
    result = cli("optimize", tmp_path / "relu", "--out", tmp_path / "out", *data, "--tokens", 512, "--sparsity", 0.5)
    assert result["baseline_perplexity"] == pytest.approx(unseen, rel=1e-4) and result["tokens"] < 700


def test_a_fine_tuned_checkpoint_spends_the_rest_of_the_budget(cli, checkpoint, text_file, tmp_path):
    data, tuned = ("--data", text_file, *QUICK), tmp_path / "tuned"
    cli("finetune", checkpoint(stage=1, activation="threshold"), "--out", tuned, "--config", "quick", *data)
    result = cli("optimize", tuned, "--out", tmp_path / "loose", "--max-kl", 0.5, *data)
    assert 0.05 < result["checkpoint_kl"] < 0.4 < result["kl"] <= 0.5
    assert not Manifest.read(tmp_path / "loose/manifest.json").dense_prompt
    shown = cli.raw("optimize", tuned, "--out", tmp_path / "tight", "--max-kl", 0.04, *data)
    assert f"--max-kl counts from {tuned} itself" in shown.stderr and f"against {tuned}" in shown.stdout


def test_a_checkpoint_whose_original_is_gone_is_its_own_baseline(cli, text_file, tmp_path):
    cli("convert", tiny.make_model(tmp_path / "in", intermediate_size=64), "--out", tmp_path / "relu", "--no-repair")
    shutil.rmtree(tmp_path / "in")
    result = cli("optimize", tmp_path / "relu", "--out", tmp_path / "out", *QUICK)
    assert (result["baseline"], result["checkpoint_kl"]) == (str(tmp_path / "relu"), 0) and result["kl"] <= 0.1


def test_a_checkpoint_whose_vocabulary_has_grown_is_its_own_baseline(cli, checkpoint, text_file, tmp_path):
    model = relufy.load_model(checkpoint(stage=1))
    model.resize_token_embeddings(tiny.VOCAB + 5, mean_resizing=False)
    model.save_pretrained(shutil.copytree(checkpoint(stage=1), grown := tmp_path / "grown"))
    result = cli("optimize", grown, "--out", tmp_path / "out", "--data", text_file, "--sparsity", 0.5, *QUICK)
    assert result["baseline"] == str(grown)


def test_a_model_without_a_tokenizer(cli, tmp_path):
    result = cli("optimize", tiny.make_model(tmp_path / "in", tokenizer=False), "--out", tmp_path / "out", *QUICK)
    assert result["kl"] <= result["max_kl"] and result["answers"] is None
