"""The Triton kernels for bit planes, against the reference."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from planes import assert_nearly_equal, random_planes, scramble_unread

import tiny
from relufy.engine.extras.partitions import moved
from relufy.kernels.planes import multiply_planes
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelConfig

pytest.importorskip("triton")
from relufy.kernels.triton import tiles
from relufy.kernels.triton.launch import Launcher
from relufy.kernels.triton.operands import Inputs

pytestmark = pytest.mark.triton
DEVICE, GUARD = tiny.TRITON_DEVICE, 7.0
CONFIG = ModelConfig((LayerSpec(AttentionSpec(), MlpSpec(600)),), 300, 1, 1, 2, 1, 8, 1e-5)


def random(*size):
    return torch.randn(size).to(DEVICE)


def launcher_with(cores):
    """More cores split the inputs among more programs."""
    launcher = Launcher(SimpleNamespace(config=CONFIG, activation="relu"), DEVICE, torch.float32, False, False)
    launcher._gpu = launcher._gpu if launcher._gpu.capability else tiles.Gpu(cores, 8 * (cores > 1))
    return launcher


@settings(max_examples=20)
@given(
    st.integers(1, 600),
    st.integers(1, 300),
    st.integers(1, 3),
    st.sampled_from([1, 2, 5, 70]),
    st.sampled_from([0, 0.5, 1]),
    st.sampled_from([1, 6]),
)
@example(300, 600, 3, 1, 0, 6)
@example(300, 130, 3, 5, 0.5, 6)
def test_a_matmul_ignores_unread_planes(height, width, planes, tokens, share, cores):
    torch.manual_seed(height + width)
    matrix = moved(random_planes(height, width, planes, outliers=height % 50, exact=width % 20), DEVICE)
    matrix, x, dense = (
        replace(matrix, bias=random(width)),
        random(tokens, height),
        (torch.rand(tokens) < share).to(DEVICE),
    )
    expected, whole = multiply_planes(x, matrix, dense), x.new_full((tokens + 2, width), GUARD)
    scramble_unread(matrix, x, dense)
    launcher_with(cores).planes(Inputs(x, dense=dense), matrix, y := whole[1:-1], add := height % 2 == 0)
    assert (whole[[0, -1]] == GUARD).all()
    assert_nearly_equal(y - matrix.bias - add * GUARD, expected)


def test_each_token_reads_its_own_expert():
    torch.manual_seed(0)
    matrix, x = moved(random_planes(70, 100, experts=3), DEVICE), random(4, 70)
    experts, y = torch.tensor([2, 0, 2, 1], device=DEVICE), x.new_empty(4, 100)
    launcher_with(1).gemv(Inputs(x), matrix, y, experts=experts)
    expected = [
        multiply_planes(row[None], matrix.expert(each), None) for row, each in zip(x, experts.tolist(), strict=True)
    ]
    assert_nearly_equal(y, torch.cat(expected))
    launcher_with(1).planes(Inputs(x), matrix.expert(1), y, False)
    assert_nearly_equal(y, multiply_planes(x, matrix.expert(1), None))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tokens", [2, 5])
def test_a_nan_spoils_only_its_own_token(tokens):
    matrix, x = moved(random_planes(300, 70, outliers=0, exact=0), DEVICE), random(tokens, 300)
    x[1, 280], y = torch.nan, x.new_empty(tokens, 70)
    launcher_with(1).planes(Inputs(x), matrix, y, False)
    assert y[1].isnan().all() and y[0].isfinite().all()
