from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import tiny
from engines import batch_at
from relufy.formats.weight_formats import Floats, count_groups
from relufy.formats.weights import Layer, Matrix, Norm
from relufy.kernels.reference import ACTIVATIONS, cached
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelConfig

triton = pytest.importorskip("triton")
from relufy.kernels.triton import (  # noqa: E402
    gemv,
    tiles,
)
from relufy.kernels.triton.launch import Launcher  # noqa: E402

pytestmark = pytest.mark.triton
DEVICE, EPS, GUARD = tiny.TRITON_DEVICE, 1e-3, 7.0
few = settings(max_examples=25)  # On a GPU, each example compiles a kernel.
dtypes, sizes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), st.integers(1, 300)
shares, counts = st.sampled_from([0.5, 0, 0.1, 1]), st.sampled_from([1, 1, 2, 16, 19])


def one_layer(window=0):
    return (LayerSpec(AttentionSpec(window), MlpSpec(300)),)


def floats(weight, *others):
    return Matrix(weight, Floats(weight.shape[1], weight.dtype), *others)


class AnyTile(Launcher):
    """Launches with one of the settings that autotuning could choose."""

    def __init__(self, choice=0, activation="relu", heads=(1, 1, 2), autotune=False):
        self.config = ModelConfig(one_layer(), 300, *heads, 1, 608, EPS)
        super().__init__(
            SimpleNamespace(config=self.config, activation=activation, screening=None),
            DEVICE,
            torch.float32,
            False,
            autotune,
        )
        self.choice = choice

    def _launch(self, kernel, grid, choices, arguments):
        super()._launch(kernel, grid, choices if self._autotune else [choices[self.choice % len(choices)]], arguments)
        assert not self._arrivals.any()


def random(*size, dtype=torch.float32):
    return torch.randn(size).to(DEVICE, dtype)


def chance(size, share):
    return (torch.rand(size) < share).to(DEVICE)


def guarded(size):
    """Return an output buffer, and a check that the guard values around it are intact."""
    whole = torch.full((size + 32,), GUARD, device=DEVICE)
    return whole[16:-16], lambda: bool((whole[:16] == GUARD).all() and (whole[-16:] == GUARD).all())


def draw_norm(data, size):
    """Return a norm, and a torch function that computes it."""
    rms, relu = data.draw(st.booleans()), data.draw(st.booleans())
    norm = Norm(random(size), None if rms else random(size), EPS, not rms, relu)

    def apply(x):
        y = (
            functional.rms_norm(x, [size], norm.weight, EPS)
            if rms
            else functional.layer_norm(x, [size], norm.weight, norm.bias, EPS)
        )
        return y.relu() if relu else y

    return norm, apply


def times(weight, x, bias):
    return (x.double() @ weight.double().T).float() + (0 if bias is None else bias)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4 * max(1, expected.abs().max().item()))


def multiplied(launcher, x, norm, matrix, add=False, dense=None, mask=None):
    y, untouched = guarded(len(x) * matrix.outputs)
    (launcher.gemv if len(x) == 1 else launcher.gemm)(x, norm, matrix, y := y.view(len(x), -1), add, dense, mask)
    assert untouched()
    return y


@pytest.mark.parametrize("in_out", [False, True])
@few
@given(st.data(), dtypes, sizes, sizes, counts, shares, st.integers(0, 5))
def test_matmuls(in_out, data, dtype, inputs, outputs, tokens, live, choice):
    torch.manual_seed(inputs)
    normed, biased, add, sparser = data.draw(st.tuples(*4 * [st.booleans()]))
    norm, apply = draw_norm(data, inputs) if normed else (None, lambda x: x)
    x, weight = random(tokens, inputs) * chance((tokens, inputs), live), random(outputs, inputs, dtype=dtype)
    bias, threshold, dense = random(outputs) if biased else None, 0.7 * (in_out and sparser), chance(tokens, 0.3)
    used, wanted = apply(x) * ((apply(x).abs() >= threshold) | dense[:, None]), chance((tokens, outputs), 0.2)
    mask = wanted if sparser and not in_out else None
    rows = (used != 0).any(0) if in_out else wanted.any(0) | (mask is None)
    stored = (weight.T if in_out else weight).where(rows[:, None], torch.nan).contiguous()
    found = multiplied(AnyTile(choice), x, norm, floats(stored, bias, in_out, threshold), add, dense, mask)
    assert_close(
        *(each * (True if mask is None else mask) for each in (found, times(weight, used, bias) + GUARD * add))
    )


@pytest.mark.parametrize("in_out", [False, True])
@settings(max_examples=12)
@given(st.data(), st.booleans(), sizes, sizes, st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(0, 5))
def test_each_row_takes_its_own_expert_and_reads_no_other(in_out, data, packed, height, width, chosen, choice):
    torch.manual_seed(height)
    stored, packing, weights = tiny.random_packed(4 * height, width, 8)
    stored, weights = (stored if packed else weights.clone()).to(DEVICE), weights.to(DEVICE).view(4, height, width)
    stored.view(4, -1)[[each not in chosen for each in range(4)]] = 255 if packed else torch.nan
    weights, rows = weights.mT if in_out else weights, len(chosen)
    (norm, apply), (outputs, inputs) = draw_norm(data, weights.shape[2]), weights.shape[1:]
    x, bias, dense, mask = random(rows, inputs), random(4, outputs), chance(rows, 0.5), chance((rows, outputs), 0.5)
    matrix = Matrix(
        stored, packing if packed else Floats(width, torch.float32), bias.flatten(), in_out, 0.7 * in_out, 4
    )
    used, (y, untouched) = apply(x) * ((apply(x).abs() >= matrix.threshold) | dense[:, None]), guarded(rows * outputs)
    AnyTile(choice).gemv(x, norm, matrix, y, False, dense, mask, torch.tensor(chosen, device=DEVICE))
    expected = torch.stack(
        [times(weights[expert], row, bias[expert]) for expert, row in zip(chosen, used, strict=True)]
    )
    assert_close(y.view(rows, -1), expected if in_out else expected.where(mask, GUARD))
    assert untouched()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@settings(max_examples=10)
@given(st.booleans(), st.booleans(), sizes, sizes, counts, shares, st.integers(0, 5))
def test_quantized_matmuls(bits, grouped, in_out, height, width, tokens, live, choice):
    torch.manual_seed(height)
    stored, packing, weights = tiny.random_packed(height, width, bits, grouped)
    packing = packing if bits == 8 else replace(packing, levels=packing.levels.to(DEVICE))
    packing = packing if grouped else replace(packing, column_scales=random(width))
    matrix = Matrix(stored.to(DEVICE), packing, in_out=in_out)
    weights = weights.to(DEVICE) * (1 if grouped else packing.column_scales)
    first = 32 * (choice % count_groups(width))
    slab = torch.zeros(height, 32 * count_groups(width) - first, device=DEVICE)
    AnyTile().unpack(matrix, first, slab)
    assert torch.equal(slab[:, : width - first], weights[:, first:])

    x = random(tokens, height) * chance((tokens, height), live) if in_out else random(tokens, width)
    if in_out:
        matrix.weight[(x == 0).all(0)] = 255  # Their scales become NaN.
    assert_close(multiplied(AnyTile(choice), x, None, matrix), times(weights.T if in_out else weights, x, None))


@few
@given(st.data(), dtypes, sizes, sizes, shares, st.sampled_from(["relu", *ACTIVATIONS]), st.integers(0, 5))
def test_fused_gate_up(data, dtype, inputs, count, live, activation, choice):
    torch.manual_seed(inputs)
    gated, in_out, masked = data.draw(st.tuples(*3 * [st.booleans()]))
    norm, apply = draw_norm(data, inputs)
    x, gate, up = random(inputs), random(count, inputs, dtype=dtype), random(count, inputs, dtype=dtype)
    gate_bias = torch.where(chance(count, live), 100.0, -100.0) if activation == "relu" else random(count)
    wanted = chance(count, 0.5 if masked else 1)
    fired, up_bias = ACTIVATIONS[activation](times(gate, apply(x), gate_bias), 0.5) * wanted, random(count)
    factors = times(up, apply(x), up_bias).clamp(min=0 if activation == "drelu" else -torch.inf)

    gate = floats(gate.T.contiguous() if in_out else gate.where(wanted[:, None], torch.nan), gate_bias, in_out)
    up = floats(up.where((fired != 0 if activation == "relu" else wanted)[:, None], torch.nan), up_bias, False)
    layer = Layer(None, None, None, norm, gate, up if gated else None, None, 0.5)
    found = AnyTile(choice, activation).gate_up(x, layer, None, wanted if masked else None)
    assert_close(found[0], fired * factors if gated else fired)


@few
@given(st.data(), dtypes, st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]), st.integers(1, 40), shares)
def test_attention(data, dtype, grouping, size, share):
    """Positions extend past one round of the splits. Masked and future slots hold NaN."""
    torch.manual_seed(size)
    (heads, kv_heads), pairs = grouping, data.draw(st.integers(0, size // 2))
    positions = data.draw(st.lists(st.sampled_from([0, 1, 31, 32, 33, 100, 600]), min_size=1, max_size=2))
    launcher, frequencies = AnyTile(heads=(heads, kv_heads, size)), torch.rand(pairs).tolist()
    window, cap = data.draw(st.sampled_from([0, 1, 33, 500])), data.draw(st.sampled_from([0.0, 1.5]))
    launcher._config = config = replace(launcher.config, specs=one_layer(window), score_cap=cap)
    manifest = SimpleNamespace(
        config=config, rope_frequencies=frequencies, rope_scale=1.0, window_rope_frequencies=[], dense_prompt=False
    )
    manifest.long_rope_frequencies = []
    manifest.history = SimpleNamespace(plan=SimpleNamespace(dense_sink=False))
    batch, rotaries, cache = batch_at(
        SimpleNamespace(manifest=manifest, device=DEVICE, approximate_head=None), *zip(positions), dtype=dtype
    )
    allowed, stored, tables = chance(601, share), cache.layer(0), batch.block_tables[window]
    allowed[positions] = True
    for table, position in zip(tables, positions, strict=True):
        earlier = allowed[:position].nonzero()[:, 0]
        for part in stored.keys.mT, stored.values:
            part[:, table[earlier // 16], earlier % 16] = random(kv_heads, len(earlier), size, dtype=dtype)
    qkv, (y, untouched) = random(len(positions), heads + 2 * kv_heads, size), guarded(len(positions) * heads * size)
    batch, y = replace(batch, attention_mask=None if share == 1 else allowed), y.view(len(positions), -1)
    queries = launcher.store_kv(Layer(*7 * [None]), window, qkv, batch, rotaries[0], stored)
    launcher.attend(window, queries, batch, stored, None, y, slice(0, len(positions)))
    assert untouched()

    for own, found, table, position in zip(qkv, y, tables, positions, strict=True):
        turned, angles = own[:-kv_heads].clone(), position * torch.tensor(frequencies, device=DEVICE)
        points = torch.complex(turned[:, :pairs], turned[:, pairs : 2 * pairs])
        points *= torch.polar(angles.new_ones(pairs), angles)
        turned[:, : 2 * pairs] = torch.cat([points.real, points.imag], dim=1)
        seen = allowed[: position + 1].nonzero()[:, 0]
        keys, values = cached(stored, table, seen[seen > position - (window or 999)])
        torch.testing.assert_close((keys[:, -1], values[:, -1]), (turned[heads:].to(dtype), own[-kv_heads:].to(dtype)))
        keys, values = (each.double().repeat_interleave(heads // kv_heads, 0) for each in (keys, values))
        scores = turned[:heads, None].double() @ keys.mT / size**0.5
        weights = (cap * (scores / cap).tanh() if cap else scores).softmax(-1)
        assert_close(found, (weights @ values).flatten().float())


@pytest.mark.parametrize("in_out", [False, True])
def test_autotuning_adds_to_the_output_once(monkeypatch, in_out):
    trials = []
    if DEVICE.type == "cpu":  # Triton's timer needs a GPU
        timer = staticmethod(lambda launch, quantiles: [launch(), trials.append(1)] and [-len(trials)] * 3)
        monkeypatch.setattr(triton.runtime.Autotuner, "do_bench", timer)
    torch.manual_seed(0)
    x, weight, y, launcher = random(200), random(200, 200), torch.ones(200, device=DEVICE), AnyTile(autotune=True)
    for launches in (1, 2):
        launcher.gemv(x, None, floats(weight.T.contiguous() if in_out else weight, None, in_out), y, add=True)
        assert_close(y, 1 + launches * times(weight, x, None))
    assert DEVICE.type == "cuda" or len(trials) >= 4


@pytest.mark.parametrize("autotune", [False, True])
def test_every_launch_asks_for_fused_multiply_adds(monkeypatch, autotune):
    asked = []
    monkeypatch.setattr(type(gemv.output_sparse_gemv), "run", lambda *_, **given: asked.append(given))
    monkeypatch.setattr(triton.runtime.Autotuner, "do_bench", staticmethod(lambda launch, **_: [launch()] and [1] * 3))
    launcher = AnyTile(autotune=autotune)
    for in_out in (False, True):
        launcher.gemv(random(200), None, floats(random(200, 200), None, in_out), random(200))
    assert len(asked) >= (8 if autotune else 2) and all(given.get("enable_fp_fusion") for given in asked)


@given(st.integers(1, 60000), st.integers(1, 300000), st.integers(1, 300), st.booleans())
def test_every_setting_fits_a_gpu_and_the_scratch_memory(inputs, outputs, cores, wide):
    for tile in tiles.for_rows(inputs, outputs, cores, wide) + tiles.for_strips(inputs, outputs, cores, wide):
        assert min(tile.values()) >= 1 and tile.get("SPLITS", 1) <= tiles.MAX_SPLITS and tile["maxnreg"] >= 64
        assert tile.get("PROGRAMS", 1) * tile["num_warps"] * 32 <= cores * 1024  # the threads that a T4's core holds
        assert all(tile.get(name, 1).bit_count() == 1 for name in ("ROWS", "COLUMNS", "num_warps"))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the interpreter shows the addresses")
def test_a_nan_input_reads_nothing_past_the_matrix(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    load, addresses, whole = InterpreterBuilder.create_masked_load, [], random(600, 40)

    def noting(self, pointers, mask, *args):
        addresses.extend(pointers.data[mask.data].tolist())
        return load(self, pointers, mask, *args)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", noting)
    x, y = torch.full((50,), torch.nan), torch.zeros(40)
    AnyTile().gemv(x, Norm(random(50), None, EPS, False), floats(whole[:50], None, True), y)
    rows = {(address - whole.data_ptr()) // whole[0].nbytes for address in addresses}
    assert y.isnan().all() and rows & set(range(600)) == set(range(50))
