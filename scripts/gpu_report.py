"""The results of gpu_bench.py as Markdown tables. A run that was cut short has only some of the sections."""

from collections.abc import Iterable, Sequence
from typing import Any


def table(result: dict[str, Any]) -> str:
    decoding = {f"dense baseline: {name}": found for name, found in result["dense"].items()} | result.get(
        "decoding", {}
    )
    kernels = {name: found["kernel_us"] for name, found in decoding.items() if "kernel_us" in found}
    batches = {f"{name}, {way}": row for name, rows in result.get("batches", {}).items() for way, row in rows.items()}
    training = result.get("training", {}).get("finetune", {}).get("variants", {})
    sections = [
        f"{result['device']}: {result['model']}. A copy moves {result['copy_gb_per_s']:.0f} GB/s.",
        _grid("Decoding", {name: _decoding_row(found) for name, found in decoding.items()}),
        _grid("Microseconds", result.get("kernel_us", {}) | kernels),
        _grid("Attention in microseconds, by context", result.get("attention_us", {})),
        _grid("Tokens/s, by batch size", batches),
        _grid("Seconds to the first token, by prompt length", result.get("prefill_s", {})),
        _grid("Fine-tuning", {name: _training_row(found) for name, found in training.items()}),
        *(f"FAILED: {failure}" for failure in result["failures"]),
    ]
    return "\n\n".join(filter(None, sections))


def _decoding_row(found: dict[str, Any]) -> dict[str, Any]:
    speedups = "; ".join(f"{ratio:.2f}x {name}" for name, ratio in found.get("speedups", {}).items())
    row = {"skipped": found.get("skipped"), "tokens/s": found["tokens_per_s"], "GB/s": found["gb_per_s"]}
    return row | {"speedups": speedups, "error": found.get("error")}


def _training_row(found: dict[str, Any]) -> dict[str, Any]:
    row = {key: found.get(key) for key in ("tokens_per_s", "tflops", "mfu", "micro_batch_tokens")}
    memory = {f"{key} GB": found.get(f"{key}_memory_bytes") for key in ("peak", "estimated")}
    return row | {key: size and size / 1e9 for key, size in memory.items()} | {"error": found.get("error")}


def _grid(title: str, rows: dict[str, dict[Any, Any]]) -> str:
    if not rows:
        return ""
    columns = list(next(iter(rows.values())))
    cells: Iterable[Sequence[object]] = ([name, *row.values()] for name, row in rows.items())
    return "\n".join(map(_line, [[title, *columns], ["---"] * (1 + len(columns)), *cells]))


def _line(cells: Sequence[object]) -> str:
    shown = ("" if cell is None else f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    return f"| {' | '.join(shown)} |"
