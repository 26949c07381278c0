"""bench: interleaved timings of sparse, dense and baseline decoding. A process per model isolates peak memory."""

import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice
from multiprocessing import get_context
from statistics import median
from typing import Any

import torch

from relufy.engine.cache.kv_cache import count_blocks
from relufy.engine.cache.memory import SHORT_CONTEXT
from relufy.engine.engine import Engine
from relufy.engine.loading import CPU
from relufy.engine.options import RuntimeOptions
from relufy.engine.text.prompts import encode_prompt
from relufy.errors import JobStopped, UserError
from relufy.evaluation.bytes_read import Bandwidth, bytes_per_token
from relufy.evaluation.speed import Timing, time_batch
from relufy.formats.storage import metadata_of, open_weights
from relufy.hardware import use_threads
from relufy.kernels.batch import BLOCK_SIZE
from relufy.kernels.choice import choose_backend
from relufy.models.tokenizer.loading import has_tokenizer, load_tokenizer
from relufy.progress import Progress, silent

SPARSE, EXACT, DENSE = "sparse", "exact", "dense"  # EXACT is SPARSE without predictors or --lazy.
PROMPT = "The old lighthouse keeper climbed the stairs one last time, and as the ships came in he began to tell of"


@dataclass(frozen=True)
class _Job:
    model: str
    prompts: tuple[tuple[int, ...], ...]
    new_tokens: int
    options: RuntimeOptions


def bench(
    name: str,
    *,
    baseline: str | None,
    prompt: str | None,
    prompt_tokens: int | None,
    new_tokens: int,
    rounds: int,
    batch: int,
    options: RuntimeOptions,
    progress: Progress = silent,
) -> dict[str, Any]:
    (backend, device), threads = choose_backend(options.backend, options.device), use_threads(options.threads)
    job = _job(name, prompt, prompt_tokens, new_tokens, batch, replace(options, dense=False))
    variants = {SPARSE: (job, SPARSE), DENSE: (job, DENSE)}
    if baseline:
        plain = replace(job.options, lazy=False, max_kl=None)
        variants["baseline"] = _job(baseline, prompt, len(job.prompts[0]), new_tokens, batch, plain), SPARSE
    with ExitStack() as stack:
        jobs = dict.fromkeys(job for job, _ in variants.values())
        pools = {job: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for job in jobs}

        def run_all(work: Callable[[_Job, str], Any]) -> dict[str, Any]:
            try:
                return {name: pools[each[0]].submit(work, *each).result() for name, each in variants.items()}
            except BrokenProcessPool as error:
                raise JobStopped("A model's process was killed, most likely for lack of memory.") from error

        progress("Timing", 0, rounds + 1)
        if run_all(_predicts)[SPARSE] or options.lazy:
            variants[EXACT] = job, EXACT
        run_all(_generate)  # Warm up.
        bandwidth, timings, rates = Bandwidth(device), [], []
        for done in range(1, rounds + 1):
            progress("Timing", done, rounds + 1)
            timings.append(run_all(_generate))
            rates.append(bandwidth.gb_per_s())
        peaks, sizes = run_all(_peak_memory), run_all(_bytes_read)
        progress("Timing", rounds + 1, rounds + 1)
    found = {}
    for variant, (each, _) in variants.items():
        waits, speeds = ([getattr(timing[variant], key) for timing in timings] for key in ("ttft_s", "tokens_per_s"))
        # Ratios are taken within each round, so that a temporary slowdown affects both sides.
        speedups = [timing[SPARSE].tokens_per_s / speed for timing, speed in zip(timings, speeds, strict=True)]
        requests = [wait + batch * (new_tokens - 1) / speed for wait, speed in zip(waits, speeds, strict=True)]
        found[variant] = {
            "model": each.model,
            "decode_tokens_per_s": median(speeds),
            "decode_range": [min(speeds), max(speeds)],
            "sparse_speedup": median(speedups),
            "sparse_speedup_range": [min(speedups), max(speedups)],
            "bytes_per_token": sizes[variant],
            "gb_per_s": sizes[variant] * median(speeds) / 1e9,
            "ttft_s": median(waits),
            "request_s": median(requests),
            "request_range": [min(requests), max(requests)],
            "peak_memory_bytes": peaks[variant],
        }
    setting = {"backend": backend, "threads": threads, "prompt_tokens": len(job.prompts[0]), "new_tokens": new_tokens}
    return setting | {"batch": batch, "rounds": rounds, "bandwidth_gb_per_s": median(rates), "variants": found}


def _job(
    name: str, prompt: str | None, length: int | None, new_tokens: int, batch: int, options: RuntimeOptions
) -> _Job:
    metadata = metadata_of(name)
    limit = metadata.context(options.max_context)
    if prompt or has_tokenizer(name):
        ids = encode_prompt(load_tokenizer(name), prompt or PROMPT, limit)
    else:
        ids = list(range(min(metadata.config.vocab, 16)))
    length = length or len(ids)
    if length + new_tokens - 1 > limit:
        raise UserError(
            f"A prompt of {length:,} tokens and {new_tokens:,} new ones pass the context of {limit:,} that {name} has. "
            "Lower --prompt-tokens or --max-new-tokens, or raise --max-context as far as the model allows."
        )
    # Identical prompts would share their sparsity pattern and flatter the batch. Each starts at a later offset, and
    # once the offsets run out, its token ids are shifted too.
    starts = (divmod(index * max(1, len(ids) // batch), len(ids)) for index in range(batch))
    prompts = tuple(
        tuple((token + shift) % metadata.config.vocab for token in islice(cycle(ids), start, start + length))
        for shift, start in starts
    )
    # The KV cache fits the whole batch, so that no sequence has to wait.
    room = batch * count_blocks(length + new_tokens) * BLOCK_SIZE
    if batch > 1 or length + new_tokens > SHORT_CONTEXT:
        options = replace(options, cache_tokens=max(room, options.max_context or 0), max_sequences=batch)
    return _Job(name, prompts, new_tokens, options)


@cache
def _engine(job: _Job, variant: str) -> Engine:
    if variant == SPARSE:
        return Engine.from_options(job.model, job.options)
    options = replace(job.options, predictors=False, lazy=False, dense=variant == DENSE)
    return Engine(job.model, _engine(job, SPARSE).model, options)


def _predicts(job: _Job, variant: str) -> bool:
    weights = _engine(job, variant).model.weights
    return weights.predicts or bool(weights.approximate_head)


def _generate(job: _Job, variant: str) -> Timing:
    return time_batch(_engine(job, variant), job.prompts, job.new_tokens)


def _peak_memory(job: _Job, variant: str) -> int:
    if (device := _engine(job, variant).model.weights.device).type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return peak_memory()


def peak_memory() -> int:
    """Return this process's peak resident memory in bytes."""
    try:
        import resource
    except ImportError:  # Windows lacks this module, and is the only platform where psutil reports the peak.
        import psutil

        return getattr(found := psutil.Process().memory_info(), "peak_wset", found.rss)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _bytes_read(job: _Job, variant: str) -> float:
    engine, texts = _engine(job, variant), [ids[:-1] for ids in _generate(job, variant).texts]
    if (model := engine.model).cold:  # Counting needs the whole model on one device.
        weights = open_weights(job.model, CPU, _predicts(job, variant), job.options.max_kl)
        model = replace(model, weights=weights, cold=None, backend=model.backend.replace("triton", "cpu"))
    return bytes_per_token(model, replace(engine.options, autotune=False), texts, job.new_tokens - 1)
