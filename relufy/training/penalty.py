"""An L1 penalty on the MLP's activations, with a strength that is steered to keep their zeros at a floor."""

from dataclasses import dataclass

import torch

# Of the controller: strength for each unit of missing zeros, at once and summed over the steps.
PROPORTIONAL, INTEGRAL = 10.0, 0.5
RAMP = 0.5


def density(activations: torch.Tensor) -> torch.Tensor:
    """For each token, the L1 norm over that of as many equal values with the same L2 norm.

    A plain L1 norm could be lowered without a single new zero, by shrinking the gate and growing `down`.
    """
    values = activations.float().flatten(0, -2)
    return values.sum(-1) / (values.square().sum(-1) * values.shape[-1]).clamp(min=1e-12).sqrt()


@dataclass
class Steering:
    """The floor ramps from the first step's zeros to the target. Above the floor, the strength falls to nothing."""

    target: float
    strength: float = 0.0
    start: float | None = None
    summed: float = 0.0

    def observe(self, zeros: float, share_done: float) -> None:
        if self.start is None:
            self.start = min(zeros, self.target)
        missing = self.start + (self.target - self.start) * min(1, share_done / RAMP) - zeros
        self.summed = max(0, self.summed + INTEGRAL * missing)
        self.strength = max(0, self.summed + PROPORTIONAL * missing)
