"""A number that is not finite is an error, wherever it arises."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import relufy
import tiny
from relufy.calibration.gram import damped_cholesky

COMMANDS = ["run", "measure-sparsity", "evaluate", "convert --stage 2", "finetune", "compress", "train-predictors"]
COMMANDS += ["export --weights int4", "convert --activation threshold", "optimize"]


def changed(source, folder, change):
    weights = {name: each.clone() for name, each in load_file(source / "model.safetensors").items()}
    change(weights)
    save_file(weights, shutil.copytree(source, folder) / "model.safetensors")
    return folder


def failure(cli, command, model, data, out):
    options = ["--prompt", "a"] if command == "run" else ["--data", data, "--tokens", 1024]
    shown = cli.raw(*command.split(), model, *options, *["--out", out] * (command not in COMMANDS[:3]), "--json")
    assert (
        shown.exit_code and not shown.stdout and not {"config.json", "manifest.json"} & {f.name for f in out.glob("*")}
    )
    return shown.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", COMMANDS)
def test_one_nan_weight_is_named(cli, checkpoint, text_file, tmp_path, command):
    name = "model.layers.1.mlp.down_proj.weight"
    model = changed(checkpoint("llama", 1), tmp_path / "model", lambda weights: weights[name][3, 4].fill_(torch.nan))
    assert f"{name} of {model} is not finite" in failure(cli, command, model, text_file, tmp_path / "out")


@pytest.mark.parametrize("command", COMMANDS)
def test_finite_weights_that_overflow(cli, checkpoint, text_file, tmp_path, command):
    name = "model.layers.0.post_attention_layernorm.weight"
    model = changed(checkpoint("llama", 1), tmp_path / "model", lambda weights: weights[name].fill_(1e30))
    assert "not finite" in failure(cli, command, model, text_file, tmp_path / "out")


@pytest.mark.parametrize("backend", ["cpu", "reference", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize(("rule", "stage", "weights"), [("relu", 2, "bf16"), ("threshold", 1, "int4")])
def test_no_kernel_hides_a_nan_that_arises_while_decoding(
    cli, checkpoint, text_file, tmp_path, backend, rule, stage, weights
):
    options = ["--weights", weights, "--data", text_file, "--tokens", 512]
    cli("export", checkpoint("llama", stage, activation=rule), "--out", tmp_path, *options)
    engine = relufy.Engine.load(tmp_path, backend=backend, device=None if backend == "triton" else "cpu")
    for part in range(2):  # keys, and then values
        for temperature in (0, 1):
            next(stream := engine.stream(tiny.token_ids(9), temperature=temperature, ignore_eos=True))
            engine.cache.layer(0)[part][0, engine.scheduler.running[0].block_tables[0][0], 1, 1] = torch.nan
            with pytest.raises(relufy.UserError, match="logit is not finite"):
                next(stream)


def test_damping_does_not_go_on_for_ever():
    with pytest.raises(relufy.UserError, match="not finite"):
        damped_cholesky(torch.full((2, 2), torch.nan), 0.1)
