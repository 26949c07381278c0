import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from relufy.calibration.pipeline.allocator import Allocator
from relufy.calibration.pipeline.budget import Budget, spend
from relufy.calibration.pipeline.sensitivity import STEPS, Sensitivity
from relufy.calibration.thresholds.choices import Choices
from relufy.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelConfig
from relufy.progress import Stages

CONFIG = ModelConfig((LayerSpec(AttentionSpec(), MlpSpec(20)),), 10, 2, 2, 5, 50, 8, 1e-5)


def allocator_of(curves):
    return Allocator(curves.double(), (1 - torch.arange(4.0) / 4).expand_as(curves).double())


def sensitivity_of(scales):
    """Step n has a threshold of n, and a KL of n squared times the site's scale."""
    steps = torch.arange(STEPS).double().expand(1, 4, STEPS)
    return Sensitivity(steps.square() * torch.tensor(scales)[:, None], steps)


def test_allocating_by_hand():
    # The second item's first step is expensive, but with the next two it is the best buy. The third is fragile.
    curves = torch.tensor([[0.0, 1, 4, 9], [0, 5, 5, 6], [0, 100, 100, 100]])
    assert allocator_of(curves).for_saving(4 / 12).tolist() == [1, 3, 0]
    assert allocator_of(curves).within_kl(7.5).tolist() == [1, 3, 0]


@given(st.lists(st.lists(st.integers(0, 50), min_size=3, max_size=3), min_size=1, max_size=4), st.floats(0, 0.75))
def test_no_other_options_save_as_much_for_less_kl(slopes, share):
    curves = torch.tensor([[0, *sorted(each)] for each in slopes]).cumsum(1).double()
    steps = allocator_of(curves).for_saving(share).tolist()
    kls = {each: curves[range(len(curves)), each].sum() for each in itertools.product(range(4), repeat=len(curves))}
    assert sum(steps) == int((share + 1e-9) * 4 * len(curves))
    assert kls[tuple(steps)] == min(kl for each, kl in kls.items() if sum(each) >= sum(steps))


def test_a_fragile_site_keeps_its_inputs():
    choice = Choices(CONFIG, sensitivity_of([1e-4, 1e-4, 1e-4, 9])).within_kl(0.1)
    qkv, o, up, down = (rule.threshold for rule in choice.plan.layers[0].values())
    assert 0.09 < choice.predicted_kl == pytest.approx(1e-4 * (qkv**2 + o**2 + up**2)) and up > qkv > o > down == 0


def test_each_domain_has_its_own_limit():
    budget = Budget({"English": 0.02, "CJK": 0.08})
    assert budget.used({"kl_by_domain": {"English": 0.03, "CJK": 0.04}}) == pytest.approx(0.12)
    assert budget.used({"kl_by_domain": {"English": 0.01, "CJK": 0.08}}) == budget.max_kl == 0.08


@given(st.floats(0.3, 4), st.floats(0.7, 1.4), st.floats(0.01, 1))
def test_a_budget_is_nearly_spent_and_never_passed(factor, power, budget):
    def measure(aim):
        return 0.001 + factor * budget * (aim / budget) ** power

    assert 0.85 * budget <= measure(spend(budget, measure, 0.001)) <= budget


def test_the_search_goes_on_while_much_of_the_budget_is_left():
    steps = {0.1: 0.025, 0.15: 0.045, 0.17: 0.085, 0.2: 0.113, 9: 0.122}  # Discrete choices make the KL jump.

    def measure(aim):
        return next(kl for most, kl in steps.items() if aim < most)

    assert measure(spend(0.089, measure)) == 0.085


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
