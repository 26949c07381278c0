"""Measuring exports beside their original: on held-out text, on generated answers, and in the bytes that they read."""

import gc
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from relufy.calibration.pipeline.budget import final_states, round_plainly, through_head
from relufy.calibration.pipeline.step_cache import Work
from relufy.data.domains import ByDomain, all_windows
from relufy.data.questions import CALIBRATION
from relufy.engine.engine import Engine
from relufy.engine.options import RuntimeOptions
from relufy.evaluation.answers import AnswerTest, in_order, through_engine
from relufy.evaluation.bytes_read import shares_read, weight_bytes
from relufy.evaluation.compare import compare, compare_by_domain
from relufy.evaluation.scorers import Scorer, through_runtime
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute
from relufy.models.families.table import family_of
from relufy.progress import Progress, silent

OF_A_KIND = 12
CONTEXT, SEQUENCES = 1024, 16
SAMPLED_WINDOWS = 8  # of the held-out text, for figures that need not be exact in each domain
COUNTED_TOKENS = 64  # Zeros are counted in this many of each sampled window.
log = logging.getLogger(__name__)


def load_engine(folder: Path | str, compute: Compute, context: int = CONTEXT) -> Engine:
    gc.collect()  # An engine is part of cycles, so the last one may still hold its weights.
    context = min(context, metadata_of(str(folder)).config.context)
    options = RuntimeOptions(str(compute.device), max_context=context, max_sequences=SEQUENCES)
    return Engine.from_options(str(folder), options)


class Trials:
    """An export is given by a name, and by a function that makes its folder if it has yet to be measured."""

    def __init__(self, model: Any, tokenizer: Any, held_out: ByDomain, compute: Compute, work: Work) -> None:
        self._model, self._held_out, self._compute, self._work = model, all_windows(held_out), compute, work
        self._by_domain, self._sample = held_out, self._held_out[:: math.ceil(len(self._held_out) / SAMPLED_WINDOWS)]
        self._test = None if tokenizer is None else AnswerTest(tokenizer, OF_A_KIND, CALIBRATION, 0)
        if not self._test or self._test.context > min(CONTEXT, family_of(model.config).config.context):
            log.warning("Answers are not checked, since the model has no tokenizer or too short a context.")
            self._test = None

    def measure_original(self, progress: Progress) -> None:
        arguments = self._model, self._held_out, self._compute, progress
        self.original_states = self._work.tensors("original", lambda: {"states": final_states(*arguments)})["states"]

    def kl_of_plain_rounding(self, progress: Progress) -> float:
        def make() -> dict[str, Any]:
            family, arguments = family_of(self._model.config), (self._model, self._held_out, self._compute, progress)
            return self._compared(self._scorer(final_states(*arguments, lambda _, block: round_plainly(family, block))))

        return self._work.value("plain-rounding", make)["kl"]

    def floor(self, int8: Path, progress: Progress) -> float:
        """Return an estimate of the KL of 8 bits alone, from a sample of the held-out text."""

        def make() -> float:
            scorer = through_runtime(load_engine(int8, self._compute))
            return compare(scorer, self._scorer(self.original_states), self._sample, progress)["kl"]

        return self._work.value("floor", make)

    def quality(self, name: str, folder: Callable[[], Path], progress: Progress) -> dict[str, Any]:
        """Return `compare_by_domain`'s figures. Every token counts as decoded, so none gains from dense prefill."""

        def make() -> dict[str, Any]:
            return self._compared(through_runtime(load_engine(folder(), self._compute)), progress)

        return self._work.value(f"quality-{name}", make)

    def marks(self, name: str, folder: Callable[[], Path], progress: Progress) -> list[bool]:
        """Return whether each question got the right answer."""
        if not (test := self._test):
            return []

        def make() -> list[bool]:
            return in_order(test.marks(through_engine(load_engine(folder(), self._compute)), progress))

        return self._work.value(f"marks-{name}", make)

    def reads(self, folder: Path) -> dict[str, float]:
        """Return the bytes of weights that a decoded token reads, and the share of the blocks' that it skips."""
        engine, texts = load_engine(folder, self._compute), [each[:COUNTED_TOKENS].tolist() for each in self._sample]
        found = [shares_read(engine.model, engine.options, [ids], len(ids) - 1) for ids in texts]
        shares, weights = (
            {each: sum(one[each] for one in found) / len(found) for each in found[0]},
            engine.model.weights,
        )
        named = [(name, getattr(layer, name)) for layer in weights.layers for name in weights.manifest.layouts[0]]
        sizes = {each: each.experts * each.inputs * each.outputs for _, each in named}
        dense = sum(sizes[each] * weights.manifest.config.share_passed(name) for name, each in named)
        read = sum(size * shares[each] for each, size in sizes.items()) / dense
        return {"bytes_per_token": weight_bytes(weights, shares), "blocks_skipped": 1 - read}

    def _scorer(self, states: torch.Tensor) -> Scorer:
        return through_head(self._model, self._held_out, states, self._compute)

    def _compared(self, scorer: Scorer, progress: Progress = silent) -> dict[str, Any]:
        return compare_by_domain(scorer, self._scorer(self.original_states), self._by_domain, progress)
