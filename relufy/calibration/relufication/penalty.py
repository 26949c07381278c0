"""A capped L1 penalty on the MLP's activations, with a strength that is steered to keep their zeros at a floor."""

from dataclasses import dataclass

import torch

# Of the controller: strength for each unit of missing zeros, at once and summed over the steps.
PROPORTIONAL, INTEGRAL = 30.0, 1.5
RAMP = 0.3
CAP = 0.3


def density(activations: torch.Tensor) -> torch.Tensor:
    """For each token, a smooth count of the live share: the L1 norm, with each value's part capped.

    Without the cap, most of the penalty would fall on large values, which will never be zero. The cap follows the
    token's root mean square, or shrinking the gate and growing `down` would lower the penalty without a new zero.
    """
    values = activations.flatten(0, -2)
    size = torch.linalg.vector_norm(values, dim=-1, keepdim=True).clamp(min=1e-4) / values.shape[-1] ** 0.5
    return (values / (CAP * size)).tanh().mean(-1).float()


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
