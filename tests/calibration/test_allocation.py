import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relufy.calibration.pipeline.allocation import Costs
from relufy.calibration.pipeline.budget import spend
from relufy.calibration.pipeline.sensitivity import STEPS, Sensitivity
from relufy.progress import Stages


@given(st.integers(0, 1000), st.floats(1e-5, 1e-1))
def test_no_other_bits_and_zeros_cost_less_at_the_price(seed, price):
    generator = torch.Generator().manual_seed(seed)
    damage, rounding = (torch.rand(size, generator=generator).double() for size in ((1, 4, STEPS), (1, 2)))
    damage, sizes = damage.cumsum(2).square() / 1000, torch.tensor([[50.0, 70.0]]).double()
    heads = torch.tensor([[0, 100], [0.1, 40], [0.5, 20]]).double()
    choice = Costs(Sensitivity(damage, damage, rounding), ["gate", "up"], sizes, 2 * sizes, heads).at_price(price)

    def cost(step, wide, head):
        read = sum(size * (1 + int8) for size, int8 in zip((50, 70), wide, strict=True)) * (1 - step / STEPS)
        return (
            damage[0, 2, step]
            + rounding[0] @ (1 - torch.tensor(wide).double())
            + heads[head, 0]
            + price * (read + heads[head, 1])
        )

    step, wide = choice.steps[0, 2].item(), choice.int8[0].tolist()
    others = [(each, wide, choice.head) for each in range(STEPS)]
    others += itertools.product(range(0, STEPS, 11), itertools.product((0, 1), repeat=2), range(3))
    assert cost(step, wide, choice.head) <= min(cost(*each) for each in others) + 1e-12


@given(st.floats(0.3, 4), st.floats(0.7, 1.4), st.floats(0.01, 1))
def test_a_budget_is_nearly_spent_and_never_passed(factor, power, budget):
    def measure(aim):
        return 0.001 + factor * budget * (aim / budget) ** power

    assert 0.85 * budget <= measure(spend(budget, measure, 0.001)) <= budget


def test_a_budget_that_nothing_keeps_is_not_spent():
    assert spend(0.1, lambda aim: 0.2) == 0


def test_stages_share_one_task_by_their_costs():
    shown = []
    stages = Stages("Job", {"a": 1, "b": 3}, lambda task, done, total, note="": shown.append((done / total, note)))
    stages.of("a")("any", 1, 2)
    stages.of("b", 1, 3)("other", 1, 2)
    stages.of("b", 7, 3)("other", 2, 2)
    assert shown == [(pytest.approx(share, abs=1e-3), note) for share, note in ((0.125, "a"), (0.625, "b"), (1, "b"))]
    assert shown[-1][0] < 1
