"""A test for repetition loops in greedy generation, which KL on a fixed text does not show."""

from collections.abc import Sequence

import torch

from relufy.evaluation.answers import Generate

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 24, 32, 96
MAX_PERIOD, LOOP_TOKENS = 16, 48  # A loop has at least three turns.


def ends_in_loop(ids: Sequence[int]) -> bool:
    tail = ids[-LOOP_TOKENS:]
    return len(tail) == LOOP_TOKENS and any(tail[period:] == tail[:-period] for period in range(1, MAX_PERIOD + 1))


def loops(generate: Generate, windows: Sequence[torch.Tensor]) -> list[bool]:
    """Continue evenly spaced passages of the windows, and return whether each continuation ends in a loop."""
    passages = [
        each.tolist() for window in windows for each in window.split(PROMPT_TOKENS) if len(each) == PROMPT_TOKENS
    ]
    prompts = passages[:: max(1, len(passages) // PROMPTS)][:PROMPTS]
    return list(map(ends_in_loop, generate(prompts, [NEW_TOKENS] * len(prompts))))
