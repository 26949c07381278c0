"""Draw docs/speed.svg from the README's table, which compare_llama_cpp.py prints. Needs the plots extra."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
# Runtime, format, MB, decoding with its range, ..., the perplexity over the original's.
ROW = re.compile(r"^\| (\S+) ([^|]+) \| [\d,]+ \| (\S+) \((\S+) to (\S+)\) \|.* \| ([\d.]+)x \|$", re.MULTILINE)
MARKERS = {"relufy": "oC0", "llama.cpp": "sC1"}


def main() -> None:
    axes = (figure := Figure(figsize=(7.5, 4.2), layout="constrained")).subplots()
    series = {}
    for runtime, name, *numbers in ROW.findall((ROOT / "README.md").read_text()):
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
        figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
