"""The Triton kernels for bit planes, against weights that are computed from the documented layout."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from planes import exact_matmul, random_planes, scramble_unread, weights_by_depth

import tiny
from relufy.engine.extras.partitions import moved
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelConfig

pytest.importorskip("triton")
from relufy.kernels.triton import prefill, tiles
from relufy.kernels.triton.launch import Launcher
from relufy.kernels.triton.operands import Inputs
from relufy.kernels.triton.planes.outputs import OUTLIER_STEP

pytestmark = pytest.mark.triton
DEVICE, GUARD = tiny.TRITON_DEVICE, 7.0
CONFIG = ModelConfig((LayerSpec(AttentionSpec(), MlpSpec(600)),), 300, 1, 1, 2, 1, 8, 1e-5)


def launcher_with(cores, dtype=torch.float32):
    """More cores split the inputs among more programs."""
    launcher = Launcher(SimpleNamespace(config=CONFIG, activation="relu"), DEVICE, dtype, False, False)
    launcher._gpu = launcher._gpu if launcher._gpu.capability else tiles.Gpu(cores, 8 * (cores > 1))
    return launcher


def multiply(launcher, x, matrix, y, add=False, dense=None):
    inputs, matrix = Inputs(x.to(DEVICE), dense=None if dense is None else dense.to(DEVICE)), moved(matrix, DEVICE)
    (launcher.gemv if len(x) <= 2 else launcher.planes_gemm)(inputs, matrix, y, add)


def assert_close(found, expected, dtype=torch.float32):
    """The GEMV rounds its inputs to int16, and the GEMM its own to `dtype`."""
    errors = (found.cpu() - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1)
    assert errors.max() < (3e-4 if dtype == torch.float32 else 1e-2), errors


@settings(max_examples=20)
@given(
    st.integers(1, 600),
    st.integers(1, 300),
    st.integers(1, 3),
    st.sampled_from([1, 2, 5, 35]),
    st.sampled_from([0, 0.5, 1]),
    st.sampled_from([1, 6]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
@example(300, 600, 3, 1, 0, 6, torch.float32)
@example(300, 600, 3, 5, 0.5, 6, torch.bfloat16)
def test_a_matmul_ignores_unread_planes(height, width, planes, tokens, share, cores, dtype):
    torch.manual_seed(height + width)
    matrix = random_planes(height, width, planes, outliers=height % 50, exact=width % 20)
    matrix, x, dense = replace(matrix, bias=torch.randn(width)), torch.randn(tokens, height), torch.rand(tokens) < share
    expected, whole = exact_matmul(x, matrix, dense), torch.full((tokens + 2, width), GUARD, device=DEVICE)
    scramble_unread(matrix, x, dense)
    launcher = launcher_with(cores, dtype)
    multiply(launcher, x, matrix, y := whole[1:-1], add := height % 2 == 0, dense)
    assert (whole[[0, -1]] == GUARD).all()
    assert_close(y.cpu() - matrix.bias - add * GUARD, expected, launcher.dtype)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_column_can_have_more_outliers_than_a_step_takes(tokens):
    torch.manual_seed(0)
    matrix, x = random_planes(200, 3, outliers=4 * OUTLIER_STEP.value), torch.randn(tokens, 200)
    multiply(launcher_with(1), x, matrix, y := torch.empty(tokens, 3, device=DEVICE))
    assert_close(y, exact_matmul(x, matrix, None))


def test_the_largest_sums_do_not_overflow():
    matrix, x = random_planes(4096, 1024, outliers=0, exact=0), torch.full((1, 4096), 1e4)
    matrix.weight.fill_(0xFF), matrix.format.row_scales.fill_(1)
    launcher = launcher_with(1)
    launcher._gpu = launcher._gpu._replace(cores=1, capability=launcher._gpu.capability or 8)
    multiply(launcher, x, matrix, y := torch.empty(1, 1024, device=DEVICE))
    assert_close(y, exact_matmul(x, matrix, None))


def test_paired_matrices_have_their_own_depths():
    torch.manual_seed(0)
    first, second = random_planes(90, 300), random_planes(90, 70, planes=2, cutoffs=(0.5, 0.9))
    x, y = torch.randn(2, 90), torch.empty(2, 370, device=DEVICE)
    launcher_with(6).gemv(Inputs(x.to(DEVICE)), moved(first, DEVICE), y, second=moved(second, DEVICE))
    assert_close(y, torch.cat([exact_matmul(x, each, None) for each in (first, second)], 1))


def test_each_token_reads_its_own_expert():
    torch.manual_seed(0)
    matrix, x, experts = random_planes(70, 100, experts=3), torch.randn(4, 70), [2, 0, 2, 1]
    y, chosen = torch.empty(4, 100, device=DEVICE), torch.tensor(experts, device=DEVICE)
    launcher_with(1).gemv(Inputs(x.to(DEVICE)), moved(matrix, DEVICE), y, experts=chosen)
    expected = [exact_matmul(row[None], matrix.expert(each), None) for row, each in zip(x, experts, strict=True)]
    assert_close(y, torch.cat(expected))
    launcher_with(1).planes_gemm(Inputs(x.to(DEVICE)), moved(matrix, DEVICE).expert(1), y, False)
    assert_close(y, exact_matmul(x, matrix.expert(1), None))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("planes", "outliers", "exact"), [(3, 90, 18), (1, 0, 0)])
def test_a_prefill_dequantizes_all_planes_in_slabs(planes, outliers, exact, dtype, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(prefill, "GPU_SLAB", 40 * 130)
    matrix, launcher = random_planes(40, 210, planes, outliers=outliers, exact=exact), launcher_with(1, dtype)
    found = prefill.multiply(torch.eye(40, dtype=launcher.dtype, device=DEVICE), moved(matrix, DEVICE), launcher.unpack)
    assert_close(found.float(), weights_by_depth(matrix)[-1].float(), launcher.dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tokens", [2, 5])
def test_a_nan_spoils_only_its_own_token(tokens):
    x, y = torch.randn(tokens, 300), torch.empty(tokens, 70, device=DEVICE)
    x[1, 280] = torch.nan
    multiply(launcher_with(1), x, random_planes(300, 70, outliers=0, exact=0), y)
    assert y[1].isnan().all() and y[0].isfinite().all()
