"""How thresholds are shared out, and the first token, which they leave dense."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import relufy
import tiny
from jobs import pipeline_for
from relufy.calibration.pipeline.sensitivity import estimate_sensitivity, threshold_curve

IDS = tiny.token_ids()


def sensitivity_of(model, folder, ids):
    pipeline = pipeline_for(model, folder)
    return estimate_sensitivity(
        pipeline,
        list(ids),
        pipeline.forward("inputs", list(ids), keep_inputs=True),
    )


def test_without_a_sparsity_they_spend_a_budget(cli, checkpoint, text_file, tmp_path):
    options = ["--activation", "threshold", "--data", text_file, "--tokens", "2k", "--overwrite"]
    loose, default = (
        cli("convert", checkpoint(), "--out", tmp_path, *options, *more) for more in (["--max-kl", 0.4], [])
    )
    assert all(0.8 * each["max_kl"] < each["kl"] <= each["max_kl"] for each in (loose, default))
    assert default["max_kl"] <= 0.1 and 0 < default["blocks_skipped"] < loose["blocks_skipped"]
    found = cli("evaluate", tmp_path, "--baseline", checkpoint(), "--data", text_file)
    assert found["kl"] == pytest.approx(default["kl"], rel=0.3)
    assert "--max-kl is for" in cli.error("convert", checkpoint(), "--out", tmp_path / "relu", "--max-kl", 0.1)


@pytest.mark.parametrize(("family", "dtype"), [*((family, "fp32") for family in tiny.FAMILIES), ("llama", "bf16")])
def test_they_skip_the_share_asked_for_and_change_no_weight(cli, checkpoint, text_file, tmp_path, family, dtype):
    options = ["--activation", "threshold", "--sparsity", 0.45, "--data", text_file, "--tokens", "2k", "--dtype", dtype]
    result = cli("convert", checkpoint(family), "--out", tmp_path, *options)
    assert result["blocks_skipped"] == pytest.approx(0.45, abs=0.02)
    before, after = (load_file(folder / "model.safetensors") for folder in (checkpoint(family), tmp_path))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_site_that_does_not_matter_gets_the_zeros(cli, text_file, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.make_model(tmp_path / "in"))
    model.model.layers[1].mlp.down_proj.weight.data *= 1e-3
    model.save_pretrained(tmp_path / "in")
    options = ["--data", text_file, "--tokens", "1k"]
    cli("convert", tmp_path / "in", "--out", tmp_path / "out", "--activation", "threshold", "--sparsity", 0.4, *options)
    first, second = cli("measure-sparsity", tmp_path / "out", *options)["layers"]
    assert second["up"] > 0.85 and first["up"] < 0.2


def test_a_threshold_curve_by_hand():
    curve, thresholds = threshold_curve(torch.tensor([[1.0, -4], [-2, 3]]), torch.tensor([[2.0, 9], [1, 2]]))
    # As 1, -2 and 3 go in turn, the two tokens' losses change by (2, 0), (2, -2) and (2, 4).
    assert curve.tolist() == [0] * 25 + [2] * 25 + [4] * 25 + [10] * 25
    assert thresholds[[0, 25, 50, 75]].tolist() == [0, 2, 3, 4]


@pytest.mark.parametrize(("index", "reader"), [(1, "0.self_attn.o_proj"), (7, "1.mlp.down_proj")])
def test_the_predicted_kl_of_a_threshold_is_the_measured_one(checkpoint, tmp_path, index, reader):
    model = AutoModelForCausalLM.from_pretrained(checkpoint()).requires_grad_(False)
    ids = torch.randint(200, (128, 32), generator=torch.Generator().manual_seed(0))
    predicted = sensitivity_of(checkpoint(), tmp_path, ids).kl.flatten(0, 1)[index, 40] * ids.numel()

    def zero(_, inputs):
        x = inputs[0].clone()
        x[:, 1:] *= x[:, 1:].abs() >= x[:, 1:].abs().quantile(0.4)
        return x

    clean = model(ids).logits.log_softmax(-1)
    model.model.layers.get_submodule(reader).register_forward_pre_hook(zero)
    kl = (clean.exp() * (clean - model(ids).logits.log_softmax(-1))).sum()
    assert predicted.item() == pytest.approx(kl.item(), rel=0.2)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_only_the_first_token_stays_dense_with_a_cache_and_with_padding(checkpoint, family):
    model, original = (
        relufy.load_model(checkpoint(family, 1, activation="threshold")),
        relufy.load_model(checkpoint(family)),
    )
    whole, dense = tiny.logits_of(model, IDS), tiny.logits_of(original, IDS)
    tiny.assert_near(whole[0], dense[0])
    assert (whole[1] - dense[1]).abs().max() > 0.01 * dense[1].abs().max()
    ids, mask = torch.tensor([[0, 0, *IDS[:3]], IDS[:5]]), torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    made = model.generate(ids, attention_mask=mask, max_new_tokens=3, **options)
    for row, start in enumerate((2, 0)):
        expected = tiny.logits_of(model, made.sequences[row, start:-1].tolist())[-3:]
        tiny.assert_near(torch.stack(made.logits)[:, row], expected)


@pytest.mark.parametrize("length", [1, 2, 9])
def test_a_prompt_of_any_length_gives_the_models_logits(checkpoint, length):
    path = checkpoint("llama", 1, activation="threshold")
    expected = tiny.logits_of(relufy.load_model(path), IDS)[length - 1]
    tiny.assert_near(relufy.Engine.load(path, device="cpu").logits(IDS[:length], length - 1, prompt=True)[0], expected)


def test_a_plan_with_a_dense_sink_at_only_some_sites_is_refused(cli, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama", 1, activation="threshold"), tmp_path / "in")
    config = json.loads((folder / "config.json").read_text())
    del config["relufy"]["plan"][1]["o"]["spares_first"]
    (folder / "config.json").write_text(json.dumps(config))
    assert "plan is not one" in cli.error("run", folder, "--prompt", "a")
