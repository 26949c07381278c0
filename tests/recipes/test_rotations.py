"""Stage 2's rotations of the residual stream, and its bypass, which reads the norm's output before the ReLU."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

import relufy
import tiny
from engines import decoded
from jobs import metrics
from relufy.calibration.relufication import rotations
from relufy.calibration.relufication.clipping import NormSample, clipping_kl
from relufy.models.biases import add_biases
from relufy.models.block import blocks_of
from relufy.models.rotation import add_rotation, change_basis, fold_norms

IDS, CPU = tiny.token_ids(24), torch.device("cpu")


def learned(sample, keeps_mean=False):
    return rotations.learn_basis([(sample, 0.4)], keeps_mean, CPU, torch.float32, torch.Generator().manual_seed(0))


def hidden_skew(size=48):
    """Independent exponential sources, which are cheap to clip on one side, mixed until they are nearly Gaussian."""
    mixing = torch.linalg.qr(torch.randn(size, size)).Q
    return NormSample(torch.empty(4000, size).exponential_() @ mixing, torch.eye(size))


@pytest.mark.parametrize(
    ("variant", "stage"),
    [("llama-biased", 0), ("gpt2", 0), ("falcon", 0), ("gpt_neox", 0), ("gemma", 0), ("granite", 0), ("phi3", 1)],
)
@torch.no_grad()
def test_a_block_computes_the_same_in_another_basis(checkpoint, variant, stage):
    model = relufy.load_model(checkpoint(variant, stage))
    expected, (first, second) = tiny.logits_of(model, IDS), blocks_of(model)
    basis = learned(hidden_skew(60), keeps_mean=not first.config.rms_norm)
    assert (basis - torch.eye(60)).norm() > 5
    add_biases(second)
    fold_norms(second)
    change_basis(second, basis)
    add_rotation(first, basis.T)
    add_rotation(second, basis)
    tiny.assert_near(tiny.logits_of(model, IDS), expected)


def test_a_learned_basis_is_orthogonal_and_makes_clipping_cheaper():
    sample = hidden_skew()
    basis = learned(sample)
    torch.testing.assert_close(basis.T @ basis, torch.eye(48), atol=1e-4, rtol=0)
    before, after = (clipping_kl({"up": sample}, CPU, each)["up"][..., 8].amin(0).sum() for each in (None, basis))
    assert after < 0.6 * before


def test_the_gradient_is_autograds(monkeypatch):
    values, root = torch.randn(200, 12), torch.randn(12, 12)
    fisher, basis = root @ root.T, torch.linalg.qr(torch.randn(12, 12)).Q
    norm = rotations._Norm(values, fisher, torch.Generator())
    monkeypatch.setattr(norm, "_draw", lambda _: values)
    norm.choose_clips(basis)
    found, rotated = norm.gradient(basis), values @ basis.requires_grad_()
    tails = (norm._floors * rotated.square().mean(0).sqrt() - norm._signs * rotated).relu()
    ((basis.T @ fisher @ basis).diagonal() * tails.var(0, correction=0) / 2).sum().backward()
    assert basis.grad.norm() > 0.1
    torch.testing.assert_close(found, basis.grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("layers", "expected"), [(2, (0, 1)), (7, (0, 3, 6)), (30, (0, 4, 9, 14, 19, 24, 29))])
def test_runs_have_at_most_five_layers(layers, expected):
    assert rotations.rotated_layers(layers) == expected


def test_the_model_is_what_its_files_say(checkpoint):
    """A forward pass of the second block's MLP and rotation, by hand."""
    path, seen = checkpoint("llama", 2), {}
    stored = {
        name.removeprefix("model.layers.1."): each for name, each in load_file(path / "model.safetensors").items()
    }
    block = (model := relufy.load_model(path)).model.layers[1]
    block.post_attention_layernorm.register_forward_pre_hook(lambda _, x: seen.update(residual=x[0]))
    block.register_forward_hook(lambda _, __, output: seen.update(output=output))
    tiny.logits_of(model, IDS)
    x = functional.rms_norm(seen["residual"], [60], stored["post_attention_layernorm.weight"], 1e-6)
    x = x + stored["post_attention_layernorm.bias"]

    def project(name, inputs):
        return inputs @ stored[f"mlp.{name}_proj.weight"].T + stored[f"mlp.{name}_proj.bias"]

    up = torch.cat([project("up", x.relu())[..., :172], project("up", x)[..., 172:]], -1)
    expected = (seen["residual"] + project("down", project("gate", x.relu()).relu() * up)) @ stored["rotation.weight"].T
    assert (x < 0).float().mean() > 0.05
    tiny.assert_near(seen["output"], expected)


def test_rotations_and_the_bypass_each_pay_and_count_as_weights_read(cli, checkpoint, text_file, tmp_path):
    options = ["--stage", 2, "--norm-sparsity", 0.4, "--sparsity", 0.6, "--data", text_file, "--tokens", "4k"]
    kl = []
    for added, flags in (2, []), (1, ["--no-rotate"]), (0, ["--no-rotate", "--no-bypass"]):
        found = cli("convert", checkpoint(), "--out", tmp_path / str(added), *options, *flags)
        zeros = found["sparsity"]
        skipped = 100 * zeros["qkv"] + 172 * (zeros["up"] + 2 * zeros["down"]) - 60 * added
        assert found["blocks_skipped"] == pytest.approx(skipped / (100 + 60 + 3 * 172))
        kl.append(cli("evaluate", found["out"], "--baseline", checkpoint(), "--data", text_file)["kl"])
    assert kl == sorted(kl)


@pytest.mark.parametrize(("variant", "stage"), [("phi3", 0), ("phi3", 1), ("llama", 1)])
def test_the_runtime_agrees_with_transformers(cli, checkpoint, text_file, tmp_path, variant, stage):
    options = ["--data", text_file, "--tokens", 400, "--passes", 1, "--stage", 2]
    found = cli("convert", checkpoint(variant, stage), "--out", tmp_path, *options)
    assert found["bypass"] and found["rotations"] == 2
    expected = tiny.logits_of(relufy.load_model(tmp_path), IDS)[19:]
    for backend in "reference", "cpu", "triton":
        tiny.assert_near(decoded(relufy.Engine.load(tmp_path, backend=backend, dtype="float32"), IDS, 20), expected)


@pytest.mark.parametrize("command", [["export", "--weights", "int4"], ["optimize", "--sparsity", 0.4]])
def test_quantization_leaves_both_in_int8(cli, checkpoint, text_file, tmp_path, command):
    source = checkpoint("llama", 2, norm_sparsity=0.4)
    cli(command[0], source, *command[1:], "--out", tmp_path, "--data", text_file, "--tokens", "2k")
    layer = relufy.Engine.load(tmp_path).model.weights.layers[1]
    assert (layer.rotation.format.bits, layer.bypass.format.bits) == (8, 8)
    if command[0] == "optimize":
        found = cli("measure-sparsity", tmp_path, "--data", text_file, "--tokens", 960)
        assert found["blocks_skipped"] == pytest.approx(0.4, abs=0.03)


def test_fine_tuning_keeps_them_and_matches_hidden_states_in_the_originals_basis(cli, checkpoint, text_file, tmp_path):
    """Unrotated, the two models' states would be nearly orthogonal, and training would pull the student far off."""
    source, data = checkpoint("llama", 2), ["--data", text_file]
    options = ["--tokens", "4k", "--batch-tokens", 192, "--lr", 1e-3, "--set", "match=1000", "--set", "distill=1"]
    cli("finetune", source, "--out", tmp_path, *data, *options)
    before, after = (load_file(path / "model.safetensors") for path in (source, tmp_path))
    assert torch.equal(before["model.layers.0.rotation.weight"], after["model.layers.0.rotation.weight"])
    before, after = (cli("evaluate", path, "--baseline", checkpoint(), *data)["kl"] for path in (source, tmp_path))
    assert after < 1.2 * before


@pytest.mark.parametrize(("variant", "stage"), [("llama", 1), ("gemma2", 2), ("mixtral", 2)])
def test_they_are_refused_where_they_cannot_be_added(cli, checkpoint, tmp_path, variant, stage):
    assert "--rotate" in cli.error("convert", checkpoint(variant), "--out", tmp_path, "--stage", stage, "--rotate")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rotations": [0]}, "rotation.weight"),
        ({"rotations": [0, 1, 2]}, "damaged"),
        ({"rotations": 3}, "damaged"),
        ({"format_version": 6}, "Convert the model again"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(checkpoint, tmp_path, change, message):
    path = shutil.copytree(checkpoint("llama", 2), tmp_path / "model")
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"relufy": config["relufy"] | change}))
    with pytest.raises(relufy.UserError, match=message):
        relufy.load_model(path)


@pytest.mark.parametrize(("variant", "options"), [("llama", []), ("gemma", ["--set", "gradient_checkpointing=true"])])
def test_fine_tuning_can_hold_the_sparsity_after_the_norms(cli, checkpoint, text_file, tmp_path, variant, options):
    convert = ["--stage", 2, "--norm-sparsity", 0.6, "--data", text_file, "--tokens", 1000, "--passes", 0]
    source = cli("convert", checkpoint(variant), "--out", tmp_path / "in", *convert)["out"]
    options = [*options, "--data", text_file, "--tokens", "8k", "--batch-tokens", 192, "--set", "distill=1"]
    for hold in False, True:
        cli(
            "finetune",
            source,
            "--out",
            tmp_path / str(hold),
            *options,
            "--lr",
            0.01,
            "--set",
            f"hold_norm_sparsity={hold}",
        )
    free, held = (metrics(tmp_path / str(hold), "sparsity")[-1] for hold in (False, True))
    assert min(held["qkv"], held["up"]) > 0.57 and held["up"] > free["up"] + 0.015
