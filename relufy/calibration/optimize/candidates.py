"""What `optimize` chooses from: each matrix in its formats, the approximate LM head, and the cost of each."""

from dataclasses import astuple
from functools import cached_property, partial
from pathlib import Path

import torch

from relufy.calibration.optimize.approximate_head import head_costs, head_settings, quantize_head
from relufy.calibration.optimize.choices import INT8, Choice, Choices, FixedItem, Layout, Option, PlaneItem
from relufy.calibration.optimize.observers import observe_backward, observe_forward
from relufy.calibration.optimize.plane_costs import PlaneCosts, trimmed
from relufy.calibration.pipeline.sensitivity import SENSITIVITY_TOKENS
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.errors import NotFinite
from relufy.formats.bit_planes import PLANES
from relufy.formats.groups import Group, matrices_of
from relufy.formats.manifest import IN_OUT, Manifest, Screening
from relufy.formats.storage import open_weights, read_export_group
from relufy.formats.translate import float_group
from relufy.formats.weights import Matrix, Weights
from relufy.models.cost import matrix_weights
from relufy.progress import Progress

HEAD_TOKENS = 512  # The approximate head's settings are compared on this many.
HEADER_BYTES = 4096  # More than a matrix in planes adds to its file's header and to the manifest.
# GPTQ's error is estimated on its own calibration text, and is larger on any other. At equal bytes, this factor gave
# SmolLM2-135M-Instruct's worst domain a KL of 0.094, where 1 gave 0.102 and 2.5 gave 0.094 with more in the others.
UNSEEN_TEXT_FACTOR = 1.6


class QuantizedCandidates:
    """`int8` is the model's export with `manifest`, whose added thresholds are all zero."""

    def __init__(
        self, pipeline: Pipeline, manifest: Manifest, int8: Path, windows: list[torch.Tensor], backward: Progress
    ) -> None:
        self._pipeline, self._manifest, self._int8, source = pipeline, manifest, int8, pipeline.source
        observe = partial(observe_forward, source, manifest)
        self.forward = pipeline.forward("inputs", windows, observe, "Running the calibration text", keep_inputs=True)
        sample = windows[: max(1, SENSITIVITY_TOKENS // len(windows[0]))]
        quantize = partial(observe_backward, source, manifest, self.forward)
        self._planes = pipeline.reporting_to(backward).backward("planes", sample, self.forward, quantize, "Quantizing")
        items, fixed, replaced = list[PlaneItem](), list[FixedItem](), 0
        for layer in range(manifest.config.layers):
            in_int8 = matrices_of(read_export_group(int8, layer))
            for name, layout in manifest.site_layouts(layer).items():
                size = in_int8[name].weight.nbytes
                if layout == IN_OUT:
                    items.append(self._plane_item(layer, name, size))
                else:
                    fixed.append(self._int4_item(layer, name, size))
                replaced += size
        screen = self._head["matrix"].weight.nbytes
        heads = [Option(kl, cost, screen) for kl, cost, _ in self._head["costs"]]
        fixed.append(FixedItem(None, "screen", [Option(0, self._weights.head.weight.nbytes, 0), *heads]))
        self.choices = Choices(items, fixed)
        # The size of an export apart from the choices' items.
        self.other_bytes = sum(file.stat().st_size for file in int8.iterdir()) - replaced + HEADER_BYTES * len(items)

    def screening(self, layout: Layout) -> Screening | None:
        return Screening(*self._head["settings"][layout.fixed[-1] - 1]) if layout.fixed[-1] else None

    def head_effect(self, screening: Screening, states: torch.Tensor) -> dict[str, float]:
        """Return what the approximate head alone changes, for a sample of those outputs of the last block."""
        kl, _, agreement = head_costs(self._weights, self._head["matrix"], [screening], _sample(states))[0].tolist()
        return {"kl": kl, "top1_agreement": agreement}

    def group(self, layout: Layout, layer: int | None) -> Group:
        group = dict(read_export_group(self._int8, layer))
        for item, planes, exact_rows in zip(self.choices.items, layout.planes, layout.exact_rows, strict=True):
            if item.layer == layer and planes != INT8:
                group[item.name] = trimmed(self._planes[layer][item.name], planes, exact_rows)
        for fixed, option in zip(self.choices.fixed, layout.fixed, strict=True):
            if fixed.layer == layer and option:
                group[fixed.name] = self._head["matrix"] if layer is None else self.forward.result(layer)["int4"]
        return group

    def cutoffs(self, choice: Choice) -> list[dict[str, list[float]]]:
        found = [dict[str, list[float]]() for _ in self._planes]
        for item, steps in zip(self.choices.items, choice.steps, strict=True):
            if steps:
                found[item.layer][item.name] = [item.costs.cutoffs[each].item() for each in enumerate(steps)]
        return found

    def weights_outside_planes(self) -> float:
        """Return how many weights a token reads of the matrices that cannot be in planes."""
        in_planes, total = {(each.layer, each.name) for each in self.choices.items}, 0.0
        for layer in range(self._manifest.config.layers):
            for name, count in matrix_weights(self._manifest.config, layer).items():
                if (layer, name) not in in_planes:
                    total += count * (self.forward.result(layer)["active"] if name == "up" else 1)
        return total

    def _plane_item(self, layer: int, name: str, int8_bytes: int) -> PlaneItem:
        result, mlp = self._planes[layer], self._manifest.config.mlps[layer]
        costs = PlaneCosts(*(result[f"{name}-{field}"] for field in PlaneCosts._fields))
        if not all(each.isfinite().all() for each in costs):
            raise NotFinite("A gradient on this text")
        matrix: Matrix = trimmed(result[name], PLANES, 0)
        rows, side = (
            len(matrix.weight) // mlp.experts_in(name),
            sum(each.nbytes for each in matrix.format.extras().values()),
        )
        return PlaneItem(
            layer, name, costs, rows, matrix.weight.nbytes // PLANES, side, int8_bytes, mlp.active_share(name)
        )

    def _int4_item(self, layer: int, name: str, int8_bytes: int) -> FixedItem:
        result = self.forward.result(layer)
        share, size = (
            result["active"] * self._manifest.config.mlps[layer].active_share(name),
            result["int4"].weight.nbytes,
        )
        kl = UNSEEN_TEXT_FACTOR * self._planes[layer]["int4-kl"]
        return FixedItem(layer, name, [Option(0, share * int8_bytes, int8_bytes), Option(kl, share * size, size)])

    @cached_property
    def _weights(self) -> Weights:
        return open_weights(str(self._int8), torch.device("cpu"))

    @cached_property
    def _head(self) -> Result:
        def compute() -> Result:
            source, states = self._pipeline.source, self.forward.outputs()
            outer = matrices_of(float_group(source, self._manifest, None))
            matrix = quantize_head(outer.pop("head" if "head" in outer else "embedding").weight, self._weights, states)
            settings, sample = head_settings(self._weights, states), _sample(states)
            costs = head_costs(self._weights, matrix, settings, sample).tolist()
            return {"matrix": matrix, "settings": list(map(astuple, settings)), "costs": costs}

        return self.forward.cache.get("approximate-head", compute)


def _sample(states: torch.Tensor) -> torch.Tensor:
    return states[:: max(1, len(states) // HEAD_TOKENS) | 1]
