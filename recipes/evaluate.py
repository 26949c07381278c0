"""evaluate: a model's perplexity and task scores, optionally compared with a baseline's."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from relufy.data.corpus import Corpus, window_length
from relufy.data.questions import TEST
from relufy.data.windows import count_tokens
from relufy.engine.cache.memory import SHORT_CONTEXT
from relufy.engine.engine import Engine
from relufy.engine.options import RuntimeOptions
from relufy.errors import UserError
from relufy.evaluation.answers import OF_A_KIND, AnswerTest, scores, through_engine
from relufy.evaluation.compare import compare
from relufy.evaluation.loss import activation_bytes
from relufy.evaluation.scorers import Scorer, through_runtime, through_transformers
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute
from relufy.models.attention import without_cudnn_attention
from relufy.models.checkpoint.gguf.padding import unpadded_vocabulary
from relufy.models.checkpoint.loading import load_model
from relufy.models.checkpoint.location import is_export
from relufy.models.offload import resident_if_fits
from relufy.models.tokenizer.loading import has_tokenizer, load_tokenizer
from relufy.progress import Progress, silent
from relufy.text_options import TextOptions

LAZY_PROMPT = 7 / 8  # --lazy affects only prompts, so this fraction of each window is prefilled and the rest is scored.
MAX_QUESTIONS_PER_KIND = 10_000


def evaluate(
    name: str,
    *,
    baseline: str | None,
    tasks: Sequence[str],
    answers: bool = False,
    limit: int | None,
    text: TextOptions,
    compute: Compute,
    options: RuntimeOptions,
    progress: Progress = silent,
) -> dict[str, Any]:
    """An export runs in the runtime. So does a checkpoint, if any of `options` needs the runtime."""
    corpus = Corpus.of(metadata_of(name), text)
    runtime_flags = options.backend, options.dense, options.autotune, options.gpu_budget, options.lazy, options.kv_cache
    in_runtime = is_export(name) or any(runtime_flags) or options.max_kl is not None
    if (options.max_context or corpus.seq_len) < corpus.seq_len:
        raise UserError(
            f"--max-context is below the sequence length of {corpus.seq_len} tokens. Raise it, or lower --seq-len."
        )
    if baseline:
        _check_comparable(name, baseline, corpus)
    suite = _load_tasks(list(tasks), limit) if tasks else None
    test: Any = _answer_test(name, limit, text.seed, options) if answers else None
    windows = corpus.read("held-out", text.tokens, text.seed, compute, progress)

    def load_engine(path: str, plain: bool = False) -> Engine:
        # A task's requests are truncated to the context. A short context leaves GPU memory for the baseline.
        context = options.max_context or max(corpus.seq_len, min(metadata_of(path).config.context, SHORT_CONTEXT))
        own = replace(options, lazy=False, max_kl=None) if plain else options
        return Engine.from_options(path, replace(own, max_context=context, cache_tokens=context))

    models = {"": load_engine(name) if in_runtime else load_model(name)}
    if baseline:
        models["baseline_"] = load_engine(baseline, True) if is_export(baseline) else load_model(baseline)
    ours, *theirs = (_scorer(model, compute) for model in models.values())
    activations = max(activation_bytes(metadata_of(each).config, corpus.seq_len) for each in (name, baseline) if each)
    with ExitStack() as resident:
        for model in models.values():
            if not isinstance(model, Engine):
                resident.enter_context(resident_if_fits(model, compute, activations))
        metrics = compare(ours, theirs[0] if theirs else None, windows, progress, LAZY_PROMPT if options.lazy else 0)
    result: dict[str, Any] = {
        **metrics,
        "data": corpus.report(),
        "tokens": count_tokens(windows),
        "backend": models[""].backend if in_runtime else "transformers",
    }
    for prefix, path in zip(models, (name, baseline), strict=False) if test else ():
        # Generation needs the runtime, so a checkpoint is loaded into it temporarily.
        generate = through_engine(
            models[prefix] if isinstance(models[prefix], Engine) else load_engine(str(path), True)
        )
        result[f"{prefix}answers"] = scores(test.marks(generate, progress))
        del generate
    for prefix in list(models) if suite else ():
        result[f"{prefix}tasks"] = _task_scores(suite, models.pop(prefix), name, compute)
    return result


def _scorer(model: Any, compute: Compute) -> Scorer:
    return through_runtime(model) if isinstance(model, Engine) else through_transformers(model, compute)


def _check_comparable(name: str, baseline: str, corpus: Corpus) -> None:
    ours, theirs = metadata_of(name).config, metadata_of(baseline).config
    window_length(theirs.context, corpus.seq_len)
    words = [unpadded_vocabulary(load_tokenizer(each)) for each in (name, baseline) if has_tokenizer(each)]
    if ours.vocab != theirs.vocab or any(each != words[0] for each in words):
        raise UserError(
            f"--baseline {baseline} has another vocabulary than {name}, so their probabilities cannot be compared."
        )


def _answer_test(name: str, limit: int | None, seed: int, options: RuntimeOptions) -> Any:
    if limit and limit > MAX_QUESTIONS_PER_KIND:
        raise UserError(
            f"--limit is {limit:,}, and --answers asks at most {MAX_QUESTIONS_PER_KIND:,} per kind. Lower it."
        )
    test = AnswerTest(load_tokenizer(name), limit or OF_A_KIND, TEST, seed)
    if (context := metadata_of(name).context(options.max_context)) < test.context:
        raise UserError(f"--answers needs a context of {test.context} tokens, and this one is {context}.")
    return test


def _load_tasks(names: list[str], limit: int | None) -> Any:
    if not find_spec("lm_eval"):
        raise UserError("--tasks needs lm-eval. Install relufy with its `tasks` extra, or `pip install lm-eval`.")
    from relufy.evaluation.tasks import Tasks

    return Tasks(names, limit)


def _task_scores(suite: Any, model: Any, name: str, compute: Compute) -> dict[str, dict[str, float]]:
    """Tasks make thousands of short requests, so a checkpoint moves to the device whole while they run."""
    if isinstance(model, Engine):
        return suite.scores(model, load_tokenizer(name))
    for weight in model.parameters():  # `model.to` would also downcast the RoPE frequencies.
        weight.data = weight.data.to(compute.dtype)
    with without_cudnn_attention():
        scores = suite.scores(model.to(compute.device), load_tokenizer(name))
    model.cpu()
    return scores
