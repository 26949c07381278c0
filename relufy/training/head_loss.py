"""Chunked cross-entropy and distillation loss at the LM head, without materializing a whole batch's logits."""

from typing import Any, NamedTuple

import torch

from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.models.spec import soft_cap
from relufy.onednn import matmul

GPU_CHUNK_TOKENS = 1024  # Each chunk reads the head and updates its gradient, which on a GPU outweighs a short matmul.


class Head(NamedTuple):
    states: torch.Tensor  # [tokens, width]
    weight: torch.Tensor  # [vocab, width]
    cap: float = 0.0

    def to(self, device: torch.device) -> "Head":
        return Head(self.states.to(device), self.weight.to(device, self.states.dtype), self.cap)

    def rows(self, rows: slice) -> "Head":
        return self._replace(states=self.states[rows])

    def cast(self) -> "Head":
        """Apply autocast's casts once. It does not cache them for these operands, so each chunk would repeat them."""
        device = self.states.device.type
        if not torch.is_autocast_enabled(device):
            return self
        dtype = torch.get_autocast_dtype(device)
        return Head(self.states.to(dtype), self.weight.to(dtype), self.cap)

    def logits(self) -> torch.Tensor:
        return soft_cap(matmul(self.states, self.weight).float(), self.cap)


def chunk_tokens(device: torch.device) -> int:
    return GPU_CHUNK_TOKENS if device.type == "cuda" else CHUNK_TOKENS


def head_loss(student: Head, teacher: Head | None, targets: torch.Tensor, distill: float) -> tuple[torch.Tensor, ...]:
    """Return the weighted loss, the cross-entropy and the KL, summed over tokens. Only the first has a gradient."""
    return _HeadLoss.apply(*student, teacher, targets, distill)


class _HeadLoss(torch.autograd.Function):
    """Computes each chunk's gradient while its logits exist. Recomputing them would double the head's cost."""

    @staticmethod
    def forward(
        context: Any,
        states: torch.Tensor,
        weight: torch.Tensor,
        cap: float,
        teacher: Head | None,
        targets: torch.Tensor,
        distill: float,
    ) -> tuple[torch.Tensor, ...]:
        grad_states = torch.empty_like(states) if context.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        entropy, kl = (states.new_zeros((), dtype=torch.float32) for _ in range(2))
        student, teacher = Head(states, weight, cap).cast(), teacher and teacher.cast()
        chunk = chunk_tokens(states.device)
        for start in range(0, len(states), chunk):
            rows = slice(start, start + chunk)
            chunk_entropy, chunk_kl, grad_logits = _chunk_loss(
                student.rows(rows), teacher and teacher.rows(rows), targets[rows], distill
            )
            entropy += chunk_entropy
            kl += chunk_kl
            if grad_states is not None:
                grad_states[rows] = matmul(grad_logits, student.weight.T)
            if grad_weight is not None:
                grad_weight += matmul(grad_logits.T, student.states[rows].T)
            del grad_logits
        context.save_for_backward(grad_states, grad_weight)
        context.mark_non_differentiable(entropy, kl)
        return (1 - distill) * entropy + distill * kl, entropy, kl

    @staticmethod
    def backward(context: Any, scale: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if gradient is None else gradient.mul_(scale) for gradient in context.saved_tensors), *[None] * 4


def _chunk_loss(
    student: Head, teacher: Head | None, targets: torch.Tensor, distill: float
) -> tuple[torch.Tensor, torch.Tensor | float, torch.Tensor]:
    """Return the summed cross-entropy and KL, and the gradient of their mix with respect to the uncapped logits."""
    logits = student.logits()
    log_probs, slopes = logits.log_softmax(-1), 1 - (logits / student.cap).square_() if student.cap else None
    del logits
    next_tokens = torch.arange(len(targets), device=targets.device), targets
    entropy = -log_probs[next_tokens].sum()
    kl: torch.Tensor | float = 0.0
    if teacher:
        teacher_log_probs = teacher.logits().log_softmax(-1)
        teacher_probs = teacher_log_probs.exp()
        kl = teacher_log_probs.sub_(log_probs).mul_(teacher_probs).sum()
        del teacher_log_probs
    grad_logits = log_probs.exp_()
    grad_logits[next_tokens] -= 1 - distill
    if teacher:
        grad_logits.sub_(teacher_probs, alpha=distill)
    if slopes is not None:
        grad_logits *= slopes
    return entropy, kl, grad_logits.to(student.weight.dtype)
