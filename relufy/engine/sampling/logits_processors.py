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


def warn_about_unsupported(settings: dict[str, Any], name: str) -> None:
    if ignored := [key for key in NOT_APPLIED if key in settings]:
        log.warning(f"The runtime does not implement {', '.join(ignored)}, which the generation config of {name} sets.")


def make_logits_processor(
    settings: dict[str, Any],
    prompt_length: int,
    max_new_tokens: int,
    stop_ids: Collection[int],
    window: int | None = None,
) -> Processor | None:
    """Return the logits processor for a request, or None if the settings would not change the logits.

    The repetition penalty applies to the last `window` tokens, or to all tokens by default.
    """
    if not (keys := [key for key in APPLIED if settings.get(key) not in (None, NEUTRAL.get(key))]):
        return None

    from transformers.generation import logits_process as rules

    stops = list(stop_ids)
    begin = prompt_length + (prompt_length == 1 and "forced_bos_token_id" in keys)
    factories: dict[str, Callable[[Any], Any]] = {
        "sequence_bias": rules.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda penalty: _with_window(
            window, rules.RepetitionPenaltyLogitsProcessor(float(penalty))
        ),
        "no_repeat_ngram_size": rules.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda ids: rules.NoBadWordsLogitsProcessor(ids, stops),
        "min_length": lambda minimum: rules.MinLengthLogitsProcessor(minimum, stops),
        "min_new_tokens": lambda minimum: rules.MinNewTokensLengthLogitsProcessor(prompt_length, minimum, stops),
        "forced_bos_token_id": rules.ForcedBOSTokenLogitsProcessor,
        "forced_eos_token_id": lambda token: rules.ForcedEOSTokenLogitsProcessor(prompt_length + max_new_tokens, token),
        "exponential_decay_length_penalty": lambda decay: rules.ExponentialDecayLengthPenalty(
            decay, stops, prompt_length
        ),
        "suppress_tokens": rules.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda ids: rules.SuppressTokensAtBeginLogitsProcessor(ids, begin),
    }
    chain = rules.LogitsProcessorList()
    for key in keys:
        try:
            chain.append(factories[key](settings[key]))
        except (ValueError, TypeError, IndexError) as error:
            raise UserError(f"The generation config's {key} cannot be {settings[key]}: {first_line(error)}") from error
    return lambda ids, logits: chain(torch.tensor([ids]), logits[None].cpu())[0]


def _with_window(window: int | None, processor: Any) -> Any:
    return (
        processor if window is None else lambda ids, scores: processor(ids[:, max(0, ids.shape[1] - window) :], scores)
    )
