"""Block-wise commands hold one block at a time, resume where they stopped, and take a new method from one file."""

import gc
import json
import subprocess
import sys
import time
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import relufy
import tiny
from relufy.calibration.pipeline.method import Method, Outcome
from relufy.convert_methods import METHODS
from relufy.hardware import Compute
from relufy.models.checkpoint import writer
from relufy.models.checkpoint.source import BlockSource
from relufy.recipes.convert import convert
from relufy.text_options import TextOptions

LAYERS, IDS = 3, tiny.token_ids()
JOBS = {
    "relu": ["convert"],
    "stage 2": ["convert", "--stage", 2, "--passes", 1, "--norm-sparsity", 0.3],
    "fatrelu": ["convert", "--activation", "fatrelu", "--passes", 1],
    "threshold": ["convert", "--activation", "threshold", "--sparsity", 0.3],
    "int4": ["export", "--weights", "int4"],
    "bf16": ["export"],
    "predictors": ["train-predictors", "--recall", 0.6],
    "optimize": ["optimize", "--sparsity", 0.3],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        act: tiny.make_model(tmp_path_factory.mktemp(act), num_hidden_layers=LAYERS, hidden_act=act)
        for act in ("silu", "relu")
    }


def command(job, models, text_file, out):
    name, *options = JOBS[job]
    model = models["relu" if job == "predictors" else "silu"]
    return name, model, *options, "--data", text_file, "--tokens", 1024, "--out", out


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def watch_reads(monkeypatch, on_read):
    read = BlockSource.stored_block

    def watched(self, layer):
        on_read(block := read(self, layer))
        return block

    monkeypatch.setattr(BlockSource, "stored_block", watched)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_that_is_interrupted_again_and_again_repeats_one_block_each_time(
    cli, models, text_file, tmp_path, monkeypatch, job
):
    reads, stop_at = [], [None]

    def on_read(block):
        reads.append(block.layer)
        if len(reads) == stop_at[0]:
            raise KeyboardInterrupt

    watch_reads(monkeypatch, on_read)
    expected = cli(*command(job, models, text_file, tmp_path / "whole"))
    total, repeated = len(reads), 2 if job in ("int4", "optimize") else 1  # GPTQ reads its block twice.
    stops = sorted({2, total // 2 + 1, total - LAYERS * (job == "predictors")})  # Its last reads are a checksum.
    reads.clear()
    for stop_at[0] in stops:
        assert cli.raw(*command(job, models, text_file, tmp_path / "out")).exit_code
        assert [each.name for each in (tmp_path / "out").iterdir()] == [".relufy"]
    assert cli(*command(job, models, text_file, tmp_path / "out")) == expected | {"out": str(tmp_path / "out")}
    assert len(reads) <= total + repeated * len(stops)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


@pytest.mark.slow
def test_convert_resumes_after_sigkill(cli, models, text_file, tmp_path):
    words = [sys.executable, "-m", "relufy.cli", *map(str, command("relu", models, text_file, tmp_path / "out"))]
    with subprocess.Popen(words) as job:
        while job.poll() is None and not list(tmp_path.glob("out/.relufy/work/*/*/repair-*/result-0")):
            time.sleep(0.002)
        job.kill()
    assert not (tmp_path / "out/config.json").exists()
    for out in "out", "whole":
        cli(*command("relu", models, text_file, tmp_path / out))
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


def test_other_options_or_text_do_not_resume_from_old_work(cli, models, text_file, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (other := tmp_path / "other.txt").write_text(" ".join(tiny.documents(60, seed=1)))
    with monkeypatch.context() as patch:
        patch.setattr("relufy.recipes.convert.write_checkpoint", interrupt)
        assert cli.raw(*command("relu", models, text_file, tmp_path / "out"), "--passes", 1).exit_code
        assert cli.raw(*command("relu", models, other, tmp_path / "out")).exit_code
    for out in "out", "whole":
        cli(*command("relu", models, text_file, tmp_path / out))
    assert files_of(tmp_path / "out") == files_of(tmp_path / "whole")


@pytest.mark.parametrize("job", JOBS)
def test_each_block_is_freed_before_the_next_is_read(cli, models, text_file, tmp_path, monkeypatch, job):
    """Automatic garbage collection is off, because it would come at an unknown time."""
    modules, outers, outer = [], [], BlockSource.outer

    def on_read(block):
        alive = {layer for layer, module in modules if module() is not None}
        assert len(alive - {block.layer}) <= (job == "predictors")  # Its checksum holds one until the next is read.
        modules.append((block.layer, weakref.ref(block.get("down"))))

    def watched_outer(self):
        assert all(each() is None for each in outers)
        outers.append(weakref.ref(model := outer(self)))
        return model

    watch_reads(monkeypatch, on_read)
    monkeypatch.setattr(BlockSource, "outer", watched_outer)
    gc.disable()
    try:
        cli(*command(job, models, text_file, tmp_path))
    finally:
        gc.enable()
    assert len(modules) >= LAYERS


class HalveDown(Method):
    def run(self, pipeline, calibration, held_out):
        def observe(visit):
            visit.block.get("down").weight /= 2
            visit.advance()
            return writer.block_file_tensors(pipeline.source, visit.block)

        return Outcome(self.history.plan, 0, pipeline.forward("halve", calibration, observe).results())


def test_a_new_method_is_one_class_and_one_registration(checkpoint, text_file, tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "halve", "relufy.convert_methods:HalveDown")
    monkeypatch.setattr("relufy.convert_methods.HalveDown", HalveDown, raising=False)
    options = {"stage": 1, "sparsity": None, "repair": True, "passes": 0}
    options |= {
        "text": TextOptions([str(text_file)], None, 256, None, 0),
        "compute": Compute.choose("cpu"),
        "overwrite": False,
    }
    result = convert(str(checkpoint()), tmp_path, activation="halve", **options)
    before, after = (load_file(each / "model.safetensors") for each in (checkpoint(), tmp_path))
    torch.testing.assert_close(after, {name: each / (1 + ("down" in name)) for name, each in before.items()})
    assert result["perplexity_after"] != result["perplexity_before"]


@pytest.mark.parametrize("variant", ["llama", "mixtral"])
def test_a_large_checkpoint_is_written_in_shards(cli, checkpoint, text_file, tmp_path, monkeypatch, variant):
    monkeypatch.setattr(writer, "SHARD_SIZE", "100KB")
    cli("convert", checkpoint(variant), "--out", tmp_path, "--no-repair", "--data", text_file)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    expected = tiny.logits_of(AutoModelForCausalLM.from_pretrained(checkpoint(variant), hidden_act="relu"), IDS)
    for load in AutoModelForCausalLM.from_pretrained, relufy.load_model:
        tiny.assert_near(tiny.logits_of(load(tmp_path), IDS), expected)


@pytest.mark.parametrize("stored", ["head only", "both equal", "both different", "no prefix", "no dtype"])
def test_tied_weights_and_old_layouts_load_as_in_transformers(tmp_path, stored):
    model = tiny.make_model(tmp_path, "gpt2" if stored == "no prefix" else "llama", torch.bfloat16)
    weights = {name: each.clone() for name, each in load_file(model / "model.safetensors").items()}
    if stored == "head only":
        weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    elif stored.startswith("both"):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (1 if stored == "both equal" else 2)
    elif stored == "no dtype":
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | {"dtype": None}))
    save_file({name.removeprefix("transformer."): each for name, each in weights.items()}, model / "model.safetensors")
    ours, theirs = relufy.load_model(model), AutoModelForCausalLM.from_pretrained(model)
    assert torch.equal(tiny.logits_of(ours, IDS), tiny.logits_of(theirs, IDS)) and ours.dtype == torch.bfloat16
    assert (ours.lm_head.weight is ours.get_input_embeddings().weight) == (stored != "both different")


def test_a_missing_expert_is_named(cli, tmp_path):
    file = tiny.make_model(tmp_path / "in", "mixtral") / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items() if "experts.3.w1" not in name}, file)
    assert "layers.0.mlp.experts.gate_up_proj" in cli.error("export", file.parent, "--out", tmp_path / "out")


def test_a_model_that_the_runtime_cannot_run_samples_its_text_in_transformers(cli, tmp_path):
    model = tiny.make_model(tmp_path / "in", "falcon", alibi=True)
    result = cli("convert", model, "--out", tmp_path / "out", "--tokens", 512, "--passes", 0)
    assert result["tokens"] == 512 and result["data"]["sampled"]
