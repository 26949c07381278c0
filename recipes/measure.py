"""measure-sparsity: the activation sparsity of a checkpoint or an export, and the reads that it saves."""

from pathlib import Path
from typing import Any

from relufy.data.corpus import Corpus
from relufy.data.windows import count_tokens
from relufy.engine.options import RuntimeOptions
from relufy.evaluation.loss import activation_bytes
from relufy.evaluation.neurons import NeuronStatistics
from relufy.evaluation.report import check_report_path, write_report
from relufy.evaluation.sparsity import mean_by_site
from relufy.evaluation.survey import BATCH_TOKENS, survey, survey_export
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_model
from relufy.models.checkpoint.location import is_export
from relufy.models.cost import block_weights, dense_multiply_adds, multiply_adds, weights_read
from relufy.models.offload import resident_if_fits
from relufy.progress import Progress, silent
from relufy.text_options import TextOptions

SPANS = (1, 2, 4, 8, 16, 32, 64, 128)


def measure_sparsity(
    name: str,
    *,
    text: TextOptions,
    compute: Compute,
    options: RuntimeOptions,
    report: Path | None = None,
    progress: Progress = silent,
) -> dict[str, Any]:
    """An export runs through the runtime with `options`. See `survey_export` for what is counted."""
    metadata = metadata_of(name)
    if report:
        check_report_path(report)
    corpus = Corpus.of(metadata, text)
    windows = corpus.read("held-out", text.tokens, text.seed, compute, progress)
    neurons = NeuronStatistics()
    observers = [neurons] if report else []
    if is_export(name):
        found = survey_export(name, windows, options, progress, SPANS, observers)
    else:
        activations = activation_bytes(metadata.config, max(corpus.seq_len, BATCH_TOKENS))
        with resident_if_fits(model := load_model(name), compute, activations):
            found = survey(model, windows, compute, progress, spans=SPANS, observers=observers)
    config, plan, layers = metadata.config, metadata.history.plan, found.zeros.layers()
    read = weights_read(config, plan, layers) if found.weights_read is None else found.weights_read
    sparse, dense = multiply_adds(config, read), dense_multiply_adds(config)
    aggregated = {str(span): shares for span, shares in found.zeros.aggregated().items()}
    result = {
        "sparsity": mean_by_site(layers),
        "layers": layers,
        "data": corpus.report(),
        "tokens": count_tokens(windows),
        "perplexity": found.perplexity,
        "weights_read": sparse / dense,
        "blocks_skipped": 1 - read / block_weights(config),
        "multiply_adds": round(sparse),
        "dense_multiply_adds": dense,
        "aggregated_sparsity": {span: sum(shares) / len(shares) for span, shares in aggregated.items()},
        "aggregated_by_layer": aggregated,
    }
    if report:
        write_report(report, name, text.data, plan, config, result, neurons)
    return result | {"report": report and str(report)}
