import copy
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import relufy
import tiny
from relufy.calibration.relufication.clipping import (
    STEPS,
    Clip,
    NormSample,
    choose_clips,
    clip_norm,
    clipping_kl,
    lost_variance,
    makes_sink,
)
from relufy.models.biases import add_biases
from relufy.models.block import blocks_of
from relufy.models.plan import BIASED_RELU
from relufy.models.surgery import apply_rules


@given(st.integers(0, 99), st.integers(40, 200))
def test_the_lost_variance_is_what_numpys_line_leaves(seed, tokens):
    values = torch.randn(tokens, 3, generator=torch.Generator().manual_seed(seed)).exp() + 50
    for channel, curve in zip(values.T.double().numpy(), lost_variance(values.sort(0).values), strict=True):
        for step in 0, 7, STEPS - 2:
            kept = np.maximum(channel, np.sort(channel)[step * tokens // STEPS])
            left = channel - np.polyval(np.polyfit(kept, channel, 1), kept)
            assert curve[step].item() == pytest.approx(left.var(), rel=1e-3, abs=1e-6)


def test_a_relu_through_the_middle_of_a_gaussian_loses_27_percent():
    values = torch.randn(200_000, 1, generator=torch.Generator().manual_seed(0))
    assert lost_variance(values.sort(0).values)[0, STEPS // 2].item() == pytest.approx(
        1 - 0.25 / (0.5 - 0.5 / np.pi), abs=0.005
    )


def test_zeros_go_to_the_cheap_channels_and_to_their_short_sides():
    tail = torch.randn(4000, generator=torch.Generator().manual_seed(0)).exp()
    sample = NormSample(torch.stack([tail, -tail, tail, -tail], 1), torch.tensor([1e-6, 1e-6, 1, 1]).diag())
    kl = clipping_kl({"up": sample}, torch.device("cpu"))
    ((layer,), share) = choose_clips([kl], 0.5)
    assert share == 0.5 and layer["up"].shares.tolist() == pytest.approx([0.95, 0.95, 0.05, 0.05])
    assert layer["up"].signs.tolist() == [1, -1, 1, -1]


def test_a_block_that_makes_the_attention_sink_is_recognized():
    values, first = torch.randn(900, 8, generator=torch.Generator().manual_seed(0)), torch.arange(900) % 300 == 0
    outputs = values, values * torch.where(first, 50, 1)[:, None]
    assert [makes_sink(first, values, each) for each in outputs] == [False, True]


def test_its_mlp_is_spared(cli, checkpoint, text_file, tmp_path, monkeypatch):
    verdicts = iter([True, False])  # The backward sweep starts at the last layer.
    monkeypatch.setattr("relufy.calibration.relufication.clipping.makes_sink", lambda *_: next(verdicts))
    options = ["--stage", 2, "--norm-sparsity", 0.3, "--data", text_file, "--tokens", 1000, "--passes", 0]
    cli("convert", checkpoint(), "--out", tmp_path, *options)
    plain, sink = cli("measure-sparsity", tmp_path, "--data", text_file, "--tokens", 500)["layers"]
    assert plain["up"] > 0.5 and sink["up"] < 0.1


def test_without_a_target_a_more_fragile_model_gets_fewer_zeros():
    curve = torch.linspace(0, 1, STEPS).square().expand(2, 10, STEPS)
    assert [choose_clips([{"up": curve * price}], None)[1] for price in (1e-3, 0.075, 1e3)] == [0.5, 0.3, 0.1]


@pytest.mark.parametrize("variant", tiny.VARIANTS)
@torch.no_grad()
def test_a_clip_with_no_zeros_changes_nothing(checkpoint, variant):
    model, ids = relufy.load_model(checkpoint(variant)), tiny.token_ids()
    expected = tiny.logits_of(model, ids)
    block, signs = blocks_of(model)[1], torch.tensor([1.0, -1.0]).repeat(30)
    add_biases(block)
    for norm, site in {block.norm(site): site for site in ("qkv", "up")}.items():
        seen = []
        with norm.register_forward_hook(lambda _, __, out, seen=seen: seen.append(out.flatten(0, -2))):
            tiny.logits_of(model, ids)
        clip_norm(block, site, Clip(torch.zeros(60), signs), seen[0])
        apply_rules(block, {site: BIASED_RELU})
    tiny.assert_near(tiny.logits_of(copy.deepcopy(model), ids), expected)


@torch.no_grad()
def test_a_channel_of_which_a_sliver_is_left_blows_up_no_other_token(checkpoint):
    model, values = relufy.load_model(checkpoint()), torch.randn(100, 60, generator=torch.Generator().manual_seed(0))
    values[:, 0] = torch.tensor([-1.0] * 40 + [1.0] * 50 + [1.0001] * 10)
    add_biases(block := blocks_of(model)[0])
    slopes = clip_norm(block, "qkv", Clip(torch.full([60], 0.5), torch.ones(60)), values).slopes
    assert slopes[0] == 0 and (slopes[1:] > 0.7).all() and block.module.input_layernorm.weight.abs().max() < 5


@pytest.mark.parametrize("variant", ["llama", "gpt2", "falcon"])
def test_stage_2_stops_at_the_share_asked_for_and_fewer_zeros_cost_less(cli, checkpoint, text_file, tmp_path, variant):
    found = []
    for share in 0.15, 0.55:
        options = ["--stage", 2, "--norm-sparsity", share, "--data", text_file, "--tokens", 3000, "--passes", 1]
        result = cli("convert", checkpoint(variant), "--out", tmp_path / str(share), *options)
        assert [result["sparsity"][site] for site in ("qkv", "up")] == pytest.approx([share] * 2, abs=0.02)
        found.append(cli("evaluate", result["out"], "--baseline", checkpoint(variant), "--data", text_file)["kl"])
    assert found[0] < 0.9 * found[1]


@pytest.mark.parametrize("options", [[], ["--stage", 2, "--no-repair"], ["--stage", 2, "--norm-sparsity", 40]])
def test_a_share_that_cannot_be_had_is_refused(cli, checkpoint, tmp_path, options):
    assert "--norm-sparsity" in cli.error("convert", checkpoint(), "--out", tmp_path, "--norm-sparsity", 0.3, *options)


def test_without_repair_the_relu_is_the_papers(checkpoint):
    original, swapped = (
        load_file(path / "model.safetensors") for path in (checkpoint(), checkpoint("llama", 2, False))
    )
    torch.testing.assert_close(swapped, original, rtol=0, atol=0)
    plan = json.loads((checkpoint("llama", 2, repair=False) / "config.json").read_text())["relufy"]["plan"]
    assert plan[0]["qkv"] == plan[0]["up"] == {"kind": "relu"}


@pytest.mark.parametrize("damaged", [None, torch.zeros(3)])
def test_a_bias_that_is_gone_or_misshapen_is_named(checkpoint, tmp_path, damaged):
    tensors, name = load_file(checkpoint("llama", 2) / "model.safetensors"), "model.layers.1.input_layernorm.bias"
    tensors[name] = damaged
    save_file({key: each for key, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((checkpoint("llama", 2) / "config.json").read_bytes())
    with pytest.raises(relufy.UserError, match=name):
        relufy.load_model(tmp_path)


def test_clipping_up_to_a_tied_maximum_loses_all_of_the_variance():
    """The first layer's inputs depend only on the token, so a frequent token ties with itself."""
    torch.manual_seed(0)
    values = torch.cat([torch.randn(700, 64), 5 + torch.rand(1, 64).expand(300, -1)])
    torch.testing.assert_close(lost_variance(values.sort(0).values)[:, -1], values.var(0, correction=0))
