"""A capped L1 penalty on activations, whose strength a PI controller adjusts to hold a minimum sparsity."""

from dataclasses import dataclass

import torch

# The controller's gains, in strength for each unit of missing sparsity.
PROPORTIONAL, INTEGRAL = 30.0, 1.5
RAMP = 0.3  # The share of the steps over which a target is approached.
CAP = 0.3


def density(activations: torch.Tensor) -> torch.Tensor:
    """Return a smooth estimate of each token's share of active neurons: the L1 norm, with each term capped.

    Without the cap, most of the penalty would fall on large values, which will never be zero. The cap follows the
    token's root mean square, or shrinking the gate and growing `down` would lower the penalty without a new zero.
    """
    values = activations.flatten(0, -2)
    size = torch.linalg.vector_norm(values, dim=-1, keepdim=True).clamp(min=1e-4) / values.shape[-1] ** 0.5
    return (values / (CAP * size)).tanh().mean(-1).float()


def norm_density(outputs: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Return the same for a ReLU after a norm. Its channels differ in scale, so the cap follows each one's gain."""
    return (outputs.flatten(0, -2).relu() / (CAP * gains.abs().clamp(min=1e-4))).tanh().mean(-1).float()


@dataclass
class Steering:
    """The minimum ramps from the first step's sparsity to the target. Above the minimum, the strength decays to 0."""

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
