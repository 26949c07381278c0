"""`Batch`: the tokens of one forward pass, from any number of sequences."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from relufy.models.spec import MlpSpec

BLOCK_SIZE = 16  # The KV cache is allocated in blocks of this many tokens.
GPU_STEP_TOKENS = 2048  # Each step of a prefill dequantizes every weight and launches every kernel from Python.
MAX_LOGIT_ROWS = 512  # A step that scores a text is shorter, because logits are the largest activations.
GPU_SLAB = 1 << 25  # For a large batch, a GPU dequantizes this many weights at a time. Each slab costs three launches.
READS_PER_EXPERT = 2
# The columns of `Batch.state_table`: the slot of the sequence's recurrent state, the slot that gets a copy of it after
# this token, the number of the sequence's rows if this is the first, and this row, or the one that padding repeats.
SLOT, SNAPSHOT, LENGTH, ROW = range(STATE_COLUMNS := 4)
NO_SNAPSHOT = -1


def fits_cuda_graph(mlp: MlpSpec, tokens: int) -> bool:
    """Return whether a GPU runs a GEMV for each token and active expert, which needs no synchronization with the host.

    That reads an expert once for each of its tokens. If the reads would far outnumber the experts, it is better for the
    host to group the tokens by expert. The limit has not been timed.
    """
    return not mlp.experts or tokens * mlp.experts_per_token <= READS_PER_EXPERT * mlp.all_experts


@dataclass(frozen=True)
class Batch:
    """Each row is a token. A sequence's rows are contiguous and in order, and decode rows precede prefill rows."""

    ids: torch.Tensor  # [tokens]
    positions: torch.Tensor  # [tokens]
    sequences: torch.Tensor  # [tokens], each token's row in the block tables.
    dense: torch.Tensor  # [tokens] in bool. Thresholds skip these tokens: attention sinks, or a dense prefill.
    dense_from: int  # All rows from this one on are dense. That stays true of any rows that are selected in order.
    starts: list[int]  # Each sequence's first row, and then the number of rows.
    decoding: int  # The number of decode rows.
    logit_rows: torch.Tensor  # The rows whose logits are requested.
    state_indices: torch.Tensor  # [sequences], a slot that each sequence keeps while it runs.
    # By sliding window, with 0 for full attention: [sequences, blocks] in int32. Position p is in entry p //
    # BLOCK_SIZE.
    block_tables: dict[int, torch.Tensor]
    attention_mask: torch.Tensor | None = None  # [positions] in bool. Only these may be attended to.
    long_rope: torch.Tensor | None = None  # [tokens] in bool, with LongRoPE. These tokens use the long table.
    use_approximate_head: torch.Tensor | None = None  # [logit rows] in bool, or None if no row uses it.
    state_table: torch.Tensor | None = None  # [tokens, STATE_COLUMNS] in int32, in a model with recurrent layers.

    def to(self, device: torch.device) -> "Batch":
        moved: dict[str, Any] = {name: each.to(device) for name, each in vars(self).items() if torch.is_tensor(each)}
        return replace(self, **moved, block_tables={key: each.to(device) for key, each in self.block_tables.items()})


class LayerCache(NamedTuple):
    """One layer's KV cache. Keys are stored channel-major, so that attention scores need no horizontal sum."""

    keys: Any  # [KV heads, blocks, head size, BLOCK_SIZE]
    values: Any  # [KV heads, blocks, BLOCK_SIZE, head size]
    scales: Any = None  # For an int8 cache, a scale for each key and value: [KV heads, blocks, 2, BLOCK_SIZE] in fp32.


MixerCache = LayerCache | torch.Tensor  # A recurrent layer has its states, [slots, state size] in fp32.


class Rotary(NamedTuple):
    """RoPE for a batch's positions. Each part is [tokens, rotated pairs]."""

    cos: Any
    sin: Any
