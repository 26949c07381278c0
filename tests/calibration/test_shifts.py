from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from relufy.calibration.pipeline.batches import Batch
from relufy.calibration.pipeline.sweeps import BackwardVisit
from relufy.calibration.relufication import shifts
from relufy.calibration.relufication.shifts import SHIFTS, ShiftStatistics, choose_shifts
from relufy.hardware import Compute


def solved(gate, up, drelu=False):
    statistics = ShiftStatistics(drelu)
    for part in zip(gate.chunk(3), functional.silu(gate).chunk(3), up.chunk(3), strict=True):
        statistics.add(*part)
    return statistics.solve()


@pytest.mark.parametrize("drelu", [False, True])
def test_each_fit_is_the_least_squares_solution(monkeypatch, drelu):
    monkeypatch.setattr(shifts, "PRIOR_TOKENS", 1e-6)
    gate, up = 2 * torch.randn(900, 1) - 0.5, torch.randn(900, 1) + 0.3
    found, target = solved(gate, up, drelu), functional.silu(gate) * up
    for option, shift in enumerate(SHIFTS[SHIFTS < 3]):
        hidden = (gate - shift).relu() * (up.relu() if drelu else up)
        features = torch.cat([hidden, up], 1)
        fit = torch.linalg.lstsq(features, target).solution
        expected = [*fit[:, 0], (features @ fit - target).square().mean(), (hidden == 0).float().mean()]
        own = [found[name][0, option] for name in ("slopes", "constants", "errors", "zeros")]
        torch.testing.assert_close(own, expected, rtol=2e-3, atol=1e-4)


def test_a_neuron_that_is_never_active_keeps_its_slope_and_becomes_its_mean():
    found, at_zero = solved(torch.full((30, 1), -1.0), torch.randn(30, 1)), SHIFTS.tolist().index(0)
    assert found["slopes"][0, at_zero] == 1 and found["errors"][0, at_zero] < 1e-6
    assert found["constants"][0, at_zero] == pytest.approx(-1 / (1 + torch.e))
    assert all(table.isfinite().all() for table in solved(torch.zeros(30, 1), torch.zeros(30, 1)).values())


@pytest.mark.parametrize("sparsity", [0.7, 0.9])
def test_zeros_reach_their_target_and_go_where_they_cost_least(sparsity):
    cheap = solved(torch.randn(600, 200) * (0.5 + torch.rand(200)), torch.randn(600, 200))
    costly = cheap | {"errors": 20 * cheap["errors"]}
    first, second = (fit.zeros.mean().item() for fit in choose_shifts([cheap, costly], sparsity))
    assert (first + second) / 2 == pytest.approx(sparsity, abs=0.005) and first > second + 0.05


def test_the_backward_sweep_keeps_the_gradient_of_what_is_added_to_the_residual_stream():
    """Autograd passes it through unchanged, and the sweep then replaces it by the gradient at the block's input."""
    watched, gradient, cpu = {}, torch.ones(4, 3), torch.device("cpu")

    class Residual(torch.nn.Module):
        def forward(self, x):
            watched["output"] = 2 * x
            return x + watched["output"]

    batch, x = Batch(slice(0, 4), torch.Size([1, 4]), (), {}, cpu), torch.randn(4, 3)
    block = SimpleNamespace(module=Residual(), config=SimpleNamespace(kv_sources=[]))
    visit = BackwardVisit(block, [batch], x, 3 * x, gradient, Compute(cpu, torch.float32))
    ((_, found),) = visit.backpropagate(watched)
    assert found["output"].eq(1).all() and gradient.eq(3).all()
