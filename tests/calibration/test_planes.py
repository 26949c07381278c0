"""Quantizing to bit planes, the estimates of their KL, and the choices that follow from those."""

from dataclasses import replace

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from planes import weights_by_depth

from relufy.calibration.optimize import q4_k_m
from relufy.calibration.optimize.choices import INT8, Choices, FixedItem, Option, PlaneItem
from relufy.calibration.optimize.plane_costs import PlaneCosts, Samples, estimate_planes, trimmed
from relufy.calibration.pipeline.sensitivity import STEPS
from relufy.kernels.planes import input_depths, multiply_planes
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelConfig


def estimated(weights, x=None, gradients=None):
    x = torch.randn(400, len(weights)) if x is None else x
    gradients = torch.randn(len(x), weights.shape[1]) if gradients is None else gradients
    return estimate_planes(weights, [Samples(x, gradients, torch.zeros(len(x), dtype=torch.bool))], len(x))


def errors_by_depth(weights, matrix):
    return (weights_by_depth(matrix) - weights).square().sum((1, 2)) / weights.square().sum()


@settings(max_examples=12)
@given(st.integers(100, 200), st.integers(128, 300), st.sampled_from([1e-6, 1, 1e3]))
def test_each_plane_cuts_the_error_as_a_uniform_quantizer_of_a_gaussian_does(height, width, scale):
    """The best such quantizers have errors of 0.119, 0.0115 and 0.00104 at 2, 4 and 6 bits (Max, 1960)."""
    torch.manual_seed(height)
    weights = torch.randn(height, width).sign() * torch.rand(height, 1) * scale  # Only the rotation makes it Gaussian.
    errors = errors_by_depth(weights, trimmed(estimated(weights)[0], 3, 0))
    assert errors[1] < 0.22 and errors[2] < 0.0145 and errors[3] < 0.0015


def test_huge_weights_and_the_row_of_a_massive_input_are_exact():
    torch.manual_seed(0)
    weights, x = torch.randn(200, 256), torch.randn(400, 200)
    weights[[3, 90], [7, 200]], x[0, 55] = torch.tensor([300.0, -500]), 4000
    matrix, costs = estimated(weights, x)
    found = trimmed(matrix, 3, 1).dequantize()
    torch.testing.assert_close(found[55], weights[55])
    assert (found - weights).abs().max() < 0.3 and costs.residual_kl[0] > 50 * costs.residual_kl[1]


def test_zero_rows_and_columns_and_a_zero_gradient_stay_finite():
    weights = torch.randn(70, 100)
    weights[5], weights[:, 9] = 0, 0
    for own, gradients in (weights, None), (weights, torch.zeros(400, 100)), (0 * weights, None):
        matrix, costs = estimated(own, None, gradients)
        assert all(each.isfinite().all() for each in costs)
        assert (trimmed(matrix, 3, 0).dequantize() - own).abs().max() < 0.6


@pytest.mark.parametrize("steps", [(0, 0, 0), (10, 50, 90), (0, 0, 99)])
def test_the_predicted_kl_and_densities_are_the_measured_ones(steps):
    """To second order, the KL is half the mean square of the gradient times the outputs' error."""
    torch.manual_seed(0)
    weights, (x, other) = torch.randn(256, 320) * torch.rand(256, 1), torch.randn(2, 3000, 256) ** 3
    gradients = torch.randn(3000, 320) * torch.rand(320)
    matrix, costs = estimated(weights, x, gradients)
    matrix = replace(trimmed(matrix, 3, 0), in_out=True, cutoffs=tuple(costs.cutoffs[range(3), steps].tolist()))
    kl = ((multiply_planes(other, matrix, None) - other @ weights).square() @ gradients.square().mean(0)).mean() / 2
    assert (costs.kl[range(3), steps].sum() + costs.residual_kl[0]).item() == pytest.approx(kl.item(), rel=0.3)
    found = [(input_depths(other, matrix, None) > plane).float().mean().item() for plane in range(3)]
    assert found == pytest.approx([1 - step / STEPS for step in steps], abs=0.015)


def item(layer, sensitivity):
    """Each plane saves a tenth of the KL of the one before, and the KL of skipping it is cubic."""
    skipped = torch.arange(STEPS + 1) / STEPS
    kl = sensitivity * torch.tensor([[1], [0.1], [0.01]]) * skipped**3
    costs = PlaneCosts(
        kl, skipped[:-1].expand(3, -1), 1 - skipped[:-1].expand(3, -1), torch.tensor([sensitivity / 1e3])
    )
    return PlaneItem(layer, "o", costs, 10, 1000, 10, 4250, 1.0)


HEAD = FixedItem(None, "screen", [Option(0, 500, 0), Option(1e-4, 100, 250), Option(9, 50, 250)])


def test_a_fragile_matrix_gets_int8_and_a_robust_one_reads_least():
    choice = Choices([item(0, 0.1), item(1, 1), item(2, 1e3)], [HEAD]).within_kl(0.012)
    assert choice.layout.planes == [3, 3, INT8] and choice.layout.fixed == [1] and 0.01 < choice.predicted_kl <= 0.012
    (robust, middling, fragile) = choice.steps
    assert not fragile and robust == sorted(robust) and all(a >= b for a, b in zip(robust, middling, strict=True))


def test_a_size_limit_drops_the_plane_that_pays_least_and_levels_keep_the_layout():
    choices = Choices([item(0, 1), item(1, 0.1), item(2, 0.5)], [HEAD], 3 * 3010 + 250 - 1000)
    choice = choices.within_kl(0.01)
    assert choice.layout.planes == [3, 2, 3] and choices.min_bytes == 3 * 1010
    looser = choices.within_kl(0.04, choice.layout)
    assert looser.layout == choice.layout and 0.03 < looser.predicted_kl <= 0.04


def test_a_large_head_either_stays_or_leaves_its_room_to_the_planes():
    found = set()
    for saved in 1, 3, 10, 30, 100, 300:
        screen = FixedItem(None, "screen", [Option(0, saved, 0), Option(0, 0, 2000)])
        layout = Choices([item(0, 1), item(1, 0.1), item(2, 0.5)], [screen], 3 * 3010).within_kl(0.01).layout
        found.add((*layout.fixed, *layout.planes))
    assert found == {(0, 3, 3, 3), (1, 3, 2, 2)}


def test_a_sparsity_skips_whole_rows_and_reads_the_others_to_four_bits():
    choice = Choices([item(0, 1), item(1, 1)], [HEAD]).for_weights_read(0.6 * 2 * 4000)
    assert [steps[:2] for steps in choice.steps] == [[40, 0], [40, 0]]


def test_the_simulated_q5_0_is_a_little_better_than_ggufs_own_without_a_search():
    rows = torch.randn(64, 320, generator=torch.Generator().manual_seed(0))
    theirs = gguf.dequantize(gguf.quantize(rows.numpy(), kind := gguf.GGMLQuantizationType.Q5_0), kind)
    ours = q4_k_m._quantized(rows, torch.ones(320), q4_k_m.Q5_0)
    assert 0.75 < (ours - rows).square().sum() / (torch.from_numpy(theirs) - rows).square().sum() < 1
    assert max(len(group.unique()) for group in ours.view(-1, 32)) <= 32


@pytest.mark.parametrize(
    ("layers", "neurons", "sizes", "real"),
    [(24, 8192, (2048, 32, 32), 1_055_609_728), (30, 1536, (576, 9, 3), 105_454_368)],
)
def test_the_simulated_size_is_that_of_llama_cpps_file(layers, neurons, sizes, real):
    """The files are of SmolLM2-1.7B-Instruct and 135M-Instruct."""
    config = ModelConfig(layers * (LayerSpec(AttentionSpec(), MlpSpec(neurons)),), *sizes, 64, 49152, 8192, 1e-5)
    assert 0.995 * real < q4_k_m.file_bytes(config, tied_head=True) <= real
