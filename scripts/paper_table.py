"""Take a model through stage 1 and stage 2 of "ReLU Strikes Back", and print its table. Needs the tasks extra."""

import argparse
import json
from pathlib import Path
from statistics import mean
from typing import Any

from demo import relufy

from relufy.cli.console import print_table

SPANS = ("1", "8", "32", "128")  # The span lengths for aggregated sparsity, in tokens.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", type=Path, default=Path("out/paper"), help="the folder for checkpoints and table.json")
    parser.add_argument("--data", default="refinedweb", help="the data for repair and fine-tuning")
    parser.add_argument("--text", default="self", help="held-out text, for sparsity and perplexity")
    parser.add_argument("--repair-tokens", default="128k")
    parser.add_argument(
        "--tune-tokens", help="fine-tune each stage on this many tokens; by default, only with --abrupt"
    )
    parser.add_argument("--abrupt", action="store_true", help="the paper's own recipe: no repair, and paper-stageN")
    parser.add_argument("--norm-sparsity", default="0.4")
    parser.add_argument("--stage1", help="an existing stage 1 checkpoint")
    parser.add_argument("--stage2", help="an existing stage 2 checkpoint")
    parser.add_argument("--tasks", default="paper", help="as for `relufy evaluate`")
    parser.add_argument("--limit", help="examples per task")
    parser.add_argument("--tokens", default="16384", help="the number of tokens to read from --text")
    return parser.parse_args()


def relufied(args: argparse.Namespace, stage: int) -> Path:
    """Both stages start from the original, so that stage 2 is repaired against it, and not against stage 1."""
    out, data = args.out / f"stage{stage}", ["--data", args.data, "--overwrite"]
    repair = ["--tokens", args.repair_tokens, *["--norm-sparsity", args.norm_sparsity] * (stage == 2)]
    relufy("convert", args.model, "--out", out, "--stage", stage, *data, *(["--no-repair"] if args.abrupt else repair))
    if args.abrupt or args.tune_tokens:
        budget = ["--tokens", args.tune_tokens] if args.tune_tokens else []
        config = f"paper-stage{stage}" if args.abrupt else "quick"
        relufy("finetune", out, "--out", out := args.out / f"stage{stage}-tuned", "--config", config, *budget, *data)
    return out


def measured(args: argparse.Namespace, model: object) -> dict[str, Any]:
    limit = ["--limit", args.limit] if args.limit else []
    tasks = relufy("evaluate", model, "--tasks", args.tasks, *limit, "--data", args.text, "--tokens", 64)["tasks"]
    scores = {task: found.get("acc", first_match(found)) for task, found in tasks.items()}
    zeros = relufy("measure-sparsity", model, "--data", args.text, "--tokens", args.tokens)
    return zeros | {"accuracy": {task: score for task, score in scores.items() if score is not None}}


def first_match(metrics: dict[str, float]) -> float | None:
    """A task of generated answers, as TriviaQA is, has an exact match under the name of its filter."""
    return next((value for name, value in metrics.items() if name.partition(",")[0] == "exact_match"), None)


def print_tables(models: dict[str, dict[str, Any]]) -> None:
    figures = [
        {f"zeros at {site}": f"{found['sparsity'][site]:.0%}" for site in ("qkv", "up", "down")}
        | {"multiply-adds, G": f"{found['multiply_adds'] / 1e9:.3g}", "perplexity": f"{found['perplexity']:.2f}"}
        | {task: f"{score:.1%}" for task, score in found["accuracy"].items()}
        | ({"zero-shot mean": f"{mean(found['accuracy'].values()):.1%}"} if found["accuracy"] else {})
        for found in models.values()
    ]
    print_table(("", *models), [(name, *(each[name] for each in figures)) for name in figures[0]])
    for name, found in models.items():
        if found["sparsity"]["down"] > 0.001:  # A dense model has a stray zero now and then.
            by_span = {span: each for span, each in found["aggregated_by_layer"].items() if span in SPANS}
            print(f"Aggregated sparsity of {name}: the neurons that no token of a span used.")
            layers = enumerate(zip(*by_span.values(), strict=True))
            rows = [(str(layer), *(f"{share:.1%}" for share in shares)) for layer, shares in layers]
            print_table(("layer", *(f"span of {span}" for span in by_span)), rows)


def main() -> None:
    args = parse_arguments()
    models = {"original": measured(args, args.model)}  # First, so that a task that cannot load costs no training.
    for stage, given in (1, args.stage1), (2, args.stage2):
        models[f"stage {stage}"] = measured(args, given or relufied(args, stage))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "table.json").write_text(json.dumps(models, indent=1))
    print_tables(models)


if __name__ == "__main__":
    main()
