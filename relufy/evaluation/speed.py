"""Timing batched decoding."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any, NamedTuple

from relufy.engine.engine import Engine
from relufy.engine.sampling.params import OFF, SamplingParams
from relufy.errors import UserError


class Timing(NamedTuple):
    ttft_s: float  # The time until every sequence has its first token.
    tokens_per_s: float  # Summed over the batch, from then until the first sequence finishes.
    texts: list[list[int]]  # Each prompt with its completion.


def time_batch(engine: Engine, prompts: Iterable[Iterable[int]], new_tokens: int, **sampling: Any) -> Timing:
    """Decode the prompts greedily by default, without speculative decoding or cached prefixes."""
    engine.reset_prefix_cache()
    started = perf_counter()
    params = SamplingParams(new_tokens, ignore_eos=True, speculate=OFF, **sampling)
    sequences = [engine.add_request(prompt, params) for prompt in prompts]
    engine.run_until(lambda: all(each.finish_reason or len(each.ids) > each.prompt_length for each in sequences))
    filled, before = perf_counter(), sum(len(each.ids) for each in sequences)
    engine.run_until(lambda: any(each.finish_reason for each in sequences))
    seconds, made = perf_counter() - filled, sum(len(each.ids) for each in sequences) - before
    engine.wait(sequences)
    if new_tokens > 1 and not made:
        raise UserError(f"A sequence had its {new_tokens} tokens before the last had begun. Raise --max-new-tokens.")
    return Timing(filled - started, made / seconds, [each.ids for each in sequences])
