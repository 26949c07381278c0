"""The HTML report of `measure-sparsity --report`. It has no scripts and loads no external resources."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from relufy.errors import UserError
from relufy.evaluation.neurons import NeuronStatistics
from relufy.formats.weight_formats import WEIGHT_BYTES
from relufy.models.checkpoint.location import public_name
from relufy.models.checkpoint.originals import public_sources
from relufy.models.cost import block_weights, weights_read
from relufy.models.plan import Plan
from relufy.models.spec import SITES, ModelConfig

MARK = b'<meta name="generator" content="relufy">'
MEMORIES = {"A laptop": 50, "A workstation": 200, "A GPU": 1000}  # Typical bandwidths in GB/s.
HEAD_FORMATS = {"bf16": "bf16", "int8": "int8", "int4": "int8"}  # The LM head's format, by value of --weights.


@dataclass(frozen=True)
class Chart:
    """A line chart. Both axes run from 0 to 1."""

    x_title: str
    x_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]


def check_report_path(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"--report {path} is not a file in a folder that exists. Give a name such as report.html.")
    if path.exists():
        with path.open("rb") as file:
            if (start := file.read(512)) and MARK not in start:
                raise UserError(f"--report {path} exists, and relufy did not write it. Choose another name.")


def write_report(
    path: Path,
    name: str,
    data: Sequence[str],
    plan: Plan,
    config: ModelConfig,
    found: dict[str, Any],
    neurons: NeuronStatistics,
) -> None:
    """`found` is the command's result."""
    template = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    ).from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    dense_and_sparse = block_weights(config), weights_read(config, plan, found["layers"])
    page = template.render(
        name=public_name(name),
        data=", ".join(public_sources(data)),
        plan=plan,
        found=found,
        sites=SITES,
        by_layer=_by_layer(found["layers"]),
        histograms=[
            (layer, each, each.counts.tolist(), plan.layers[layer]["down"].threshold if plan.stage else 0.0)
            for layer, each in sorted(neurons.histograms.items())
        ],
        hot_and_cold=_hot_and_cold(neurons),
        hottest_fifth=neurons.hottest_share(20),
        aggregated=_aggregated(found["aggregated_sparsity"]),
        memories=MEMORIES,
        traffic={
            kind: [
                count * WEIGHT_BYTES[kind] + config.vocab * config.hidden_size * WEIGHT_BYTES[head]
                for count in dense_and_sparse
            ]
            for kind, head in HEAD_FORMATS.items()
        },
    )
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(page, "utf-8", errors="replace")  # A file name may not be valid UTF-8.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _by_layer(layers: list[dict[str, float]]) -> Chart:
    last = max(1, len(layers) - 1)
    ticks = [(layer / last, str(layer)) for layer in range(0, len(layers), math.ceil(len(layers) / 12))]
    return Chart(
        "Layer",
        ticks,
        {site: [(at / last, each[site]) for at, each in enumerate(layers) if site in each] for site in SITES},
    )


def _hot_and_cold(neurons: NeuronStatistics) -> Chart:
    points = [(percent / 100, neurons.hottest_share(percent)) for percent in range(101)]
    ticks = [(fifth / 5, f"{fifth / 5:.0%}") for fifth in range(6)]
    return Chart("Each layer's neurons, hottest first", ticks, {"measured": points, "uniform": [(0, 0), (1, 1)]})


def _aggregated(unused: dict[str, float]) -> Chart:
    places = [index / max(1, len(unused) - 1) for index in range(len(unused))]
    ticks, points = list(zip(places, unused, strict=True)), list(zip(places, unused.values(), strict=True))
    return Chart("Consecutive tokens", ticks, {"unused": points})
