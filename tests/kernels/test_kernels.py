import mmap
from itertools import pairwise

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relufy.kernels.cpu.backend import as_array
from relufy.kernels.cpu.gemv_float import dot_rows, sum_rows
from relufy.kernels.cpu.isa.generic import store_one
from relufy.kernels.cpu.pages import page_runs

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@st.composite
def cases(draw):
    """A matrix, and a list of its rows. The other rows are NaN, which would show if they were used."""
    height, width = draw(st.integers(1, 40)), draw(st.integers(1, 150))
    torch.manual_seed(draw(st.integers(0, 99)))
    live = torch.rand(height) < draw(st.sampled_from([0, 0.1, 0.5, 1]))
    return torch.randn(height, width).where(live[:, None], torch.nan), live.nonzero()[:, 0].contiguous()


@pytest.mark.parametrize("dtype", DTYPES)
@given(case=cases())
def test_dot_rows(dtype, case):
    matrix, rows = case[0].to(dtype), case[1]
    x, y = torch.randn(matrix.shape[1]), torch.full((len(matrix) + 20,), 7.0)
    expected = y.index_put((rows,), (matrix[rows].double() @ x.double()).float())
    dot_rows(as_array(matrix), rows.numpy(), x.numpy(), y.numpy())
    torch.testing.assert_close(y, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@given(case=cases())
def test_sum_rows(dtype, case):
    matrix, rows = case[0].to(dtype), case[1]
    x, y = torch.randn(len(matrix)), torch.full((matrix.shape[1] + 20,), 7.0)
    expected = torch.cat([(x[rows].double() @ matrix[rows].double()).float(), y[-20:]])
    sum_rows(as_array(matrix), rows.numpy(), x.numpy(), y.numpy())
    torch.testing.assert_close(y, expected, rtol=1e-5, atol=1e-5)


@numba.njit
def store_first(array, value):
    store_one(array, 0, value)


@pytest.mark.parametrize("dtype", DTYPES)
@given(value=st.floats(width=32, allow_nan=False) | st.sampled_from([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11]))
def test_stores_round_as_torch_does(dtype, value):
    stored = torch.zeros(1, dtype=dtype)
    store_first(as_array(stored), np.float32(value))
    assert stored == torch.tensor(value).to(dtype)


@given(st.lists(st.tuples(st.integers(0, 30 * mmap.PAGESIZE), st.integers(1, 3 * mmap.PAGESIZE))))
def test_advice_covers_the_pages_of_the_weights_and_no_others(spans):
    runs = page_runs(spans)
    touched = [range(start // mmap.PAGESIZE, (start + size - 1) // mmap.PAGESIZE + 1) for start, size in spans]
    assert [page for run in runs for page in run] == sorted(set().union(*touched))
    assert all(earlier.stop < later.start for earlier, later in pairwise(runs))
