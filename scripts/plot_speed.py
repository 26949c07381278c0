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
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    # The first model has the left side to itself.
    panels: dict[str, Any] = figure.subplot_mosaic([[models[0], other] for other in models[1:]] or [models])
    for model, axes in panels.items():
        for runtime, marker in MARKERS.items():
            own = sorted((row for row in rows if (row["model"], row["runtime"]) == (model, runtime)), key=_kl)
            speeds = [[float(row[key]) for row in own] for key in ("slowest", "decode_tokens_per_s", "fastest")]
            spread = [[b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(speeds)]
            if own:
                axes.errorbar(list(map(_kl, own)), speeds[1], spread, fmt=marker, elinewidth=0.8, label=runtime)
            for index, row in enumerate(own if runtime == "llama.cpp" else ()):
                # Names go below, since ik_llama.cpp is above, and at two depths, so that no two overlap.
                place, offset = (_kl(row), speeds[0][index]), (0, -18 if index % 2 else -9)
                axes.annotate(row["format"], place, offset, textcoords="offset points", size=7, ha="center")
        axes.set(title=model, ylabel="Decoding, tokens/s")
        axes.margins(0.1)
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    panels[models[0]].legend(loc="lower right")
    figure.supxlabel("KL from the original, in nats per token (further left is better)", size=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "relufy"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
