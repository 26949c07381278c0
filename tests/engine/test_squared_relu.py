"""Models that were trained with squared ReLU, whose zeros are exact and need no conversion."""

import pytest
from transformers import AutoModelForCausalLM

import relufy
import tiny
from engines import decoded, engine_for
from relufy.evaluation.bytes_read import decode_reads

IDS = tiny.token_ids(20)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.triton)])
@pytest.mark.parametrize("variant", tiny.SQUARED)
def test_the_rows_of_inactive_neurons_are_never_read(checkpoint, variant, backend):
    model, active = AutoModelForCausalLM.from_pretrained(path := checkpoint(variant)), []
    for block in model.model.layers:
        block.mlp.act_fn.register_forward_hook(lambda _, inputs, output: active.append((output[0] != 0).any(0)))
    expected = tiny.logits_of(model, IDS[:2])
    weights = relufy.Engine.load(path, backend=backend, dtype="float32").model.weights
    for layer, needed in zip(weights.layers, active, strict=True):
        assert not needed.all()
        layer.down.weight[~needed] = float("nan")
    tiny.assert_near(decoded(engine_for(weights, backend), IDS[:2]), expected)


@pytest.mark.parametrize("variant", tiny.SQUARED)
def test_the_zeros_count_as_skipped_weights(cli, checkpoint, text_file, variant):
    found = cli("measure-sparsity", checkpoint(variant), "--data", text_file, "--tokens", 512)
    assert found["sparsity"]["down"] == pytest.approx(0.5, abs=0.1) and found["blocks_skipped"] > 0.1
    assert decode_reads(relufy.Engine.load(checkpoint(variant)), [IDS])["blocks_skipped"] > 0.1


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(("activation", "stage"), [("threshold", 1), ("relu", 1), ("fatrelu", 1), (None, 2)])
@pytest.mark.parametrize("variant", tiny.SQUARED)
def test_further_rules_give_the_logits_of_transformers(
    cli, checkpoint, text_file, tmp_path, variant, activation, stage, backend
):
    options = ["--activation", activation, *["--sparsity", 0.5] * (activation == "threshold")] if activation else []
    cli(
        "convert",
        checkpoint(variant),
        "--out",
        tmp_path,
        "--data",
        text_file,
        "--tokens",
        1024,
        "--stage",
        stage,
        *options,
    )
    engine = relufy.Engine.load(tmp_path, backend=backend)
    assert engine.manifest.activation == (activation if activation in ("relu", "fatrelu") else "relu2")
    tiny.assert_near(engine.logits(IDS), tiny.logits_of(relufy.load_model(tmp_path), IDS))


@pytest.mark.slow
def test_a_tuned_model_keeps_its_activation_in_plain_transformers(cli, checkpoint, text_file, tmp_path):
    data = ["--data", text_file, "--tokens", 1024]
    cli("finetune", checkpoint("arcee"), "--out", tuned := tmp_path / "tuned", *data)
    model = AutoModelForCausalLM.from_pretrained(tuned)
    assert model.config.hidden_act == "relu2"
    tiny.assert_near(relufy.Engine.load(tuned).logits(IDS), tiny.logits_of(model, IDS))
    cli("train-predictors", tuned, "--out", tmp_path / "predicted", *data)
    cli("optimize", tuned, "--out", tmp_path / "fast", *data, "--max-kl", 0.1)
    assert cli("evaluate", tmp_path / "fast", "--baseline", tuned, *data[:2], "--tokens", 192)["kl"] < 0.2
