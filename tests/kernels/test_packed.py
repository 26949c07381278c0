"""The packed weight formats."""

import struct
from dataclasses import replace

import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from relufy.formats.weight_formats import Codebook, Int8, count_groups


@st.composite
def matrices(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    width = draw(st.integers(1, 150) | st.sampled_from([512, 545, 2100]))
    return tiny.random_packed(draw(st.integers(1, 40)), width, draw(st.sampled_from([2, 3, 4, 8])), draw(st.booleans()))


def test_a_row_has_the_bytes_that_the_format_describes():
    codes = torch.zeros(1, 2, 32, dtype=torch.int8)
    codes[0, 0, :6], codes[0, 1, 31] = torch.tensor([1, 2, 3, 4, 5, 6]), 15
    scales, header = torch.tensor([[1.0, -0.5]]), struct.pack("<2e12x", 1, -0.5)
    words = struct.pack("<8I", 0x51, 0x62, 3, 4, 0, 0, 0, 0xF0000000)
    assert Codebook(64, torch.zeros(16)).pack(codes, scales).numpy().tobytes() == header + words
    assert Int8(64).pack(codes, scales).numpy().tobytes() == header + codes.numpy().tobytes()
    three = struct.pack("<e2x", 1) + b"".join(word.to_bytes(3, "little") for word in (0o51, 0o62, 3, 4))
    assert Codebook(32, torch.zeros(8), grouped=False).pack(codes[:, :1], scales[:, :1]).numpy().tobytes() == three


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
    assert rest.cut_bytes(len(part), rest.columns) == part.nbytes + rest.column_scales.nbytes
