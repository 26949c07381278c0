"""Refitting a projection by weighted ridge regression, in memory that does not grow with the tokens."""

import torch

from relufy.calibration.gram import add_gram
from relufy.errors import JobStopped

# The old weights count for this many tokens per input, so their pull fades as the data grows. On SmolLM2-135M with
# 4 tokens per neuron, pulls of 0.04, 0.4, 1.2 and 4 left a validation perplexity of 131, 75, 60 and 62.
PULL = 2.0


class Ridge:
    """Solves for the [out, in] matrix that best maps inputs to targets."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        self._gram = torch.zeros(inputs, inputs, device=device)
        self._cross = torch.zeros(inputs, outputs, device=device)
        self._tokens = 0

    def add(self, inputs: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor) -> None:
        """Rows are tokens. Each row's error is multiplied by its weight."""
        self._tokens += len(inputs)
        inputs = inputs * weights
        self._cross.addmm_(inputs.T, targets * weights)
        add_gram(self._gram, inputs)  # Cholesky reads the lower triangle alone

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
