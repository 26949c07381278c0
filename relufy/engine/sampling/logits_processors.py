"""Turns a model's generation config into rules for its logits."""

import logging
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from relufy.errors import UserError, first_line
from relufy.formats.generation_config import APPLIED, NEUTRAL, NOT_APPLIED

log = logging.getLogger(__name__)

# Maps the token ids so far and the next token's logits, [vocab] on the CPU, to the scores to sample from.
Processor = Callable[[list[int], torch.Tensor], torch.Tensor]


class GenerationRules(NamedTuple):
    """The sampler applies the common settings on the device.

    A config with any other setting has only a `processor`, which applies all of them through transformers, on the host.
    """

    repetition_penalty: float = 1.0
    suppressed: tuple[int, ...] = ()
    processor: Processor | None = None


NO_RULES = GenerationRules()


def warn_about_unsupported(settings: dict[str, Any], name: str) -> None:
    if ignored := [key for key in NOT_APPLIED if key in settings]:
        log.warning(f"The runtime does not implement {', '.join(ignored)}, which the generation config of {name} sets.")


def make_generation_rules(
    settings: dict[str, Any],
    prompt_length: int,
    max_new_tokens: int,
    stop_ids: Collection[int],
    window: int | None = None,
) -> GenerationRules:
    """Return the rules for one sequence of a request.

    The repetition penalty applies to the last `window` tokens, or to all tokens by default.
    """
    keys = [key for key in APPLIED if settings.get(key) not in (None, NEUTRAL.get(key))]
    if common := _common_rules({key: settings[key] for key in keys}):
        return common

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
    return GenerationRules(processor=lambda ids, logits: chain(torch.tensor([ids]), logits[None])[0])


def _common_rules(settings: dict[str, Any]) -> GenerationRules | None:
    """Return None if there are other settings, or values for transformers to interpret or refuse."""
    penalty, suppressed = settings.get("repetition_penalty", 1.0), settings.get("suppress_tokens", [])
    if (
        settings.keys() <= {"repetition_penalty", "suppress_tokens"}
        and isinstance(penalty, int | float)
        and 0 < penalty < math.inf
        and isinstance(suppressed, list)
        and all(isinstance(token, int) for token in suppressed)
    ):
        return GenerationRules(float(penalty), tuple(suppressed))
    return None


def _with_window(window: int | None, processor: Any) -> Any:
    return (
        processor if window is None else lambda ids, scores: processor(ids[:, max(0, ids.shape[1] - window) :], scores)
    )
