"""The page that `measure-sparsity --report` writes. It holds no script, and fetches nothing."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from relufy.errors import UserError
from relufy.evaluation.neurons import NeuronWatcher
from relufy.formats.packing import WEIGHT_BYTES
from relufy.models.checkpoint.location import public_name
from relufy.models.cost import bytes_by_plan
from relufy.models.families.family import SITES, Family
from relufy.models.plan import Plan

MARK = b'<meta name="generator" content="relufy">'
MEMORIES = {"A laptop": 50, "A workstation": 200, "A GPU": 1000}  # round figures, in GB/s
HEAD_FORMATS = {"bf16": "bf16", "int8": "int8", "int4": "int8"}  # by --weights


@dataclass(frozen=True)
class Chart:
    """Shares against x. Both axes run from 0 to 1."""

    x_title: str
    x_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]


def check_report_path(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"--report {path} is not a file in a folder that exists. Give a name like report.html.")
    if path.exists():
        with path.open("rb") as file:
            if (start := file.read(512)) and MARK not in start:
                raise UserError(f"--report {path} exists, and relufy did not write it. Choose another name.")


def write_report(
    path: Path,
    name: str,
    data: Sequence[str],
    plan: Plan,
    family: Family,
    found: dict[str, Any],
    neurons: NeuronWatcher,
) -> None:
    """`found` is the command's result."""
    template = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    ).from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    served, plans = neurons.served(), (Plan.for_stage(0, family.config.layers), plan)
    page = template.render(
        name=public_name(name),
        data=", ".join(public_name(os.path.expanduser(each)) for each in data),
        plan=plan,
        found=found,
        sites=SITES,
        by_layer=_by_layer(found["layers"]),
        histograms=[
            (each, each.counts.tolist(), rules["down"].threshold if plan.stage else 0.0)
            for each, rules in zip(neurons.histograms, plan.layers, strict=True)
        ],
        hot_and_cold=_hot_and_cold(served),
        hottest_fifth=served[(len(served) - 1) // 5],
        aggregated=_aggregated(found["aggregated_sparsity"]),
        memories=MEMORIES,
        traffic={
            kind: [
                bytes_by_plan(family, each, found["layers"], WEIGHT_BYTES[kind], WEIGHT_BYTES[head]) for each in plans
            ]
            for kind, head in HEAD_FORMATS.items()
        },
    )
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(page, "utf-8", errors="replace")  # a file's name need not be UTF-8
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _by_layer(layers: list[dict[str, float]]) -> Chart:
    last = max(1, len(layers) - 1)
    ticks = [(layer / last, str(layer)) for layer in range(0, len(layers), math.ceil(len(layers) / 12))]
    return Chart("Layer", ticks, {site: [(at / last, each[site]) for at, each in enumerate(layers)] for site in SITES})


def _hot_and_cold(served: list[float]) -> Chart:
    count = len(served) - 1
    points = [(step / 100, served[step * count // 100]) for step in range(101)]
    ticks = [(fifth / 5, f"{fifth / 5:.0%}") for fifth in range(6)]
    return Chart(
        "Each layer's neurons, busiest first", ticks, {"measured": points, "if all were alike": [(0, 0), (1, 1)]}
    )


def _aggregated(unused: dict[str, float]) -> Chart:
    places = [index / max(1, len(unused) - 1) for index in range(len(unused))]
    ticks, points = list(zip(places, unused, strict=True)), list(zip(places, unused.values(), strict=True))
    return Chart("Tokens in a row", ticks, {"unused": points})
