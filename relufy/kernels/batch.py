"""`Batch`: the tokens of one step through the model, from any number of sequences."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from relufy.models.families.family import ModelConfig

BLOCK_SIZE = 16  # The KV cache is handed out in blocks of this many tokens.
GPU_STEP_TOKENS = 512
GPU_SLAB = 1 << 25  # A GPU widens this many weights at a time for a large batch. A slab costs three launches.
READS_PER_EXPERT = 2


def fits_a_graph(config: ModelConfig, tokens: int) -> bool:
    """Return whether a GPU gives each of that many tokens' experts a GEMV, for which it need not wait for the host.

    That reads an expert once for each of its tokens. Where the reads would far outnumber the experts, it is better that
    the host sorts the tokens by expert. The limit has not been timed.
    """
    return not config.experts or tokens * config.experts_passed <= READS_PER_EXPERT * config.all_experts


@dataclass(frozen=True)
class Batch:
    """A row is a token. A sequence's rows are together and ascend, and those that are decoded precede any prompt's."""

    ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    sequences: torch.Tensor  # [tokens], the row of the block tables that each uses
    dense: torch.Tensor  # [tokens] in bool. No threshold applies to these: attention sinks, or a whole prompt.
    starts: list[int]  # Each sequence's first row, and then the number of rows.
    decoding: int  # How many of the rows are decoded.
    logit_rows: torch.Tensor  # The rows that want logits.
    state_indices: torch.Tensor  # [sequences], a number that each keeps for as long as it runs
    # By sliding window, where 0 is none: [sequences, blocks] in int32. Position p is in entry p // BLOCK_SIZE.
    block_tables: dict[int, torch.Tensor]
    attention_mask: torch.Tensor | None = None  # [positions] in bool. Only these may be attended to.
    long_rope: torch.Tensor | None = None  # [tokens] in bool, in a model with LongRoPE. These have its long table.
    screened: torch.Tensor | None = None  # [logit rows] in bool, if any of them may use the head's screen

    def to(self, device: torch.device) -> "Batch":
        moved: dict[str, Any] = {name: each.to(device) for name, each in vars(self).items() if torch.is_tensor(each)}
        return replace(self, **moved, block_tables={key: each.to(device) for key, each in self.block_tables.items()})


class LayerCache(NamedTuple):
    """One layer's blocks. Keys are stored by channel, so that a query's scores need no sum across a register."""

    keys: Any  # [KV heads, blocks, head size, BLOCK_SIZE]
    values: Any  # [KV heads, blocks, BLOCK_SIZE, head size]
    scales: Any = None  # An int8 cache has one for each key and each value: [KV heads, blocks, 2, BLOCK_SIZE] in fp32.


class Rotary(NamedTuple):
    """RoPE for a batch's positions. Each part is [tokens, rotated pairs]."""

    cos: Any
    sin: Any
