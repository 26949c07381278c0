"""`Sampler`: the sampling state of one sequence. `batched.py` does the arithmetic."""

from array import array
from collections import deque
from collections.abc import Collection
from functools import partial

import numpy as np
import torch

from relufy.engine.grammar.constraint import Constraint
from relufy.engine.sampling.batched import NO_TOKEN, NOT_FINITE, Edit, Pick, Row, pick_tokens
from relufy.engine.sampling.logits_processors import NO_RULES, GenerationRules
from relufy.engine.sampling.params import SamplingParams
from relufy.errors import NotFinite, UserError

# The seed offset between a request's choices. It is large so that they do not repeat the choices of the next seed.
SEED_STEP = 0x9E3779B97F4A7C15


class Backtrack(Exception):
    """Raised when the constraint rolls back the last `tokens` tokens."""

    def __init__(self, tokens: int) -> None:
        super().__init__(tokens)
        self.tokens = tokens


class RandomStream:
    """Uniform random numbers that can be read ahead, so that a rejected draft uses up none of them."""

    def __init__(self, seed: int | None) -> None:
        self._generator = torch.Generator()
        self._generator.manual_seed(self._generator.seed() if seed is None else seed % 2**64)
        self._upcoming = deque[float]()

    def peek(self, ahead: int = 0) -> float:
        while len(self._upcoming) <= ahead:
            self._upcoming.append(torch.rand((), generator=self._generator, dtype=torch.float64).item())
        return self._upcoming[ahead]

    def advance(self) -> None:
        self._upcoming.popleft()


class Sampler:
    """Samples the tokens of one sequence.

    Each sampler has its own random numbers, so its output does not depend on the other sequences in the batch.
    `choice` is the sequence's index within its request. `stop_ids` are banned until `min_tokens` is reached.
    """

    def __init__(
        self,
        params: SamplingParams,
        usable_ids: int,
        prompt_length: int = 0,
        rules: GenerationRules = NO_RULES,
        constraint: Constraint | None = None,
        stop_ids: Collection[int] = (),
        choice: int = 0,
    ) -> None:
        self._params = params
        self._usable_ids = usable_ids
        self._prompt_length = prompt_length
        self._rules = rules
        self.constraint = constraint
        self._stop_ids = [token for token in stop_ids if token < usable_ids]
        self._suppressed = [token for token in rules.suppressed if 0 <= token < usable_ids]
        self._history = array("q")  # The sequence's ids. Converting their list at every step would be slow.
        self._has_penalties = bool(params.presence_penalty or params.frequency_penalty)
        modifies_logits = constraint or self._has_penalties or params.logit_bias or params.min_tokens
        self._is_greedy = params.temperature == 0 and rules == NO_RULES and not modifies_logits
        self.top_logprobs: int | None = None
        self.random = RandomStream(None if params.seed is None else int(params.seed) + choice * SEED_STEP)

    @property
    def needs_only_argmax(self) -> bool:
        return self._is_greedy and self.top_logprobs is None

    def row(self, token_ids: list[int], draft: tuple[int, ...] = ()) -> Row:
        """Return how to pick the token that follows `token_ids` and `draft`. This uses up no random number."""
        params, rules = self._params, self._rules
        edits: dict[Edit, tuple[np.ndarray, np.ndarray | float]] = {}
        generated = len(token_ids) + len(draft) - self._prompt_length
        if rules.repetition_penalty != 1:
            seen = self._last_ids(token_ids, draft, params.repetition_window)
            edits[Edit.REPETITION] = seen[seen < self._usable_ids], rules.repetition_penalty
        if params.logit_bias:
            edits[Edit.BIAS] = np.asarray(params.bias_arrays[0]), np.asarray(params.bias_arrays[1])
        if self._has_penalties and generated:
            ids, counts = np.unique(self._last_ids(token_ids, draft, generated), return_counts=True)
            edits[Edit.PENALTY] = ids, -(params.presence_penalty + params.frequency_penalty * counts)
        if banned := self._suppressed + (self._stop_ids if generated < params.min_tokens else []):
            edits[Edit.BAN] = np.array(banned, np.int64), -np.inf
        processor = partial(rules.processor, [*token_ids, *draft]) if rules.processor else None
        uniform = self.random.peek(len(draft)) if params.temperature else 0.0
        return Row(params, uniform, edits, processor, None, self.top_logprobs)

    def choose(self, token_ids: list[int], logits: torch.Tensor, last: bool = False, pick: Pick | None = None) -> Pick:
        """Return the next token, given its logits, [1, vocab]. Call this once per token, in order.

        `last` says that the output ends after it. `pick` is what the step's batch has picked for this token, if any.
        """
        if pick and self.needs_only_argmax:
            return _checked(pick)
        # On a CPU the batch has only the argmax. On a GPU its pick has the wrong random number if the grammar took an
        # extra one for an earlier token of the draft.
        if not pick or pick.uniform != (self.random.peek() if self._params.temperature else 0.0):
            (pick,) = pick_tokens(logits, self._usable_ids, {0: self.row(token_ids)})
        token, constraint = self._use(pick), self.constraint
        if constraint and not constraint.accept(token, last or token in self._stop_ids):
            if rolled_back := constraint.withdraw():
                del self._history[len(token_ids) - rolled_back :]
                raise Backtrack(rolled_back)
            # Resampling from the valid tokens alone follows the model's distribution, renormalized over them.
            masked = self.row(token_ids)._replace(allowed=constraint.mask())
            (pick,) = pick_tokens(logits, self._usable_ids, {0: masked})
            if not constraint.accept(self._use(pick)):
                raise _no_token_error()
        return pick

    def release(self) -> None:
        """Free the state that only a running sequence needs. A batch keeps its finished sequences until all finish."""
        self._rules = NO_RULES
        self.constraint = None
        self._history = array("q")

    def _use(self, pick: Pick) -> int:
        """Return the pick's token, and move past the random number that chose it."""
        if self._params.temperature:
            self.random.advance()
        return _checked(pick).token

    def _last_ids(self, token_ids: list[int], draft: tuple[int, ...], count: int | None) -> np.ndarray:
        """Return the last `count` ids of the sequence followed by the draft, or all of them by default."""
        self._history.extend(token_ids[len(self._history) :])
        ids = self._history + array("q", draft)
        return np.asarray(ids)[0 if count is None else max(0, len(ids) - count) :]


def _checked(pick: Pick) -> Pick:
    if pick.token == NOT_FINITE:
        raise NotFinite("A logit")
    if pick.token == NO_TOKEN:
        raise _no_token_error()
    return pick


def _no_token_error() -> UserError:
    return UserError("The model's generation config, the options and the grammar leave no token to choose.")
