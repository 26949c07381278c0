"""What can be known of a checkpoint or an export without reading its weights."""

from dataclasses import dataclass

import torch

from relufy.errors import UserError
from relufy.models.history import History
from relufy.models.spec import ModelConfig


@dataclass(frozen=True)
class Metadata:
    name: str
    config: ModelConfig
    history: History
    dtype: torch.dtype  # of the weights, which is uint8 if they are packed
    weight_bytes: int

    def context(self, max_context: int | None) -> int:
        """Return the most tokens that a text may have."""
        most = self.config.context
        if max_context is not None and not 0 < max_context <= most:
            raise UserError(f"--max-context is {max_context}, and the model's context is {most}. Give 1 to {most}.")
        return max_context or most

    def activations(self, device: torch.device) -> torch.dtype:
        """Return the default dtype. Beside packed weights, a cache in fp32 would soon be most of what a token reads."""
        if self.dtype == torch.uint8:
            return torch.bfloat16
        return self.dtype if device.type == "cuda" else torch.float32
