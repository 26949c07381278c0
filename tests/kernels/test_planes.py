"""The bit-plane format, and its CPU kernels for every instruction set."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from instruction_sets import BEST, case
from planes import assert_nearly_equal, exact_matmul, random_planes, scramble_unread, weights_by_depth

from relufy.formats.bit_planes import MAX_INPUTS, decode_levels, pack_planes
from relufy.jit import share_threads_with_numba
from relufy.kernels.cpu import isa
from relufy.kernels.cpu.arguments import ADD, NO_NORM, NO_TAPE, SET, make_scratch
from relufy.kernels.cpu.backend import bind
from relufy.kernels.planes import input_depths, multiply_planes


class FourLanes(isa.Generic):
    """ARM's register width with portable primitives. scripts/test_arm.sh tests the real ARM primitives."""

    name, lanes, registers = "four-lanes", 4, 32


class SixteenLanes(isa.Generic):
    """The register width and the int32 sums of AVX-512 VNNI, with portable primitives."""

    name, lanes, registers, lane_bytes = "sixteen-lanes", 16, 32, 4

    def opaque(self, builder, vector, in_order=False):
        return vector  # This CPU may have no register of that width.


GUARD = 7.0
EVERY_SET = [case(each, slow=each is not BEST) for each in (*isa.INSTRUCTION_SETS, FourLanes(), SixteenLanes())]
sizes, depths = st.integers(1, 300) | st.sampled_from([512, 1100, 2320]), st.integers(1, 3)


def on_cpu(matrix, x, dense, instructions=BEST, mode=SET, reads_all=False, threads=None):
    size = max(matrix.inputs, matrix.outputs)
    scratch = make_scratch(size, size, threads or share_threads_with_numba(), reads_all, len(x))
    whole, nothing = torch.full((len(x) + 2, matrix.outputs), GUARD), np.empty((0, 0), np.float32)
    bind(matrix, instructions, scratch)(NO_TAPE, NO_NORM, x.numpy(), dense.numpy(), nothing, whole[1:-1].numpy(), mode)
    assert (whole[[0, -1]] == GUARD).all()
    return whole[1:-1]


def test_a_code_is_split_from_its_top_bits_down():
    codes = torch.zeros(1, 64, dtype=torch.uint8)
    codes[0, 0], codes[0, 17], codes[0, 63] = 0b11_01_10, 0b01_00_11, 0b10_11_00
    packed = pack_planes(codes)
    assert packed[:, 0, [0, 1, 15]].tolist() == [[3, 1 << 2, 2 << 6], [1, 0, 3 << 6], [2, 3 << 2, 0]]
    found = [decode_levels(packed.transpose(0, 1), depth)[0, [0, 17, 63, 5]].tolist() for depth in (1, 2, 3)]
    assert found == [[48, -16, 16, -48], [44, -28, 28, -60], [45, -25, 25, -63]]


@given(sizes, sizes, depths, st.integers(1, 3))
@settings(max_examples=15)
def test_unpacking_follows_the_documented_layout(height, width, planes, experts):
    torch.manual_seed(height)
    matrix = random_planes(height % 400 + 1, width, planes, experts)
    expected = torch.cat([weights_by_depth(matrix.expert(each))[-1] for each in range(experts)])
    torch.testing.assert_close(matrix.dequantize(), expected.float(), atol=1e-4, rtol=1e-4)


@given(st.integers(1, 200), st.integers(65, 300), st.data())
@settings(max_examples=20)
def test_the_parts_of_a_cut_matrix_make_up_the_whole(height, width, data):
    torch.manual_seed(height)
    matrix, row, column = random_planes(height, width), data.draw(st.integers(0, height)), 64 * (width // 130 + 1)
    for axis, cut, spans in (
        (0, matrix.format.cut_rows, (range(row), range(row, height))),
        (1, matrix.format.cut, (range(column), range(column, width))),
    ):
        parts = [packing.unpack(rows) for rows, packing in (cut(matrix.weight, span) for span in spans if span)]
        torch.testing.assert_close(torch.cat(parts, axis), matrix.dequantize())


def test_depths_follow_the_cutoffs_and_are_nested():
    matrix = random_planes(2, 64, cutoffs=(1.0, 2.0, 8.0), exact=0)
    matrix.format.sensitivities[0] = torch.tensor(
        [[1, 1], [1, 4], [1, 1]]
    )  # The second row's second plane comes early.
    x = torch.tensor([[0, 0], [1, 0.75], [-1.5, 1.5], [3, -3], [9, torch.nan], [0, 0.1]])
    dense = torch.tensor([False, False, False, False, False, True])
    assert input_depths(x, matrix, dense).tolist() == [[0, 0], [0, 0], [1, 2], [2, 2], [3, 3], [0, 3]]


@pytest.mark.parametrize("instructions", EVERY_SET)
@given(sizes, sizes, depths, st.sampled_from([1, 2, 3, 5, 9, 40, 110]), st.sampled_from([0, 0.5, 1]), st.integers(1, 5))
@settings(max_examples=40)
def test_a_matmul_ignores_unread_planes_and_is_batch_invariant(
    instructions, height, width, planes, tokens, share, threads
):
    torch.manual_seed(height + width)
    matrix = replace(random_planes(height, width, planes), bias=torch.randn(width))
    x, dense = torch.randn(tokens, height) * (torch.rand(tokens, height) < 0.9), torch.rand(tokens) < share
    expected, exact = multiply_planes(x, matrix, dense), exact_matmul(x, matrix, dense)
    scramble_unread(matrix, x, dense)
    found = on_cpu(matrix, x, dense, instructions, threads=threads)
    assert_nearly_equal(found - matrix.bias, expected)
    # Only the inputs' rounding to int8 lies between these.
    assert (expected - exact).abs().max() <= 0.03 * x.norm(dim=1).max() * matrix.dequantize().abs().max()
    assert torch.equal(found[-1:], on_cpu(matrix, x[-1:], dense[-1:], instructions))
    assert torch.equal(found + GUARD, on_cpu(matrix, x, dense, instructions, ADD, reads_all=True))


@pytest.mark.parametrize("instructions", EVERY_SET)
@pytest.mark.parametrize("height", [256, MAX_INPUTS])
def test_the_largest_sums_do_not_overflow(instructions, height):
    matrix = random_planes(height, 64, outliers=0, exact=0, cutoffs=(0.0, 0.0, 0.0))
    matrix.weight.fill_(255), matrix.format.row_scales.fill_(1), matrix.format.column_scales.fill_(1)
    signs = torch.tensor([1.0, -1, 1, -1, 1, 1, -1])
    found = on_cpu(matrix, signs[:, None].repeat(1, height), torch.arange(7) < 4, instructions)
    torch.testing.assert_close(found[:, 0], signs * height * 63 * 64, rtol=0.02, atol=0)
    assert not found[:, 1:].any()


@pytest.mark.parametrize("instructions", EVERY_SET)
@given(st.lists(st.sampled_from([-1.0, -0.3, 0.0, 0.02, 0.26, 1.0]), min_size=4, max_size=4), st.integers(1, 8))
@settings(max_examples=40)
def test_no_int16_lane_overflows(instructions, quad, quads):
    matrix = random_planes(512, 64, outliers=0, exact=0, cutoffs=(0.0, 0.0, 0.0))
    matrix.weight.fill_(255), matrix.format.row_scales.fill_(1)
    x = torch.tensor(quads * quad + (8 - quads) * 4 * [0.0]).repeat(7, 16)
    for dense in torch.arange(7) < 0, torch.arange(7) < 7, torch.tensor([False]):
        own = x[: len(dense)]
        found, expected = on_cpu(matrix, own, dense, instructions), multiply_planes(own, matrix, dense)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=0.01)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_only_its_own_token(bad):
    torch.manual_seed(0)
    matrix, x, dense = random_planes(300, 70, outliers=0, exact=0), torch.randn(8, 300), torch.arange(8) < 5
    clean = on_cpu(matrix, x, dense)
    x[[1, 6], 280] = bad
    for found in on_cpu(matrix, x, dense), multiply_planes(x, matrix, dense):
        assert not found[[1, 6]].isfinite().any()
        assert_nearly_equal(found[[0, 2, 5, 7]], clean[[0, 2, 5, 7]])
