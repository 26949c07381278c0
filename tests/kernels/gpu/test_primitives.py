"""Each primitive, whether as PTX or as its twin, against an emulation of the PTX manual's definition."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from relufy.kernels.triton.primitives import byte_at, per_thread, permute_bytes  # noqa: E402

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


@triton.jit
def apply_all(operands, results):
    lanes = tl.arange(0, 32)
    low, high = tl.load(operands).to(tl.uint32), tl.load(operands + 1).to(tl.uint32)
    third = tl.load(operands + 2 + lanes).to(tl.uint32)
    tl.store(results + lanes, permute_bytes(per_thread(low), per_thread(high), third))
    for index in tl.static_range(4):
        tl.store(results + 32 * (1 + index) + lanes, byte_at(third, index))


@settings(max_examples=40)
@given(words, words, st.lists(words, min_size=32, max_size=32))
def test_they_match_the_manual(low, high, others):
    others = [each & ~0x8888 for each in others[:16]] + others[16:]  # Only the first half are valid selectors.
    results = torch.zeros(5, 32, dtype=torch.int64, device=tiny.TRITON_DEVICE)
    apply_all[(1,)](torch.tensor([low, high, *others], device=tiny.TRITON_DEVICE), results)
    assert results[0, :16].tolist() == [prmt(low, high, each) for each in others[:16]]
    assert results[1:].tolist() == [[dp4a(each, 1 << 8 * index, 0) for each in others] for index in range(4)]
