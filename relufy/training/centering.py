"""Adam's update in the coordinates of centered inputs, for the projections that read a ReLU after a norm.

Such inputs are never negative, so their mean is about as large as their deviation. Adam moves every weight by about the
learning rate, and along that mean the moves of a row add up instead of canceling. That one direction would limit the
learning rate, and leave all others almost untrained.

So `W x + b` is trained as `W (x - mean) + c`, with `c = b + W mean`. Only the update changes, never the model's form.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor.experimental import implicit_replication

from relufy.models.block import Block
from relufy.models.spec import NORMED_SITES
from relufy.training.processes import Processes


class InputCentering:
    """The means are those of the step's own batch, so there is no state to save."""

    def __init__(self, blocks: list[Block], processes: Processes) -> None:
        readers = (reader for block in blocks for site in NORMED_SITES for reader in block.readers(site))
        self._readers = list(filter(_is_centerable, readers))
        self._transposed, self._processes = blocks[0].family.transposed, processes
        self._means = torch.zeros(len(self._readers), blocks[0].config.hidden_size, device=processes.device)

    def __bool__(self) -> bool:
        """Whether any projection can be centered."""
        return bool(self._readers)

    @contextmanager
    def watching(self, share: float) -> Iterator[None]:
        """Observe a forward pass that has this share of the batch's tokens."""

        def add(index: int, reader: object, inputs: tuple[torch.Tensor]) -> None:
            self._means[index].add_(inputs[0].detach().flatten(0, -2).mean(0, dtype=torch.float32), alpha=share)

        with ExitStack() as hooks:
            for index, reader in enumerate(self._readers):
                hooks.enter_context(reader.register_forward_pre_hook(partial(add, index)))
            yield

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Wrap the optimizer's step. Every process must call this."""
        means = self._processes.accelerator.reduce(self._means, "sum")
        self._means = torch.zeros_like(self._means)
        pairs = list(zip(self._readers, means, strict=True))
        with torch.no_grad(), implicit_replication():  # Under FSDP the weights are sharded, and the means are not.
            for reader, mean in pairs:
                self._out_in(reader.weight.grad).sub_(reader.bias.grad[:, None] * mean)
            before = [self._mean_output(reader, mean) for reader, mean in pairs]
            yield
            for (reader, mean), old in zip(pairs, before, strict=True):
                reader.bias.sub_(self._mean_output(reader, mean) - old)

    def _mean_output(self, reader: Any, mean: torch.Tensor) -> torch.Tensor:
        return (self._out_in(reader.weight) @ mean[:, None])[:, 0]

    def _out_in(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.T if self._transposed else weight


def _is_centerable(reader: Any) -> bool:
    """It needs a trained bias to take the mean. A frozen, clustered or LoRA-wrapped projection has none."""
    return reader.bias is not None and reader.bias.requires_grad and reader.weight.requires_grad
