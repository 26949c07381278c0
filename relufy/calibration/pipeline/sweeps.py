"""Sequential calibration: text goes through one block at a time, so that only one is on the device, in fp32."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from relufy.data.windows import batches, count_tokens
from relufy.hardware import Compute
from relufy.models.families.table import family_of
from relufy.models.offload import computing_on

BATCH_TOKENS = 1024


class _Reached(Exception):
    """Ends a forward pass at the module of interest."""


@dataclass(frozen=True)
class Batch:
    """Some windows, as `rows` of the text's hidden states, with the rest of a block's arguments (positions, mask)."""

    rows: slice
    ids: torch.Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device

    def through(self, block: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        """From and to [tokens, width]."""
        output = block(hidden.to(self.device).unflatten(0, self.ids.shape), *self.args, **self.kwargs)
        return (output[0] if isinstance(output, tuple) else output).flatten(0, 1)

    def input_of(self, module: nn.Module, block: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        with _stopping_at(module) as call:
            self.through(block, hidden)
        return call["args"][0].flatten(0, -2)


def enter(model: Any, windows: Sequence[torch.Tensor], device: torch.device) -> tuple[torch.Tensor, list[list[Batch]]]:
    """The first block's input for every token, on the CPU, and for each layer the batches that it divides into."""
    family = family_of(model.config)
    hidden, start = torch.empty(count_tokens(windows), family.config.hidden_size), 0
    # Layers with the same sliding window get the same mask and rotary table.
    kinds = [family.config.window(layer) for layer in range(family.config.layers)]
    found, arguments = {kind: list[Batch]() for kind in kinds}, dict[tuple[int, torch.Size], Any]()

    def call_of(layer: int, ids: torch.Tensor) -> dict[str, Any]:
        with _stopping_at(family.blocks_of(model)[layer]) as call:
            model.base_model(input_ids=ids.to(device), use_cache=False)
        return call

    with computing_on(model, Compute(device, torch.float32)):
        for ids in batches(windows, BATCH_TOKENS):
            rows = slice(start, start := start + ids.numel())
            hidden[rows] = call_of(0, ids)["args"][0].flatten(0, 1)
            for kind in found:
                if (kind, ids.shape) not in arguments:
                    call = call_of(kinds.index(kind), ids)
                    arguments[kind, ids.shape] = call["args"][1:], call["kwargs"]
                args, kwargs = arguments[kind, ids.shape]
                found[kind].append(Batch(rows, ids, args, kwargs, device))
    return hidden, [found[kind] for kind in kinds]


def first_tokens(batches: list[Batch]) -> torch.Tensor:
    """Return which of the text's tokens open a window. Those are attention sinks."""
    return torch.cat([torch.arange(batch.ids.numel()) % batch.ids.shape[1] == 0 for batch in batches])


def spread(batches: list[Batch], tokens: int) -> list[Batch]:
    """Batches from all over the text, with at least `tokens` in all if it has as many."""
    return batches[:: max(1, batches[-1].rows.stop // tokens)]


def product_dtype(compute: Compute) -> torch.dtype:
    """bf16, if that is asked for. fp16 would need its gradients scaled, so it gets fp32."""
    return torch.bfloat16 if compute.dtype == torch.bfloat16 else torch.float32


def multiplying_in(compute: Compute) -> torch.autocast:
    narrow = product_dtype(compute) == torch.bfloat16
    # A cache would go on serving weights that have since changed.
    return torch.autocast(compute.device.type, torch.bfloat16, narrow, cache_enabled=False)


def copy_of(block: nn.Module, device: torch.device) -> nn.Module:
    """Return a copy in fp32, which may be changed. The model's own weights stay mapped, and so take no memory."""
    return deepcopy(block).to(device, torch.float32)


@torch.no_grad()
def through_block(block: nn.Module, batches: list[Batch], hidden: torch.Tensor, compute: Compute) -> torch.Tensor:
    """Return the block's outputs for the whole text, on the CPU."""
    with multiplying_in(compute):
        return torch.cat([batch.through(block, hidden[batch.rows]).float().cpu() for batch in batches])


@contextmanager
def visiting(block: nn.Module, device: torch.device) -> Iterator[None]:
    """Inside, the block itself is on the device in fp32. What is done to its weights lasts."""
    stored = next(block.parameters()).dtype
    block.to(device, torch.float32)
    yield
    block.to("cpu", stored)


@contextmanager
def _stopping_at(module: nn.Module) -> Iterator[dict[str, Any]]:
    """Abandon the forward pass inside as it calls `module`, and keep the arguments of that call."""
    call: dict[str, Any] = {}

    def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call.update(args=args, kwargs=kwargs)
        raise _Reached

    with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        yield call
