from dataclasses import replace

import pytest
import torch

import relufy
import tiny
from engines import batch_at, decoded, engine_for, float_matmuls
from relufy.engine.extras.predictor_runner import MAX_IDLE_TOKENS
from relufy.evaluation.bytes_read import bytes_per_token
from relufy.formats.storage import open_weights
from relufy.formats.weight_formats import Codebook, Int8
from relufy.kernels import make_backend
from relufy.models.block import blocks_of
from relufy.models.checkpoint.loading import load_config
from relufy.models.checkpoint.source import BlockSource
from relufy.models.predictors import HEADS, NEURONS, load_predictors

INTERPRETED = tiny.TRITON_DEVICE.type == "cpu"
TRITON = pytest.param("triton", marks=pytest.mark.triton)
IDS, ALL = tiny.token_ids(), ("--heads", "--look-ahead")


def ids_for(backend, interpreted=4):
    return IDS[:interpreted] if backend == "triton" and INTERPRETED else IDS


def weights_for(path, backend):
    return open_weights(str(path), tiny.TRITON_DEVICE if backend == "triton" else torch.device("cpu"))


def logits_with(weights, backend, ids):
    return decoded(engine_for(weights, backend), ids)


def masked_transformers(path):
    """Return transformers' logits with hooks that apply the stored predictors, in the checkpoint's neuron order."""
    model = relufy.load_model(path)
    width = model.config.hidden_size

    def choose(layer, kind, x, routing):
        for name in ["first"] * bool(layer.forms[kind].rank) + ["last"]:
            levels = layer.tensors.get(f"{kind}.{name}.levels")
            packing = Int8(x.shape[-1]) if levels is None else Codebook(x.shape[-1], levels)
            x = x @ packing.unpack(layer.tensors[f"{kind}.{name}"]).T
        chosen = (x + layer.tensors[f"{kind}.last.bias"] > 0).flatten(0, -2)
        if routing:
            chosen = chosen.unflatten(1, (routing.experts, -1)).take_along_dim(routing.chosen[..., None], 1).flatten(1)
        chosen[0] = True
        for token in range(MAX_IDLE_TOKENS, len(chosen)) if kind == HEADS else ():
            chosen[token] |= ~chosen[token - MAX_IDLE_TOKENS + 1 : token].any(0)
        return chosen

    def attach(block, layer):
        seen = {}
        norms = [block.module.post_attention_layernorm] if block.mixture else []
        early = torch.nn.Sequential(*norms, block.norm("up"))
        block.module.register_forward_pre_hook(lambda _, args: seen.update(early=early(args[0])))
        for site in ("qkv", "up"):
            block.readers(site)[0].register_forward_pre_hook(lambda _, x, site=site: seen.update({site: x[0]}))

        def mask(kind, source):
            def hook(_, inputs, options):
                chosen = choose(layer, kind, seen[source].view(-1, width), options.get("routing"))
                skipped.append(1 - chosen.float().mean())
                return (inputs[0] * chosen.repeat_interleave(inputs[0].shape[-1] // chosen.shape[1], 1),), options

            block.readers("o" if kind == HEADS else "down")[0].register_forward_pre_hook(hook, with_kwargs=True)

        for kind, form in layer.forms.items():
            mask(kind, "qkv" if kind == HEADS else "early" if form.ahead else "up")

    skipped = []
    for block, layer in zip(blocks_of(model), load_predictors(BlockSource(load_config(str(path)))), strict=True):
        attach(block, layer)
    logits = tiny.logits_of(model, IDS)
    assert max(skipped) > 0.2
    return logits


CASES = [(variant, 1, ALL, "relu") for variant in tiny.VARIANTS]
CASES += [("llama", 1, (), rule) for rule in ("relu", "drelu", "fatrelu", "shifted-relu")]
CASES += [(variant, 2, ("--heads",), "relu") for variant in ("llama-biased", "gpt2")]
CASES += [("mixtral", 1, (), "relu"), ("qwen2_moe", 1, ALL, "relu"), ("granitemoeshared", 2, ALL, "fatrelu")]
CASES += [("qwen3_moe-dense-layer", 1, options, "relu") for options in ((), ALL)]
IN_TRITON = [
    case for case in CASES if not INTERPRETED or case[0] in ("llama-biased", "gpt_neox", "qwen3", *tiny.MIXTURES)
]


@pytest.mark.parametrize(
    ("variant", "stage", "options", "activation", "backend"),
    [(*case, backend) for case in CASES for backend in ("reference", "cpu")]
    + [pytest.param(*case, "triton", marks=pytest.mark.triton) for case in IN_TRITON],
)
def test_decoding_matches_transformers_with_the_same_units_zeroed(
    predicted, variant, stage, options, activation, backend
):
    path, ids = predicted(variant, stage, *options, activation=activation), ids_for(backend)
    with float_matmuls():
        engine = engine_for(weights_for(path, backend), backend)
    expected = masked_transformers(path)[: len(ids)]
    tiny.assert_near(decoded(engine, ids), expected)
    tiny.assert_near(engine.logits(ids), expected)


@pytest.mark.parametrize("backend", ["reference", "cpu", TRITON])
@pytest.mark.parametrize("stage", [1, 2])
def test_with_every_unit_predicted_or_no_predictors_the_logits_are_exact(predicted, backend, stage):
    path, ids = predicted("llama-biased", stage, *ALL[: 3 - stage]), ids_for(backend, 2)
    weights, expected = weights_for(path, backend), tiny.logits_of(relufy.load_model(path), ids)
    assert {kind for layer in weights.layers for kind in layer.predictors} == {NEURONS, HEADS}
    for layer in weights.layers:
        for kind, each in layer.predictors.items():
            layer.predictors[kind] = replace(each, last=replace(each.last, bias=each.last.bias + 1e9))
    found = logits_with(weights, backend, ids)
    assert torch.equal(found, logits_with(weights.without_predictors(), backend, ids))
    tiny.assert_near(found, expected)


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize(("stage", "tokens"), [(1, 1), (2, 1), (1, 3)])
def test_no_row_of_a_unit_that_every_token_skips_is_read(predicted, backend, stage, tokens):
    weights = weights_for(predicted("llama-biased", stage, *ALL[: 3 - stage]), backend)
    index = next(index for index, layer in enumerate(weights.layers) if len(layer.predictors) == 2)
    layer, device = weights.layers[index], weights.device
    x, mask = torch.randn(tokens, 60, device=device), torch.rand(tokens, 171, device=device) < 0.2
    groups = torch.arange(6, device=device) == torch.arange(tokens, device=device)[:, None]
    wanted = torch.nn.functional.pad(groups.repeat_interleave(18, 1), (0, 2 * 108), value=True)

    def sublayers(name):
        made, out = make_backend(name, weights, torch.float32), torch.zeros_like(x)
        batch, rotaries, cache = batch_at(weights, range(tokens))
        qkv = made.linear(x, layer.attention_norm, layer.qkv, batch, wanted)
        made.linear(made.attention(index, qkv, batch, rotaries[0], cache.layer(0), groups), None, layer.o, out=out)
        made.mlp(index, x, batch, out, mask)
        return out

    expected = sublayers("reference")
    for name, rows in (dict.fromkeys(["gate", "up", "down"], mask) | {"qkv": wanted, "o": wanted[:, :108]}).items():
        getattr(layer, name).weight[~rows.any(0)] = torch.nan
    tiny.assert_near(sublayers(backend), expected)


@pytest.mark.parametrize("at_once", [1, 7, 96])
def test_heads_that_are_never_predicted_are_chosen_once_in_sixteen_tokens(predicted, at_once):
    weights, chosen = weights_for(predicted("llama", 1, *ALL), "cpu"), []
    index, layer = next((index, layer) for index, layer in enumerate(weights.layers) if HEADS in layer.predictors)
    layer.predictors[HEADS].last.bias.fill_(-1e9)
    engine = engine_for(weights, "cpu")
    engine.scheduler.step_tokens, attention = at_once, engine.runner.backend.attention

    def noting(at, qkv, batch, rotary, cache, heads=None):
        chosen.extend(batch.positions[heads.any(1)].tolist() if at == index else ())
        return attention(at, qkv, batch, rotary, cache, heads)

    engine.runner.backend.attention = noting
    engine.logits(IDS, 2, prompt=True)
    assert chosen == [0, 1, 2, 18, 34]


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
@pytest.mark.slow
def test_every_format_matches_the_reference(cli, predicted, text_file, tmp_path, monkeypatch, backend, weights):
    from relufy.formats.weight_formats import WEIGHT_BYTES

    monkeypatch.setitem(WEIGHT_BYTES, weights, 2)  # Otherwise no predictor would pay off on such short rows.
    source, ids = predicted("llama", 1, *ALL), ids_for(backend)
    result = cli("export", source, "--out", tmp_path, "--weights", weights, "--data", text_file, "--tokens", 2000)
    assert result["predictors"] >= 3
    with float_matmuls():
        found, expected = (logits_with(weights_for(tmp_path, backend), name, ids) for name in (backend, "reference"))
    tiny.assert_near(found, expected)


@pytest.mark.parametrize("weights", ["bf16", "int4"])
@pytest.mark.parametrize(("variant", "stage"), [("llama-biased", 1), ("gpt2", 2)])
def test_sorting_the_neurons_costs_nothing(cli, checkpoint, predicted, text_file, tmp_path, variant, stage, weights):
    errors, exact = [], tiny.logits_of(relufy.load_model(checkpoint(variant, stage)), IDS)
    for source in (checkpoint(variant, stage), predicted(variant, stage)):
        cli(
            "export",
            source,
            "--out",
            tmp_path,
            "--overwrite",
            "--weights",
            weights,
            "--data",
            text_file,
            "--tokens",
            "4k",
        )
        errors.append(
            (relufy.Engine.load(tmp_path, dtype="float32", predictors=False).logits(IDS) - exact).norm().item()
        )
    assert errors[1] == pytest.approx(errors[0], rel=0.01 if weights == "bf16" else 0.25)
    for layer in open_weights(str(tmp_path), torch.device("cpu")).layers:
        assert (layer.firing.diff() <= 0).all() and layer.firing[0] > layer.firing[-1]


@pytest.mark.slow
def test_the_commands_use_them_unless_told_not_to(cli, checkpoint, predicted, text_file, tmp_path):
    cli("export", predicted(), "--out", tmp_path / "with")
    cli("export", checkpoint("llama", 1), "--out", tmp_path / "without")
    for command in (["run", "--prompt", "the cat", "--ignore-eos"], ["evaluate", "--data", text_file, "--tokens", 200]):
        key = "token_ids" if command[0] == "run" else "perplexity"
        used, off, dense, never = (
            cli(command[0], tmp_path / name, *command[1:], *flags)[key]
            for name, *flags in (["with"], ["with", "--no-predictors"], ["with", "--dense"], ["without"])
        )
        assert off == pytest.approx(never, rel=1e-4) == dense and used != pytest.approx(never, rel=1e-3)
    variants = cli("bench", tmp_path / "with", "--rounds", 1, "--max-new-tokens", 8, "--prompt", "a")["variants"]
    assert (
        variants["sparse"]["bytes_per_token"]
        < variants["exact"]["bytes_per_token"]
        < variants["dense"]["bytes_per_token"]
    )


def test_the_bytes_of_a_predictor_that_chooses_nothing_by_hand(predicted):
    weights = weights_for(predicted(), "cpu")
    for layer in weights.layers:
        layer.predictors[NEURONS].last.bias.fill_(-1e9)
    own = sum(each.weight.nbytes for layer in weights.layers for each in layer.predictors[NEURONS].matrices())
    engine = engine_for(weights, "cpu")
    found = bytes_per_token(engine.model, engine.options, [IDS[:9]], 1)
    assert found == own + 4 * (2 * (60 * 100 + 2 * 60 * 60) + 331 * 60) + 9 * 2 * 2 * 2 * 10 * 4
