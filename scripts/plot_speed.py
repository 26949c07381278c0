"""Draw docs/speed.svg from docs/speed.csv, which holds compare_llama_cpp.py's figures. Needs the plots extra."""

import csv
from itertools import pairwise
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
MARKERS = {"relufy": "o-C0", "llama.cpp": "sC1", "ik_llama.cpp": "^C2"}


def _kl(row: dict[str, str]) -> float:
    return float(row["kl"])


def main() -> None:
    rows = list(csv.DictReader((DOCS / "speed.csv").read_text("utf-8").splitlines()))
    models = list(dict.fromkeys(row["model"] for row in rows))
    figure = Figure(figsize=(11, 5), layout="constrained")
    # The first model has the left side to itself.
    panels: dict[str, Any] = figure.subplot_mosaic(
        [[models[0], *(models[first : first + 2] * 2)[:2]] for first in range(1, len(models), 2)] or [models]
    )
    for model, axes in panels.items():
        for runtime, marker in MARKERS.items():
            own = sorted((row for row in rows if (row["model"], row["runtime"]) == (model, runtime)), key=_kl)
            own = [row for row in own if "--kv-cache" not in row["format"]]  # The curve has one file's levels.
            seconds = [[float(row[key]) for row in own] for key in ("fastest_s", "request_s", "slowest_s")]
            spread = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(seconds)]
            if own:
                axes.errorbar(list(map(_kl, own)), seconds[1], spread, fmt=marker, elinewidth=0.8, label=runtime)
            for index, row in enumerate(own):
                if "--max-kl" not in row["format"]:
                    name, place = "default" if runtime == "relufy" else row["format"], (_kl(row), seconds[1][index])
                    axes.annotate(name, place, (5, 3), textcoords="offset points", size=7)
        axes.set(title=model, ylabel="Whole request, s")
        axes.margins(0.1)
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    panels[models[0]].legend(loc="lower right")
    figure.supxlabel("KL from the original, in nats per token (down and left is better)", size=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "relufy"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
