import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import relufy
import tiny
from engines import decoded, engine_for, float_matmuls
from jobs import before_step, launch, metrics, with_the_weights_of
from relufy.engine.extras.partitions import split
from relufy.engine.loading import CPU
from relufy.formats.storage import open_weights
from relufy.kernels.reference import thresholded

IDS = tiny.token_ids(20)


@pytest.fixture
def six_steps(checkpoint, text_file):
    return [
        "compress",
        checkpoint("llama", 1),
        "--data",
        text_file,
        "--tokens",
        6 * 256,
        "--batch-tokens",
        256,
        "--seq-len",
        32,
    ]


@pytest.fixture(scope="module")
def compressed(cli, text_file, tmp_path_factory):
    @tiny.shared
    def make(source, bits=3, *options):
        out = tmp_path_factory.mktemp("compressed")
        return cli("compress", source, "--out", out, "--bits", bits, "--data", text_file, "--tokens", 2000, *options)[
            "out"
        ]

    return make


def tensor_files(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


def ids_clear_of_thresholds(export):
    """Return a rotation of IDS for which no input is so near its threshold that rounding decides whether it counts."""
    engine, margins = relufy.Engine.load(export, "cpu", "float32", "reference"), []

    def noting_margins(x, matrix, batch):
        margins.append((x.abs() / matrix.threshold - 1).abs().min() if matrix.threshold else 1)
        return thresholded(x, matrix, batch)

    with patch("relufy.kernels.reference.thresholded", noting_margins):
        for ids in (IDS[start:] + IDS[:start] for start in range(len(IDS))):
            margins.clear()
            decoded(engine, ids, len(ids) - 1)
            if min(margins) > 1e-5:
                return ids
    raise AssertionError("Every text has an input at a threshold.")


@pytest.mark.parametrize("backend", ["reference", "cpu", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize(("bits", "stage", "activation"), [(2, 1, "relu"), (3, 1, "threshold"), (4, 2, "relu")])
@pytest.mark.slow
def test_the_kernels_read_it_packed(checkpoint, compressed, backend, bits, stage, activation):
    export = compressed(source := checkpoint("llama", stage, activation=activation), bits)
    added = {(1, "relu"): [bits], (2, "relu"): [8, 8]}.get((stage, activation), [])  # The bypass and the rotation.
    assert [matrix.format.bits for matrix in open_weights(export, CPU).matrices()] == [8, *2 * [*5 * [bits], *added]]
    expected = tiny.logits_of(with_the_weights_of(export, source), ids := ids_clear_of_thresholds(export))
    with float_matmuls():
        engine = relufy.Engine.load(export, dtype="float32", backend=backend)
    tiny.assert_near(decoded(engine, ids, len(ids) - 1), expected[-2:])


@pytest.mark.slow
def test_the_default_dtype_and_a_split_read_it_too(checkpoint, compressed):
    export = compressed(checkpoint("llama", 2), 4)
    expected = relufy.Engine.load(export, "cpu", "float32", "reference").logits(IDS)
    tiny.assert_near(relufy.Engine.load(export, "cpu").logits(IDS), expected, 0.1)
    hot, cold = split(open_weights(export, CPU), [64, 0], CPU)
    tiny.assert_near(decoded(engine_for(hot, "cpu", cold), IDS, len(IDS) - 1), expected[-2:], 2e-3)


@pytest.mark.parametrize("variant", ["llama-biased", "falcon-40b", "opt", "gpt_neox", "gpt2"])
@pytest.mark.slow
def test_the_export_is_the_model_that_was_trained(cli, checkpoint, tmp_path, variant):
    (tmp_path / "text.txt").write_text(" ".join(tiny.documents(3)), "utf-8")
    text, source = ["--data", tmp_path / "text.txt", "--tokens", 96], checkpoint(variant, 1)
    options = "--lr", 1e-9, "--bits", 4, "--set", "held_out_tokens=0"  # It trains on the very text that is scored.
    trained = cli("compress", source, "--out", tmp_path / "out", *text, *options)
    found = cli("evaluate", tmp_path / "out", "--baseline", source, *text, "--dtype", "float32")
    assert torch.tensor(found["perplexity"]).log() == pytest.approx(trained["loss"], abs=0.02) and found["kl"] < 0.2


@pytest.mark.slow
def test_training_comes_closer_to_the_original_than_its_start(cli, checkpoint, compressed, tmp_path):
    (tmp_path / "other.txt").write_text(" ".join(tiny.documents(8, seed=9)), "utf-8")
    options = "--tokens", "12k", "--batch-tokens", 192
    before, after = (
        cli(
            "evaluate",
            compressed(checkpoint(), 2, *options, *rate),
            "--baseline",
            checkpoint(),
            "--data",
            tmp_path / "other.txt",
        )["kl"]
        for rate in (["--lr", 1e-9], [])
    )
    assert after < 0.9 * before


@pytest.mark.slow
def test_a_stopped_run_ends_as_one_left_alone_and_keeps_no_saves(cli, six_steps, tmp_path, monkeypatch):
    result = cli(*six_steps, "--out", tmp_path / "alone", "--set", "gradient_checkpointing=true")
    assert result["bytes"] == sum(file.stat().st_size for file in (tmp_path / "alone").glob("[!.]*"))
    command = [*six_steps, "--out", tmp_path / "out", "--resume"]
    with monkeypatch.context() as patch:
        before_step(patch, 2, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        for _ in range(2):
            assert "Continue with --resume" in cli.error(*command, code=1)
    assert "bits was 3 and is 2" in cli.error(*command, "--bits", 2)
    assert "bits was 3 and is None" in cli.error("finetune", *command[1:])
    assert not cli(*command)["already_done"] and cli(*command)["already_done"]
    assert tensor_files(tmp_path / "out") == tensor_files(tmp_path / "alone")
    assert not (tmp_path / "out/checkpoints").exists()
    assert cli("run", tmp_path / "out", "--prompt", "the cat", "--max-new-tokens", 2, "--lazy")["token_ids"]


@pytest.mark.parametrize("fsdp", ["false", "true"])
@pytest.mark.slow
def test_two_processes_cluster_as_one(cli, six_steps, tmp_path, fsdp):
    cli(*six_steps, "--out", tmp_path / "one")
    launch(*six_steps, "--set", f"fsdp={fsdp}", out=tmp_path / "two")
    assert metrics(tmp_path / "two", "kl") == pytest.approx(metrics(tmp_path / "one", "kl"), rel=0.01)
    one, two = (relufy.Engine.load(tmp_path / name, dtype="float32").logits(IDS) for name in ("one", "two"))
    tiny.assert_near(two, one, 0.05)


def test_it_needs_nothing_but_a_model_and_trains_in_bf16(cli, tmp_path):
    source = tiny.make_model(tmp_path / "in", dtype=torch.bfloat16)
    assert cli("compress", source, "--out", tmp_path / "out", "--tokens", 400, "--dtype", "bf16")["bits"] == 3


def test_what_it_cannot_do_is_refused(cli, six_steps, checkpoint, compressed, tmp_path):
    assert "`lora`" in cli.error(*six_steps, "--out", tmp_path, "--set", "lora=true")
    assert "export" in cli.error("compress", compressed(checkpoint(), 2), "--out", tmp_path)
    assert cli.raw(*six_steps, "--out", tmp_path, "--bits", 5).exit_code == 2


@pytest.mark.slow
def test_the_baselines_run_through(checkpoint, text_file):
    script = Path(__file__).parents[2] / "scripts/rounding_baselines.py"
    command = [sys.executable, script, checkpoint("gpt2"), "--data", text_file, "--text", text_file, "--tokens", "200"]
    figures = [float(line.split(": ")[1]) for line in subprocess.check_output(command, text=True).splitlines()]
    assert len(set(figures)) == 2
