"""Refitting a projection by weighted ridge regression, in memory that does not grow with the tokens."""

import torch

from relufy.calibration.gram import add_gram
from relufy.errors import JobStopped

# The solution is regularized toward the old weights, which count for this many tokens per input. On SmolLM2-135M with
# 4 tokens per neuron, 0.04, 0.4, 1.2 and 4 gave a validation perplexity of 131, 75, 60 and 62.
PRIOR_TOKENS = 2.0


class Ridge:
    """Solves for the [out, in] matrix that best maps inputs to targets, and if it is `biased`, for a free bias."""

    def __init__(self, inputs: int, outputs: int, device: torch.device, biased: bool = False) -> None:
        self.biased, self._tokens = biased, 0
        self._gram = torch.zeros(inputs, inputs, dtype=torch.float64, device=device)
        self._cross = torch.zeros(inputs, outputs, device=device)
        self._mass = torch.zeros((), device=device)
        self.input_mean, self.target_mean = torch.zeros(inputs, device=device), torch.zeros(outputs, device=device)

    def add(self, inputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> None:
        """Rows are tokens. Each row's error is multiplied by its weight."""
        self._tokens += len(inputs)
        if self.biased:
            inputs, targets, weights = self._centered(inputs, targets, weights)
        inputs = inputs * weights
        self._cross.addmm_(inputs.T, targets * weights)
        add_gram(self._gram, inputs)  # Cholesky reads only the lower triangle.

    def bias(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return the best bias for the solution, which may have been rounded since."""
        return self.target_mean - (matrix * self.input_mean).sum(1)

    def _centered(self, inputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the centered rows, and one more row for the distance of their means from the running means.

        That is the update of Chan et al. Uncentered sums would lose a small variance beside a large mean.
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
        """Return the solution. Inputs that were always zero keep their `old` weights. It can be called only once."""
        gram, diagonal = self._gram, self._gram.diagonal()
        del self._gram  # It is the largest tensor of a job, so it is factorized in place.
        if not self._cross.isfinite().all():
            raise JobStopped("Repair met activations that are not finite. The model's weights may be damaged.")
        if not diagonal.any():
            return old
        # The relative term outweighs fp32's rounding of the largest entries, which could make the matrix indefinite.
        prior = PRIOR_TOKENS * len(diagonal) * diagonal[diagonal > 0].median() / self._tokens + 1e-5 * diagonal
        diagonal += prior
        upper = torch.linalg.cholesky(gram.T, upper=True, out=gram.T)  # LAPACK needs no copy of a column-major matrix.
        solution = old.to(torch.float64, copy=True).mul_(prior).add_(self._cross.T).T
        torch.linalg.solve_triangular(upper.T, solution, upper=False, out=solution)
        return torch.linalg.solve_triangular(upper, solution, upper=True, out=solution).T.to(old.dtype)
