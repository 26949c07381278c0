"""Measuring exports through the runtime: KL on held-out text, generated answers, and the bytes that a token reads."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from relufy.calibration.pipeline.measuring import Baseline
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.data.questions import CALIBRATION
from relufy.data.sampler import CONTEXT, open_engine
from relufy.evaluation.answers import AnswerTest, in_order, through_engine
from relufy.evaluation.bytes_read import decode_reads
from relufy.evaluation.compare import compare
from relufy.evaluation.repetition import NEW_TOKENS, PROMPT_TOKENS, loops
from relufy.evaluation.scorers import through_runtime
from relufy.progress import Progress

QUESTIONS_OF_A_KIND = 12
SAMPLED_WINDOWS = 8  # Of the held-out text, for figures that need not be exact in each domain.
COUNTED_TOKENS = 64  # Reads are counted on this many tokens of each sampled window.
log = logging.getLogger(__name__)


class Generations(NamedTuple):
    """What an export writes by greedy decoding. Either list is empty if it was not checked."""

    right: list[bool]  # By question.
    loops: list[bool]  # By continuation.


class Trials:
    """An export is given by a name for the cache, and by a function that makes its folder if it must be measured."""

    def __init__(self, pipeline: Pipeline, tokenizer: Any, baseline: Baseline) -> None:
        self.baseline, self._compute, self._cache = baseline, pipeline.compute, pipeline.cache
        self._sample = baseline.windows[:: math.ceil(len(baseline.windows) / SAMPLED_WINDOWS)]
        config = pipeline.source.config
        self._checks_loops = config.has_experts and config.context >= PROMPT_TOKENS + NEW_TOKENS
        self._test = None if tokenizer is None else AnswerTest(tokenizer, QUESTIONS_OF_A_KIND, CALIBRATION, 0)
        if not self._test or self._test.context > min(CONTEXT, config.context):
            log.warning("Answers are not checked, since the model has no tokenizer or too short a context.")
            self._test = None

    def estimate_int8_kl(self, int8: Path, baseline: Baseline, progress: Progress) -> float:
        """Return the KL of int8 alone from the checkpoint that it was made from, on a sample of the held-out text."""

        def compute() -> dict[str, float]:
            return compare(
                through_runtime(open_engine(int8, self._compute, 1)), baseline.scorer(), self._sample, progress
            )

        return self._cache.get("int8-kl", compute)["kl"]

    def quality(self, name: str, folder: Callable[[], Path], progress: Progress) -> dict[str, Any]:
        """Every token counts as decoded, so none gains from dense prefill."""
        return self.baseline.compare(name, lambda: through_runtime(open_engine(folder(), self._compute, 1)), progress)

    def generations(self, name: str, folder: Callable[[], Path], progress: Progress) -> Generations:
        return Generations(self._answers(name, folder, progress), self._loops(name, folder))

    def reads(self, folder: Path) -> dict[str, float]:
        texts = [window[:COUNTED_TOKENS].tolist() for window in self._sample]
        return decode_reads(open_engine(folder, self._compute, 1), texts)

    def _answers(self, name: str, folder: Callable[[], Path], progress: Progress) -> list[bool]:
        """Return whether each question got the right answer."""
        if not (test := self._test):
            return []

        def compute() -> dict[str, list[bool]]:
            return {"right": in_order(test.marks(through_engine(open_engine(folder(), self._compute)), progress))}

        return self._cache.get(f"answers-{name}", compute)["right"]

    def _loops(self, name: str, folder: Callable[[], Path]) -> list[bool]:
        """Return whether each of some continuations ends in a repetition loop.

        Only a mixture is checked, since its thresholds are shared by experts that calibration saw little of.
        """
        if not self._checks_loops:
            return []

        def compute() -> dict[str, list[bool]]:
            return {"loops": loops(through_engine(open_engine(folder(), self._compute)), self.baseline.windows)}

        return self._cache.get(f"loops-{name}", compute)["loops"]
