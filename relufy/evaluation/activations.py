"""The activations that observers are given, and the hooks that capture them from a transformers model.

`tracing.py` captures the same ones from the runtime, so a checkpoint and an export are tallied by the same code.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from relufy.models.block import Block
from relufy.models.experts import Routing
from relufy.models.spec import SITES

GATE, PREACTIVATION = "gate", "preactivation"  # The output and the input of the MLP's activation function.


class Activations(NamedTuple):
    layer: int
    name: str  # A site, GATE or PREACTIVATION.
    values: torch.Tensor  # [sequences, tokens, features]. Except for PREACTIVATION, a mask of the nonzero values.
    routing: Routing | None = None

    def by_neuron(self) -> torch.Tensor:
        """Return the values at `down` with a column for each neuron of the layer, inactive experts included."""
        return self.routing.scatter(self.values) if self.routing else self.values


class Observer(Protocol):
    names: tuple[str, ...]  # The activations that it is given.

    def observe(self, activations: Activations) -> None: ...


@contextmanager
def observing(blocks: Iterable[Block], observer: Observer, seq_len: int = 1) -> Iterator[None]:
    """Give the observer the blocks' activations, for batches of sequences that have `seq_len` tokens."""

    def emit(layer: int, name: str, values: torch.Tensor, routing: Routing | None = None) -> None:
        values = values if name == PREACTIVATION else values != 0
        # OPT's MLP flattens the batch.
        observer.observe(Activations(layer, name, values.reshape(-1, seq_len, values.shape[-1]), routing))

    def on_input(layer: int, name: str, module: object, args: tuple[torch.Tensor], kwargs: dict[str, Any]) -> None:
        emit(layer, name, args[0], kwargs.get("routing"))

    def on_output(layer: int, name: str, module: object, args: object, output: torch.Tensor) -> None:
        emit(layer, name, output)

    with ExitStack() as hooks:
        for block in blocks:
            for name in (each for each in observer.names if (each if each in SITES else "down") in block.sites):
                if name in SITES:
                    hook = partial(on_input, block.layer, name)
                    hooks.enter_context(block.readers(name)[0].register_forward_pre_hook(hook, with_kwargs=True))
                else:
                    module = block.get("activation" if name == GATE else "gate")
                    hooks.enter_context(module.register_forward_hook(partial(on_output, block.layer, name)))
        yield
