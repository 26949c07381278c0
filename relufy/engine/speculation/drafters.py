"""Sources of draft tokens: the text so far (prompt lookup decoding), or a smaller draft model."""

from bisect import bisect
from collections import deque
from itertools import cycle, islice, repeat
from statistics import median
from time import perf_counter

from relufy.counts import common_prefix
from relufy.engine.core import EngineCore
from relufy.engine.loading import load
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.batched import pick_tokens
from relufy.engine.sequence import Chunk, Sequence
from relufy.engine.speculation.speculator import MovingAverage, StepCosts
from relufy.errors import UserError
from relufy.formats.storage import metadata_of
from relufy.models.tokenizer.loading import same_tokens

# Maps a minimum match length to the prior probability that the match continues for one more token.
MATCH_PRIORS = {1: 0.2, 2: 0.35, 3: 0.5, 5: 0.65, 8: 0.8, 16: 0.9}
MAX_MATCH_LENGTH = 24
TRIAL_LENGTH = 3
TRIAL_INTERVAL = 64  # An unprofitable drafter is retried at this token interval, in case it has become profitable.


class PromptLookup:
    """Prompt lookup decoding: proposes the tokens that followed the longest earlier match of the text's suffix.

    Every generated token shows whether such a proposal would have been accepted, drafted or not, so the acceptance
    rates are learned at no cost.
    """

    def __init__(self, prompt: list[int], costs: StepCosts) -> None:
        self._costs = costs
        self._text = "".join(map(chr, prompt))  # One character per token, so that the search runs in C.
        self._acceptance_rates = [MovingAverage(prior) for prior in MATCH_PRIORS.values()]
        self._lengths = list(MATCH_PRIORS)
        self._matched = self._next = 0  # The length of the longest match, and the position just after it.
        self._search()

    def propose(self, ids: list[int], max_tokens: int) -> list[int]:
        for token in ids[len(self._text) :]:
            self._text += chr(token)
            if self._matched:
                self._rate_for_match(self._matched).update(ids[self._next] == token)
            if self._matched and ids[self._next] == token:
                self._next = self._next + 1
                self._matched = self._matched + 1
            else:
                self._search()
        if not self._matched:
            return []
        length = self._costs.best_length(
            (self._rate_for_match(self._matched + more).value for more in range(max_tokens)), max_tokens
        )
        # A single trial draft provides the first cost measurement.
        if self._matched >= 3 and not (length or self._costs.has_draft_timing):
            length = min(max_tokens, 1)
        # Cycling handles a match that overlaps the end of the text.
        return list(islice(cycle(ids[self._next : self._next + length]), length))

    def _rate_for_match(self, matched: int) -> MovingAverage:
        return self._acceptance_rates[bisect(self._lengths, matched) - 1]

    def _search(self) -> None:
        """Find the longest earlier match of the text's suffix, preferring the most recent one on a tie."""
        text = self._text
        self._matched = 0
        self._next = len(self._text) - 1
        while (
            self._matched < MAX_MATCH_LENGTH and (start := text.rfind(text[-self._matched - 1 :], 0, self._next)) >= 0
        ):
            self._matched += 1
            self._next = start + self._matched


class DraftModel:
    """Generates draft tokens greedily with a small model.

    It keeps the KV cache of the last text that it saw, and computes only from where the next text differs.
    """

    def __init__(self, engine: EngineCore, usable_ids: int) -> None:
        self._engine = engine
        self._usable_ids = min(usable_ids, engine.manifest.usable_ids)
        # Its KV cache blocks are never shared or released, so they can simply be overwritten.
        self._sequence = Sequence([], 1)
        self._sequence.exact = 0
        self._seconds = deque([0.0], maxlen=9)
        engine.cache.start(self._sequence, 0)

    @property
    def seconds_per_token(self) -> float:
        return median(self._seconds)

    def draft(self, ids: list[int], length: int) -> list[int]:
        engine = self._engine
        sequence = self._sequence
        if (length := min(length, engine.max_context + 1 - len(ids))) <= 0:
            return []
        cached = common_prefix(sequence.ids[: sequence.computed], ids)
        engine.cache.rewind(sequence, min(cached, len(ids) - 1))
        start = sequence.computed
        # A draft is only a guess, so any token id can replace one that only the target model has.
        sequence.ids[start:] = [min(token, self._usable_ids - 1) for token in ids[start:]]
        while len(sequence.ids) < len(ids) + length:
            started = perf_counter()
            stop = min(len(sequence.ids), sequence.computed + engine.scheduler.step_tokens)
            sequence.next_logit = len(sequence.ids) - 1
            positions = range(sequence.computed, stop)
            engine.cache.reserve(sequence, stop)
            logits = engine.runner.run([Chunk(sequence, positions)], engine.cache)
            sequence.ids += [max(0, pick.token) for pick in pick_tokens(logits, self._usable_ids, {})]
            sequence.computed = stop
            if stop == len(ids):
                engine.cache.checkpoint(sequence)
            if len(positions) == 1:
                self._seconds.append(perf_counter() - started)
        return sequence.ids[len(ids) :]


def load_draft_model(name: str, target_name: str, target: EngineCore) -> DraftModel:
    given = target.options
    context = min(metadata_of(name).config.context, target.max_context)
    if not same_tokens(name, target_name):
        raise UserError(f"{name} cannot draft for this model, since it has a different vocabulary.")
    options = RuntimeOptions(given.device, None, given.backend, context, 1, context, threads=given.threads)
    return DraftModel(EngineCore(load(name, options), options), target.manifest.usable_ids)


class ModelDrafter:
    """Proposes draft tokens for one sequence, using a shared `DraftModel`."""

    def __init__(self, model: DraftModel, costs: StepCosts) -> None:
        self._model = model
        self._costs = costs
        self._acceptance_rate = MovingAverage(0.7)
        self._start, self._draft = -TRIAL_INTERVAL, list[int]()  # The position and the tokens of the last draft.

    def propose(self, ids: list[int], max_tokens: int) -> list[int]:
        for draft_token, token in zip(self._draft, ids[self._start :] if self._draft else (), strict=False):
            self._acceptance_rate.update(draft_token == token)
            if draft_token != token:
                break
        length = self._costs.best_length(repeat(self._acceptance_rate.value), max_tokens, self._model.seconds_per_token)
        if not length and len(ids) >= self._start + TRIAL_INTERVAL:
            length = min(max_tokens, TRIAL_LENGTH)
        self._draft = self._model.draft(ids, length) if length else []
        self._start = len(ids) if length else self._start
        return self._draft
