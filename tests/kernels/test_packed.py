"""The packed format, and the cpu backend's loops over it."""

import os
import platform
import struct
import subprocess
import sys
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from relufy.formats.packing import Packing, count_groups
from relufy.kernels.cpu import gemm, vectors
from relufy.kernels.cpu.backend import as_array
from relufy.kernels.cpu.gemv_int4 import dot_int4, sum_int4
from relufy.kernels.cpu.gemv_packed import dot_packed, sum_packed, unpack_rows
from relufy.kernels.cpu.isa import generic

GUARD = 7.0
needs_avx2 = pytest.mark.skipif(not generic.AVX2, reason="the integer kernels are for AVX2")


@st.composite
def matrices(draw, bits=(2, 3, 4, 8), tallest=40, grouped=(True, False)):
    torch.manual_seed(draw(st.integers(0, 99)))
    width = draw(st.integers(1, 150) | st.sampled_from([512, 545, 2100]))
    return tiny.random_packed(
        draw(st.integers(1, tallest)), width, draw(st.sampled_from(bits)), draw(st.sampled_from(grouped))
    )


def arguments(stored, packing):
    return stored.numpy(), packing.columns, np.empty(0, np.int8) if packing.bits == 8 else packing.codebook.numpy()


def test_a_row_has_the_bytes_that_the_format_describes():
    codes = torch.zeros(1, 2, 32, dtype=torch.int8)
    codes[0, 0, :6], codes[0, 1, 31] = torch.tensor([1, 2, 3, 4, 5, 6]), 15
    scales, header = torch.tensor([[1.0, -0.5]]), struct.pack("<2e12x", 1, -0.5)
    words = struct.pack("<8I", 0x51, 0x62, 3, 4, 0, 0, 0, 0xF0000000)
    assert Packing(64, torch.zeros(16)).pack(codes, scales).numpy().tobytes() == header + words
    assert Packing(64).pack(codes, scales).numpy().tobytes() == header + codes.numpy().tobytes()
    three = struct.pack("<e2x", 1) + b"".join(word.to_bytes(3, "little") for word in (0o51, 0o62, 3, 4))
    assert Packing(32, torch.zeros(8), grouped=False).pack(codes[:, :1], scales[:, :1]).numpy().tobytes() == three


@given(matrices(), st.integers(0, 99))
def test_packing_round_trips(matrix, group):
    stored, packing, weights = matrix
    first = group % count_groups(packing.columns) * 32
    assert stored.shape == (len(weights), packing.row_bytes)
    assert torch.equal(packing.unpack(stored), weights)
    assert torch.equal(packing.unpack(stored, slice(first, first + 40)), weights[:, first : first + 40])
    scales = torch.randn(packing.columns)
    part, rest = replace(packing, column_scales=scales).cut(stored, range(first, packing.columns))
    assert torch.equal(rest.unpack(part), (weights * scales)[:, first:])


@given(matrices(), st.sampled_from([0, 0.1, 0.5, 1]))
def test_kernels_read_the_listed_rows_alone(matrix, share):
    stored, packing, weights = matrix
    (height, width), groups, live = weights.shape, count_groups(packing.columns), torch.rand(len(weights)) < share
    rows, factors = live.nonzero()[:, 0].contiguous(), np.empty((8, groups + 16), np.float32)
    stored[~live] = 255  # their scales become NaN

    x, y = torch.randn(32 * groups) * (torch.arange(32 * groups) < width), torch.full((height + 20,), GUARD)
    expected = y.index_put((rows,), (weights[rows].double() @ x[:width].double()).float())
    dot_packed(*arguments(stored, packing), rows.numpy(), x.numpy(), y.numpy(), factors)
    tiny.assert_near(y, expected, 1e-5)

    x, y = torch.randn(height), torch.full((32 * groups + 20,), GUARD)
    sum_packed(*arguments(stored, packing), rows.numpy(), x.numpy(), y.numpy(), factors)
    tiny.assert_near(y[:width], (x[rows].double() @ weights[rows].double()).float(), 1e-5)
    assert (y[-20:] == GUARD).all()


def spare(packing):
    return np.full((8, 2 * count_groups(packing.columns) + 32), np.nan, np.float32)


@needs_avx2
@given(matrices([4], grouped=[True]), st.sampled_from([0, 0.1, 0.5, 1]))
def test_integer_kernels_are_within_their_rounding(matrix, share):
    """A step is at most 4/126 of the largest of the eight inputs that share it, and the errors add up at random."""
    stored, packing, weights = matrix
    (height, width), room = weights.shape, packing.columns + -packing.columns % 64
    live, groups = torch.rand(height) < share, count_groups(width)
    rows, scales = live.nonzero()[:, 0].contiguous(), stored.view(torch.float16)[:, :groups].float()
    stored[~live] = 255

    x, y = torch.randn(room) * (torch.arange(room) < width), torch.full((height + 20,), GUARD)
    expected = y.index_put((rows,), weights[rows] @ x[:width])
    dot_int4(*arguments(stored, packing), rows.numpy(), x.numpy(), y.numpy(), spare(packing))
    assert ((y - expected)[rows].abs() <= 5 * weights[rows].norm(dim=1) * x.abs().max() / 126).all()
    assert (y[:height][~live] == GUARD).all() and (y[height:] == GUARD).all()

    x, y = torch.randn(height), torch.full((room + 20,), GUARD)
    sum_int4(*arguments(stored, packing), rows.numpy(), x.numpy(), y.numpy(), spare(packing))
    largest = ((x * live)[:, None] * scales).abs().amax(0).repeat_interleave(32)[:width]
    assert ((y[:width] - x[rows] @ weights[rows]).abs() <= 3 * len(rows) ** 0.5 * largest).all()
    assert (y[room:] == GUARD).all()


@needs_avx2
@given(matrices([4], grouped=[True]), st.integers(0, 9999))
def test_integer_kernels_round_nothing_off_a_single_input(matrix, place):
    stored, packing, weights = matrix
    (height, width), rows = weights.shape, np.arange(len(weights))
    for loop, expected in ((dot_int4, weights.T), (sum_int4, weights)):
        x, y = torch.zeros(height + width + 64), torch.zeros(height + width + 64)
        x[place % len(expected)] = -3
        loop(*arguments(stored, packing), rows, x.numpy(), y.numpy(), spare(packing))
        tiny.assert_near(y[: expected.shape[1]], -3 * expected[place % len(expected)], 1e-5)


def integer_product(x, stored, packing, in_out, threads=1):
    outputs = packing.columns if in_out else len(stored)
    room = gemm.make_room(*x.shape, outputs, threads)
    gemm.round_tokens(x.numpy(), room.x, room.x_scales)
    gemm.multiply(*arguments(stored, packing), in_out, *room)
    return torch.from_numpy(room.y)[: len(x), :outputs]


@needs_avx2
@given(matrices([4, 8], 600, grouped=[True]), st.booleans(), st.integers(1, 14), st.integers(1, 3))
def test_a_batch_in_integers_matches_the_unpacked_weights(matrix, in_out, tokens, threads):
    stored, packing, weights = matrix
    weights = weights if in_out else weights.T
    x = torch.randn(tokens, len(weights))
    error = integer_product(x, stored, packing, in_out, threads) - x @ weights
    assert (error.abs() <= 2e-4 * x.norm(dim=1)[:, None] * weights.norm(dim=0)).all()


@needs_avx2
@pytest.mark.parametrize("level", [-128, 127])
@pytest.mark.parametrize("value", [1e-6, -1e6, np.nan])
def test_integer_sums_neither_overflow_nor_hide_a_nan(level, value):
    packing = Packing(512, torch.full((16,), level, dtype=torch.int8))
    stored, x = packing.pack(torch.zeros(512, 16, 32, dtype=torch.int8), torch.ones(512, 16)), torch.full((512,), value)
    expected = pytest.approx([512 * level * value] * 512, rel=0.02, nan_ok=True)
    for loop in (dot_int4, sum_int4):
        loop(*arguments(stored, packing), np.arange(512), x.numpy(), y := np.zeros(512, np.float32), spare(packing))
        assert y.tolist() == expected
    for in_out in (False, True):
        assert integer_product(x[None], stored, packing, in_out)[0].tolist() == expected


@given(matrices(), st.integers(0, 99), st.sampled_from([torch.float32, torch.bfloat16]))
def test_kernels_unpack_as_torch_does(matrix, group, dtype):
    stored, packing, weights = matrix
    groups = count_groups(packing.columns)
    slab = torch.empty(len(stored), 32 * (groups - (group := group % groups)), dtype=dtype)
    unpack_rows(*arguments(stored, packing), group, as_array(slab))
    assert torch.equal(slab[:, : packing.columns - 32 * group], weights[:, 32 * group :].to(dtype))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets are x86-64's")
@pytest.mark.parametrize("features", ["+avx2,+fma,+f16c", "+avx,+f16c"])
@pytest.mark.slow
def test_other_cpus_compute_the_same(features):
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "test_kernels_"]
    assert "2 passed" in subprocess.check_output(command, env=os.environ | target, text=True)


@numba.njit
def exp(x):
    return vectors.exp(x)


@given(st.floats(-50, 50, width=32))
def test_exp(x):
    assert exp(np.float32(x)) == pytest.approx(np.exp(x), rel=5e-6)


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=70))
def test_softmax(values):
    scores = torch.tensor([-torch.inf, *values])
    expected = (scores.double() / 8).softmax(0).float()
    vectors.softmax(scores.numpy(), np.float32(1 / 8))
    tiny.assert_near(scores, expected, 1e-5)
