"""Where drafts come from: the text so far (prompt lookup decoding), or a smaller model."""

from bisect import bisect
from collections import deque
from itertools import cycle, islice, repeat
from statistics import median
from time import perf_counter

from relufy.counts import common_prefix
from relufy.engine.core import EngineCore
from relufy.engine.loading import load
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.sampler import likeliest
from relufy.engine.sequence import Chunk, Sequence
from relufy.engine.speculation.speculator import Chance, StepCosts
from relufy.errors import UserError
from relufy.formats.storage import metadata_of
from relufy.models.tokenizer.loading import same_tokens

# From each length of a match on, the chance at first that it goes on for another token.
MATCHES = {1: 0.2, 2: 0.35, 3: 0.5, 5: 0.65, 8: 0.8, 16: 0.9}
LONGEST_SEARCH = 24
TRIAL_LENGTH, TRIAL_EVERY = 3, 64  # A draft that does not pay is still tried this often, to see whether it would now.


class Lookup:
    """Guesses that the text goes on as it did after the longest earlier match of its end.

    Every token shows whether such a guess was right, drafted or not, so the chances are learned at no cost.
    """

    def __init__(self, prompt: list[int], costs: StepCosts) -> None:
        self._costs, self._text = costs, "".join(map(chr, prompt))  # As a string, it is searched in C.
        self._chances, self._lengths = [Chance(prior) for prior in MATCHES.values()], list(MATCHES)
        self._matched = self._next = 0  # the length of the longest match, and the position that follows it
        self._search()

    def propose(self, ids: list[int], most: int) -> list[int]:
        for token in ids[len(self._text) :]:
            self._text += chr(token)
            if self._matched:
                self._chance(self._matched).note(ids[self._next] == token)
            if self._matched and ids[self._next] == token:
                self._next, self._matched = self._next + 1, self._matched + 1
            else:
                self._search()
        if not self._matched:
            return []
        length = self._costs.best_length((self._chance(self._matched + more).value for more in range(most)), most)
        if self._matched >= 3 and not (length or self._costs.timed_a_draft):  # One trial starts the measuring.
            length = min(most, 1)
        return list(islice(cycle(ids[self._next : self._next + length]), length))  # A match may run into its own copy.

    def _chance(self, matched: int) -> Chance:
        return self._chances[bisect(self._lengths, matched) - 1]

    def _search(self) -> None:
        """Of equally long matches, the latest counts."""
        text, self._matched, self._next = self._text, 0, len(self._text) - 1
        while self._matched < LONGEST_SEARCH and (start := text.rfind(text[-self._matched - 1 :], 0, self._next)) >= 0:
            self._matched += 1
            self._next = start + self._matched


class DraftModel:
    """Continues texts greedily. It has the keys and values of the latest, and computes only where the next differs."""

    def __init__(self, engine: EngineCore, usable_ids: int) -> None:
        self._engine, self._usable_ids = engine, min(usable_ids, engine.manifest.usable_ids)
        # Its blocks are never shared or passed, so they can simply be written again.
        self._sequence, self._seconds = Sequence([], 1), deque([0.0], maxlen=9)
        engine.cache.start(self._sequence, 0)

    @property
    def seconds_a_token(self) -> float:
        return median(self._seconds)

    def draft(self, ids: list[int], length: int) -> list[int]:
        engine, sequence = self._engine, self._sequence
        if (length := min(length, engine.max_context + 1 - len(ids))) <= 0:
            return []
        same = common_prefix(sequence.ids[: sequence.computed], ids)
        sequence.computed = start = min(same, len(ids) - 1)
        # Any id may stand in for one that only the larger model has, since a draft is only a guess.
        sequence.ids[start:] = [min(token, self._usable_ids - 1) for token in ids[start:]]
        while len(sequence.ids) < len(ids) + length:
            started, stop = perf_counter(), min(len(sequence.ids), sequence.computed + engine.scheduler.step_tokens)
            sequence.next_logit, positions = len(sequence.ids) - 1, range(sequence.computed, stop)
            engine.cache.reserve(sequence, stop)
            logits = engine.runner.run([Chunk(sequence, positions)], engine.cache)
            sequence.ids += [max(0, token) for token in likeliest(logits[:, : self._usable_ids])]
            sequence.computed = stop
            if len(positions) == 1:
                self._seconds.append(perf_counter() - started)
        return sequence.ids[len(ids) :]


def load_draft_model(name: str, target_name: str, target: EngineCore) -> DraftModel:
    given, context = target.options, min(metadata_of(name).config.context, target.max_context)
    if not same_tokens(name, target_name):
        raise UserError(f"{name} cannot draft for this model, since its vocabulary is another.")
    options = RuntimeOptions(given.device, None, given.backend, context, 1, context, threads=given.threads)
    return DraftModel(EngineCore(load(name, options), options), target.manifest.usable_ids)


class ModelDrafter:
    """One sequence's use of a `DraftModel`."""

    def __init__(self, model: DraftModel, costs: StepCosts) -> None:
        self._model, self._costs, self._chance = model, costs, Chance(0.7)
        self._start, self._draft = -TRIAL_EVERY, list[int]()  # of the latest draft

    def propose(self, ids: list[int], most: int) -> list[int]:
        for guess, token in zip(self._draft, ids[self._start :] if self._draft else (), strict=False):
            self._chance.note(guess == token)
            if guess != token:
                break
        length = self._costs.best_length(repeat(self._chance.value), most, self._model.seconds_a_token)
        if not length and len(ids) >= self._start + TRIAL_EVERY:
            length = min(most, TRIAL_LENGTH)
        self._draft = self._model.draft(ids, length) if length else []
        self._start = len(ids) if length else self._start
        return self._draft
