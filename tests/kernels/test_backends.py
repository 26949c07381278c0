from dataclasses import replace
from itertools import product

import pytest
import torch

import relufy
import tiny
from engines import batch_at, decoded
from relufy.formats.storage import open_weights
from relufy.kernels import make_backend, reference

IDS = tiny.token_ids()
INTERPRETED = tiny.TRITON_DEVICE.type == "cpu"
TRITON = pytest.param("triton", marks=pytest.mark.triton)
BACKENDS = ["reference", "cpu", TRITON]


def ids_for(backend):
    return IDS[:2] if backend == "triton" and INTERPRETED else IDS


def on_each_backend(cases, in_interpreter):
    """Triton's interpreter takes about a second per token, so it runs only some of the cases."""
    for case in cases:
        yield from ((*case, backend) for backend in ("reference", "cpu"))
        if in_interpreter(*case) or not INTERPRETED:
            yield pytest.param(*case, "triton", marks=pytest.mark.triton)


@pytest.mark.parametrize(
    ("variant", "stage", "backend"),
    [*on_each_backend(product(tiny.VARIANTS, range(3)), lambda name, stage: stage == 2 or name in ("llama", "gpt2"))],
)
def test_decode_and_prefill_match_transformers(checkpoint, variant, stage, backend):
    path = checkpoint(variant, stage)
    expected = tiny.logits_of(relufy.load_model(path), IDS)
    engine = relufy.Engine.load(path, dtype="float32", backend=backend)
    tiny.assert_near(engine.logits(ids_for(backend)), expected[: len(ids_for(backend))])
    for length in (39,) if backend == "triton" and INTERPRETED else (39, 33, 3):
        tiny.assert_near(decoded(engine, IDS[: length + 1], length), expected[length - 1 : length + 1])
        engine.scheduler.step_tokens = 16  # The next prompts use chunked prefill.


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
def test_16_bit_activations_stay_close(checkpoint, backend, dtype, share):
    path, ids = checkpoint("llama", 1), ids_for(backend)
    engine, expected = (
        relufy.Engine.load(path, dtype=dtype, backend=backend),
        tiny.logits_of(relufy.load_model(path), IDS),
    )
    tiny.assert_near(engine.logits(ids), expected[: len(ids)], share)
    tiny.assert_near(decoded(engine, IDS, len(IDS) - 1), expected[-2:], 2 * share)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads_gives_the_same(checkpoint, threads):
    path, before = checkpoint("llama", 2), torch.get_num_threads()
    found = relufy.Engine.load(path, threads=threads).logits(IDS[:5])
    assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    tiny.assert_near(found, tiny.logits_of(relufy.load_model(path), IDS[:5]))


def weights_for(path, backend):
    return open_weights(str(path), tiny.TRITON_DEVICE if backend == "triton" else torch.device("cpu"))


def residual(weights, tokens=1):
    noise = torch.randn(tokens + 1, 60, generator=torch.Generator().manual_seed(0))
    return (noise[0] + noise[1:] / 2).to(weights.device)  # The tokens are alike, so that they share some zeros.


def attention_of(backend, weights, x, batch, rotaries, cache):
    layer = weights.layers[0]
    qkv = backend.linear(x, layer.attention_norm, layer.qkv, batch)
    return backend.linear(backend.attention(0, qkv, batch, rotaries[0], cache.layer(0)), None, layer.o, batch)


def both_sublayers(weights, backend, tokens, dense=False):
    made, x = make_backend(backend, weights, torch.float32, dense), residual(weights, tokens)
    batch, rotaries, cache = batch_at(weights, *tokens * [[0]])
    made.mlp(0, x, batch, out := attention_of(made, weights, x, batch, rotaries, cache))
    return out


@pytest.mark.parametrize("backend", ["cpu", TRITON])
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    ("stage", "poisoned"), [(1, "up"), (1, "down"), (2, "qkv"), (2, "gate"), (2, "up"), (2, "down")]
)
def test_the_weights_of_zero_activations_are_never_read(checkpoint, backend, tokens, stage, poisoned):
    weights = weights_for(path := checkpoint("llama", stage, norm_sparsity=0.4 if stage == 2 else None), backend)
    layer, x, expected = weights.layers[0], residual(weights, tokens), both_sublayers(weights, "reference", tokens)
    block = relufy.load_model(path).model.layers[0]
    into_qkv, into_mlp = block.input_layernorm(x.cpu()), block.post_attention_layernorm(x.cpu())
    neurons = block.mlp.gate_proj(into_mlp.relu() if stage == 2 else into_mlp).relu()
    inputs = {"qkv": into_qkv.relu(), "gate": into_mlp.relu(), "up": neurons, "down": neurons}
    used = (inputs[poisoned] != 0).any(0).to(x.device)
    matrix = getattr(layer, poisoned)
    matrix = replace(matrix, weight=matrix.weight.where(used[:, None], torch.nan))
    weights.layers[0] = replace(layer, **{poisoned: matrix})
    tiny.assert_near(both_sublayers(weights, backend, tokens), expected)
    assert both_sublayers(weights, backend, tokens, dense=True).isnan().any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("stage", [1, 2])
def test_each_token_keeps_its_own_mask_of_neurons(checkpoint, backend, stage, tokens):
    path = checkpoint("llama-biased", stage)
    weights, block = weights_for(path, backend), relufy.load_model(path).model.layers[0]
    x, mask = residual(weights, tokens), residual(weights, 3 * tokens).view(tokens, -1)[:, :171] > 0
    block.mlp.down_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * mask.cpu())
    batch = batch_at(weights, range(tokens))[0]
    make_backend(backend, weights, torch.float32).mlp(0, x, batch, out := torch.zeros_like(x), mask)
    tiny.assert_near(out, block.mlp(block.post_attention_layernorm(x.cpu())).detach())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("positions", [[0, 3, 4, 11, 40], range(0, 96, 2)])
def test_tokens_keep_their_positions_and_see_only_those_of_the_mask(checkpoint, backend, positions):
    model, weights = relufy.load_model(checkpoint()).model, weights_for(checkpoint(), backend)
    x, (batch, rotaries, cache) = residual(weights, len(positions)), batch_at(weights, positions)
    block, causal = model.layers[0], torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
    rope, normed = model.rotary_emb(x.cpu(), batch.positions[None].cpu()), block.input_layernorm(x[None].cpu())
    expected = block.self_attn(normed, position_embeddings=rope, attention_mask=causal)[0][0]
    batch = replace(batch, attention_mask=torch.isin(torch.arange(96, device=x.device), batch.positions))
    found = attention_of(make_backend(backend, weights, torch.float32), weights, x, batch, rotaries, cache)
    tiny.assert_near(found, expected.detach())
