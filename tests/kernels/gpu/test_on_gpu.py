"""Every command with --device cuda, on a real GPU under scripts/gpu_check.sh and otherwise on a fake one."""

import weakref
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from pretend_gpu import using_gpu

import relufy
import tiny
from relufy.calibration.gram import BAND
from relufy.calibration.ridge import Ridge
from relufy.data import sampler

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.gpu]
REAL = tiny.TRITON_DEVICE.type == "cuda"
FP32 = ["--dtype", "float32"]
# Triton's interpreter takes a second per token, so without a GPU most cases use the reference backend.
BACKEND = ["--backend", "triton" if REAL else "reference"]


@pytest.fixture
def gpu(cli):
    def run(*args):
        with using_gpu():
            return cli(*args, "--device", "cuda")

    return run


@pytest.fixture
def cpu(cli):
    return lambda *args: cli(*args, "--device", "cpu")


@pytest.fixture
def data(text_file):
    return ["--data", text_file, "--tokens", 1024]


@pytest.fixture
def on_both(gpu, cpu, data, text_file, tmp_path):
    """Run a command that writes a model on each device, and give each model's KL from the original."""

    def run(command, model, *options, original=None, on_gpu=FP32):
        gpu(command, model, "--out", tmp_path / "gpu", *data, *options, *on_gpu)
        cpu(command, model, "--out", tmp_path / "cpu", *data, *options)
        judging = ["--baseline", original or model, "--data", text_file, "--tokens", 384]
        judging += [] if command == "convert" else ["--backend", "reference"]  # It has nothing to compile.
        return [cpu("evaluate", tmp_path / name, *judging)["kl"] for name in ("gpu", "cpu")]

    return run


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, ["--stage", 2]) for family in tiny.FAMILIES),
        ("llama", ["--no-repair"]),
        ("llama", ["--activation", "drelu"]),
        ("llama", ["--activation", "shifted-relu", "--sparsity", 0.7]),
        ("llama", ["--activation", "fatrelu", "--sparsity", 0.7]),
        ("llama", ["--activation", "threshold"]),
    ],
    ids=str,
)
def test_convert_agrees_with_the_cpu(on_both, checkpoint, family, options):
    found, expected = on_both("convert", checkpoint(family), *options)
    assert found == pytest.approx(expected, rel=0.1)


def test_convert_in_the_gpus_own_precision_is_near_the_cpu(on_both, checkpoint):
    found, expected = on_both("convert", checkpoint(), on_gpu=[])
    assert found == pytest.approx(expected, rel=0.25)


def test_ridge_regression_reads_only_the_triangle_that_it_has_filled():
    torch.manual_seed(0)
    parts, solutions = (torch.randn(900, BAND + 37), torch.randn(900, 5), torch.rand(900, 1) + 0.5), []
    with using_gpu():
        for device in map(torch.device, ("cuda", "cpu")):
            ridge = Ridge(BAND + 37, 5, device, biased=True)
            ridge.add(*(each.to(device) for each in parts))
            solutions.append(ridge.solve(torch.ones(5, BAND + 37, device=device)).cpu())
    torch.testing.assert_close(*solutions, atol=1e-4, rtol=0)


def test_optimize_agrees_with_the_cpu(on_both, checkpoint, monkeypatch):
    if not REAL:
        monkeypatch.setattr(sampler, "RuntimeOptions", partial(sampler.RuntimeOptions, backend="reference"))
    found, expected = on_both("optimize", checkpoint(), "--max-kl", 0.3)
    assert found == pytest.approx(expected, rel=0.25)


def test_convert_keeps_one_block_on_the_gpu(gpu, checkpoint, data, tmp_path):
    model, blocks, together = checkpoint(), weakref.WeakSet(), set()

    def watch(module, _):
        if hasattr(module, "self_attn"):
            blocks.add(module)
        together.add(tuple({block.self_attn.layer_idx for block in blocks if next(block.parameters()).is_cuda}))

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        gpu("convert", model, "--out", tmp_path, *data)
    assert together - {()} == {(0,), (1,)}


def test_text_is_sampled_on_the_gpu(gpu, cpu, tmp_path):
    model = tiny.make_model(tmp_path / "new", intermediate_size=100)  # A new model has no cached sampled text.
    options = ["--data", "self", "--tokens", 1024]
    sampled_on = set()

    def watch(module, _, output):
        if getattr(output, "past_key_values", None) is not None:  # Measuring uses no KV cache.
            sampled_on.add(output[0].device.type)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        found = gpu("measure-sparsity", model, *options, *FP32)
    assert sampled_on == {"cuda"}
    assert found["perplexity"] == pytest.approx(cpu("measure-sparsity", model, *options)["perplexity"], rel=0.25)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_measure_sparsity_agrees_with_the_cpu(gpu, cpu, checkpoint, data, tmp_path, family):
    command = ["measure-sparsity", checkpoint(family, 2), *data]
    found, expected = gpu(*command, *FP32, "--report", tmp_path / "report.html"), cpu(*command)
    assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=0.02)
    # The first layer's shifts are quantiles of this text's few words, so in each channel one word lies right at zero.
    assert found["sparsity"] == pytest.approx(expected["sparsity"], abs=0.02)
    assert "<html" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("options", [[], BACKEND], ids=str)
def test_evaluate_agrees_with_the_cpu(gpu, cpu, checkpoint, text_file, options):
    model = checkpoint("llama", 1, activation="threshold")
    command = ["evaluate", model, "--baseline", checkpoint(), "--data", text_file, "--tokens", 96]
    found, expected = gpu(*command, *FP32, *options), cpu(*command)
    assert [found["perplexity"], found["kl"]] == pytest.approx([expected["perplexity"], expected["kl"]], rel=0.02)


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--lora", "--set", "gradient_checkpointing=true"],
        ["--dtype", "float16"],
        ["--set", "distill=0.2", "--set", "match=1", "--set", "sparsity=0.6"],
    ],
    ids=str,
)
def test_finetune_learns(gpu, cpu, checkpoint, text_file, tmp_path, options):
    start, data = checkpoint("llama", 1), ["--data", text_file, "--tokens", 4096]
    gpu("finetune", start, "--out", tmp_path, *data, "--lr", 0.01, *options)
    assert cpu("measure-sparsity", tmp_path, *data)["perplexity"] < cpu("measure-sparsity", start, *data)["perplexity"]


def test_finetune_resumes_where_it_would_have_gone(gpu, checkpoint, data, tmp_path):
    command = ["finetune", checkpoint("llama", 2), "--out", tmp_path, *data, "--batch-tokens", 192, *FP32]
    whole = gpu(*command, "--save-every", 2)
    (tmp_path / "config.json").unlink()  # This file is written last, so the run looks interrupted.
    resumed = gpu(*command, "--resume")
    assert not resumed["already_done"] and resumed["loss"] == pytest.approx(whole["loss"], rel=1e-3)


def test_compress_agrees_with_the_cpu(on_both, checkpoint):
    found, expected = on_both("compress", checkpoint("llama", 1), original=checkpoint())
    assert found == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("stage", [0, 2])
def test_int4_agrees_with_the_cpu(on_both, checkpoint, stage):
    found, expected = on_both("export", checkpoint("llama", stage), "--weights", "int4")
    assert found == pytest.approx(expected, rel=0.25)


def test_powerinfers_file_agrees_with_the_cpu(gpu, cpu, data, tmp_path):
    gguf = pytest.importorskip("gguf")
    model, found = tiny.make_model(tmp_path / "in", hidden_size=96, hidden_act="relu"), []
    for name, run in (("gpu", gpu), ("cpu", cpu)):
        run("export", model, "--out", tmp_path / name, "--format", "powerinfer", *data, *FP32)
        (file,) = (tmp_path / name).glob("*.gguf")
        file.write_bytes(b"GGUF" + file.read_bytes()[4:])  # PowerInfer has its own magic
        tensors = {each.name: torch.tensor(each.data).float() for each in gguf.GGUFReader(file).tensors}
        # A predictor's factors may differ in sign, so their norms are compared.
        found.append({key: each.norm() if "fc" in key else each for key, each in tensors.items()})
    torch.testing.assert_close(*found, rtol=0.02, atol=0)


def test_predictors_made_and_used_on_the_gpu_agree_with_the_cpu(gpu, cpu, checkpoint, text_file, tmp_path):
    options = ["--data", text_file, "--tokens", 4096, "--heads", "--look-ahead", "--recall", 0.8, *FP32]
    found, expected = (
        run("train-predictors", checkpoint("llama", 1), "--out", tmp_path / name, *options)["layers"]
        for name, run in (("gpu", gpu), ("cpu", cpu))
    )
    for key in ("recall", "predicted_active"):
        assert [layer[key] for layer in found] == pytest.approx([layer[key] for layer in expected], abs=0.03)
    ids = tiny.token_ids(90 if REAL else 2)
    with using_gpu():
        engine = relufy.Engine.load(tmp_path / "gpu", dtype="float32")
        first = engine.logits(ids)
        # A race between the streams would show as a change.
        assert all(torch.equal(engine.logits(ids), first) for _ in range(5 if REAL else 1))
    tiny.assert_near(first, relufy.Engine.load(tmp_path / "gpu", "cpu", backend="reference").logits(ids), 1e-3)


@pytest.mark.parametrize("stage", [1, 2])
def test_many_programs_give_the_same_bits_on_every_run(cpu, data, tmp_path, stage):
    """A race between programs would change the result. Only a real GPU has races, so a fake one runs a small case."""
    sizes = {"hidden_size": 1536, "intermediate_size": 4000, "max_position_embeddings": 1024, "initializer_range": 0.03}
    model = tiny.make_model(tmp_path / "in", **(sizes if REAL else {"num_hidden_layers": 1}))
    cpu("convert", model, "--out", tmp_path / "out", "--stage", stage, "--no-repair", *data)
    ids = tiny.token_ids(700 if REAL else 1)
    with using_gpu():
        engine = relufy.Engine.load(tmp_path / "out")
        first = engine.logits(ids)
        assert engine.backend == "triton" and all(torch.equal(engine.logits(ids), first) for _ in range(5 * REAL))
    tiny.assert_near(first, tiny.logits_of(relufy.load_model(tmp_path / "out"), ids), 1e-3)


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        ("bf16", []),
        ("int4", []),
        ("int8", BACKEND),
        ("fp16", [*BACKEND, "--temperature", 1, "--top-k", 20, "--top-p", 0.9, "--seed", 0]),
    ],
    ids=str,
)
def test_run_gives_the_tokens_of_the_cpu(gpu, cpu, cli, checkpoint, data, tmp_path, weights, options):
    model = checkpoint("llama", 1, activation="threshold")
    with using_gpu():  # Only an int4 export computes anything.
        cli("export", model, "--out", tmp_path, "--weights", weights, *data, "--device", "cuda")
        command = ["run", tmp_path, "--prompt", "the cat sat", "--max-new-tokens", 2, "--ignore-eos", *FP32, *options]
        found = cli(*command, "--device", "cuda")
    assert found["token_ids"] == cpu(*command, "--backend", "reference")["token_ids"]


def test_lazy_gives_the_tokens_of_the_cpu(gpu, cpu, tmp_path):
    model = tiny.make_model(tmp_path, max_position_embeddings=1024, num_hidden_layers=4)
    command = ["run", model, "--prompt", " ".join(tiny.documents(4)), "--max-new-tokens", 4, "--ignore-eos", *FP32]
    command += ["--lazy-schedule", "2:0.2"]
    found, expected = gpu(*command, *BACKEND), cpu(*command, "--backend", "reference")
    assert found["token_ids"] == expected["token_ids"] and found["lazy"]["share"] < 1


def test_a_model_split_by_a_budget_gives_the_tokens_of_the_cpu(gpu, cpu, tmp_path):
    model = tiny.make_model(tmp_path, hidden_size=192, intermediate_size=4096, hidden_act="relu")
    command = ["run", model, "--prompt", "the cat", "--max-new-tokens", 4, "--ignore-eos", *FP32]
    whole = cpu(*command, "--backend", "reference", "--gpu-budget", "1GB")
    found = gpu(*command, *BACKEND, "--gpu-budget", whole["placement"]["gpu_bytes"] - 5 * 10**6)
    assert found["token_ids"] == whole["token_ids"] and 0 < sum(found["placement"]["neurons"]) < 2 * 4096


def test_bench_counts_the_bytes_that_the_cpu_counts(gpu, cpu, checkpoint, monkeypatch):
    def submit(work, *args):
        future = Future()
        future.set_result(work(*args))
        return future

    here = nullcontext(SimpleNamespace(submit=submit))  # Another process would not have the fake GPU.
    monkeypatch.setattr("relufy.recipes.bench.ProcessPoolExecutor", lambda *_: here)
    command = ["bench", checkpoint("llama", 1), "--max-new-tokens", 4, "--rounds", 1, *FP32]
    found, expected = gpu(*command, *BACKEND), cpu(*command, "--backend", "reference")
    assert found["variants"]["dense"]["bytes_per_token"] == expected["variants"]["dense"]["bytes_per_token"]
