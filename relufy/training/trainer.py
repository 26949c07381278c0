"""One optimizer step, on accelerate, and the state that a resumed run needs."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from relufy import onednn
from relufy.calibration.relufication.penalty import Steering
from relufy.data.replies import is_target
from relufy.data.windows import batches
from relufy.errors import JobStopped
from relufy.evaluation.sparsity import ZeroCounter, mean_by_site
from relufy.models.block import blocks_of
from relufy.models.cost import Sparsity, blocks_skipped
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.training.centering import InputCentering
from relufy.training.flops import flops_per_token
from relufy.training.head_loss import Head
from relufy.training.held_out import HeldOut
from relufy.training.objective import MicroBatch, Objective, sparsity_floors
from relufy.training.processes import Processes
from relufy.training.settings import Settings
from relufy.training.sharding import reshard, shard, sliced_like, whole
from relufy.training.student import Student


class _Tally(NamedTuple):
    """One process's results, which are still on its device."""

    sums: torch.Tensor  # Its contributions to the loss and the KL.
    counter: ZeroCounter
    share: float  # Of the batch's tokens.
    scored: bool  # Whether the loss covers any token, in any process.


class Trainer:
    def __init__(
        self, student: Student, teacher: Any, settings: Settings, processes: Processes, micro_batch_tokens: int
    ) -> None:
        self.student, self._settings, self._processes = student, settings, processes
        self.micro_batch_tokens = micro_batch_tokens
        self._blocks, self._plan = blocks_of(student.model), history_of(student.model.config).plan
        self._config = family_of(student.model.config).config
        self._teacher_config = None if teacher is None else family_of(teacher.config).config
        self._steering = {site: Steering(floor) for site, floor in sparsity_floors(student.model, settings).items()}
        centers = settings.center_inputs and self._plan.stage == 2
        self._centering = InputCentering(self._blocks, processes) if centers else None
        self.default_rate = student.default_rate * (settings.centered_lr_scale if self._centering else 1)
        if self._plan.stage == 1 and history_of(student.model.config).bypass:
            self.default_rate *= settings.bypass_lr_scale
        self._accelerator = accelerator = processes.accelerator
        objective = Objective(student.model, teacher, settings, processes.device)
        if processes.device.type == "cpu" and processes.compute.dtype == torch.float32:
            onednn.use_in_linears(objective)
        if processes.sharded:
            models = [model for model in (student.model, teacher) if model is not None]
            shard(objective, (block.module for model in models for block in blocks_of(model)), processes.device)
            self._objective = objective
        else:
            self._objective = accelerator.prepare(objective.to(processes.device))
        weights = student.trainable().values()
        groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimizer = accelerator.prepare(torch.optim.AdamW(groups, betas=settings.betas, fused=True))

    def step(self, windows: Sequence[torch.Tensor], lr: float, share_done: float) -> dict[str, Any]:
        """Train on a batch, of which `windows` are this process's part.

        The whole step is queued on the device before any result is read. A step that raises has therefore updated the
        weights already, and they must not be saved.
        """
        accelerator, strengths = self._accelerator, {site: each.strength for site, each in self._steering.items()}
        self.student.begin_step(share_done)
        tally = self._passes(batches(windows, self.micro_batch_tokens), strengths)
        # A batch may hold nothing but prompts. Adam's momentum would still move the weights, so it makes no update.
        norm = self._update(lr) if tally.scored else 0.0
        self._optimizer.zero_grad()
        loss, kl, zeros = self._totals(tally)
        # In fp16, gradients that overflow are routine: the scaler skips the step.
        if not math.isfinite(loss + kl) or not (math.isfinite(norm) or accelerator.scaler):
            raise JobStopped(
                f"The loss or its gradient is not finite at learning rate {lr:.2g}. Lower --lr. Checkpoints are kept."
            )
        found = self._sparsity(zeros)
        for site, steering in self._steering.items():
            steering.observe(found["sparsity"][site], share_done)
        if self.student.thresholds and share_done < 1:  # The weights never train on a last update.
            self.student.thresholds.observe(zeros, share_done)
        return {
            "loss": loss if tally.scored else None,
            "kl": kl if tally.scored and self._settings.has_teacher else None,
            "lr": lr,
            "grad_norm": norm if math.isfinite(norm) else None,
            **found,
            "penalty": strengths.get("down", 0.0),
        }

    @torch.no_grad()
    def measure(self, held_out: HeldOut, starting: bool = False) -> dict[str, Any]:
        """Every process must call this. If `starting`, the sparsity found is what thresholds will hold."""
        loss, kl, zeros = self._totals(self._passes(held_out.ids, {}, held_out.heads))
        reshard(self._objective)
        if starting and self.student.thresholds:
            self.student.thresholds.observe(zeros, 0.0)
        return {"loss": loss, "kl": None if held_out.heads is None else kl, **self._sparsity(zeros)}

    def flops_per_token(self, seq_len: int) -> int:
        return sum(flops_per_token(self._config, self._teacher_config, self._settings, seq_len))

    def _update(self, lr: float) -> float:
        """Return the gradient's norm before clipping."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        with self._centering.updating() if self._centering else nullcontext():
            norm = self._accelerator.clip_grad_norm_(self.student.trainable().values(), self._settings.clip_norm)
            self._optimizer.step()
        return whole(norm).item()

    def _sparsity(self, zeros: Sparsity) -> dict[str, Any]:
        return {"sparsity": mean_by_site(zeros), "blocks_skipped": blocks_skipped(self._config, self._plan, zeros)}

    def _passes(
        self, own: list[torch.Tensor], strengths: dict[str, float], originals: list[Head] | None = None
    ) -> _Tally:
        """Run this process's micro-batches, accumulating any gradients."""
        accelerator, processes, counter = self._accelerator, self._processes, ZeroCounter(self._plan)
        own_tokens, learning = sum(ids.numel() for ids in own), torch.is_grad_enabled()
        counts = [own_tokens, sum(map(len, own)), sum(int(is_target(ids).sum()) for ids in own)]
        tokens, sequences, targets, *passes = processes.total([*counts, *processes.placed(len(own))])
        # The loss is a mean over the whole batch's targets, and the penalty in it a mean over all predictions.
        strengths = {site: each * (targets / (tokens - sequences)) for site, each in strengths.items()}
        divisor = max(1, targets)
        # Every process must join the gradient all-reduce, and under FSDP every pass. An idle one runs a dummy batch.
        last = int(max(passes) if processes.sharded else max(1, len(own))) - 1
        # DDP's wrapper broadcasts buffers in a forward pass, so evaluation bypasses it.
        objective = self._objective if learning else accelerator.unwrap_model(self._objective)
        sums = torch.zeros(2, device=processes.device)
        dummies = [torch.zeros(1, 2, dtype=torch.int64)] * (last + 1 - len(own))
        # All are uploaded first, since a copy between two passes would wait for the earlier one.
        for index, batch in enumerate([MicroBatch.of(ids, processes.device) for ids in (*own, *dummies)]):
            real = index < len(own)
            original = originals[index].to(processes.device) if originals and real else None
            with nullcontext() if index == last or processes.sharded else accelerator.no_sync(self._objective):
                with ExitStack() as observers, accelerator.autocast():
                    if real:
                        observers.enter_context(counter.watching(self._blocks, batch.ids.shape[1]))
                    if real and learning and targets and self._centering:
                        observers.enter_context(self._centering.watching(batch.ids.numel() / tokens))
                    loss, *parts = objective(batch, strengths, original)
                if learning:
                    accelerator.backward(loss * real * processes.count / divisor)
            sums += torch.stack(parts) * real / divisor
        return _Tally(sums, counter, own_tokens / tokens, targets > 0)

    def _totals(self, tally: _Tally) -> tuple[float, float, Sparsity]:
        """Wait for the device, and return the loss, KL and sparsity over all processes."""
        layers = tally.counter.layers() or [dict.fromkeys(tally.counter.names, 0.0)] * self._config.layers
        shares = (share * tally.share for layer in layers for share in layer.values())
        totals = iter(self._processes.total([*tally.sums.tolist(), *shares]))
        return next(totals), next(totals), [{name: next(totals) for name in layer} for layer in layers]

    def state(self) -> dict[str, Any]:
        """Return unsharded state, so that any number of processes can resume. Every process must call this."""
        scaler, optimizer, keep = self._accelerator.scaler, self._optimizer.state_dict(), self._processes.keep
        moments = {
            index: {name: keep(whole(tensor)) for name, tensor in tensors.items()}
            for index, tensors in optimizer["state"].items()
        }
        return {
            "weights": {name: keep(whole(weight)) for name, weight in self.student.trainable().items()},
            "optimizer": optimizer | {"state": moments},
            "scaler": scaler.state_dict() if scaler else None,
            "thresholds": self.student.thresholds and self.student.thresholds.state(),
            "penalties": {site: asdict(each) for site, each in self._steering.items()},
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for name, weight in self.student.trainable().items():
            weight.copy_(sliced_like(weight, state["weights"][name]))
        weights = [weight for group in self._optimizer.param_groups for weight in group["params"]]
        moments = {  # These are copies, since the state is memory-mapped and its file will be deleted later.
            index: {name: sliced_like(weights[index], tensor).clone() for name, tensor in tensors.items()}
            for index, tensors in state["optimizer"]["state"].items()
        }
        self._optimizer.load_state_dict(state["optimizer"] | {"state": moments})
        if self._accelerator.scaler and state["scaler"]:
            self._accelerator.scaler.load_state_dict(state["scaler"])
        if self.student.thresholds:
            self.student.thresholds.restore(state["thresholds"])
        # Version 1 had no penalty, and versions 2 to 5 had only that of `down`.
        stored = state.get("penalties") or ({"down": state["steering"]} if "steering" in state else {})
        self._steering |= {site: Steering(**stored[site]) for site in self._steering.keys() & stored.keys()}
