"""bench: time a model in turns with its dense self and a baseline. Each model has a process, which gives its memory."""

import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from multiprocessing import get_context
from statistics import median
from typing import Any

import torch

from relufy.engine.engine import Engine
from relufy.engine.loading import CPU, Loaded
from relufy.engine.text import encode_prompt
from relufy.errors import JobStopped, UserError
from relufy.evaluation.bytes_read import Bandwidth, bytes_per_token
from relufy.formats.storage import metadata_of, open_weights
from relufy.hardware import use_threads
from relufy.kernels.cache import Cache
from relufy.kernels.choice import choose_backend
from relufy.models.tokenizer import has_tokenizer, load_tokenizer
from relufy.progress import Progress, silent
from relufy.recipes.run import TimedTokens

SPARSE, EXACT, DENSE = "sparse", "exact", "dense"  # the second is the first without predictors or --lazy
PROMPT = "The old lighthouse keeper climbed the stairs one last time, and as the ships came in he began to tell of"


@dataclass(frozen=True)
class _Job:
    model: str
    prompt: tuple[int, ...]
    new_tokens: int
    options: tuple[tuple[str, Any], ...]  # of Engine.load


def bench(
    name: str,
    *,
    baseline: str | None,
    prompt: str | None,
    prompt_tokens: int | None,
    new_tokens: int,
    rounds: int,
    engine_options: dict[str, Any],
    progress: Progress = silent,
) -> dict[str, Any]:
    backend, device = choose_backend(engine_options["backend"], engine_options["device"])
    threads = use_threads(engine_options["threads"])
    job = _job(name, prompt, prompt_tokens, new_tokens, engine_options)
    variants = {SPARSE: (job, SPARSE), DENSE: (job, DENSE)}
    if baseline:
        variants["baseline"] = (
            _job(baseline, prompt, len(job.prompt), new_tokens, engine_options | {"lazy": False}),
            SPARSE,
        )
    with ExitStack() as stack:
        jobs = dict.fromkeys(job for job, _ in variants.values())
        pools = {job: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for job in jobs}

        def of_each(work: Callable[[_Job, str], Any]) -> dict[str, Any]:
            try:
                return {name: pools[each[0]].submit(work, *each).result() for name, each in variants.items()}
            except BrokenProcessPool as error:
                raise JobStopped("A model's process was killed, most likely for lack of memory.") from error

        progress("Timing", 0, rounds + 1)
        if of_each(_predicts)[SPARSE] or engine_options["lazy"]:
            variants[EXACT] = job, EXACT
        of_each(_generate)  # to warm up
        bandwidth, timings, rates = Bandwidth(device), [], []
        for done in range(1, rounds + 1):
            progress("Timing", done, rounds + 1)
            timings.append(of_each(_generate))
            rates.append(bandwidth.gb_per_s())
        peaks, sizes = of_each(_peak_memory), of_each(_bytes_read)
        progress("Timing", rounds + 1, rounds + 1)
    found = {}
    for variant, (each, _) in variants.items():
        waits, speeds, _ = zip(*(timing[variant] for timing in timings), strict=True)
        # Round by round, so that a slow spell of the machine weighs on both sides.
        speedups = [timing[SPARSE][1] / speed for timing, speed in zip(timings, speeds, strict=True)]
        found[variant] = {
            "model": each.model,
            "decode_tokens_per_s": median(speeds),
            "decode_range": [min(speeds), max(speeds)],
            "sparse_speedup": median(speedups),
            "sparse_speedup_range": [min(speedups), max(speedups)],
            "bytes_per_token": sizes[variant],
            "gb_per_s": sizes[variant] * median(speeds) / 1e9,
            "ttft_s": median(waits),
            "peak_memory_bytes": peaks[variant],
        }
    setting = {"backend": backend, "threads": threads, "prompt_tokens": len(job.prompt), "new_tokens": new_tokens}
    return setting | {"rounds": rounds, "bandwidth_gb_per_s": median(rates), "variants": found}


def _job(name: str, prompt: str | None, length: int | None, new_tokens: int, options: dict[str, Any]) -> _Job:
    metadata = metadata_of(name)
    limit = metadata.slots(options["max_context"])
    if prompt or has_tokenizer(name):
        ids = encode_prompt(load_tokenizer(name), prompt or PROMPT, False, limit)
    else:
        ids = list(range(min(metadata.config.vocab, 16)))
    length = length or len(ids)
    if length + new_tokens - 1 > limit:
        raise UserError(
            f"A prompt of {length:,} tokens and {new_tokens:,} new ones pass the context of {limit:,} that {name} has. "
            "Lower --prompt-tokens or --max-new-tokens, or raise --max-context as far as the model allows."
        )
    return _Job(name, tuple(islice(cycle(ids), length)), new_tokens, tuple(options.items()))


@cache
def _engine(job: _Job, variant: str) -> Engine:
    options = dict(job.options)
    if variant == SPARSE:
        return Engine.load(job.model, **options)
    sparse = _engine(job, SPARSE)
    loaded = sparse._loaded.without_predictors()
    return Engine(
        job.model, loaded.decoder(sparse.backend, variant == DENSE, options["autotune"]), sparse.backend, loaded
    )


def _predicts(job: _Job, variant: str) -> bool:
    return _engine(job, variant)._decoder.weights.predicts


def _generate(job: _Job, variant: str) -> tuple[float | None, float | None, list[int]]:
    tokens = TimedTokens(_engine(job, variant).stream(job.prompt, job.new_tokens, ignore_eos=True))
    ids = list(tokens)
    return tokens.ttft_s, tokens.decode_tokens_per_s, ids


def _peak_memory(job: _Job, variant: str) -> int:
    if (device := _engine(job, variant)._decoder.weights.device).type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _bytes_read(job: _Job, variant: str) -> float:
    engine, fed = _engine(job, variant), _generate(job, variant)[2][:-1]
    loaded, skips = engine._loaded, variant != DENSE and engine.backend != "reference"
    if loaded.cold:  # counting needs the whole model in one place
        kv = Cache(loaded.weights.manifest, loaded.cache.slots, loaded.cache.keys.dtype, CPU)
        loaded = Loaded(open_weights(job.model, CPU, loaded.weights.predicts), kv)
    return bytes_per_token(loaded.weights, loaded.cache, [*job.prompt, *fed], len(fed), dense=not skips)
