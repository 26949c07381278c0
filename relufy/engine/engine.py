"""`Engine`: generation from an export or a checkpoint."""

import logging
import operator
import os
import reprlib
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

import torch

from relufy.counts import parse_size
from relufy.engine.decoder import Decoder, finite
from relufy.engine.lazy_prefill import decoder_for
from relufy.engine.lazy_schedule import Schedule
from relufy.engine.loading import Loaded, load
from relufy.engine.logits_processors import processor_for
from relufy.engine.sampler import Sampler
from relufy.engine.text import check_fits, encode_prompt, stream_text
from relufy.engine.turns import Text, Turns
from relufy.errors import UserError, check_integer
from relufy.formats.storage import metadata_of
from relufy.hardware import parse_dtype, use_threads
from relufy.kernels.choice import choose_backend
from relufy.models.chat_template import ChatTemplate
from relufy.models.location import address_of
from relufy.models.tokenizer import load_tokenizer

NEW_TOKENS = 64
log = logging.getLogger(__name__)


class Engine:
    """Make one with `Engine.load`. Calls from several threads, and streams that are open together, take turns."""

    def __init__(
        self, name: str, decoder: Decoder, backend: str, loaded: Loaded | None = None, lazy: Schedule | None = None
    ) -> None:
        self.backend, self.max_context = backend, decoder.cache.slots
        self._name, self._decoder, self._manifest = name, decoder, decoder.weights.manifest
        self._loaded = loaded or Loaded(decoder.weights, decoder.cache)
        self._turns = Turns(decoder.cache, self._loaded.lock(backend))
        self._schedule, self._latest = lazy, decoder  # the latter is that of the newest text

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str | None = None,
        *,
        max_context: int | None = None,
        threads: int | None = None,
        dense: bool = False,
        autotune: bool = False,
        predictors: bool = True,
        gpu_budget: str | int | None = None,
        lazy: bool | str = False,
    ) -> "Engine":
        """Open an export, a checkpoint or a hub model, and compile the kernels if this machine has not yet."""
        name, budget = os.fspath(path), None if gpu_budget is None else parse_size(gpu_budget)
        backend, target = choose_backend(backend, device)
        if autotune and (backend, target.type) != ("triton", "cuda"):
            raise UserError(f"--autotune is for the triton backend on a GPU, and this is {backend} on {target}.")
        if not isinstance(lazy, bool | str | None):
            raise UserError(f"lazy is {lazy!r}. Give True, False, or a schedule like '12:0.2,21:0.1'.")
        metadata = metadata_of(name)
        schedule = Schedule.parse(None if lazy is True else lazy, metadata.config.layers) if lazy else None
        if max_context is not None:
            check_integer("--max-context", max_context, 1)
        slots = metadata.slots(max_context)
        activations = parse_dtype(str(dtype or metadata.activations(target)))
        use_threads(threads)
        loaded = load(metadata, slots, activations, target, predictors and not dense, budget, bool(lazy))
        return cls(address_of(name), loaded.decoder(backend, dense, autotune), backend, loaded, schedule)

    def generate(self, prompt: str | Iterable[int], max_new_tokens: int | None = None, **options: Any) -> Any:
        """The continuation: a string for a text prompt, a list of ids for ids. The options are those of `stream`."""
        with self._turns.alone():
            pieces = self.stream(prompt, max_new_tokens, **options)
            return "".join(pieces) if isinstance(prompt, str) else list(pieces)

    def stream(
        self,
        prompt: str | Iterable[int],
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        ignore_eos: bool = False,
        chat: bool = False,
    ) -> Iterator[Any]:
        """Yield the continuation as it is made: pieces of text for a text prompt, ids for ids.

        By default that is up to 64 tokens, or in a chat the whole reply.
        """
        sampler = Sampler(temperature, top_p, top_k, seed, repetition_penalty)
        if max_new_tokens is not None:
            check_integer("max_new_tokens", max_new_tokens, 0)
        if not isinstance(prompt, str):
            if chat:
                raise UserError("chat=True takes a message's text. Ids are continued as they are, so leave it out.")
            return self._continue(self._checked(prompt), max_new_tokens, sampler, ignore_eos)
        with self._turns.alone():
            ids = self._checked(encode_prompt(self._tokenizer, prompt, chat, self.max_context))
        return self._text_of(ids, self._continue(ids, max_new_tokens, sampler, ignore_eos, chat), chat)

    def logits(self, token_ids: Iterable[int]) -> torch.Tensor:
        """[len, vocab] in fp32, computed token by token through the decode kernels."""
        return self._logits_after(self._checked(token_ids), 0)

    def _logits_after(self, ids: list[int], start: int) -> torch.Tensor:
        """From position `start` on. Unless that is 0, the ids up to it are a prompt, and only the rest are decoded."""
        with self._turns.turn(Text()):
            decoder, logits = self._start(start + 1), torch.empty(len(ids) - start, self._manifest.config.vocab)
            decoder.cache.clear()
            logits[0] = decoder.prefill(ids[: start + 1]) if start else decoder.decode(ids[0], 0)
            for position in range(start + 1, len(ids)):
                logits[position - start] = decoder.decode(ids[position], position)
        return finite(logits)

    def _start(self, prompt_tokens: int) -> Decoder:
        self._latest = decoder_for(prompt_tokens, self._decoder, self._schedule)
        return self._latest

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._name)

    @cached_property
    def _reply_stops(self) -> set[int | None]:
        """The template is asked again, since an earlier export's manifest may lack its token."""
        return {*self._manifest.stop_ids, ChatTemplate(self._tokenizer).turn_end()}

    def _stops(self, chat: bool) -> Collection[int | None]:
        return self._reply_stops if chat else self._manifest.stop_ids

    def _text_of(self, prompt: list[int], tokens: Iterable[int], chat: bool) -> Iterator[str]:
        """The token that ends a reply is no part of it, even where the tokenizer does not call it special."""
        hidden = self._reply_stops if chat else ()
        return stream_text(self._tokenizer, prompt, (token for token in tokens if token not in hidden))

    def _checked(self, token_ids: Iterable[int]) -> list[int]:
        try:
            if isinstance(token_ids, bytes | bytearray | memoryview | set | dict):
                raise TypeError
            ids = [operator.index(token) for token in token_ids]
        except TypeError:
            shown = reprlib.repr(token_ids)
            raise UserError(f"The prompt is {shown}. Give a flat list of token ids, or to generate, a str.") from None
        check_fits(ids, self.max_context)
        vocab = self._manifest.config.vocab
        for token in ids:
            if not 0 <= token < vocab:
                raise UserError(f"Token id {token} is outside the model's vocabulary of {vocab}.")
        return ids

    def _continue(
        self,
        prompt: list[int],
        count: int | None,
        sampler: Sampler,
        ignore_eos: bool,
        chat: bool = False,
        shared: int = 0,
    ) -> Iterator[int]:
        """The prompt's first `shared` ids are those that the last text put in the cache."""
        count = (self.max_context + 1 if chat else NEW_TOKENS) if count is None else count
        manifest, ids, text, stops = self._manifest, list(prompt), Text(), () if ignore_eos else self._stops(chat)
        process = processor_for(manifest.generation | sampler.settings, len(prompt), count, manifest.stop_ids)

        def choose(logits: torch.Tensor) -> int:
            return sampler.choose((process(ids, finite(logits)) if process else finite(logits))[: manifest.usable_ids])

        with self._turns.turn(text):
            kept = self._latest.reusable(shared) if shared else 0
            decoder = self._start(len(prompt) - kept)
            token, text.tokens = choose(decoder.prefill(prompt, kept)), len(ids)
        for made in range(1, count + 1):
            yield token
            if token in stops or made == count:
                if chat and token not in stops:
                    log.warning(f"The reply is cut after {made:,} tokens. Raise --max-new-tokens for the rest.")
                return
            if (position := len(ids)) == self.max_context:
                log.warning(f"Stopped after {made} new tokens: the context of {position} is full (see --max-context).")
                return
            ids.append(token)
            with self._turns.turn(text):
                greedy = sampler.greedy and not process
                token = decoder.decode_greedily(token, position) if greedy else choose(decoder.decode(token, position))
                text.tokens = len(ids)
