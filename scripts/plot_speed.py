"""Draw docs/speed.svg from docs/speed.csv, which holds compare_llama_cpp.py's figures. Needs the plots extra."""

import csv
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
MARKERS = {"relufy": "oC0", "llama.cpp": "sC1"}


def main() -> None:
    axes = (figure := Figure(figsize=(7.5, 4.2), layout="constrained")).subplots()
    series = {}
    _, *rows = csv.reader((DOCS / "speed.csv").read_text("utf-8").splitlines())
    for runtime, name, *numbers in rows:
        speed, slowest, fastest, ratio = map(float, numbers)
        spread = [[speed - slowest], [fastest - speed]]
        series[runtime] = axes.errorbar(speed, ratio, xerr=spread, fmt=MARKERS[runtime], elinewidth=0.8)
        axes.annotate(name, (speed, ratio), xytext=(0, 7), textcoords="offset points", fontsize=8, ha="center")
    axes.set(xlabel="Decoding, tokens/s (further right is faster)", ylabel="Perplexity over the original's")
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(series.values(), series, loc="upper left")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "relufy"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
