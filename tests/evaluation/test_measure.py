from dataclasses import replace

import pytest
import torch

import relufy
import tiny
from relufy.engine.loading import load
from relufy.engine.options import RuntimeOptions
from relufy.evaluation.sparsity import ZeroCounter
from relufy.evaluation.survey import survey, survey_export
from relufy.hardware import Compute
from relufy.models.block import blocks_of
from relufy.models.cost import dense_multiply_adds, multiply_adds, weights_read
from relufy.models.families.table import family_of
from relufy.models.plan import Plan
from relufy.progress import silent

# The reader of qkv, o, up and down, written out apart from the family table.
READERS = {
    "llama": ("self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"),
    "falcon": ("query_key_value", "self_attention.dense", "dense_h_to_4h", "dense_4h_to_h"),
    "opt": ("v_proj", "out_proj", "fc1", "fc2"),
    "gpt_neox": ("query_key_value", "attention.dense", "dense_h_to_4h", "dense_4h_to_h"),
    "gpt2": ("c_attn", "attn.c_proj", "c_fc", "mlp.c_proj"),
    "gemma2": ("self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"),
    "phi3": ("qkv_proj", "o_proj", "gate_up_proj.up", "down_proj"),
}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_it_agrees_with_plain_hooks_and_transformers_loss(cli, checkpoint, tmp_path, family):
    text, path = " ".join(tiny.documents(8)), checkpoint(family, 2)
    (tmp_path / "a.txt").write_text(text)
    result = cli("measure-sparsity", path, "--data", tmp_path / "a.txt", "--tokens", 150, "--seq-len", 64)

    model, seen = relufy.load_model(path), {}
    for name, module in model.named_modules():
        for site, reader in zip(("qkv", "o", "up", "down"), READERS[family], strict=True):
            if name.endswith(reader):
                log = seen.setdefault((int(".1." in name), site), [])
                module.register_forward_hook(lambda _, inputs, __, log=log: log.append(inputs[0].flatten(0, -2) == 0))
    windows = torch.tensor([tiny.make_tokenizer().encode(text)[:150]]).split(64, dim=1)
    loss = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in windows) / 147

    assert result["tokens"] == 150 and len(seen) == 8
    assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
    for (layer, site), zeros in seen.items():
        assert result["layers"][layer][site] == pytest.approx(torch.cat(zeros).float().mean().item(), abs=5e-4)
    spans = [z[at : at + 8].all(0) for i in (0, 1) for z in seen[i, "down"] for at in range(0, len(z) - 7, 8)]
    assert result["aggregated_sparsity"]["8"] == pytest.approx(torch.stack(spans).float().mean().item(), abs=5e-4)
    assert result["aggregated_sparsity"]["1"] == result["sparsity"]["down"] > 0.3


@pytest.mark.parametrize(
    ("name", "stage", "activation"),
    [
        ("llama", 2, "relu"),
        ("llama", 1, "threshold"),
        ("qwen3_moe-dense-layer", 1, "relu"),
        ("qwen3_moe-dense-layer", 1, "threshold"),
        pytest.param("llama", 1, "drelu", marks=pytest.mark.slow),
        pytest.param("gpt2", 2, "relu", marks=pytest.mark.slow),
        pytest.param("qwen2_moe", 2, "drelu", marks=pytest.mark.slow),
    ],
)
def test_an_export_has_the_figures_of_its_checkpoint(cli, checkpoint, text_file, tmp_path, name, stage, activation):
    source = checkpoint(name, stage, activation=activation)
    cli("export", source, "--out", tmp_path / "export", "--weights", "fp16")
    expected, found = (
        cli("measure-sparsity", path, "--data", text_file, "--tokens", 500, "--report", tmp_path / "report.html")
        for path in (source, tmp_path / "export")
    )
    assert found.keys() == expected.keys() and found["tokens"] == 500
    assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=0.03)
    assert found["blocks_skipped"] == pytest.approx(expected["blocks_skipped"], abs=0.005)
    if stage == 2:  # A frequent token lies exactly at a first-layer channel's clipping point, so rounding decides.
        assert found["layers"][0].pop("qkv") == pytest.approx(expected["layers"][0].pop("qkv"), abs=0.04)
    assert found["layers"] == [pytest.approx(layer, abs=0.005) for layer in expected["layers"]]
    assert found["aggregated_sparsity"] == pytest.approx(expected["aggregated_sparsity"], abs=0.01)


def test_an_int4_export_has_the_perplexity_that_evaluate_gives_and_a_report(cli, checkpoint, text_file, tmp_path):
    export, data = tmp_path / "export", ["--data", text_file, "--tokens", 500]
    cli("export", checkpoint("llama", 1), "--out", export, "--weights", "int4", *data)
    found = cli("measure-sparsity", export, *data, "--report", tmp_path / "report.html")
    assert found["perplexity"] == pytest.approx(cli("evaluate", export, *data)["perplexity"], rel=0.01)
    assert found["sparsity"]["down"] > 0.3
    assert f"{found['sparsity']['down']:.1%}" in (tmp_path / "report.html").read_text("utf-8")
    assert f"Weights read: {found['weights_read']:.1%}" in cli.raw("measure-sparsity", export, *data).stdout


@pytest.mark.parametrize("chunk_tokens", [1, 8])
def test_thresholds_apply_where_prefill_is_dense(checkpoint, monkeypatch, chunk_tokens):
    path, windows = str(checkpoint("llama", 1, activation="threshold")), [torch.tensor(tiny.token_ids(43))]

    def with_dense_prefill(name, options):
        model = load(name, options)
        manifest = replace(model.weights.manifest, dense_prompt=True)
        return replace(model, weights=replace(model.weights, manifest=manifest))

    monkeypatch.setattr("relufy.evaluation.survey.load", with_dense_prefill)
    found = survey_export(path, windows, RuntimeOptions("cpu"), silent, (chunk_tokens,))
    expected = survey(relufy.load_model(path), windows, Compute.choose("cpu"), silent, spans=(chunk_tokens,))
    assert found.zeros.layers() == [pytest.approx(layer, abs=0.003) for layer in expected.zeros.layers()]
    assert found.zeros.aggregated()[chunk_tokens] == pytest.approx(expected.zeros.aggregated()[chunk_tokens], abs=0.003)


def test_the_counter_works_on_a_single_block(checkpoint):
    model, plan = relufy.load_model(checkpoint("llama", 1)), Plan.for_stage(1, 2)
    blocks, both, last = blocks_of(model), ZeroCounter(plan), ZeroCounter(plan)
    with both.watching(blocks), last.watching(blocks[1:]):
        tiny.logits_of(model, tiny.token_ids())
    assert last.layers() == both.layers()[1:]


def test_multiply_adds_by_hand(checkpoint):
    model = relufy.load_model(checkpoint("llama"))
    config, zeros = family_of(model.config).config, [{"qkv": 0.5, "o": 0.9, "up": 0.25, "down": 0.75}] * 2
    assert dense_multiply_adds(config) == sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
    qkv, o, matrix, head = 60 * 100, 60 * 60, 60 * 172, 60 * 331
    first, second = (multiply_adds(config, weights_read(config, Plan.for_stage(each, 2), zeros)) for each in (1, 2))
    assert first == head + 2 * (qkv + o + matrix + 2 * matrix / 4)
    assert second == head + 2 * (qkv / 2 + o + 0.75 * matrix + matrix / 2)


def test_an_unconverted_model_reads_every_weight(cli, checkpoint, text_file):
    assert cli("measure-sparsity", checkpoint(), "--data", text_file)["weights_read"] == 1
    assert "Weights read: 100.0%" in cli.raw("measure-sparsity", checkpoint(), "--data", text_file).stdout


def test_a_window_past_the_context_is_refused(cli, checkpoint):
    assert "context of 96" in cli.error("measure-sparsity", checkpoint(), "--seq-len", 97)
