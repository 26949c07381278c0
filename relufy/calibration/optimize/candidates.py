"""The parts that `optimize` chooses from: each matrix in 8 bits and in 4, the head's screen, and what each costs."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from relufy.calibration.optimize.approximate_head import make_screen, screen_costs, screenings
from relufy.calibration.pipeline.allocation import Choice, Costs
from relufy.calibration.pipeline.sensitivity import Rounded, Sensitivity, weigh
from relufy.calibration.pipeline.step_cache import Work
from relufy.calibration.pipeline.sweeps import enter
from relufy.calibration.quantization.codebook import CODEBOOK
from relufy.calibration.quantization.gptq import in_int4
from relufy.calibration.quantization.hessians import block_hessians
from relufy.calibration.thresholds.calibrate import WEIGHING_TOKENS
from relufy.formats.assembly import OUTER, Tensors, layer_group
from relufy.formats.manifest import Manifest, Screening
from relufy.formats.packing import Packing
from relufy.formats.storage import map_group, open_weights
from relufy.formats.translate import group_tensors, projections_of, weights_of
from relufy.formats.weights import Matrix, Weights
from relufy.hardware import Compute
from relufy.models.families.table import family_of
from relufy.progress import Progress, silent

SCREEN_TOKENS = 1024  # The screen's settings are weighed on these.
WEIGHED_SHARE = 0.4  # By default that is ten windows, which reach every domain.
# GPTQ's error is estimated on text that it was fitted to, and is larger on any other. At equal bytes, this factor gave
# SmolLM2-135M-Instruct's worst domain a KL of 0.094, where 1 gave 0.102 and 2.5 gave 0.094 with more in the others.
UNSEEN_TEXT_FACTOR = 1.6


class Parts:
    """`int8` is an export of the model with `manifest`, whose thresholds are all zero."""

    def __init__(
        self, model: Any, manifest: Manifest, int8: Path, windows: list[torch.Tensor], compute: Compute, work: Work
    ) -> None:
        self._model, self._manifest, self._int8 = model, manifest, int8
        self._windows, self._compute, self._work = windows, compute, work
        self._family, self._layers = family_of(model.config), manifest.config.layers
        self._embedded, self._batches = enter(model, windows, compute.device)

    def round_blocks(self, progress: Progress) -> None:
        for layer in range(self._layers):
            self._int4(layer, progress)

    def costs(self, progress: Progress) -> Costs:
        """The sites are weighed on the start of the text, since that takes three times the work of a pass."""
        count = max(1, min(round(WEIGHED_SHARE * len(self._windows)), WEIGHING_TOKENS // len(self._windows[0])))
        arguments = self._model, self._windows[:count], self._inputs, self._compute, progress, self._rounded
        sensitivity = Sensitivity(**self._work.tensors("sensitivity", lambda: weigh(*arguments)._asdict()))
        sensitivity = sensitivity._replace(rounding=UNSEEN_TEXT_FACTOR * sensitivity.rounding)
        names, layers = list(self._manifest.layouts[0]), range(self._layers)
        passed = torch.tensor(list(map(self._manifest.config.share_passed, names)), dtype=torch.float64)
        int4, int8 = (
            passed * torch.tensor([[tensors[name].nbytes for name in names] for tensors in each])
            for each in (map(self._int4, layers), (map_group(self._int8, layer_group(layer)) for layer in layers))
        )
        whole = torch.tensor([[0, self._weights.head.weight.nbytes]], dtype=torch.float64)
        return Costs(sensitivity, names, int4, int8, torch.cat([whole, self._screen["costs"][:, :2]]))

    def screening(self, choice: Choice) -> Screening | None:
        return Screening(*self._screen["settings"][choice.head - 1].tolist()) if choice.head else None

    def screen_effect(self, screening: Screening, states: torch.Tensor) -> dict[str, float]:
        """Return what the screen alone changes, for those outputs of the last block."""
        kl, _, same = screen_costs(self._weights, self._matrix(self._screen["screen"]), [screening], states)[0]
        return {"kl": kl.item(), "top1_agreement": same.item()}

    def groups(self, choice: Choice) -> Iterator[tuple[str, Tensors]]:
        screen = {"screen": self._screen["screen"], "screen.levels": CODEBOOK} if choice.head else {}
        yield OUTER, map_group(self._int8, OUTER) | screen
        for layer, (layouts, wide) in enumerate(zip(self._manifest.layouts, choice.int8.tolist(), strict=True)):
            narrow = {name for name, int8 in zip(layouts, wide, strict=True) if not int8}
            chosen = {key: each for key, each in self._int4(layer).items() if key.removesuffix(".levels") in narrow}
            yield layer_group(layer), map_group(self._int8, layer_group(layer)) | chosen

    @cached_property
    def _weights(self) -> Weights:
        """Return the int8 export without its blocks, whose files then need not stay mapped."""
        return replace(open_weights(str(self._int8), torch.device("cpu")), layers=[])

    def _inputs(self, layer: int) -> torch.Tensor:
        return self._int4(layer - 1)["outputs"] if layer else self._embedded

    def _int4(self, layer: int, progress: Progress = silent) -> Tensors:
        """Return a layer's tensors, and the original block's `outputs` on the text."""

        def make() -> Tensors:
            progress("Rounding", layer, self._layers)
            block, inputs = self._family.blocks_of(self._model)[layer], self._inputs(layer)
            hessians, outputs = block_hessians(self._family, block, self._batches[layer], inputs, self._compute)
            tensors = group_tensors(self._model, self._manifest, layer_group(layer), self._model.dtype)
            layouts = self._manifest.layouts[layer]
            return in_int4(tensors, layouts, hessians) | {"outputs": outputs}

        return self._work.tensors(layer_group(layer), make)

    def _rounded(self, layer: int) -> Rounded:
        tensors, block, rounded = self._int4(layer), self._family.blocks_of(self._model)[layer], Rounded()
        for name, layout in self._manifest.layouts[layer].items():
            outputs = sum(len(self._family.matrix(each)) for each in projections_of(block, self._family, name))
            matrix = Packing(outputs // self._manifest.config.stacked(name), tensors.get(f"{name}.levels")).unpack(
                tensors[name]
            )
            rounded[name] = weights_of(matrix, self._family, name, layout)
        return rounded

    @cached_property
    def _screen(self) -> Tensors:
        def make() -> Tensors:
            outer = group_tensors(self._model, self._manifest, OUTER, self._model.dtype)
            weights, states = self._weights, self._inputs(self._layers)
            screen = make_screen(outer.get("head", outer["embedding"]), weights, states)
            settings, sample = screenings(weights, states), states[:: max(1, len(states) // SCREEN_TOKENS) | 1]
            costs = screen_costs(weights, self._matrix(screen), settings, sample)
            return {"screen": screen, "settings": torch.tensor([astuple(each) for each in settings]), "costs": costs}

        return self._work.tensors("screen", make)

    def _matrix(self, screen: torch.Tensor) -> Matrix:
        return Matrix(screen, None, in_out=True, packing=Packing(self._manifest.config.vocab, CODEBOOK))
