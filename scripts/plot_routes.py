"""Draw docs/routes.svg from docs/routes.csv. Needs the plots extra."""

import csv
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    axes = (figure := Figure(figsize=(7.5, 5.2), layout="constrained")).subplots()
    models: dict[str, list[tuple[float, float]]] = {}
    _, *rows = csv.reader((DOCS / "routes.csv").read_text("utf-8").splitlines())
    for index, (model, route, skipped, ratio) in enumerate(sorted(rows, key=lambda row: float(row[3]))):
        models.setdefault(model, []).append(point := (float(skipped), float(ratio)))
        rise = 4 if index % 2 else -9  # Alternate, so that the labels of close points do not overlap.
        axes.annotate(route, point, xytext=(7, rise), textcoords="offset points", fontsize=8)
    for (model, points), marker in zip(models.items(), "os^", strict=False):
        axes.scatter(*zip(*points, strict=True), marker=marker, label=f"SmolLM2-{model}")
    axes.set(xlabel="Block weights skipped, %", ylabel="Perplexity ratio to the original")
    axes.set(xlim=(18, 65), ylim=(0.95, 2.8))
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "relufy"}):
        figure.savefig(DOCS / "routes.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
