"""What `optimize` chooses from: each matrix in int4 and int8, the approximate LM head, and the cost of each."""

from dataclasses import astuple
from functools import cached_property
from pathlib import Path

import torch

from relufy.calibration.optimize.approximate_head import head_costs, head_settings, quantize_head
from relufy.calibration.pipeline.choices import Choice, Choices, Option
from relufy.calibration.pipeline.sensitivity import SENSITIVITY_TOKENS, estimate_sensitivity
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.calibration.quantization.blocks import quantize_blocks
from relufy.formats.groups import Group, Tensors, matrices_of
from relufy.formats.manifest import Manifest, Screening
from relufy.formats.storage import open_weights, read_export_group
from relufy.formats.translate import float_group, projection_weights
from relufy.formats.weights import Weights
from relufy.models.block import Block
from relufy.progress import Progress

INT4, INT8 = range(2)  # A matrix's options.
HEAD_TOKENS = 1024  # The approximate head's settings are compared on this many.
# The backward sweep costs three forward passes, so it uses this share of the text. By default that is ten windows,
# which reach every domain.
SENSITIVITY_SHARE = 0.4
# GPTQ's error is estimated on its own calibration text, and is larger on any other. At equal bytes, this factor gave
# SmolLM2-135M-Instruct's worst domain a KL of 0.094, where 1 gave 0.102 and 2.5 gave 0.094 with more in the others.
UNSEEN_TEXT_FACTOR = 1.6


class QuantizedCandidates:
    """`int8` is the model's export with `manifest`, whose added thresholds are all zero."""

    def __init__(self, pipeline: Pipeline, manifest: Manifest, int8: Path, windows: list[torch.Tensor]) -> None:
        self._pipeline, self._manifest, self._int8, self._windows = pipeline, manifest, int8, windows
        self._int4 = quantize_blocks(pipeline, manifest, windows, keep_inputs=True)

    def choices(self, progress: Progress) -> Choices:
        windows, config = self._windows, self._manifest.config
        count = max(1, min(round(SENSITIVITY_SHARE * len(windows)), SENSITIVITY_TOKENS // len(windows[0])))
        pipeline, plan = self._pipeline.reporting_to(progress), self._pipeline.source.history.plan
        sensitivity = estimate_sensitivity(pipeline, plan, windows[:count], self._int4, self._dequantized)
        formats: list[dict[str, list[Option]]] = []
        for layer, (mlp, kls) in enumerate(zip(config.mlps, sensitivity.quantization_kl.tolist(), strict=True)):
            int4, int8 = self._int4.result(layer), matrices_of(read_export_group(self._int8, layer))
            formats.append({})
            for name, kl in zip(self._manifest.site_layouts(layer), kls, strict=True):
                small, large = (mlp.active_share(name) * each[name].weight.nbytes for each in (int4, int8))
                formats[-1][name] = [Option(UNSEEN_TEXT_FACTOR * kl, small), Option(0, large)]
        heads = [Option(0, self._weights.head.weight.nbytes), *(Option(*each[:2]) for each in self._head["costs"])]
        return Choices(config, plan, sensitivity, formats, heads)

    def screening(self, choice: Choice) -> Screening | None:
        return Screening(*self._head["settings"][choice.head - 1]) if choice.head else None

    def head_effect(self, screening: Screening, states: torch.Tensor) -> dict[str, float]:
        """Return what the approximate head alone changes, for those outputs of the last block."""
        kl, _, agreement = head_costs(self._weights, self._head["matrix"], [screening], states)[0].tolist()
        return {"kl": kl, "top1_agreement": agreement}

    def group(self, choice: Choice, layer: int | None) -> Group:
        int8 = dict(read_export_group(self._int8, layer))
        if layer is None:
            return int8 | ({"screen": self._head["matrix"]} if choice.head else {})
        int4 = self._int4.result(layer)
        return int8 | {matrix: int4[matrix] for matrix, option in choice.formats[layer].items() if option == INT4}

    def _dequantized(self, block: Block) -> Tensors:
        int4, layouts = self._int4.result(block.layer), self._manifest.site_layouts(block.layer)
        return {name: projection_weights(int4[name].dequantize(), block, name, layouts[name]) for name in layouts}

    @cached_property
    def _weights(self) -> Weights:
        return open_weights(str(self._int8), torch.device("cpu"))

    @cached_property
    def _head(self) -> Result:
        def compute() -> Result:
            source, states = self._pipeline.source, self._int4.outputs()
            outer = matrices_of(float_group(source, self._manifest, None))
            matrix = quantize_head(outer.pop("head" if "head" in outer else "embedding").weight, self._weights, states)
            settings, sample = head_settings(self._weights, states), states[:: max(1, len(states) // HEAD_TOKENS) | 1]
            costs = head_costs(self._weights, matrix, settings, sample).tolist()
            return {"matrix": matrix, "settings": list(map(astuple, settings)), "costs": costs}

        return self._int4.cache.get("approximate-head", compute)
