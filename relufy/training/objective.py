"""The fine-tuning loss: cross-entropy, distillation from a teacher, and the sparsity penalty."""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from relufy.calibration.relufication.penalty import density, norm_density
from relufy.data.replies import is_target, token_ids
from relufy.models.block import blocks_of
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.rotation import output_bases
from relufy.models.spec import NORMED_SITES
from relufy.training.head_loss import Head, head_loss
from relufy.training.settings import Settings


class MicroBatch(NamedTuple):
    ids: torch.Tensor  # [sequences, tokens]
    scored: torch.Tensor | None = None  # The predictions that the loss covers, as flat indices, unless it covers all.

    @staticmethod
    def of(marked: torch.Tensor, device: torch.device) -> "MicroBatch":
        """The indices are found on the host, since on a GPU their number would have to be waited for."""
        mask = is_target(marked).flatten()
        scored = None if mask.all() else mask.nonzero()[:, 0].to(device, non_blocking=True)
        return MicroBatch(token_ids(marked).to(device, non_blocking=True), scored)

    def select(self, values: torch.Tensor) -> torch.Tensor:
        """Return the scored rows of `values`, which has one for each prediction."""
        return values if self.scored is None else values.index_select(0, self.scored)


def head_of(model: Any, ids: torch.Tensor) -> Head:
    """Return the model's LM head and its inputs at every position but the last."""
    family = family_of(model.config)
    states = family.head_inputs(model, ids)[:, :-1].flatten(0, 1)
    return Head(states, model.get_output_embeddings().weight, family.config.logit_cap)


def _scored_loss(batch: MicroBatch, student: Head, teacher: Head | None, distill: float) -> tuple[torch.Tensor, ...]:
    """No logits are computed for the other predictions."""
    student = student._replace(states=batch.select(student.states))
    teacher = teacher and teacher._replace(states=batch.select(teacher.states))
    return head_loss(student, teacher, batch.select(batch.ids[:, 1:].flatten()), distill)


def sparsity_floors(model: Any, settings: Settings) -> dict[str, float]:
    """Return the minimum sparsity of each site that has a penalty."""
    after_norms = history_of(model.config).norm_sparsity if settings.hold_norm_sparsity else None
    floors = {"down": settings.sparsity} | dict.fromkeys(NORMED_SITES, after_norms)
    return {site: floor for site, floor in floors.items() if floor}


class Objective(nn.Module):
    def __init__(self, student: Any, teacher: Any, settings: Settings, device: torch.device) -> None:
        super().__init__()
        self.student, self.teacher, self._settings = student, teacher, settings
        self._densities: list[tuple[str, torch.Tensor]] | None = None
        self._strengths = dict[str, float]()
        models = (student, teacher) if settings.match else ()
        self._bases = {model: output_bases(blocks_of(model), device) for model in models}
        self._family = family_of(student.config)
        for site, block in product(sparsity_floors(student, settings), blocks_of(student)):
            module = block.get("activation") if site == "down" else block.norm(site)
            module.register_forward_hook(partial(self._record_density, site))

    def forward(
        self, batch: MicroBatch, strengths: dict[str, float], original: Head | None = None
    ) -> tuple[torch.Tensor, ...]:
        """Return the total loss, the cross-entropy and the KL, each summed over the scored predictions.

        The sparsity penalty is summed over all predictions, since sparsity is measured on all tokens.
        Without gradients this only evaluates, and the KL is then from `original`.
        """
        ids, self._strengths = batch.ids, strengths
        if not torch.is_grad_enabled():
            head = head_of(self.student, ids)
            return _scored_loss(batch, head._replace(weight=head.weight.detach()), original, 0.0)
        settings, teacher_head, wanted = self._settings, None, list[torch.Tensor]()
        if self.teacher is not None:
            with torch.no_grad():
                teacher_head, wanted = self._run(self.teacher, ids)
        self._densities = densities = list[tuple[str, torch.Tensor]]()
        head, found = self._run(self.student, ids)
        self._densities = None
        loss, entropy, kl = _scored_loss(batch, head, teacher_head, settings.distill)
        for ours, theirs in zip(found, wanted, strict=True):
            errors = (ours.float() - theirs).square().sum(-1) / theirs.float().square().sum(-1).clamp(min=1e-12)
            loss = loss + settings.match / len(found) * batch.select(errors[:, :-1].flatten()).sum()
        for site, each in densities:
            loss = loss + strengths[site] / self._family.config.layers * each.view_as(ids)[:, :-1].sum()
        return loss, entropy, kl

    def _run(self, model: Any, ids: torch.Tensor) -> tuple[Head, list[torch.Tensor]]:
        """Return the LM head with its inputs, and to match hidden states, each block's output in the original basis."""
        family, outputs = family_of(model.config), list[torch.Tensor]()
        hooks = [
            block.register_forward_hook(lambda _, __, out: outputs.append(out[0] if isinstance(out, tuple) else out))
            for block in (family.block_modules(model) if self._settings.match else ())
        ]
        head = head_of(model, ids)
        for hook in hooks:
            hook.remove()
        pairs = zip(outputs, self._bases.get(model, ()), strict=True)
        return head, [output if basis is None else output @ basis.T.to(output.dtype) for output, basis in pairs]

    def _record_density(self, site: str, module: Any, inputs: object, output: torch.Tensor) -> None:
        if not self._strengths.get(site):
            return
        # Gradient checkpointing must replay the same operations, even if they go unused.
        found = density(output) if site == "down" else norm_density(output, module.weight + self._family.norm_offset)
        if self._densities is not None:
            self._densities.append((site, found))
