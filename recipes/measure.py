"""measure-sparsity: the zeros of a checkpoint on some text, and what they save."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from relufy.data.corpus import Corpus
from relufy.data.windows import count_tokens
from relufy.evaluation.neurons import NeuronWatcher
from relufy.evaluation.report import check_report_path, write_report
from relufy.evaluation.survey import survey
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config, load_model
from relufy.models.cost import blocks_skipped, dense_multiply_adds, multiply_adds
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.progress import Progress, silent

SPANS = (1, 2, 4, 8, 16, 32, 64, 128)


def measure_sparsity(
    name: str,
    *,
    data: Sequence[str],
    text_column: str | None,
    tokens: int,
    seq_len: int | None,
    seed: int,
    compute: Compute,
    report: Path | None = None,
    progress: Progress = silent,
) -> dict[str, Any]:
    config = load_config(name)
    if report:
        check_report_path(report)
    corpus = Corpus(metadata_of(name), data, text_column, seq_len)
    windows = corpus.read("held-out", tokens, seed, compute, progress)
    neurons = NeuronWatcher(model := load_model(name))
    with neurons.watching() if report else nullcontext():
        found = survey(model, windows, compute, progress, spans=SPANS)
    family, plan, layers = family_of(config), history_of(config).plan, found.zeros.layers()
    sparse, dense = multiply_adds(family, plan, layers), dense_multiply_adds(family)
    aggregated = {str(span): shares for span, shares in found.zeros.aggregated().items()}
    result = {
        "sparsity": found.zeros.sites(),
        "layers": layers,
        "data": corpus.report(),
        "tokens": count_tokens(windows),
        "perplexity": found.perplexity,
        "weights_read": sparse / dense,
        "blocks_skipped": blocks_skipped(family, plan, layers),
        "multiply_adds": round(sparse),
        "dense_multiply_adds": round(dense),
        "aggregated_sparsity": {span: sum(shares) / len(shares) for span, shares in aggregated.items()},
        "aggregated_by_layer": aggregated,
    }
    if report:
        write_report(report, name, data, plan, family, result, neurons)
    return result | {"report": report and str(report)}
