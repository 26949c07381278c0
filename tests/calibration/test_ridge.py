import numpy as np
import torch

from relufy.calibration.gram import BAND
from relufy.calibration.ridge import PRIOR_TOKENS, Ridge


def test_it_matches_numpy_on_the_stacked_system():
    torch.manual_seed(0)
    size = BAND + 37
    inputs, targets, weights = torch.randn(900, size), torch.randn(900, 5), torch.rand(900, 1) + 0.5
    inputs[:, 3] = 0
    old = torch.randn(5, size)
    ridge = Ridge(size, 5, torch.device("cpu"))
    for part in zip(inputs.split(256), targets.split(256), weights.split(256), strict=True):
        ridge.add(*part)
    found = ridge.solve(old)

    energy = (inputs * weights).square().sum(0)
    root = (PRIOR_TOKENS * size / 900 * energy[energy > 0].median()).sqrt()
    system = torch.cat([inputs * weights, root * torch.eye(size)]), torch.cat([targets * weights, root * old.T])
    np.testing.assert_allclose(found, np.linalg.lstsq(*(side.double() for side in system))[0].T, atol=1e-4)
    torch.testing.assert_close(found[:, 3], old[:, 3])


def test_a_layer_that_never_fires_keeps_its_weights():
    ridge, old = Ridge(4, 2, torch.device("cpu")), torch.ones(2, 4)
    ridge.add(torch.zeros(3, 4), torch.ones(3, 2), torch.ones(3, 1))
    assert torch.equal(ridge.solve(old), old)


def test_a_bias_is_free_and_a_large_mean_costs_no_precision():
    torch.manual_seed(0)
    inputs, weights, old = torch.randn(900, 6), torch.rand(900, 1) + 0.5, torch.randn(2, 6)
    inputs[300:] += 2  # The batches differ in their means.
    targets = inputs @ torch.randn(6, 2) + torch.randn(900, 2) + 7
    ridge = Ridge(6, 2, torch.device("cpu"), biased=True)
    for part in zip((inputs + 1000).split(256), targets.split(256), weights.split(256), strict=True):
        ridge.add(*part)
    found = ridge.solve(old)

    centred = inputs - (inputs * weights**2).sum(0) / weights.square().sum()
    root = (PRIOR_TOKENS * 6 / 900 * (centred * weights).square().sum(0).median()).sqrt()
    rows = torch.cat([torch.column_stack([inputs, torch.ones(900)]) * weights, root * torch.eye(6, 7)])
    expected = torch.as_tensor(np.linalg.lstsq(rows, torch.cat([targets * weights, root * old.T]))[0])
    torch.testing.assert_close(found, expected[:6].T, atol=1e-3, rtol=0)
    torch.testing.assert_close(ridge.bias(found) + 1000 * found.sum(1), expected[6], atol=5e-3, rtol=0)
