from dataclasses import replace
from itertools import product

import pytest
import torch

import relufy
import tiny
from relufy.engine import decoder
from relufy.formats.storage import open_weights
from relufy.kernels import make_backend, reference
from relufy.kernels.cache import Cache

IDS = tiny.token_ids()
INTERPRETED = tiny.TRITON_DEVICE.type == "cpu"
TRITON = pytest.param("triton", marks=pytest.mark.triton)
BACKENDS = ["reference", "cpu", TRITON]


def ids_for(backend):
    return IDS[:2] if backend == "triton" and INTERPRETED else IDS


def on_each_backend(cases, in_interpreter):
    """Triton's interpreter takes about a second a token, so it gets only some of the cases."""
    for case in cases:
        yield from ((*case, backend) for backend in ("reference", "cpu"))
        if in_interpreter(*case) or not INTERPRETED:
            yield pytest.param(*case, "triton", marks=pytest.mark.triton)


@pytest.mark.parametrize(
    ("variant", "stage", "backend"),
    [*on_each_backend(product(tiny.VARIANTS, range(3)), lambda name, stage: stage == 2 or name in ("llama", "gpt2"))],
)
def test_decode_and_prefill_match_transformers(checkpoint, monkeypatch, variant, stage, backend):
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 16)
    path = checkpoint(variant, stage)
    expected = tiny.logits_of(relufy.load_model(path), IDS)
    engine = relufy.Engine.load(path, dtype="float32", backend=backend)
    tiny.assert_near(engine.logits(ids_for(backend)), expected[: len(ids_for(backend))])
    for length in (39,) if backend == "triton" and INTERPRETED else (39, 33, 3):  # chunks, then a long or a short rest
        tiny.assert_near(engine._decoder.prefill(IDS[:length]), expected[length - 1])
        tiny.assert_near(engine._decoder.decode(IDS[length], length), expected[length])


@pytest.mark.parametrize(
    ("family", "weights", "backend"),
    [*on_each_backend(product(tiny.FAMILIES, ["bf16", "fp16"]), lambda family, _: family == "llama")],
)
@pytest.mark.slow
def test_an_export_matches_transformers_on_rounded_weights(
    cli, checkpoint, tmp_path, monkeypatch, family, weights, backend
):
    monkeypatch.setattr(reference, "SLAB", 1000)
    cli("export", checkpoint(family, 2), "--out", tmp_path, "--weights", weights)
    model = relufy.load_model(checkpoint(family, 2))
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = weight.data.to({"bf16": torch.bfloat16, "fp16": torch.float16}[weights]).float()
    engine, ids = relufy.Engine.load(tmp_path, dtype="float32", backend=backend), ids_for(backend)
    tiny.assert_near(engine.logits(ids), tiny.logits_of(model, ids))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "share"), [("bfloat16", 0.08), ("float16", 0.01)])
@pytest.mark.slow
def test_narrow_activations_stay_close(checkpoint, backend, dtype, share):
    path, ids = checkpoint("llama", 1), ids_for(backend)
    engine, expected = (
        relufy.Engine.load(path, dtype=dtype, backend=backend),
        tiny.logits_of(relufy.load_model(path), IDS),
    )
    tiny.assert_near(engine.logits(ids), expected[: len(ids)], share)
    tiny.assert_near(engine._decoder.prefill(IDS[:-1]), expected[-2], 2 * share)
    tiny.assert_near(engine._decoder.decode(IDS[-1], len(IDS) - 1), expected[-1], 2 * share)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads_gives_the_same(checkpoint, threads):
    path, before = checkpoint("llama", 2), torch.get_num_threads()
    found = relufy.Engine.load(path, threads=threads).logits(IDS[:5])
    assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    tiny.assert_near(found, tiny.logits_of(relufy.load_model(path), IDS[:5]))


def weights_for(path, backend):
    return open_weights(str(path), tiny.TRITON_DEVICE if backend == "triton" else torch.device("cpu"))


def cache_for(weights):
    return Cache(weights.manifest, 16, torch.float32, weights.device)


def residual(weights, tokens=1):
    return torch.randn(tokens, 60, generator=torch.Generator().manual_seed(0)).to(weights.device)


def both_halves(weights, backend, dense=False):
    halves, x = make_backend(backend, weights, cache_for(weights), dense), residual(weights)
    out = torch.zeros_like(x)
    halves.attention(0, x, out, torch.arange(1, device=x.device))
    halves.mlp(0, x, out, range(172))
    return out


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize(
    ("stage", "poisoned"), [(1, "up"), (1, "down"), (2, "qkv"), (2, "gate"), (2, "up"), (2, "down")]
)
def test_the_weights_of_zeros_are_never_used(checkpoint, backend, stage, poisoned):
    weights = weights_for(checkpoint("llama", stage), backend)
    layer, x, expected = weights.layers[0], residual(weights)[0], both_halves(weights, "reference")
    into_mlp = x * layer.mlp_norm.weight
    neurons = (into_mlp.relu() @ layer.gate.weight if stage == 2 else layer.gate.weight @ into_mlp).relu()
    inputs = {"qkv": (x * layer.attention_norm.weight).relu(), "gate": into_mlp.relu(), "up": neurons, "down": neurons}
    matrix = getattr(layer, poisoned)
    matrix = replace(matrix, weight=matrix.weight.where(inputs[poisoned][:, None] != 0, torch.nan))
    weights.layers[0] = replace(layer, **{poisoned: matrix})
    tiny.assert_near(both_halves(weights, backend), expected)
    assert both_halves(weights, backend, dense=True).isnan().any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("at_once", [1, 3])
@pytest.mark.parametrize("stage", [1, 2])
def test_ranges_and_masks_split_an_mlp_exactly(checkpoint, backend, stage, at_once):
    path = checkpoint("llama-biased", stage)
    weights, block = weights_for(path, backend), relufy.load_model(path).model.layers[0]
    x, mask = residual(weights, 3), residual(weights, 9).view(3, -1)[:, :171] > 0
    block.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * mask.cpu())
    halves, out = make_backend(backend, weights, cache_for(weights)), torch.zeros_like(x)
    for neurons in (range(0), range(1), range(1, 50), range(50, 171), range(171, 171)):
        for tokens in (slice(start, start + at_once) for start in range(0, 3, at_once)):
            halves.mlp(0, x[tokens], out[tokens], neurons, mask[tokens])
    tiny.assert_near(out, block.mlp(block.post_attention_layernorm(x.cpu())).detach())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("at_once", [1, 4])
def test_tokens_keep_their_positions_and_see_only_filled_slots(checkpoint, backend, at_once):
    model, weights = relufy.load_model(checkpoint()).model, weights_for(checkpoint(), backend)
    x, positions = residual(weights, 4), torch.tensor([0, 3, 4, 11])
    block, causal = model.layers[0], torch.full((1, 1, 4, 4), -torch.inf).triu(1)
    rope, normed = model.rotary_emb(x.cpu(), positions[None]), block.input_layernorm(x[None].cpu())
    expected = block.self_attn(normed, position_embeddings=rope, attention_mask=causal)[0][0]
    cache, out = cache_for(weights), torch.zeros_like(x)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    halves = make_backend(backend, weights, cache)
    for tokens in (slice(start, start + at_once) for start in range(0, 4, at_once)):
        halves.attention(0, x[tokens], out[tokens], positions[tokens].to(x.device))
    tiny.assert_near(out, expected.detach())
