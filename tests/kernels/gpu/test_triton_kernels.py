from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import tiny
from relufy.formats.packing import count_groups
from relufy.formats.weights import Layer, Matrix, Norm
from relufy.kernels.cache import Cache
from relufy.kernels.reference import ACTIVATIONS
from relufy.models.family import ModelConfig

triton = pytest.importorskip("triton")
from relufy.kernels.triton import (  # noqa: E402
    gemv,
    tiles,
)
from relufy.kernels.triton.launch import Launcher  # noqa: E402

pytestmark = pytest.mark.triton
DEVICE, EPS, GUARD = tiny.TRITON_DEVICE, 1e-3, 7.0
few = settings(max_examples=25)  # on a GPU, each example compiles a kernel
dtypes, sizes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), st.integers(1, 300)
shares = st.sampled_from([0.5, 0, 0.1, 1])


class AnyTile(Launcher):
    """Launches with one of the settings that autotuning could choose."""

    def __init__(self, choice=0, rms_norm=True, activation="relu", heads=(1, 1, 2), autotune=False):
        self.config = ModelConfig(1, 300, 300, *heads, 1, 1, EPS, rms_norm)
        super().__init__(SimpleNamespace(config=self.config, activation=activation), DEVICE, False, autotune)
        self.choice = choice

    def _launch(self, kernel, grid, choices, arguments):
        super()._launch(kernel, grid, choices if self._autotune else [choices[self.choice % len(choices)]], arguments)
        assert not self._arrivals.any()


def random(*size, dtype=torch.float32):
    return torch.randn(size).to(DEVICE, dtype)


def chance(size, share):
    return (torch.rand(size) < share).to(DEVICE)


def guarded(size):
    """An output, and what lies around it."""
    whole = torch.full((size + 32,), GUARD, device=DEVICE)
    return whole[16:-16], lambda: bool((whole[:16] == GUARD).all() and (whole[-16:] == GUARD).all())


def draw_norm(data, size):
    """A norm, whether it is an RMS norm, and what it computes."""
    rms, relu = data.draw(st.booleans()), data.draw(st.booleans())
    norm = Norm(random(size), None if rms else random(size), relu)

    def apply(x):
        y = (
            functional.rms_norm(x, [size], norm.weight, EPS)
            if rms
            else functional.layer_norm(x, [size], norm.weight, norm.bias, EPS)
        )
        return y.relu() if relu else y

    return norm, rms, apply


def times(weight, x, bias):
    return (weight.double() @ x.double()).float() + (0 if bias is None else bias)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4 * max(1, expected.abs().max().item()))


@pytest.mark.parametrize("in_out", [False, True])
@few
@given(st.data(), dtypes, sizes, sizes, shares, st.integers(0, 5))
def test_products(in_out, data, dtype, inputs, outputs, live, choice):
    torch.manual_seed(inputs)
    normed, biased, add = data.draw(st.tuples(*3 * [st.booleans()]))
    norm, rms, apply = draw_norm(data, inputs) if normed else (None, True, lambda x: x)
    x, weight = random(inputs) * chance(inputs, live), random(outputs, inputs, dtype=dtype)
    bias, rows, used = random(outputs) if biased else None, None, apply(x).clone()
    if in_out and data.draw(st.booleans()):
        rows = range(*sorted(data.draw(st.tuples(*2 * [st.integers(0, inputs)]))))
        used[: rows.start] = used[rows.stop :] = 0
    stored = weight.where(used != 0, torch.nan).T.contiguous() if in_out else weight
    y, untouched = guarded(outputs)
    AnyTile(choice, rms).project(x, norm, Matrix(stored, bias, in_out), y, add, rows)
    assert_close(y, times(weight, used, bias) + GUARD * add)
    assert untouched()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@settings(max_examples=10)
@given(st.booleans(), st.booleans(), sizes, sizes, shares, st.integers(0, 5))
def test_packed_products(bits, grouped, in_out, height, width, live, choice):
    torch.manual_seed(height)
    stored, packing, weights = tiny.random_packed(height, width, bits, grouped)
    packing = replace(packing, codebook=None if bits == 8 else packing.codebook.to(DEVICE))
    packing = packing if grouped else replace(packing, column_scales=random(width))
    matrix = Matrix(stored.to(DEVICE), None, in_out, packing=packing)
    weights = weights.to(DEVICE) * (1 if grouped else packing.column_scales)
    first = 32 * (choice % count_groups(width))
    slab = torch.zeros(height, 32 * count_groups(width) - first, device=DEVICE)
    AnyTile().unpack(matrix, first, slab)
    assert torch.equal(slab[:, : width - first], weights[:, first:])

    x = random(height) * chance(height, live) if in_out else random(width)
    if in_out:
        matrix.weight[x == 0] = 255  # their scales become NaN
    y, untouched = guarded(width if in_out else height)
    AnyTile(choice).project(x, None, matrix, y)
    assert_close(y, times(weights.T if in_out else weights, x, None))
    assert untouched()


@few
@given(st.data(), dtypes, sizes, sizes, shares, st.sampled_from(["relu", *ACTIVATIONS]), st.integers(0, 5))
def test_neurons(data, dtype, inputs, count, live, activation, choice):
    torch.manual_seed(inputs)
    gated, in_out, masked = data.draw(st.tuples(*3 * [st.booleans()]))
    norm, rms, apply = draw_norm(data, inputs)
    x, gate, up = random(inputs), random(count, inputs, dtype=dtype), random(count, inputs, dtype=dtype)
    gate_bias = torch.where(chance(count, live), 100.0, -100.0) if activation == "relu" else random(count)
    start = data.draw(st.integers(0, count - 1))
    neurons, mask = range(start, data.draw(st.integers(start + 1, count))), chance(count, 0.5) if masked else None
    wanted = torch.zeros(count, dtype=torch.bool, device=DEVICE)
    wanted[start : neurons.stop] = True if mask is None else mask[start : neurons.stop]
    fired, up_bias = ACTIVATIONS[activation](times(gate, apply(x), gate_bias), 0.5) * wanted, random(count)
    factors = times(up, apply(x), up_bias).clamp(min=0 if activation == "drelu" else -torch.inf)
    expected = torch.full_like(fired, GUARD)
    expected[start : neurons.stop] = (fired * factors if gated else fired)[start : neurons.stop]

    gate = Matrix(gate.T.contiguous() if in_out else gate.where(wanted[:, None], torch.nan), gate_bias, in_out)
    up = Matrix(up.where((fired != 0 if activation == "relu" else wanted)[:, None], torch.nan), up_bias, False)
    layer, (y, untouched) = Layer(None, None, None, norm, gate, up if gated else None, None, 0.5), guarded(count)
    AnyTile(choice, rms, activation).fire(x, layer, random(2, count), y, neurons, mask)
    assert_close(y, expected)
    assert untouched()


@few
@given(st.data(), dtypes, st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]), st.integers(1, 40), shares)
def test_attention(data, dtype, counts, size, filled):
    """Positions reach past one round of the splits. Slots that are not filled, or not earlier, hold NaN."""
    torch.manual_seed(size)
    (heads, kv_heads), pairs = counts, data.draw(st.integers(0, size // 2))
    position = data.draw(st.sampled_from([0, 1, 31, 32, 33, 100, 600]))
    launcher, frequencies = AnyTile(heads=(heads, kv_heads, size)), torch.rand(pairs).tolist()
    window, cap = data.draw(st.sampled_from([0, 1, 33, 500])), data.draw(st.sampled_from([0.0, 1.5]))
    launcher._config = replace(launcher.config, windows=(window,), score_cap=cap)
    manifest = SimpleNamespace(
        config=launcher.config, rope_frequencies=frequencies, rope_scale=1.0, window_rope_frequencies=[]
    )
    cache, seen = Cache(manifest, 601, dtype, DEVICE), chance(601, filled)
    cache.filled[0], seen[position:] = seen, False
    keys, values = (random(kv_heads, 601, size, dtype=dtype).where(seen[:, None], torch.nan) for _ in range(2))
    cache.keys[0], cache.values[0] = keys, values
    qkv, (y, untouched) = random(heads + 2 * kv_heads, size), guarded(heads * size)
    launcher.attend(qkv.flatten(), torch.tensor([position], device=DEVICE), cache, 0, y)

    turned, angles = qkv[:-kv_heads].clone(), position * torch.tensor(frequencies, device=DEVICE)
    points = torch.complex(turned[:, :pairs], turned[:, pairs : 2 * pairs]) * torch.polar(
        angles.new_ones(pairs), angles
    )
    turned[:, : 2 * pairs] = torch.cat([points.real, points.imag], dim=1)
    keys[:, position], values[:, position], seen[position] = turned[heads:], qkv[-kv_heads:], True
    for stored, expected in ((cache.keys[0], keys), (cache.values[0], values)):
        torch.testing.assert_close(stored, expected, equal_nan=True)
    seen[: max(0, position + 1 - window) if window else 0] = False
    keys, values = (
        each[0][:, seen].double().repeat_interleave(heads // kv_heads, 0) for each in (cache.keys, cache.values)
    )
    scores = turned[:heads, None].double() @ keys.mT / size**0.5
    weights = (cap * (scores / cap).tanh() if cap else scores).softmax(-1)
    assert_close(y, (weights @ values).flatten().float())
    assert untouched() and cache.filled[0, position]


@pytest.mark.parametrize("in_out", [False, True])
def test_autotuning_adds_to_the_output_once(monkeypatch, in_out):
    trials = []
    if DEVICE.type == "cpu":  # Triton's timer needs a GPU
        timer = staticmethod(lambda launch, quantiles: [launch(), trials.append(1)] and [-len(trials)] * 3)
        monkeypatch.setattr(triton.runtime.Autotuner, "do_bench", timer)
    torch.manual_seed(0)
    x, weight, y, launcher = random(200), random(200, 200), torch.ones(200, device=DEVICE), AnyTile(autotune=True)
    for launches in (1, 2):
        launcher.project(x, None, Matrix(weight.T.contiguous() if in_out else weight, None, in_out), y, add=True)
        assert_close(y, 1 + launches * times(weight, x, None))
    assert DEVICE.type == "cuda" or len(trials) >= 4


@pytest.mark.parametrize("autotune", [False, True])
def test_every_launch_asks_for_fused_multiply_adds(monkeypatch, autotune):
    asked = []
    monkeypatch.setattr(type(gemv.output_sparse_gemv), "run", lambda *_, **given: asked.append(given))
    monkeypatch.setattr(triton.runtime.Autotuner, "do_bench", staticmethod(lambda launch, **_: [launch()] and [1] * 3))
    launcher = AnyTile(autotune=autotune)
    for in_out in (False, True):
        launcher.project(random(200), None, Matrix(random(200, 200), None, in_out), random(200))
    assert len(asked) >= (8 if autotune else 2) and all(given.get("enable_fp_fusion") for given in asked)


@given(st.integers(1, 60000), st.integers(1, 300000), st.integers(1, 300), st.booleans())
def test_every_setting_fits_a_gpu_and_the_scratch_memory(inputs, outputs, cores, wide):
    for tile in tiles.for_rows(inputs, outputs, cores, wide) + tiles.for_strips(inputs, outputs, cores, wide):
        assert min(tile.values()) >= 1 and tile.get("SPLITS", 1) <= tiles.MOST_SPLITS and tile["maxnreg"] >= 64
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
    AnyTile().project(x, Norm(random(50), None, False), Matrix(whole[:50], None, True), y)
    rows = {(address - whole.data_ptr()) // whole[0].nbytes for address in addresses}
    assert y.isnan().all() and rows & set(range(600)) == set(range(50))
