"""The domains that sampled text covers: English, chat, code and four groups of other languages.

Sparsity and quantization cost each domain a different KL, so a budget is held on each, and not on their mean.
"""

from collections.abc import Sequence
from itertools import chain, cycle
from typing import Any, NamedTuple

import torch

from relufy.data.openings import CALIBRATION_DOMAIN_ORDER, CALIBRATION_OPENINGS, CHAT, HELD_OUT_OPENINGS
from relufy.data.questions import Dialogue

ByDomain = dict[str, list[torch.Tensor]]  # Windows of token ids.
ONE_DOMAIN = "text"  # The user's --data, or what a model without a tokenizer writes.


class Prompt(NamedTuple):
    domain: str
    ids: list[int]


def calibration_prompts(tokenizer: Any, length: int) -> list[Prompt]:
    """Return prompts for windows of `length` ids. The domains take turns until every opening has been used."""
    prompts = {each: cycle(_encoded(tokenizer, each, texts, length)) for each, texts in CALIBRATION_OPENINGS.items()}
    return [next(prompts[domain]) for domain in CALIBRATION_DOMAIN_ORDER * max(map(len, CALIBRATION_OPENINGS.values()))]


def held_out_prompts(tokenizer: Any, length: int) -> list[Prompt]:
    """Return prompts that calibration never sees, from each domain in turn."""
    prompts = (_encoded(tokenizer, domain, texts, length) for domain, texts in HELD_OUT_OPENINGS.items())
    return list(chain.from_iterable(zip(*prompts, strict=True)))


def by_domain(prompts: Sequence[Prompt], windows: Sequence[torch.Tensor]) -> ByDomain:
    """Group the windows that were sampled from those prompts."""
    grouped = ByDomain()
    for prompt, window in zip(prompts, windows, strict=True):
        grouped.setdefault(prompt.domain, []).append(window)
    return grouped


def all_windows(text: ByDomain) -> list[torch.Tensor]:
    return list(chain.from_iterable(text.values()))


def _encoded(tokenizer: Any, domain: str, texts: list[str], length: int) -> list[Prompt]:
    if tokenizer is None:
        return [Prompt(ONE_DOMAIN, []) for _ in texts]
    if domain == CHAT:
        dialogue = Dialogue(tokenizer)
        return [Prompt(domain, _without_middle(dialogue.prompt([], text), length // 2)) for text in texts]
    # The model writes at least the end of each window, so that no two windows are the same.
    return [Prompt(domain, tokenizer.encode(text)[: length * 7 // 8]) for text in texts]


def _without_middle(ids: list[int], most: int) -> list[int]:
    """Some templates have a system prompt that would fill a window. The request and the reply's header must stay."""
    return ids if len(ids) <= most else ids[: most // 2] + ids[len(ids) - (most - most // 2) :]
