"""`Head`: from the last block's outputs to logits, without an fp32 copy of the LM head."""

from collections.abc import Callable, Sequence
from copy import copy

import torch
from torch import nn
from torch.nn import functional

from relufy import onednn
from relufy.calibration.pipeline.batches import matmul_dtype
from relufy.calibration.pipeline.step_cache import StepCache
from relufy.errors import finite
from relufy.evaluation.loss import CHUNK_TOKENS, logits_bytes
from relufy.evaluation.scorers import Scorer
from relufy.hardware import Compute
from relufy.models.checkpoint.fingerprint import digest
from relufy.models.checkpoint.source import BlockSource
from relufy.models.offload import fits_on_gpu
from relufy.models.spec import soft_cap

SLAB_ROWS = 2048  # Rows of the LM head that are converted at a time, and uploaded if it does not fit on the GPU.


class Head:
    def __init__(self, source: BlockSource, compute: Compute, cache: StepCache) -> None:
        model, self._family = source.outer(), source.family
        self._device, self._dtype = compute.device, matmul_dtype(compute)
        paths = filter(None, (self._family.final_norm, self._family.project_out))
        self._norm = nn.Sequential(*map(model.base_model.get_submodule, paths)).to(self._device, torch.float32)
        # The cache's copy is memory-mapped, which the checkpoint's file may be too large for.
        mapped = cache.get(f"head-{digest(source.name)}", lambda: {"weight": model.get_output_embeddings().weight.data})
        weight = mapped["weight"]
        if fits_on_gpu(self._device, weight.nbytes + logits_bytes(self._family.config)):
            weight = weight.to(self._device)
        self._slabs = weight.split(SLAB_ROWS)

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Head":
        """Return a copy whose rows have gone through `change`."""
        other = copy(self)
        other._slabs = tuple(map(change, self._slabs))
        return other

    def scorer(self, windows: Sequence[torch.Tensor], states: torch.Tensor) -> Scorer:
        """Return a scorer of those windows, given the last block's outputs for them."""
        parts = states.split([len(each) for each in windows])
        by_ids = {tuple(ids.tolist()): part for ids, part in zip(windows, parts, strict=True)}

        @torch.no_grad()
        def log_probs(hidden: torch.Tensor) -> torch.Tensor:
            logits = self._logits(self._inputs(hidden))
            return finite(soft_cap(logits, self._family.config.logit_cap)).log_softmax(-1).cpu()

        return lambda ids, first: map(log_probs, by_ids[tuple(ids.tolist())][first - 1 : -1].split(CHUNK_TOKENS))

    @torch.enable_grad()
    def fisher_gradient(self, states: torch.Tensor) -> torch.Tensor:
        """Return the gradient at the last block's outputs, of the loss on labels sampled from the model itself."""
        generator, gradients = torch.Generator().manual_seed(0), []
        for chunk in states.split(CHUNK_TOKENS):
            inputs = self._inputs(hidden := chunk.clone().requires_grad_())
            raw = self._logits(inputs.detach()).requires_grad_()
            logits = soft_cap(raw, self._family.config.logit_cap)
            labels = torch.multinomial(finite(logits.detach()).softmax(-1).cpu(), 1, generator=generator)[:, 0]
            loss = functional.cross_entropy(logits, labels.to(self._device), reduction="sum")
            # Autograd would keep every converted slab, so this matmul is differentiated by hand.
            parts = torch.autograd.grad(loss, raw)[0].to(self._dtype).split(SLAB_ROWS, 1)
            at_inputs = torch.zeros_like(inputs)
            for part, slab in zip(parts, self._slabs, strict=True):
                at_inputs += part @ slab.to(self._device, self._dtype)
            gradients.append(torch.autograd.grad(inputs, hidden, at_inputs)[0])
        return torch.cat(gradients)

    def _inputs(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._norm(hidden.to(self._device)) * self._family.logit_scale

    def _logits(self, inputs: torch.Tensor) -> torch.Tensor:
        logits = inputs.new_empty(len(inputs), sum(map(len, self._slabs)))
        for part, slab in zip(logits.split(SLAB_ROWS, 1), self._slabs, strict=True):
            part.copy_(onednn.matmul(inputs.to(self._dtype), slab.to(self._device, self._dtype)))
        return logits
