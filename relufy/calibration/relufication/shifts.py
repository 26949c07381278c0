"""A shifted ReLU and a constant for each neuron, fitted to its old activation function.

Most gates lie where SiLU or GELU is nearly a negative constant, which a plain ReLU would replace by zero. So

    activation(gate) * up  ~  slope * relu(gate - shift) * up  +  constant * up

The last terms are linear in the MLP's input, so together they are one matrix, the bypass. Without `up`, they are a bias
of `down`. A higher shift gives more zeros, and each neuron takes the shift at which its zeros cost the least KL.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from relufy.calibration.pipeline.allocator import Allocator, total
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import BackwardVisit
from relufy.models.block import Block
from relufy.models.fused import add_stored_bypass

SHIFTS = torch.tensor([-1.2, -0.8, -0.55, -0.4, -0.25, -0.12, 0, 0.12, 0.25, 0.4, 0.6, 0.85, 1.2, 1.7, 2.4, 3.4, 5])
# A slope is regularized toward 1, which is right for large gates, as if by this many tokens with a gate of 1.
PRIOR_TOKENS = 1.0


class NeuronFit(NamedTuple):
    """Each has a value for each of a layer's neurons."""

    shifts: torch.Tensor
    slopes: torch.Tensor
    constants: torch.Tensor
    zeros: torch.Tensor  # The share of tokens for which it is inactive.


class ShiftStatistics:
    """The sums of each neuron's least-squares fit, for all of SHIFTS at once. `drelu` puts a ReLU on `up` too."""

    def __init__(self, drelu: bool) -> None:
        self._drelu, self._tokens = drelu, 0
        self._by_interval: Any = 0  # Sums over the tokens whose gate lies between two shifts.
        self._totals: Any = 0

    def add(self, gate: torch.Tensor, activated: torch.Tensor, up: torch.Tensor) -> None:
        """All are [tokens, neurons]. `up` includes each token's weight in the fit."""
        intervals, linear = torch.bucketize(gate, SHIFTS.to(gate.device)), up.square()
        rectified = up.relu().square_() if self._drelu else linear
        moment, target = rectified * gate, rectified * activated
        terms = (rectified > 0).float(), rectified, moment, moment * gate, target, target * gate
        empty = gate.new_zeros(len(SHIFTS) + 1, gate.shape[1])
        self._by_interval += torch.stack([empty.scatter_add(0, intervals, term) for term in terms]).double()
        self._totals += torch.stack([(linear * activated**power).sum(0) for power in range(3)]).double()
        self._tokens += len(gate)

    def solve(self) -> dict[str, torch.Tensor]:
        """Return the slopes, the constants, the mean squared errors and the zeros, each [neurons, shifts]."""
        active, weight, gate, gate_square, target, product = self._by_interval.flip(1).cumsum(1).flip(1)[:, 1:].cpu()
        mass, summed, square = self._totals.cpu()
        mass, shift = mass.clamp(min=1e-30), SHIFTS.double()[:, None]
        relu_mean, mean = (gate - shift * weight) / mass, summed / mass
        variance = gate_square - 2 * shift * gate + shift**2 * weight - mass * relu_mean**2
        covariance = product - shift * target - mass * relu_mean * mean
        prior = PRIOR_TOKENS * mass / self._tokens
        slopes = (covariance + prior) / (variance.clamp(min=0) + prior)
        errors = (square - mass * mean**2 - 2 * slopes * covariance + slopes**2 * variance).clamp(min=0) / self._tokens
        tables = {"slopes": slopes, "constants": mean - slopes * relu_mean, "errors": errors}
        return {name: table.T.float() for name, table in (tables | {"zeros": 1 - active / self._tokens}).items()}


def observe_shifts(drelu: bool, visit: BackwardVisit) -> Result:
    """Return `ShiftStatistics.solve` with each error as its estimated KL."""
    block, statistics = visit.block, ShiftStatistics(drelu)
    seen, watched = dict[str, torch.Tensor](), dict[str, torch.Tensor]()
    for role in ("gate", "activation", "up"):
        block.get(role).register_forward_hook(
            lambda _, __, output, role=role: seen.update({role: output.detach().flatten(0, -2).float()})
        )

    def watch(_: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        watched["output"] = output
        return output.clone()  # The block may change it in place.

    block.get("down").register_forward_hook(watch)
    # Errors are relative to the residual stream, or the massive activations of first tokens would decide the fit.
    sizes = visit.outputs[:, : visit.block.config.hidden_size].norm(dim=1, keepdim=True).clamp(min=1e-6)
    weights = (sizes.median() / sizes).to(visit.compute.device)
    fisher = weights.new_zeros(2 * [block.config.hidden_size])
    for batch, gradients in visit.backpropagate(watched):
        up = seen.get("up", 1) * weights[batch.rows]
        statistics.add(seen["gate"], seen["activation"], up.expand_as(seen["gate"]))
        gradient = gradients["output"].flatten(0, -2).float()
        fisher.addmm_(gradient.T, gradient, alpha=1 / len(sizes))
    tables, down = statistics.solve(), block.weight(block.get("down"))
    importance = (fisher @ down * down).sum(0).cpu()
    return tables | {"errors": tables["errors"] * importance[:, None] / 2}


def choose_shifts(by_layer: Sequence[Result], sparsity: float) -> list[NeuronFit]:
    """Return the fits with the least KL that give the model at least that share of zeros."""
    tables = {name: torch.cat([layer[name] for layer in by_layer]) for name in ("slopes", "constants", "zeros")}
    active = 1 - tables["zeros"].double()
    allocator = Allocator(torch.cat([layer["errors"] for layer in by_layer]).double(), active)
    _, price = allocator.prices_around(lambda options: total(active, options) > (1 - sparsity) * len(active))
    options = allocator.at_price(price)
    chosen = [SHIFTS[options], *(table.gather(1, options[:, None])[:, 0] for table in tables.values())]
    return list(map(NeuronFit, *(each.chunk(len(by_layer)) for each in chosen)))


def add_constants(block: Block, fit: NeuronFit) -> None:
    """Give the MLP biases if its family can have them, and store the constants in a bypass or the bias of `down`."""
    for projection in (each for site in block.family.bias_sites for each in block.readers(site)):
        if projection.bias is None:
            projection.bias = nn.Parameter(projection.weight.new_zeros(len(block.weight(projection))))
    up, down = block.get("up"), block.get("down")
    linear = block.weight(down) * fit.constants.to(down.weight.device)
    if not block.mlp.gated:
        down.bias.add_(linear.sum(1))
        return
    add_stored_bypass(block)
    block.get("bypass").weight.addmm_(linear, up.weight)  # Autocast leaves in-place matmuls in fp32.
    if up.bias is not None:
        block.get("bypass").bias.addmv_(linear, up.bias)


def apply_shifts(block: Block, fit: NeuronFit) -> None:
    """Fold the shifts and slopes into an MLP that has had `add_constants`, and whose carrier, if any, is fitted."""
    gate, down = block.get("gate"), block.get("down")
    shifts, slopes = fit.shifts.to(down.weight.device), fit.slopes.to(down.weight.device)
    if gate.bias is not None:
        gate.bias.sub_(shifts)
    else:
        block.weight(gate).addr_(shifts, block.carrier, alpha=-1)
    block.weight(down).mul_(slopes)
