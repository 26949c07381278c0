"""What can be known of a checkpoint or an export without reading its weights."""

from dataclasses import dataclass

import torch

from relufy.errors import UserError
from relufy.models.family import ModelConfig
from relufy.models.history import History

DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Metadata:
    name: str
    config: ModelConfig
    history: History
    dtype: torch.dtype
    weight_bytes: int

    def slots(self, max_context: int | None) -> int:
        """How many tokens the cache will hold."""
        most = self.config.context
        if max_context is not None and not 0 < max_context <= most:
            raise UserError(f"--max-context is {max_context}, and the model's context is {most}. Give 1 to {most}.")
        return max_context or min(most, DEFAULT_CONTEXT)

    def activations(self, device: torch.device) -> torch.dtype:
        """The default. Beside packed weights, a cache in fp32 would soon be most of what a token reads."""
        if self.dtype == torch.uint8:
            return torch.bfloat16
        return self.dtype if device.type == "cuda" else torch.float32
