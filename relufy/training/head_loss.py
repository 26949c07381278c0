"""Chunked cross-entropy and distillation loss at the LM head, without materializing a whole batch's logits."""

from typing import Any, NamedTuple

import torch

from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.models.spec import soft_cap


class Head(NamedTuple):
    states: torch.Tensor  # [tokens, width]
    weight: torch.Tensor  # [vocab, width]
    cap: float = 0.0

    def to(self, device: torch.device) -> "Head":
        return Head(self.states.to(device), self.weight.to(device, self.states.dtype), self.cap)

    def logits(self, rows: slice) -> torch.Tensor:
        return soft_cap((self.states[rows] @ self.weight.T).float(), self.cap)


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
        for start in range(0, len(states), CHUNK_TOKENS):
            rows = slice(start, start + CHUNK_TOKENS)
            logits = Head(states, weight, cap).logits(rows)
            log_probs, slopes = logits.log_softmax(-1), 1 - (logits / cap).square_() if cap else None
            del logits
            next_tokens = torch.arange(len(log_probs), device=states.device), targets[rows]
            entropy -= log_probs[next_tokens].sum()
            grad_logits = log_probs.exp()
            grad_logits[next_tokens] -= 1 - distill
            if teacher:
                teacher_log_probs = teacher.logits(rows).log_softmax(-1)
                log_ratio = log_probs.sub_(teacher_log_probs)
                grad_logits.sub_(teacher_probs := teacher_log_probs.exp_(), alpha=distill)
                kl -= log_ratio.mul_(teacher_probs).sum()
            if slopes is not None:
                grad_logits *= slopes
            if grad_states is not None:
                grad_states[rows] = grad_logits @ weight
            if grad_weight is not None:
                grad_weight += grad_logits.T @ states[rows]
        context.save_for_backward(grad_states, grad_weight)
        context.mark_non_differentiable(entropy, kl)
        return (1 - distill) * entropy + distill * kl, entropy, kl

    @staticmethod
    def backward(context: Any, scale: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in context.saved_tensors), *[None] * 4
