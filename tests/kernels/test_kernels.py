"""The CPU kernels, for every instruction set. Matmuls are compared with torch's in fp64."""

import mmap
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import BEST, case

import tiny
from engines import batch_at, float_matmuls
from relufy.formats.storage import open_weights
from relufy.formats.weight_formats import FLOATS, Codebook
from relufy.formats.weights import Matrix
from relufy.jit import share_threads_with_numba
from relufy.kernels import make_backend
from relufy.kernels.cpu import isa, vectors
from relufy.kernels.cpu.arguments import NO_NORM, NO_TAPE, SET, make_scratch
from relufy.kernels.cpu.backend import as_array, bind
from relufy.kernels.cpu.llvm import at, store_float
from relufy.kernels.cpu.pages import page_runs
from relufy.models.spec import AttentionSpec


class PortableDots(isa.Generic):
    """ARM's loops and layout with portable primitives. scripts/test_arm.sh tests the real ARM primitives."""

    name, lanes, registers, integers, dots = "portable-dots", 4, 32, True, True


GUARD = 7.0
# The quick tier has the usual format on every instruction set, and floats on the best. Each case compiles kernels.
QUICK = [(each, "int4-group", False) for each in isa.INSTRUCTION_SETS] + [(BEST, "fp32", False), (BEST, "bf16", False)]
OTHERS = [(each, form, False) for each in isa.INSTRUCTION_SETS for form in ("int8-group", "int3-row", "bf16", "fp16")]
OTHERS += [
    (BEST, form, in_fp32) for form in ("int4-group", "int4-row", "int2-row", "int8-row") for in_fp32 in (False, True)
]
OTHERS += [(dots, form, False) for dots in [PortableDots()] for form in ("int4-group", "int8-group", "int3-row")]
CASES = [case(*each) for each in QUICK] + [case(*each, slow=True) for each in OTHERS if each not in QUICK]


def random_matrix(form, height, width, in_out):
    """Return a random matrix, and the fp32 weights of its rows."""
    if form in FLOATS:
        stored = torch.randn(height, width).to(FLOATS[form])
        return replace(Matrix.of_floats(stored), in_out=in_out), stored.float().clone()
    stored, packing, weights = tiny.random_packed(height, width, int(form[3]), "group" in form)
    if "row" in form:
        packing = replace(packing, column_scales=torch.randn(width))
        weights = weights * packing.column_scales
    return Matrix(stored, packing, in_out=in_out), weights


def matmul(matrix, x, instructions, in_fp32, wanted=None):
    scratch = make_scratch(
        max(matrix.inputs, matrix.format.columns), len(matrix.weight), share_threads_with_numba(), False
    )
    whole, needs = (
        torch.full((len(x) + 2, matrix.outputs), GUARD),
        torch.empty(0, 0) if wanted is None else wanted.float(),
    )
    with float_matmuls() if in_fp32 else nullcontext():
        kernel = bind(matrix, instructions, scratch)
    kernel(NO_TAPE, NO_NORM, x.numpy(), np.empty(0, bool), needs.numpy(), whole[1:-1].numpy(), SET)
    assert (whole[[0, -1]] == GUARD).all()
    return whole[1:-1]


@pytest.mark.parametrize(("instructions", "form", "in_fp32"), CASES)
@pytest.mark.parametrize("in_out", [False, True])
@settings(max_examples=40)
@given(
    st.integers(1, 200),
    st.integers(1, 150) | st.sampled_from([512, 545, 2100]),
    st.integers(1, 19),
    st.sampled_from([0, 0.05, 0.5, 1]),
)
def test_a_matmul_reads_only_active_rows_and_is_batch_invariant(
    instructions, form, in_fp32, in_out, height, width, tokens, share
):
    torch.manual_seed(height)
    (matrix, weights), active = random_matrix(form, height, width, in_out), torch.rand(tokens, height) < share
    x = torch.randn(tokens, height) * active if in_out else torch.randn(tokens, width)
    weights, wanted, checked = (weights, None, True) if in_out else (weights.T, active, active)
    matrix.weight.view(torch.uint8)[~active.any(0)] = 255  # Their weights or their scales become NaN.
    found = matmul(matrix, x, instructions, in_fp32, wanted)
    error, integers = (
        found - x.double() @ weights.double(),
        matrix.format.integer and instructions.integers and not in_fp32,
    )
    # In integer mode, the largest input and the largest weight determine the quantization step.
    most = x.norm(dim=1, keepdim=True) * weights.abs().max() * (5e-4 if integers else 1e-5)
    assert ((error.abs() <= most) | ~torch.as_tensor(checked)).all()
    alone = matmul(matrix, x[-1:], instructions, in_fp32, None if in_out else active[-1:])
    assert torch.equal(*(each[-1] if in_out else each[-1, active[-1]] for each in (found, alone)))
    assert in_out or (found[:, ~active.any(0)] == GUARD).all()


@pytest.mark.parametrize("instructions", list(map(case, isa.INSTRUCTION_SETS)))
@pytest.mark.parametrize("entry", [-128, 127])
@pytest.mark.parametrize("value", [1e-6, -1e6, np.nan])
def test_integer_sums_neither_overflow_nor_hide_a_nan(instructions, entry, value):
    for in_out, (height, width) in (True, (30_000, 128)), (False, (8, 30_016)):
        packing, codes = (
            Codebook(width, torch.full((16,), entry, dtype=torch.int8)),
            torch.zeros(height, width // 32, 32),
        )
        matrix = Matrix(packing.pack(codes.to(torch.int8), codes[..., 0] + 1), packing, in_out=in_out)
        found = matmul(matrix, torch.full((1, matrix.inputs), value), instructions, False)[0].tolist()
        assert found == pytest.approx([matrix.inputs * entry * value] * matrix.outputs, rel=2e-3, nan_ok=True)


@pytest.mark.parametrize(("instructions", "form", "in_fp32"), CASES)
def test_outliers_do_not_cost_other_inputs_their_precision(instructions, form, in_fp32):
    """As in real models, a massive input's row has one group of large weights. The other outputs must stay exact."""
    torch.manual_seed(0)
    (matrix, weights), x = random_matrix(form, 2048, 165, True), torch.randn(3, 2048)
    x[1, [7, 900, 2047]] = torch.tensor([1e6, -1e6, 2e4])
    if matrix.format.encoding.grouped:
        matrix.weight.view(torch.float16)[[7, 900, 2047], 1:6] = 0
        weights[[7, 900, 2047], 32:] = 0
    found, expected = matmul(matrix, x, instructions, in_fp32), x.double() @ weights.double()
    assert ((found - expected).abs() < 1e-5 * expected.abs() + 0.01 * expected[0].std()).all()
    assert torch.equal(found[1:2], matmul(matrix, x[1:2], instructions, in_fp32))


@settings(max_examples=40)
@given(
    st.sampled_from([(1, 1), (2, 2), (3, 1), (10, 2)]),
    st.sampled_from([2, 18, 64, 80]),
    st.lists(st.tuples(st.integers(1, 90), st.integers(1, 6)), min_size=1, max_size=3),
    st.sampled_from([0, 1, 20]),
    st.sampled_from([0.0, 1.5]),
)
def test_paged_attention_matches_the_reference(checkpoint, counts, size, spans, window, cap):
    torch.manual_seed(size)
    weights = open_weights(str(checkpoint()), torch.device("cpu"))
    sizes = {
        "heads": counts[0],
        "kv_heads": counts[1],
        "head_size": size,
        "specs": tuple(replace(spec, mixer=AttentionSpec(window)) for spec in weights.manifest.config.specs),
        "score_cap": cap,
    }
    config = replace(weights.manifest.config, **sizes)
    weights = replace(weights, manifest=replace(weights.manifest, config=config, rope_frequencies=[0.3] * (size // 3)))
    found, earlier, later = (
        [],
        [range(start) for start, _ in spans],
        [range(start, start + count) for start, count in spans],
    )
    inputs = [torch.randn(sum(map(len, each)), (counts[0] + 2 * counts[1]) * size) for each in (earlier, later)]
    for name in ("cpu", "reference"):
        backend, (last, rotaries, cache) = make_backend(name, weights, torch.float32), batch_at(weights, *later)
        first, first_rotaries, _ = batch_at(weights, *earlier)
        steps = (replace(first, block_tables=last.block_tables), first_rotaries[0]), (last, rotaries[0])
        found.append(
            torch.cat(
                [
                    backend.attention(0, qkv.clone(), *step, cache.layer(0))
                    for qkv, step in zip(inputs, steps, strict=True)
                ]
            )
        )
    tiny.assert_near(*found)


@numba.njit
def store_first(array, value):
    store_float(at(array, 0), value)


@pytest.mark.parametrize("dtype", FLOATS.values())
@given(value=st.floats(width=32, allow_nan=False) | st.sampled_from([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11]))
def test_stores_round_as_torch_does(dtype, value):
    stored = torch.zeros(1, dtype=dtype)
    store_first(as_array(stored), np.float32(value))
    assert stored == torch.tensor(value).to(dtype)


compiled = SimpleNamespace(
    exp=numba.njit(lambda x: vectors.exp(x)), softmax=numba.njit(lambda x, scale, sink: vectors.softmax(x, scale, sink))
)


@given(st.floats(-50, 50, width=32))
def test_exp(x):
    assert compiled.exp(np.float32(x)) == pytest.approx(np.exp(x), rel=5e-6)


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=70))
def test_softmax(values):
    scores = torch.tensor([-torch.inf, *values])
    expected = (scores.double() / 8).softmax(0).float()
    compiled.softmax(scores.numpy(), np.float32(1 / 8), np.float32(-np.inf))
    tiny.assert_near(scores, expected, 1e-5)


@given(st.lists(st.tuples(st.integers(0, 30 * mmap.PAGESIZE), st.integers(1, 3 * mmap.PAGESIZE))))
def test_advice_covers_the_pages_of_the_weights_and_no_others(spans):
    runs = page_runs(spans)
    touched = [range(start // mmap.PAGESIZE, (start + size - 1) // mmap.PAGESIZE + 1) for start, size in spans]
    assert [page for run in runs for page in run] == sorted(set().union(*touched))
    assert all(earlier.stop < later.start for earlier, later in pairwise(runs))
