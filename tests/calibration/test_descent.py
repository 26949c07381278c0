import pytest
import torch

from relufy.calibration.relufication.descent import MIXED, Examples, mixed_batches


def test_each_pass_has_every_token_and_a_target_follows_its_mixed_input():
    generator = torch.Generator().manual_seed(0)
    inputs, beyond, numbers = torch.randn(700, 40, generator=generator), torch.rand(700, 40), torch.arange(700)
    examples = Examples(inputs, inputs.sin() + beyond, numbers[:, None])
    batches = list(mixed_batches(examples, torch.sin, 2, torch.device("cpu"), generator, torch.empty(700, 40)))
    mixed, targets, rows = (torch.cat(each) for each in zip(*batches, strict=True))
    rows = rows[:, 0]
    assert sorted(rows[:700].tolist()) == sorted(rows[700:].tolist()) == numbers.tolist()
    assert (mixed != inputs[rows]).float().mean().item() == pytest.approx(MIXED, abs=0.01)
    assert all(torch.isin(mixed[:, column], inputs[:, column]).all() for column in range(40))
    torch.testing.assert_close(targets, mixed.sin() + beyond[rows])
