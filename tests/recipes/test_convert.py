import json

import pytest
import torch

import relufy
import tiny


def held_out_divergence(original, converted):
    ids = tiny.make_tokenizer().encode(" ".join(tiny.documents(3, seed=5)))[: tiny.CONTEXT]
    p, q = (tiny.logits_of(relufy.load_model(path), ids).log_softmax(-1) for path in (original, converted))
    return (p.exp() * (p - q)).sum(-1).mean()


@pytest.mark.parametrize("variant", tiny.VARIANTS)
@pytest.mark.parametrize("stage", [1, 2])
def test_repair_brings_the_model_closer_to_the_original(checkpoint, variant, stage):
    swapped = held_out_divergence(checkpoint(variant), checkpoint(variant, stage, repair=False))
    repaired = held_out_divergence(checkpoint(variant), checkpoint(variant, stage))
    if (variant, stage) == ("opt", 1):
        assert swapped == repaired == 0
    else:
        assert repaired < 0.8 * swapped


@pytest.mark.slow
def test_a_model_that_relu_has_ruined_is_not_called_usable(cli, checkpoint, text_file, tmp_path):
    data, source = ["--data", text_file, "--tokens", "2k"], tmp_path / "trained"
    cli("finetune", checkpoint("llama", 1), "--out", source, *data[:2], "--tokens", "40k", "--lr", 3e-3)
    found = cli("convert", source, "--out", tmp_path / "out", *data, "--stage", 2, "--no-repair")
    assert found["perplexity_after"] > 3 * found["perplexity_before"] and not found["usable"]
    assert cli("convert", checkpoint(), "--out", tmp_path / "mild", *data)["usable"]


def test_it_prints_zeros_perplexity_and_the_next_command(cli, checkpoint, text_file, tmp_path):
    out = tmp_path / "my [red]model"
    shown = cli.raw("convert", checkpoint(), "--out", out, "--stage", 2, "--data", text_file, "--tokens", "1k")
    for words in ("zeros at qkv", "perplexity", "trust_remote_code=True", f"Next: relufy finetune '{out}'"):
        assert words in shown.stdout
    assert "Repairing: 100%" in shown.stderr


def test_the_figures_after_are_those_of_the_saved_files(cli, tmp_path):
    source = tiny.make_model(tmp_path / "in", dtype=torch.bfloat16, tokenizer=False)
    result = cli("convert", source, "--out", tmp_path / "out", "--stage", 2, "--tokens", 1000)
    for path, key in ((source, "perplexity_before"), (tmp_path / "out", "perplexity_after")):
        assert result[key] == pytest.approx(cli("measure-sparsity", path, "--tokens", 2048)["perplexity"], rel=1e-5)


def test_held_out_text_follows_the_text_repaired_on(cli, checkpoint, tmp_path):
    first, second = tmp_path / "1.txt", tmp_path / "2.txt"
    first.write_text("#" * (2 * tiny.CONTEXT - 1))  # with its EOS, two whole windows
    second.write_text(tiny.documents()[0])
    result = cli("convert", checkpoint(), "--out", tmp_path / "out", "--data", tmp_path / "*.txt", "--tokens", 192)
    assert result["perplexity_before"] == pytest.approx(
        cli("measure-sparsity", checkpoint(), "--data", second)["perplexity"]
    )


def test_too_little_data_is_said_and_still_held_out(cli, checkpoint, tmp_path):
    (tmp_path / "short.txt").write_text("#" * 149)
    shown = cli.raw("convert", checkpoint(), "--out", tmp_path / "out", "--data", tmp_path / "short.txt", "--json")
    assert "data ends after 96 tokens" in shown.stderr and "Holding out 54 of 150 tokens (36%)" in shown.stderr
    assert json.loads(shown.stdout)["held_out_tokens"] == 54


@pytest.mark.parametrize(
    ("tokens", "option", "warned"),
    [
        (192, "--no-bypass", True),
        (352, "--no-bypass", False),
        (192, "--bypass", False),
        (96, "--activation=threshold", False),
    ],
)
def test_under_two_tokens_a_neuron_get_a_warning(cli, checkpoint, text_file, tmp_path, tokens, option, warned):
    options = ["--data", text_file, "--tokens", tokens, option]
    shown = cli.raw("convert", checkpoint(), "--out", tmp_path / "out", *options)
    assert shown.exit_code == 0
    assert ("too few to refit 172 neurons" in shown.stderr) == warned


def test_a_model_with_relu_is_copied_and_told_so(cli, checkpoint, text_file, tmp_path):
    assert "already" in cli.raw("convert", checkpoint("opt"), "--out", tmp_path / "a", "--data", text_file).stdout
    assert cli("convert", checkpoint("llama", 2), "--out", tmp_path / "b", "--data", text_file)["stage"] == 2


def test_stage_2_takes_a_tuned_stage_1(cli, checkpoint, text_file, tmp_path):
    cli("finetune", checkpoint("llama", 1), "--out", tmp_path / "a", "--data", text_file, "--tokens", 256)
    result = cli(
        "convert", tmp_path / "a", "--out", tmp_path / "b", "--stage", 2, "--norm-sparsity", 0.3, "--tokens", 512
    )
    assert result["needs_relufy"] and min(result["sparsity"][site] for site in ("qkv", "up", "down")) > 0.2


def test_post_norm_refuses_stage_2(cli, tmp_path):
    model = tiny.make_model(tmp_path / "in", "opt", do_layer_norm_before=False)
    assert "post-norm" in cli.error("convert", model, "--out", tmp_path / "out", "--stage", 2)
