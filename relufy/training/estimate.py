"""The memory and disk that a fine-tuning run will need, from the config alone, and the micro-batch that fits."""

import copy
import math
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from relufy.hardware import Compute, free_memory
from relufy.models.block import Block
from relufy.models.cost import added_weights
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.structure import restructured_blocks
from relufy.training.head_loss import chunk_tokens
from relufy.training.settings import Settings
from relufy.training.student import always_frozen

CPU_MICRO_BATCH = 1024
# By this size the costs that a pass has once, such as casting the weights, are negligible.
MAX_GPU_MICRO_BATCH = 32_768
# Activations may take this share of the memory that the weights leave. The rest is for fragmentation, workspaces, and
# families that save more than the estimate, such as those with four norms in a block.
ACTIVATION_SHARE = 0.5


class Footprint:
    """Memory is per process, and excludes library overhead."""

    def __init__(
        self,
        config: Any,
        settings: Settings,
        seq_len: int,
        compute: Compute,
        processes: int = 1,
        fsdp: bool = False,
        clustered: bool = False,
    ) -> None:
        self.settings, self.seq_len, self.compute, self.processes = settings, seq_len, compute, processes
        self._shards, self._clustered = processes if fsdp else 1, clustered
        family, blank = family_of(config), copy.deepcopy(config)
        self.sizes, self._plan = family.config, history_of(config).plan
        self._stored_dtype = config.dtype or torch.float32
        self._frozen_size = self._stored_dtype.itemsize if self._stored_dtype == compute.dtype else 4
        family.set_activation(blank, "relu")
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(blank)
        blocks = restructured_blocks(model, self._plan)
        self.parameters: int = model.num_parameters()
        self._in_blocks = [_count_parameters(block.module) for block in blocks]
        self._trainable_in_blocks = [_count_trainable(block, settings) for block in blocks]
        self._outside = self.parameters - sum(self._in_blocks)  # The embeddings and the LM head.
        self._trains_outside = settings.train == "all" and not settings.lora
        self.trainable = sum(self._trainable_in_blocks) + self._outside * self._trains_outside
        self.batch_tokens = settings.step_tokens(seq_len)
        self.steps = math.ceil(settings.tokens / self.batch_tokens)

    def choose_micro_batch(self) -> int:
        """Return the tokens of a forward pass. Call this before the model is loaded.

        The choice changes a step's gradient only by rounding, so a run may resume with another one.
        """
        if self.settings.micro_batch_tokens:
            return self.settings.micro_batch_tokens
        if self.compute.device.type != "cuda":
            return CPU_MICRO_BATCH
        room = ACTIVATION_SHARE * (free_memory(self.compute.device) - self.memory_bytes(0))
        most = max(1, int(min(room / self.activation_bytes(), MAX_GPU_MICRO_BATCH) / self.seq_len))
        windows = math.ceil(self.batch_tokens / self.seq_len / self.processes)
        # Passes are of equal size, since a short last one would leave the GPU underused.
        return math.ceil(windows / math.ceil(windows / most)) * self.seq_len

    def memory_bytes(self, micro_batch_tokens: int) -> int:
        """A pass has at least one sequence."""
        tokens = min(self.batch_tokens, max(self.seq_len, micro_batch_tokens))
        logits = 3 * 4 * min(tokens, chunk_tokens(self.compute.device)) * self.sizes.vocab
        # A pass builds the head's gradient in a tensor of its own, before autograd adds it to the earlier passes'.
        head = 4 * self.sizes.vocab * self.sizes.hidden_size * self._trains_outside
        return self._weight_bytes() + self._cast_bytes() + tokens * self.activation_bytes() + logits + head

    def disk_bytes(self) -> int:
        # A file holds a bypass as neurons, each with a gate and a column of `down` too.
        checkpoint = (self.parameters + 2 * added_weights(self.sizes, ["bypass"])) * self._stored_dtype.itemsize
        # The oldest checkpoint is deleted only after the newest is written.
        kept = min((self.steps - 1) // self.settings.save_every, self.settings.keep + 1)
        return checkpoint + kept * (checkpoint + 12 * self.trainable)

    def activation_bytes(self) -> int:
        """Return the bytes that autograd keeps for one token."""
        stream = self.sizes.layers * self.sizes.hidden_size
        saved = self.saved_by_block()
        kept = max(saved) + 4 * stream if self.settings.gradient_checkpointing else sum(saved)
        return kept + (12 * stream if self.settings.match else 0)

    def saved_by_block(self) -> list[int]:
        """Return the bytes that each block saves for one token, without gradient checkpointing."""
        return list(map(self._saved_in_block, range(self.sizes.layers)))

    def _saved_in_block(self, layer: int) -> int:
        """The terms are those of a Llama block."""
        sizes, settings, mlp = self.sizes, self.settings, self.sizes.specs[layer].mlp
        attention = sum(sizes.mixer_widths(layer))  # Queries, keys, values and the output.
        # ReLU saves only its output, which the next operation saves anyway. The sparsity penalty saves one more tensor.
        neurons = (3 if mlp.gated else 1) + (not self._plan.stage or bool(settings.sparsity))
        # Each trained projection saves its own copy of a norm's output, made by autocast or by a threshold.
        copied = self.compute.dtype != torch.float32 or self._plan.has_thresholds
        inputs = (2 if settings.train == "mlp" else 5) if copied else (1 if settings.train == "mlp" else 2)
        # Both norms save their input in fp32, and the normalized input too if their gains are trained.
        norms = 2 * 4 * (1 if settings.lora or settings.train == "mlp" else 2)
        width = attention + neurons * mlp.intermediate_size + inputs * sizes.hidden_size
        return width * self.compute.dtype.itemsize + norms * sizes.hidden_size

    def _weight_bytes(self) -> int:
        settings, size = self.settings, self.compute.dtype.itemsize
        total = self._frozen_size * (self.parameters if settings.lora else self.parameters - self.trainable)
        total += 16 * self.trainable  # The weight, its gradient and Adam's two moments, all in fp32.
        total += self.parameters * size if settings.has_teacher else 0
        if self._shards == 1:
            return total + (4 * self.trainable if self.processes > 1 else 0)  # DDP's buckets copy the gradients.
        # FSDP gathers the current and next blocks and the parameters outside the blocks, with unsharded gradients.
        gathered = 2 * max(self._in_blocks) * size + max(self._trainable_in_blocks) * (4 + size)
        gathered += self._outside * (8 if self._trains_outside else self._frozen_size)
        gathered += self._outside * size if settings.has_teacher else 0
        return total // self._shards + gathered

    def _cast_bytes(self) -> int:
        """Autocast copies each fp32 weight of a matmul.

        It caches the copies of trainable weights, and autograd keeps the others' until their block's backward pass.
        FSDP gathers copies instead.
        """
        if self.compute.dtype == torch.float32:
            return 0
        frozen_in_fp32 = self._frozen_size == 4
        casts = self.sizes.vocab * self.sizes.hidden_size if self._trains_outside or frozen_in_fp32 else 0
        if self._shards == 1 or self._clustered:
            pairs = zip(self._in_blocks, self._trainable_in_blocks, strict=True)
            frozen = self._in_blocks if self.settings.lora else [total - trained for total, trained in pairs]
            held = max(frozen) if self.settings.gradient_checkpointing else sum(frozen)
            casts += sum(self._trainable_in_blocks) + (held if frozen_in_fp32 else 0)
        return casts * self.compute.dtype.itemsize


def _count_trainable(block: Block, settings: Settings) -> int:
    projections = [each for site in settings.sites for each in block.readers(site)]
    if settings.lora:
        return settings.lora_rank * sum(sum(block.weight(each).shape) for each in projections)
    if settings.train == "mlp":
        return sum(map(_count_parameters, projections))
    return _count_parameters(block.module) - sum(map(_count_parameters, always_frozen(block)))


def _count_parameters(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
