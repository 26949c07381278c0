"""The loss at the head, against the next token and a teacher's odds, without ever holding a whole batch's logits."""

from typing import Any, NamedTuple

import torch

from relufy.evaluation.loss import CHUNK_TOKENS
from relufy.models.families.family import capped


class Head(NamedTuple):
    states: torch.Tensor  # [tokens, width]
    weight: torch.Tensor  # [vocab, width]
    cap: float = 0.0

    def to(self, device: torch.device) -> "Head":
        return Head(self.states.to(device), self.weight.to(device, self.states.dtype), self.cap)

    def logits(self, rows: slice) -> torch.Tensor:
        return capped((self.states[rows] @ self.weight.T).float(), self.cap)


def head_loss(student: Head, teacher: Head | None, targets: torch.Tensor, distill: float) -> tuple[torch.Tensor, ...]:
    """Summed over the tokens: the mix of the other two, which alone has a gradient; cross-entropy; KL."""
    return _HeadLoss.apply(*student, teacher, targets, distill)


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradient while its logits exist. Recomputing them would double the head's cost."""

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
        to_states = torch.empty_like(states) if context.needs_input_grad[0] else None
        to_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        entropy, kl = (states.new_zeros((), dtype=torch.float32) for _ in range(2))
        for start in range(0, len(states), CHUNK_TOKENS):
            rows = slice(start, start + CHUNK_TOKENS)
            logits = Head(states, weight, cap).logits(rows)
            log_odds, slopes = logits.log_softmax(-1), 1 - (logits / cap).square_() if cap else None
            del logits
            next_tokens = torch.arange(len(log_odds), device=states.device), targets[rows]
            entropy -= log_odds[next_tokens].sum()
            to_logits = log_odds.exp()
            to_logits[next_tokens] -= 1 - distill
            if teacher:
                taught = teacher.logits(rows).log_softmax(-1)
                log_ratio = log_odds.sub_(taught)
                to_logits.sub_(taught.exp_(), alpha=distill)
                kl -= log_ratio.mul_(taught).sum()
            if slopes is not None:
                to_logits *= slopes
            if to_states is not None:
                to_states[rows] = to_logits @ weight
            if to_weight is not None:
                to_weight += to_logits.T @ states[rows]
        context.save_for_backward(to_states, to_weight)
        context.mark_non_differentiable(entropy, kl)
        return (1 - distill) * entropy + distill * kl, entropy, kl

    @staticmethod
    def backward(context: Any, scale: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(None if gradient is None else gradient * scale for gradient in context.saved_tensors), *[None] * 4
