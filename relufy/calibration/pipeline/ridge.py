"""Refitting a projection by weighted ridge regression, in memory that does not grow with the tokens."""

import torch

from relufy.calibration.pipeline.gram import add_gram
from relufy.errors import JobStopped

# The old weights count for this many tokens per input, so their pull fades as the data grows. On SmolLM2-135M with
# 4 tokens per neuron, pulls of 0.04, 0.4, 1.2 and 4 left a validation perplexity of 131, 75, 60 and 62.
PULL = 2.0


class Ridge:
    """Solves for the [out, in] matrix that best maps inputs to targets, and if it is `biased`, for a free bias."""

    def __init__(self, inputs: int, outputs: int, device: torch.device, biased: bool = False) -> None:
        self.biased, self._tokens = biased, 0
        self._gram = torch.zeros(inputs, inputs, device=device)
        self._cross = torch.zeros(inputs, outputs, device=device)
        self._mass = torch.zeros((), device=device)
        self.input_mean, self.target_mean = torch.zeros(inputs, device=device), torch.zeros(outputs, device=device)

    def add(self, inputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> None:
        """Rows are tokens. Each row's error is multiplied by its weight."""
        self._tokens += len(inputs)
        if self.biased:
            inputs, targets, weights = self._centred(inputs, targets, weights)
        inputs = inputs * weights
        self._cross.addmm_(inputs.T, targets * weights)
        add_gram(self._gram, inputs)  # Cholesky reads the lower triangle alone

    def bias(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return the best bias for the solution, which may have been rounded since."""
        return self.target_mean - (matrix * self.input_mean).sum(1)

    def _centred(self, inputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the rows about their own means, and one more for how far those are from the means so far.

        That is the update of Chan et al. Sums about zero would lose a small variance beside a large mean.
        """
        masses = weights.square()
        mass, rows = masses.sum(), []
        for values, so_far in (inputs, self.input_mean), (targets, self.target_mean):
            mean = (values * masses).sum(0) / mass
            rows.append(torch.cat([values - mean, (mean - so_far)[None]]))
            so_far.lerp_(mean, mass / (self._mass + mass))
        between = (self._mass * mass / (self._mass + mass)).sqrt()
        self._mass += mass
        return *rows, torch.cat([weights, between.view(1, 1)])

    def solve(self, old: torch.Tensor) -> torch.Tensor:
        """Inputs that the data never exercised keep their `old` weights."""
        gram = self._gram.double()
        diagonal = gram.diagonal()
        if not self._cross.isfinite().all():
            raise JobStopped("Repair met activations that are not finite. The model's weights may be damaged.")
        if not diagonal.any():
            return old
        pull = PULL * len(diagonal) * diagonal[diagonal > 0].median() / self._tokens
        # The relative term outweighs fp32's rounding of the largest entries, which could make the matrix indefinite.
        pull = pull + 1e-5 * diagonal
        diagonal += pull
        solution = torch.cholesky_solve(self._cross + pull[:, None] * old.T, torch.linalg.cholesky(gram))
        return solution.T.to(old.dtype)
