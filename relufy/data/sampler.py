"""Sampling text from a model for calibration and training, from a memory-mapped int8 copy where that is possible."""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from relufy.engine.engine import Engine
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.params import OFF, SamplingParams
from relufy.errors import NotFinite
from relufy.formats.storage import metadata_of, write_export
from relufy.formats.translate import describe, int8_group, unsupported_settings
from relufy.hardware import Compute, check_room
from relufy.models.attention import without_cudnn_attention
from relufy.models.checkpoint.loading import load_config, load_model, open_blocks
from relufy.models.cost import cache_bytes, count_weights, matrix_weights
from relufy.progress import Progress

CONTEXT, MAX_SEQUENCES, TYPICAL_LENGTH = 1024, 32, 256
# The KV cache may take about as much memory as calibrating one block does, so a job's peak does not grow with depth.
CACHE_BYTES_PER_WEIGHT, MIN_CACHE_BYTES = 16, 128 << 20


@dataclass(frozen=True)
class Request:
    """A prompt to continue at temperature 1, until it has `length` ids or one of `stop_ids` is drawn."""

    prompt: list[int]
    length: int
    seed: str
    stop_ids: Sequence[int] = ()  # The one that is drawn is not part of the result.
    banned_ids: Sequence[int] = ()


# Returns each request's prompt and continuation. It calls its second argument with the number of ids so far.
Sampler = Callable[[Sequence[Request], Callable[[int], None]], list[list[int]]]


def open_engine(folder: Path, compute: Compute, max_sequences: int = MAX_SEQUENCES) -> Engine:
    """Load an export for use within a block-wise job."""
    config = metadata_of(str(folder)).config
    context = min(CONTEXT, config.context)
    block = max(sum(matrix_weights(config, layer).values()) for layer in range(config.layers))
    tokens = max(CACHE_BYTES_PER_WEIGHT * block, MIN_CACHE_BYTES) // cache_bytes(config, torch.bfloat16, 1)
    tokens = min(max(tokens, context), max_sequences * context)
    sequences = min(max_sequences, tokens // min(context, TYPICAL_LENGTH))
    options = RuntimeOptions(str(compute.device), max_context=context, max_sequences=sequences, cache_tokens=tokens)
    return Engine.from_options(str(folder), options)


@contextmanager
def open_sampler(
    name: str, tokenizer: Any, compute: Compute, scratch: Path | None, progress: Progress
) -> Iterator[Sampler]:
    """Yield a sampler of a checkpoint. Its int8 copy is written in `scratch`, or else in the temporary folder."""
    config = load_config(name)
    if compute.device.type != "cpu" or unsupported_settings(config):
        needs = {"sampling its own text": count_weights(config) * compute.dtype.itemsize}
        check_room(compute.device, needs, "Give --data your own text.")
        yield partial(sample_with_transformers, load_model(name, dtype=compute.dtype, device=str(compute.device)))
        return
    source = open_blocks(name)
    manifest = replace(describe(source.model, tokenizer), generation={})

    def report(task: str, done: int, total: int, note: str = "") -> None:
        progress("Quantizing a copy to sample from", done, total)

    with TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        write_export(Path(folder), manifest, partial(int8_group, source, manifest), None, report)
        engines = [open_engine(Path(folder), compute)]
        yield lambda *arguments: sample_with_engine(engines[0], *arguments)
        engines.clear()  # This frees the KV cache and unmaps the files, though the caller still holds the sampler.


def sample_with_engine(engine: Engine, requests: Sequence[Request], report: Callable[[int], None]) -> list[list[int]]:
    usable, sequences = engine.manifest.usable_ids, []
    for request in requests:
        params = SamplingParams(
            request.length - len(request.prompt),
            temperature=1.0,
            seed=zlib.crc32(request.seed.encode()),
            ignore_eos=True,
            stop_token_ids=request.stop_ids,
            logit_bias={each: -100.0 for each in request.banned_ids if each < usable} or None,
            speculate=OFF,
        )
        sequences.append(engine.add_request(request.prompt, params))
    while engine.step():
        report(sum(len(each.ids) for each in sequences))
    engine.wait(sequences)
    return [_until_stop(request, each.ids) for request, each in zip(requests, sequences, strict=True)]


@torch.inference_mode()
@without_cudnn_attention()  # The keys grow by one at every position.
def sample_with_transformers(model: Any, requests: Sequence[Request], report: Callable[[int], None]) -> list[list[int]]:
    """All rows advance together, and a row that is still within its prompt ignores what was drawn for it."""
    device, rows, past = model.device, [list(each.prompt) for each in requests], dict[str, Any]()
    generator = torch.Generator(device).manual_seed(zlib.crc32(requests[0].seed.encode()))
    bias = torch.zeros(len(rows), model.config.vocab_size, device=device)
    for row, request in zip(bias, requests, strict=True):
        row[list(request.banned_ids)] = -math.inf
    for position in range(1, max(each.length for each in requests)):
        output = model(torch.tensor([[row[position - 1]] for row in rows], device=device), use_cache=True, **past)
        past = {key: output[key] for key in output if key != "logits"}  # transformers is renaming its cache.
        # Inverting the CDF takes one random number a row, where torch.multinomial takes one for each logit.
        cumulative = (output.logits[:, -1].float() + bias).softmax(-1).cumsum(-1)
        if not cumulative[:, -1].isfinite().all():
            raise NotFinite("A logit of the original model")
        draws = torch.rand(len(rows), 1, generator=generator, device=device) * cumulative[:, -1:]
        for row, drawn in zip(rows, torch.searchsorted(cumulative, draws)[:, 0].tolist(), strict=True):
            if len(row) == position:
                row.append(drawn)
        report((position + 1) * len(rows))
    return [_until_stop(request, row[: request.length]) for request, row in zip(requests, rows, strict=True)]


def _until_stop(request: Request, ids: list[int]) -> list[int]:
    stops = (at for at in range(len(request.prompt), len(ids)) if ids[at] in request.stop_ids)
    return ids[: next(stops, None)]
