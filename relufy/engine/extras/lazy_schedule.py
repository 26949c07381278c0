"""The pruning schedule of `--lazy`: the share of the prompt that is kept from given layers on."""

import re
from dataclasses import dataclass
from itertools import pairwise

from relufy.errors import UserError

# Each cut has a relative depth and the share of the prompt that it keeps. docs/benchmarks.md gives their cost.
DEFAULT_CUTS = (3 / 8, 0.2), (2 / 3, 0.1)


@dataclass(frozen=True)
class Schedule:
    stages: tuple[range, ...]  # The layers between consecutive cuts.
    shares: tuple[float, ...]  # The share of the prompt that is kept, for each stage after the first.

    @staticmethod
    def parse(text: str | None, layers: int) -> "Schedule":
        """Parse cuts such as `12:0.2,21:0.1`. With None, return the default for a model of this depth."""
        if text is None:
            cuts = {round(depth * layers): share for depth, share in reversed(DEFAULT_CUTS)}
            return Schedule._of(sorted(cut for cut in cuts.items() if 0 < cut[0] < layers), layers)
        found = [re.fullmatch(r"\s*(\d{1,6})\s*:\s*(\d*\.?\d+)\s*(%?)\s*", cut) for cut in text.split(",")]
        given = sorted((int(cut[1]), float(cut[2]) / (100 if cut[3] else 1)) for cut in found if cut)
        if len(given) < len(found):
            raise UserError(f"--lazy-schedule is '{text}'. Write LAYER:SHARE for each cut, like 12:0.2,21:0.1.")
        for (before, most), (layer, share) in pairwise([(0, 1.0), *given]):
            if not before < layer < layers:
                raise UserError(
                    f"--lazy-schedule cuts at layer {layer}. Name layers from 1 to {layers - 1}, once each."
                )
            if not 0 < share <= most:
                raise UserError(
                    f"--lazy-schedule keeps {share:g} of the prompt from layer {layer} on. "
                    f"Give a share above 0 and at most {most:g}, which the layers before it keep."
                )
        return Schedule._of(given, layers)

    @staticmethod
    def _of(cuts: list[tuple[int, float]], layers: int) -> "Schedule":
        edges = 0, *(layer for layer, _ in cuts), layers
        return Schedule(tuple(range(*span) for span in pairwise(edges)), tuple(share for _, share in cuts))

    def __str__(self) -> str:
        return ",".join(f"{stage.start}:{share:g}" for stage, share in zip(self.stages[1:], self.shares, strict=True))
