from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import tiny
from engines import batch_at
from relufy.formats.weight_formats import Floats, Int8, count_groups
from relufy.formats.weights import Layer, Matrix, Norm
from relufy.kernels.reference import ACTIVATIONS, cached
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelConfig

triton = pytest.importorskip("triton")
from relufy.kernels.triton import autotune, output_sparse, tiles  # noqa: E402
from relufy.kernels.triton.launch import Launcher  # noqa: E402
from relufy.kernels.triton.operands import Inputs  # noqa: E402

pytestmark = pytest.mark.triton
DEVICE, EPS, GUARD = tiny.TRITON_DEVICE, 1e-3, 7.0
few = settings(max_examples=25)  # On a GPU, each example compiles a kernel.
dtypes, sizes = st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), st.integers(1, 300)
shares, counts = st.sampled_from([0.5, 0, 0.1, 1]), st.sampled_from([1, 1, 2, 16, 19])
choices = st.integers(-2, 5)


def one_layer(window=0):
    return (LayerSpec(AttentionSpec(window), MlpSpec(300)),)


def floats(weight, *others):
    return Matrix(weight, Floats(weight.shape[1], weight.dtype), *others)


class AnyTile(Launcher):
    """Launches with one of the settings that autotuning could choose. The interpreter's own are the negative ones."""

    def __init__(self, choice=-1, activation="relu", heads=(1, 1, 2), autotune=False, dtype=torch.float32):
        self.config, self.choice = ModelConfig(one_layer(), 300, *heads, 1, 608, EPS), choice
        super().__init__(SimpleNamespace(config=self.config, activation=activation), DEVICE, dtype, False, autotune)
        if not self._gpu.capability and choice >= 0:
            self._gpu = tiles.Gpu(cores=1, capability=8)

    def _choose(self, launch, choices, matrix, y):
        super()._choose(launch, choices if self.tuner else [choices[self.choice % len(choices)]], matrix, y)

    def _launch(self, *args):
        super()._launch(*args)
        assert self.tuner or not self._arrivals().any()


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


def assert_close(found, expected, share=1e-4):
    torch.testing.assert_close(found, expected, rtol=share, atol=share * max(1, expected.abs().max().item()))


def multiplied(launcher, x, norm, matrix, add=False, dense=None, mask=None):
    y, untouched = guarded(len(x) * matrix.outputs)
    y, inputs = y.view(len(x), -1), Inputs(x, norm, dense=dense)
    if len(x) == 1:
        launcher.gemv(inputs, matrix, y, add, mask)
    else:
        launcher.gemm(
            launcher.prepare(inputs, matrix.threshold), matrix, y, add, None if mask is None else Inputs(mask)
        )
    assert untouched()
    return y


def packed_matrix(height, width, bits, grouped, in_out):
    """Return a random matrix, and the weights that it stands for."""
    stored, packing, weights = tiny.random_packed(height, width, bits, grouped)
    packing = packing if bits == 8 else replace(packing, levels=packing.levels.to(DEVICE))
    packing = packing if grouped else replace(packing, column_scales=random(width))
    return Matrix(stored.to(DEVICE), packing, in_out=in_out), weights.to(DEVICE) * (
        1 if grouped else packing.column_scales
    )


@pytest.mark.parametrize("in_out", [False, True])
@few
@given(st.data(), dtypes, sizes, sizes, counts, shares, choices)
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
@given(st.data(), st.booleans(), sizes, sizes, st.lists(st.integers(0, 3), min_size=1, max_size=5), choices)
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
    AnyTile(choice).gemv(Inputs(x, norm, dense=dense), matrix, y, False, mask, torch.tensor(chosen, device=DEVICE))
    expected = torch.stack(
        [times(weights[expert], row, bias[expert]) for expert, row in zip(chosen, used, strict=True)]
    )
    assert_close(y.view(rows, -1), expected if in_out else expected * mask)
    assert untouched()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@settings(max_examples=10)
@given(st.booleans(), st.booleans(), sizes, sizes, counts, shares, choices)
@example(True, False, 1, 129, 1, 0.5, 0)  # Inputs of an odd length load one by one, and move between threads.
def test_quantized_matmuls(bits, grouped, in_out, height, width, tokens, live, choice):
    torch.manual_seed(height)
    matrix, weights = packed_matrix(height, width, bits, grouped, in_out)
    first = 32 * (choice % count_groups(width))
    slab = torch.zeros(height, 32 * count_groups(width) - first, device=DEVICE)
    AnyTile().unpack(matrix, first, slab)
    assert torch.equal(slab[:, : width - first], weights[:, first:])

    x = random(tokens, height) * chance((tokens, height), live) if in_out else random(tokens, width)
    if in_out:
        matrix.weight[(x == 0).all(0)] = 255  # Their scales become NaN.
    assert_close(multiplied(AnyTile(choice), x, None, matrix), times(weights.T if in_out else weights, x, None))


@pytest.mark.parametrize("in_out", [False, True])
@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_subnormal_levels_lose_nothing_for_tiny_or_huge_inputs(in_out, magnitude):
    torch.manual_seed(0)
    (matrix, weights), x = packed_matrix(64, 64, 4, True, in_out), random(1, 64)
    found = multiplied(AnyTile(), x * magnitude, None, matrix) / magnitude
    assert_close(found, times(weights.T if in_out else weights, x, None), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@settings(max_examples=8)
@given(st.sampled_from([4, 8]), st.booleans(), sizes, sizes, st.sampled_from([2, 16, 32]), choices)
def test_tensor_cores_differ_only_by_rounding(dtype, bits, in_out, height, width, tokens, choice):
    torch.manual_seed(height)
    matrix, weights = packed_matrix(height, width, bits, True, in_out)
    launcher, x = AnyTile(choice, dtype=dtype), random(tokens, matrix.inputs)
    expected = times((weights.T if in_out else weights).to(launcher.dtype), x.to(launcher.dtype), None)
    assert_close(multiplied(launcher, x, None, matrix), expected)


@settings(max_examples=12)
@given(st.sampled_from([(4, 8), (8, 4), (4, 4)]), sizes, sizes, st.sampled_from(list(ACTIVATIONS)), choices)
def test_a_thresholded_mlp_takes_two_launches(bits, size, neurons, activation, choice):
    torch.manual_seed(size)
    (gate, gate_weights), (up, up_weights) = (packed_matrix(size, neurons, each, True, True) for each in bits)
    x, both, launcher = random(1, size), random(2, neurons), AnyTile(choice)
    used = x * (x.abs() >= 0.5)
    gate.weight[used[0] == 0] = up.weight[used[0] == 0] = 255
    launcher.gemv(Inputs(x), replace(gate, threshold=0.5), both, second=up)
    assert_close(both, torch.cat([times(each.T, used, None) for each in (gate_weights, up_weights)]))

    hidden = ACTIVATIONS[activation](both[:1], 0.3) * both[1:].clamp(min=0 if activation == "drelu" else -torch.inf)
    down, y = random(neurons, size), random(1, size)
    launcher.gemv(Inputs(both[:1], None, activation, 0.3, both[1:]), floats(down, None, True), y)
    assert_close(y, times(down.T, hidden, None))


@few
@given(st.data(), dtypes, sizes, sizes, shares, st.sampled_from(["relu", *ACTIVATIONS]), choices)
def test_fused_gate_up(data, dtype, inputs, count, live, activation, choice):
    torch.manual_seed(inputs)
    gated, in_out, masked, bypassed, carried = data.draw(st.tuples(*5 * [st.booleans()]))
    norm, apply = draw_norm(data, inputs)
    x, gate, up = random(inputs), random(count, inputs, dtype=dtype), random(count, inputs, dtype=dtype)
    gate_bias = torch.where(chance(count, live), 100.0, -100.0) if activation == "relu" else random(count)
    wanted = chance(count, 0.5 if masked else 1)
    fired, up_bias = ACTIVATIONS[activation](times(gate, apply(x), gate_bias), 0.5) * wanted, random(count)
    factors = times(up, apply(x), up_bias).clamp(min=0 if activation == "drelu" else -torch.inf)

    gate = floats(gate.T.contiguous() if in_out else gate.where(wanted[:, None], torch.nan), gate_bias, in_out)
    up = floats(up.where((fired != 0 if activation == "relu" else wanted)[:, None], torch.nan), up_bias, False)
    bypass, carrier = random(inputs, inputs, dtype=dtype), random(inputs) if carried else None
    layer = Layer(None, None, None, norm, gate, up if gated else None, None, 0.5)
    if bypassed:
        layer = replace(
            layer, bypass=floats(bypass.T.contiguous() if in_out else bypass, None, in_out), carrier=carrier
        )
    launcher, down, y = AnyTile(choice, activation), random(count, inputs), random(2, inputs)
    found = launcher.gate_up(Inputs(x.repeat(2, 1), norm), layer, wanted.repeat(2, 1) if masked else None)
    assert_close(found.x, (fired * factors if gated else fired).expand(2, -1))
    launcher.gemv(found, floats(down, None, True), y)
    added = times(bypass, apply(x), None) * (apply(x) @ carrier if carried else torch.tensor(1)).relu() * bypassed
    assert_close(y, times(down.T, found.x, added))


@few
@given(st.data(), dtypes, st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]), st.integers(1, 40), shares)
def test_attention(data, dtype, grouping, size, share):
    """Positions extend past one round of the splits. Masked and future slots hold NaN."""
    torch.manual_seed(size)
    (heads, kv_heads), pairs = grouping, data.draw(st.integers(0, size // 2))
    positions = data.draw(st.lists(st.sampled_from([0, 1, 31, 32, 33, 100, 600]), min_size=1, max_size=2))
    launcher, frequencies = AnyTile(0, heads=(heads, kv_heads, size), dtype=dtype), torch.rand(pairs).tolist()
    launcher._gpu = launcher._gpu._replace(cores=max(8, launcher._gpu.cores))
    window, cap = data.draw(st.sampled_from([0, 1, 33, 500])), data.draw(st.sampled_from([0.0, 1.5]))
    launcher._config = config = replace(launcher.config, specs=one_layer(window), score_cap=cap)
    manifest = SimpleNamespace(
        config=config, rope_frequencies=frequencies, rope_scale=1.0, window_rope_frequencies=[], dense_prompt=False
    )
    manifest.long_rope_frequencies = []
    manifest.history = SimpleNamespace(plan=SimpleNamespace(dense_sink=False))
    batch, rotaries, cache = batch_at(
        SimpleNamespace(manifest=manifest, device=DEVICE, approximate_head=None, predicts=False),
        *zip(positions),
        dtype=dtype,
    )
    allowed, stored, tables = chance(601, share), cache.layer(0), batch.block_tables[window]
    allowed[positions] = True
    for table, position in zip(tables, positions, strict=True):
        earlier = allowed[:position].nonzero()[:, 0]
        for part in stored.keys.mT, stored.values:
            part[:, table[earlier // 16], earlier % 16] = random(kv_heads, len(earlier), size, dtype=dtype)
    qkv = random(len(positions), heads + 2 * kv_heads, size)
    batch = replace(batch, attention_mask=None if share == 1 else allowed)
    queries = launcher.store_kv(Layer(*7 * [None]), window, qkv, batch, rotaries[0], stored)
    y = launcher.attend(window, queries, batch, stored, None, data.draw(st.sampled_from([len(positions), 0])))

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
        assert_close(found, (weights @ values).flatten().float(), max(1e-4, 4 * torch.finfo(launcher.dtype).eps))


@pytest.mark.parametrize("in_out", [False, True])
def test_autotuning_adds_to_the_output_once_and_remembers_its_choice(monkeypatch, tmp_path, in_out):
    trials, timer = [], autotune.time_launch if DEVICE.type == "cuda" else lambda launch, _: launch()
    monkeypatch.setattr(autotune, "time_launch", lambda *args: [timer(*args), trials.append(1)] and 1 / len(trials))
    monkeypatch.setattr(autotune, "device_name", lambda _: str(tmp_path))  # Nothing has been tuned for this name.
    torch.manual_seed(0)
    x, weight, y, counts = random(1, 200), random(40, 200), torch.ones(1, 40, device=DEVICE), []
    for launches in (1, 2):
        launcher, matrix = AnyTile(0, autotune=True), floats(weight.T.contiguous() if in_out else weight, None, in_out)
        launcher.gemv(Inputs(x), matrix, y, add=True)
        assert_close(y, 1 + launches * times(weight, x, None))
        counts.append(len(trials))
    offered = (
        tiles.for_strips(matrix, [matrix.outputs], launcher._gpu)
        if in_out
        else tiles.for_rows(matrix, matrix.outputs, launcher._gpu)
    )
    assert counts == 2 * [len(offered)] and list(launcher.tuner.chosen.values()) == offered[-1:]


def test_every_launch_asks_for_fused_multiply_adds(monkeypatch):
    asked = []
    monkeypatch.setattr(type(output_sparse.output_sparse_gemv), "run", lambda *_, **given: asked.append(given))
    for in_out in (False, True):
        AnyTile().gemv(Inputs(random(1, 200)), floats(random(200, 200), None, in_out), random(200))
    assert len(asked) == 2 and all(given.get("enable_fp_fusion") for given in asked)


@given(st.integers(1, 60000), st.integers(1, 300000), st.integers(1, 300), st.sampled_from([0, 8]), st.booleans())
def test_every_setting_fits_a_gpu_and_covers_the_inputs(inputs, outputs, cores, bits, in_out):
    (height, width), gpu = (inputs, outputs) if in_out else (outputs, inputs), tiles.Gpu(cores, 8)
    matrix = Matrix(torch.empty(height, 0), Int8(width) if bits else Floats(width, torch.bfloat16), in_out=in_out)
    gemvs = tiles.for_strips(matrix, [matrix.outputs], gpu) if in_out else tiles.for_rows(matrix, matrix.outputs, gpu)
    for tile in gemvs + tiles.for_gemm(matrix, 16, gpu, True) + tiles.for_gemm(matrix, 32, gpu, False):
        assert min(tile.values()) >= 1 and tile.get("SPLITS", 1) <= tiles.MAX_SPLITS and tile["maxnreg"] >= 64
        assert tile.get("SPLITS", 1) * tile.get("SHARE", inputs) >= inputs
        assert all(tile.get(name, 1).bit_count() == 1 for name in ("UNROLL", "COLUMNS", "SHARE", "num_warps"))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only the interpreter shows the addresses")
def test_a_nan_input_reads_nothing_past_the_matrix(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    load, addresses, whole = InterpreterBuilder.create_masked_load, [], random(600, 40)

    def noting(self, pointers, mask, *args):
        addresses.extend(pointers.data[mask.data].tolist())
        return load(self, pointers, mask, *args)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", noting)
    x, y = torch.full((1, 50), torch.nan), torch.zeros(40)
    AnyTile().gemv(Inputs(x, Norm(random(50), None, EPS, False)), floats(whole[:50], None, True), y)
    rows = {(address - whole.data_ptr()) // whole[0].nbytes for address in addresses}
    assert y.isnan().all() and rows & set(range(600)) == set(range(50))
