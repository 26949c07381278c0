"""Calibration text as batches of hidden states, with the other arguments that each block is called with."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from relufy.data.windows import batches
from relufy.hardware import Compute
from relufy.models.block import Block
from relufy.models.checkpoint.source import BlockSource
from relufy.models.families.family import Family
from relufy.models.spec import ModelConfig
from relufy.onednn import InLinears

BATCH_TOKENS = 1024


def carried_widths(config: ModelConfig) -> list[int]:
    """Return the widths of what passes from block to block: the residual stream, then any shared keys and values.

    As columns of the hidden states, those are cached, backpropagated and kept for teacher and student like the rest.
    """
    return [
        config.hidden_size,
        *(2 * each.kv_heads * each.head_size for each in map(config.for_layer, config.kv_sources)),
    ]


class _StopForward(Exception):
    """Ends a forward pass early."""


@dataclass(frozen=True)
class Batch:
    """Windows of equal length, as `rows` of the text's hidden states, with one block's positions and mask."""

    rows: slice
    shape: torch.Size  # [windows, tokens]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device: torch.device

    def forward(self, block: Block, hidden: torch.Tensor) -> torch.Tensor:
        """Run the block on this batch's rows. The input and the output are [tokens, `carried_widths`]."""
        hidden = hidden.to(self.device).unflatten(0, self.shape)
        if block.config.kv_sources:
            return self._forward_sharing_kv(block, hidden).flatten(0, 1)
        output = block.module(hidden, *self.args, **self.kwargs)
        return (output[0] if isinstance(output, tuple) else output).flatten(0, 1)

    def _forward_sharing_kv(self, block: Block, hidden: torch.Tensor) -> torch.Tensor:
        config, shared = block.config, {}
        x, *parts = hidden.split(carried_widths(config), 2)
        for source, part in zip(config.kv_sources, parts, strict=True):
            by_head = part.unflatten(2, (2, config.for_layer(source).kv_heads, -1)).permute(2, 0, 3, 1, 4)
            shared["sliding_attention" if config.window(source) else "full_attention"] = by_head.unbind()
        x = block.module(x, *self.args, **self.kwargs | {"shared_kv_states": shared})
        return torch.cat([x, *(each.transpose(1, 2).flatten(2) for pair in shared.values() for each in pair)], 2)

    def site_input(self, block: Block, site: str, hidden: torch.Tensor) -> torch.Tensor:
        """Run the block only as far as `site`, and return the activations there. `hidden` is the whole text's."""
        seen = []

        def stop(_: nn.Module, args: tuple[Any, ...]) -> None:
            seen.append(args[0].flatten(0, -2))
            raise _StopForward

        with block.readers(site)[0].register_forward_pre_hook(stop), suppress(_StopForward):
            self.forward(block, hidden[self.rows])
        return seen[0]


@torch.no_grad()
def capture_block_inputs(
    source: BlockSource, windows: Sequence[torch.Tensor], device: torch.device, hidden: torch.Tensor | None = None
) -> list[list[Batch]]:
    """Return each layer's batches, and fill `hidden` with the first block's inputs.

    The model runs with a recorder in the place of each block, so every layer gets the arguments that transformers
    would give it for that batch. Equal tensors, such as masks, are stored once.
    """
    model, calls = source.outer(), list[tuple[Any, ...]]()
    blocks, latest = source.family.block_modules(model), dict[tuple[int, torch.Size], tuple[torch.Tensor, Any]]()
    _compute_in_fp32(model, source.family)

    def record(*args: Any, **kwargs: Any) -> torch.Tensor:
        calls.append((args[0], args[1:], kwargs))
        if len(calls) == len(blocks):
            raise _StopForward
        return calls[0][0]

    def on_device(seen: dict[int, Any], value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(on_device(seen, each) for each in value)
        if isinstance(value, torch.Tensor) and id(value) not in seen:
            key = len(seen), value.shape
            if key not in latest or not latest[key][0].equal(value):
                latest[key] = value, value.to(device)
            seen[id(value)] = latest[key][1]
        return seen.get(id(value), value)

    for block in blocks:
        block.forward = record
    by_layer, start = [list[Batch]() for _ in blocks], 0
    for ids in batches(windows, BATCH_TOKENS):
        calls.clear()
        with suppress(_StopForward):
            model.base_model(input_ids=ids, use_cache=False)
        rows, shared = slice(start, start := start + ids.numel()), partial(on_device, {})
        if hidden is not None:
            hidden[rows] = functional.pad(calls[0][0].flatten(0, 1), (0, hidden.shape[1] - source.config.hidden_size))
        for found, (_, args, kwargs) in zip(by_layer, calls, strict=True):
            found.append(Batch(rows, ids.shape, shared(args), {key: shared(kwargs[key]) for key in kwargs}, device))
    return by_layer


def _compute_in_fp32(model: Any, family: Family) -> None:
    """Convert the outer weights to fp32. Of the large embedding tables, only the rows in use are converted."""
    embeddings = [model.get_input_embeddings()]
    embeddings += [model.base_model.get_submodule(family.per_layer.table)] if family.per_layer else []
    for module in model.base_model.modules():
        for parameter in module.parameters(recurse=False) if module not in embeddings else ():
            parameter.data = parameter.data.float()

    def look_up(table: torch.Tensor, module: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
        module.weight = nn.Parameter(table[args[0].flatten()].float())
        return torch.arange(args[0].numel()).view_as(args[0])

    for embedding in embeddings:
        embedding.padding_idx = None
        embedding.register_forward_pre_hook(partial(look_up, embedding.weight.data))


def first_tokens(batches: list[Batch]) -> torch.Tensor:
    """Return which of the text's tokens start a window. Those are attention sinks."""
    return torch.cat([torch.arange(batch.shape.numel()) % batch.shape[1] == 0 for batch in batches])


def sample_batches(batches: list[Batch], tokens: int) -> list[Batch]:
    """Return evenly spaced batches with at least `tokens` in all, if the text has that many."""
    return batches[:: max(1, batches[-1].rows.stop // tokens)]


def sample_windows(windows: Sequence[torch.Tensor], tokens: int) -> list[torch.Tensor]:
    """Return evenly spaced windows with about `tokens` in all."""
    count = max(1, tokens // len(windows[0]))
    return list(windows[:: max(1, len(windows) // count)][:count])


def matmul_dtype(compute: Compute) -> torch.dtype:
    """Return bf16 if it was asked for. fp16 would need loss scaling, so it gets fp32."""
    return torch.bfloat16 if compute.dtype == torch.bfloat16 else torch.float32


def fast_matmuls(compute: Compute) -> AbstractContextManager[Any]:
    """Return the context in which a sweep runs a block."""
    return InLinears() if matmul_dtype(compute) == torch.float32 and compute.device.type == "cpu" else autocast(compute)


def autocast(compute: Compute) -> torch.autocast:
    enabled = matmul_dtype(compute) == torch.bfloat16
    # Autocast's cache would go on serving weights that have since changed.
    return torch.autocast(compute.device.type, torch.bfloat16, enabled, cache_enabled=False)
