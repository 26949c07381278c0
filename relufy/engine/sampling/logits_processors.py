"""Applies a model's generation config to its logits, using the logits processors of transformers."""

import logging
from collections.abc import Callable, Collection
from typing import Any

import torch

from relufy.errors import UserError, first_line
from relufy.formats.generation_config import APPLIED, NEUTRAL, NOT_APPLIED

log = logging.getLogger(__name__)

# Maps the token ids so far and the next token's logits, [vocab], to the scores to sample from.
Processor = Callable[[list[int], torch.Tensor], torch.Tensor]


def warn_of_unapplied(settings: dict[str, Any], name: str) -> None:
    if ignored := [key for key in NOT_APPLIED if key in settings]:
        log.warning(f"The runtime does not implement {', '.join(ignored)}, which the generation config of {name} sets.")


def processor_for(
    settings: dict[str, Any], prompt: int, new: int, stop_ids: Collection[int], window: int | None = None
) -> Processor | None:
    """Return the logits processor for a request, or None if the settings would not change the logits.

    `prompt` is the prompt length and `new` is the maximum number of new tokens. The repetition penalty applies to the
    last `window` tokens, or to all tokens by default.
    """
    if not (keys := [key for key in APPLIED if settings.get(key) not in (None, NEUTRAL.get(key))]):
        return None

    from transformers.generation import logits_process as rules

    stops = list(stop_ids)
    begin = prompt + (prompt == 1 and "forced_bos_token_id" in keys)
    makers: dict[str, Callable[[Any], Any]] = {
        "sequence_bias": rules.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda penalty: _within(window, rules.RepetitionPenaltyLogitsProcessor(float(penalty))),
        "no_repeat_ngram_size": rules.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda ids: rules.NoBadWordsLogitsProcessor(ids, stops),
        "min_length": lambda least: rules.MinLengthLogitsProcessor(least, stops),
        "min_new_tokens": lambda least: rules.MinNewTokensLengthLogitsProcessor(prompt, least, stops),
        "forced_bos_token_id": rules.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda token: rules.ForcedEOSTokenLogitsProcessor(prompt + new, token),
        "exponential_decay_length_penalty": lambda decay: rules.ExponentialDecayLengthPenalty(decay, stops, prompt),
        "suppress_tokens": rules.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda ids: rules.SuppressTokensAtBeginLogitsProcessor(ids, begin),
    }
    chain = rules.LogitsProcessorList()
    for key in keys:
        try:
            chain.append(makers[key](settings[key]))
        except (ValueError, TypeError, IndexError) as error:
            raise UserError(f"The generation config's {key} cannot be {settings[key]}: {first_line(error)}") from error
    return lambda ids, logits: chain(torch.tensor([ids]), logits[None].cpu())[0]


def _within(window: int | None, rule: Any) -> Any:
    return rule if window is None else lambda ids, scores: rule(ids[:, max(0, ids.shape[1] - window) :], scores)
