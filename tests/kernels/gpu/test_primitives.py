"""Each primitive, whether as PTX or as its twin, against an emulation of the PTX manual's definition."""

import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from relufy.kernels.triton.primitives import add_two_products, byte_at, centered_field, per_thread, permute_bytes  # noqa: E402

pytestmark = pytest.mark.triton
words = st.integers(0, 2**32 - 1)


def prmt(a, b, c):
    """The generic mode. The highest bit of a selector replaces the byte by copies of its sign."""
    source, result = (b << 32 | a).to_bytes(8, "little"), []
    for selector in (c >> 4 * place & 15 for place in range(4)):
        byte = source[selector & 7]
        result.append(255 * (byte >> 7) if selector & 8 else byte)
    return int.from_bytes(bytes(result), "little")


def dp4a(a, b, c):
    return (c + sum(x * y for x, y in zip(a.to_bytes(4, "little"), b.to_bytes(4, "little"), strict=True))) % 2**32


def dp2a(a, b, c, half):
    """The form with signed halves of `a`, and unsigned bytes of `b`."""
    halves, selected = struct.unpack("<2h", a.to_bytes(4, "little")), b.to_bytes(4, "little")[2 * half :]
    return c + halves[0] * selected[0] + halves[1] * selected[1]


@triton.jit
def apply_all(operands, results, DTYPE: tl.constexpr):
    lanes = tl.arange(0, 32)
    low, high = tl.load(operands).to(tl.uint32), tl.load(operands + 1).to(tl.uint32)
    third = tl.load(operands + 2 + lanes).to(tl.uint32)
    tl.store(results + lanes, permute_bytes(per_thread(low), per_thread(high), third))
    for index in tl.static_range(4):
        tl.store(results + 32 * (1 + index) + lanes, byte_at(third, index))
    for half in tl.static_range(2):
        tl.store(results + 32 * (5 + half) + lanes, add_two_products(lanes, low, third, half))
    for field in tl.static_range(8):
        tl.store(results + 32 * (7 + field) + lanes, centered_field(third.to(tl.uint16), field, DTYPE).to(tl.float32))


@settings(max_examples=40)
@given(words, words, st.lists(words, min_size=32, max_size=32))
def test_they_match_the_manual(low, high, others):
    others = [each & ~0x8888 for each in others[:16]] + others[16:]  # Only the first half are valid selectors.
    results = torch.zeros(15, 32, dtype=torch.int64, device=tiny.TRITON_DEVICE)
    dtype = tl.bfloat16 if results.is_cuda and torch.cuda.get_device_capability()[0] >= 8 else tl.float32
    apply_all[(1,)](torch.tensor([low, high, *others], device=tiny.TRITON_DEVICE), results, dtype)
    assert results[0, :16].tolist() == [prmt(low, high, each) for each in others[:16]]
    assert results[1:5].tolist() == [[dp4a(each, 1 << 8 * index, 0) for each in others] for index in range(4)]
    assert results[5:7].tolist() == [[dp2a(low, each, at, half) for at, each in enumerate(others)] for half in range(2)]
    assert results[7:].tolist() == [[2 * (each // 4**field % 4) - 3 for each in others] for field in range(8)]
