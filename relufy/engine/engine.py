"""`Engine`: text generation, chat and streaming on top of `EngineCore`."""

import logging
import os
import reprlib
import threading
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from relufy.counts import common_prefix
from relufy.engine.core import EngineCore
from relufy.engine.grammar.calls import answer_grammar
from relufy.engine.grammar.constraint import Constraint, Grammars
from relufy.engine.grammar.matcher import Matcher, Vocabulary
from relufy.engine.loading import LoadedModel, load
from relufy.engine.options import RuntimeOptions
from relufy.engine.sampling.logits_processors import make_generation_rules
from relufy.engine.sampling.params import LOOKUP, OFF, SamplingParams
from relufy.engine.sampling.sampler import Sampler
from relufy.engine.sequence import LENGTH, Drafter, Generation, Request, Sequence
from relufy.engine.speculation.drafters import DraftModel, ModelDrafter, PromptLookup, load_draft_model
from relufy.engine.text.prompts import encode_chat, encode_prompt, one_turn
from relufy.engine.text.reply import Reply
from relufy.engine.text.reply_parser import Part, ReplyFormat, Segment
from relufy.engine.text.reply_reader import ReplyReader
from relufy.errors import UserError, check_integer
from relufy.formats.generation_config import stop_strings
from relufy.models.checkpoint.hub import locate
from relufy.models.checkpoint.location import address_of
from relufy.models.tokenizer.chat_format import ChatFormat
from relufy.models.tokenizer.chat_template import Messages
from relufy.models.tokenizer.loading import has_tokenizer
from relufy.models.tokenizer.quick import QuickTokenizer

# A chat template that opens a thinking block does so within this many tokens of the end of the prompt.
THINKING_LOOKBACK_TOKENS = 16
Prompt = str | Iterable[int]
log = logging.getLogger(__name__)


class Engine(EngineCore):
    """The inference engine. Create one with `Engine.load`.

    Calls from several threads, and streams that are open at the same time, are batched together.
    """

    def __init__(self, name: str, model: LoadedModel, options: RuntimeOptions) -> None:
        super().__init__(model, options)
        self.name = name
        self._draft_model_lock = threading.Lock()
        self._draft_models: dict[str, DraftModel] = {}
        self._warm_up()

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: str | None = None,
        dtype: str | torch.dtype | None = None,
        backend: str | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> "Engine":
        """Load an export or a checkpoint, by path or Hub id. `options` are the remaining fields of `RuntimeOptions`."""
        settings = RuntimeOptions(device, dtype, backend, **options)
        return cls.from_options(locate(os.fspath(path), revision), settings)

    @classmethod
    def from_options(cls, name: str, options: RuntimeOptions, tokenizer: QuickTokenizer | None = None) -> "Engine":
        """Load a model. Pass its `tokenizer` if that is already loaded. Otherwise it is loaded on first use."""
        engine = cls(address_of(name), load(name, options), options)
        if tokenizer is not None:
            engine.tokenizer = tokenizer
        return engine

    def add_request(
        self, prompt: Iterable[int], params: SamplingParams, follows: Generation | None = None
    ) -> Generation:
        """Queue a prompt for generation. `follows` is the previous turn of the same conversation, if any."""
        (sequence,) = self.new_sequences(prompt, params)
        known = 0
        if follows:
            sequence.sampler.random = follows.sampler.random
            known = 0 if follows.pruned else common_prefix(follows.ids[:-1], sequence.ids)
        return self.add(sequence, known)

    def new_sequences(
        self,
        prompt: Iterable[int],
        params: SamplingParams,
        count: int = 1,
        grammars: Grammars | None = None,
        form: ReplyFormat | None = None,
    ) -> list[Generation]:
        """Create `count` sequences that continue one prompt, ready to be passed to `add`.

        `grammars` overrides the JSON schema in `params`. `form` describes the tool calls that a reply may contain.
        """
        ids = self.checked(prompt)
        manifest = self.manifest
        max_new_tokens = params.token_limit(self.max_context)
        check_integer("A token id in logit_bias", max(params.bias_arrays[0], default=0), 0, manifest.usable_ids - 1)
        grammars = grammars or self.grammars_for(params)
        form = self._reply_format(ids, params, form or ReplyFormat(), bool(grammars and grammars.answer))
        settings = self._generation_settings(params, form)
        model_stop_ids = self.stop_ids(params.chat)
        stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else model_stop_ids)}
        replies = self.template.reply_spans(ids, model_stop_ids) if params.chat and manifest.dense_prompt else []
        sequences: list[Generation] = []
        for choice in range(count):
            rules = make_generation_rules(
                settings, len(ids), max_new_tokens, manifest.stop_ids, params.repetition_window
            )
            constraint = Constraint(grammars, form, model_stop_ids) if grammars else None
            sampler = Sampler(params, manifest.usable_ids, len(ids), rules, constraint, stop_ids, choice)
            sequence = Generation(
                list(ids), params, sampler, stop_ids, min(len(ids) + max_new_tokens, self.max_context + 1)
            )
            sequence.format = form
            sequence.replies = replies
            sequence.drafter = self._drafter(ids, params)
            sequence.stop_checker = self.reader(sequence) if self._stop_strings(params) else None
            sequences.append(sequence)
        return sequences

    def add_as_one_request(self, sequences: Collection[Sequence]) -> None:
        """Queue the sequences as one request, so that together they get the same scheduling share as any other."""
        request = Request()
        for sequence in sequences:
            sequence.request = request
            self.add(sequence)

    def grammars_for(self, params: SamplingParams) -> Grammars | None:
        if params.json_schema is None:
            return None
        lark = answer_grammar(params.json_schema)
        return Grammars(self.vocabulary, Matcher(self.vocabulary, lark))

    def generate(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> Any:
        """Return the completion: a string for a text prompt, or a list of token ids for token ids.

        `options` are the fields of `SamplingParams`.
        """
        return self.generate_batch([prompt], max_new_tokens, **options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], max_new_tokens: int | None = None, **options: Any) -> list[Any]:
        """Run the prompts as one batch and return what `generate` would return for each."""
        if isinstance(prompts, str | bytes | set | dict) or not isinstance(prompts, Iterable):
            raise UserError(f"The prompts are {reprlib.repr(prompts)}. Give a list of texts, or of lists of ids.")
        params = SamplingParams(max_new_tokens, **options)
        given = list(prompts)
        grammars = self.grammars_for(params)
        # Validate every prompt before queueing any of them.
        sequences = [self.new_sequences(self.encode(each, params), params, 1, grammars)[0] for each in given]
        self.add_as_one_request(sequences)
        self.wait(sequences)
        return [
            self._full_text(sequence) if isinstance(prompt, str) else list(self.tokens(sequence))
            for prompt, sequence in zip(given, sequences, strict=True)
        ]

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> Iterator[Any]:
        """Yield the completion as it is generated: text fragments for a text prompt, or token ids for token ids."""
        params = SamplingParams(max_new_tokens, **options)
        ids = self.encode(prompt, params)

        def pieces() -> Iterator[Any]:  # The request is queued only once the stream is read.
            sequence = self.add_request(ids, params)
            yield from self.text(sequence) if isinstance(prompt, str) else self.tokens(sequence)

        return pieces()

    def chat(self, messages: Messages, max_new_tokens: int | None = None, **options: Any) -> Reply:
        """Return the reply to a list of messages, each with a `role` and `content`.

        Any thinking is returned separately, in the reply's `reasoning_content`.
        """
        params = replace(SamplingParams(max_new_tokens, **options), chat=True)
        return Reply.of(self.segments(self.add_request(self.encode_chat(messages, params.thinking), params)))

    def logits(self, token_ids: Iterable[int], start: int = 0, prompt: bool = False) -> torch.Tensor:
        """Return the decode-path logits for the token ids, [len - start, vocab] in fp32. See `add_scoring`."""
        self.wait([sequence := self.add_scoring(token_ids, start, prompt)])
        return sequence.logits

    def encode(self, prompt: Prompt, params: SamplingParams | None = None) -> list[int]:
        if params and params.chat:
            if not isinstance(prompt, str):
                raise UserError("chat=True takes a message's text. Leave it out when the prompt is token ids.")
            return self.encode_chat(one_turn(prompt), params.thinking)
        if params and params.thinking is not None:
            raise UserError("thinking= is for chats, since the chat template switches it. Add chat=True.")
        return self.checked(
            encode_prompt(self.tokenizer, prompt, self.max_context) if isinstance(prompt, str) else prompt
        )

    def encode_chat(self, messages: Messages, thinking: bool | None = None) -> list[int]:
        return self.checked(encode_chat(self.template, messages, self.max_context, thinking))

    def tokens(self, sequence: Generation) -> Generator[int, None, None]:
        """Yield a sequence's output token ids as they are generated. Closing or dropping the generator aborts it."""
        given = sequence.prompt_length

        def ready() -> object:
            return sequence.finish_reason or given < sequence.settled

        try:
            while True:
                self.run_until(ready)
                if given == sequence.settled:
                    break
                yield sequence.ids[given]
                given += 1
        finally:
            self.abort(sequence)
        if sequence.error:
            raise sequence.error
        self._warn_if_truncated(sequence)

    def segments(self, sequence: Generation, tokens: Iterable[int] | None = None) -> Generator[Segment, None, None]:
        """Yield the thinking and text segments of a sequence's output, or of `tokens` if they are given."""
        try:
            reader = self.reader(sequence)
            for token in tokens or self.tokens(sequence):
                yield from reader.push(token)
            yield from reader.flush()
        finally:
            self.abort(sequence)

    def text(self, sequence: Generation) -> Generator[str, None, None]:
        with closing(self.segments(sequence)) as segments:
            yield from (each.text for each in segments if each.part is Part.TEXT)

    def reader(self, sequence: Generation) -> ReplyReader:
        """Create a reader for the sequence's output. It omits the stop token, even if that is not a special token."""
        params = sequence.params
        prompt = sequence.ids[: sequence.prompt_length]
        hidden = {*params.stop_token_ids, *(self.stop_ids(chat=True) if params.chat else ())}
        return ReplyReader(
            self.tokenizer, prompt, sequence.format, self._stop_strings(params), hidden, params.min_tokens
        )

    def stop_ids(self, chat: bool) -> Collection[int]:
        return self.template.stop_ids if chat else self.manifest.stop_ids

    @cached_property
    def tokenizer(self) -> Any:
        return QuickTokenizer(self.name)

    @cached_property
    def template(self) -> ChatFormat:
        return ChatFormat(self.tokenizer, self.manifest.stop_ids)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer.whole, self.manifest.stop_ids)

    def _full_text(self, sequence: Generation) -> str:
        return Reply.of(self.segments(sequence)) if sequence.params.chat else "".join(self.text(sequence))

    def _reply_format(self, prompt: list[int], params: SamplingParams, form: ReplyFormat, json: bool) -> ReplyFormat:
        if not params.chat:
            return replace(form, json_answer=json)
        tags = self.template.thinking_tags
        prompt_tail = self.tokenizer.decode(prompt[-THINKING_LOOKBACK_TOKENS:]).rstrip()
        starts_thinking = form.starts_thinking or bool(tags and prompt_tail.endswith(tags.start))
        tag_tokens = self.template.tag_tokens(bool(form.calls))
        return replace(form, thinking=tags, starts_thinking=starts_thinking, json_answer=json, tag_tokens=tag_tokens)

    def _generation_settings(self, params: SamplingParams, form: ReplyFormat) -> dict[str, Any]:
        settings = dict(self.manifest.generation)
        if params.repetition_penalty is not None:
            settings["repetition_penalty"] = params.repetition_penalty
        # The chat template cannot turn thinking off, so suppress the token that opens it.
        if params.thinking is False and (tags := form.thinking) and not tags.in_template:
            start_tag_ids = [token for token, tag in form.tag_tokens.items() if tag == tags.start]
            settings["suppress_tokens"] = [*settings.get("suppress_tokens", ()), *start_tag_ids]
        return settings

    def _stop_strings(self, params: SamplingParams) -> list[str]:
        """Return the request's stop strings and those of the generation config.

        The latter are treated like the model's EOS tokens, so `ignore_eos` disables them.
        """
        model_stops = [] if params.ignore_eos else stop_strings(self.manifest.generation)
        return [*params.stops, *(model_stops if model_stops and has_tokenizer(self.name) else ())]

    def _drafter(self, prompt: list[int], params: SamplingParams) -> Drafter | None:
        """Return the drafter for speculative decoding, or None if it is off.

        It is off by default on a GPU, where rounding depends on the batch, so the text would depend on the timings
        that set the draft lengths.
        """
        name = os.fspath(params.speculate or (LOOKUP if self.backend == "cpu" else OFF))
        if name in (LOOKUP, OFF):
            return PromptLookup(prompt, self.step_costs) if name == LOOKUP else None
        with self._draft_model_lock:
            if name not in self._draft_models:
                self._draft_models[name] = load_draft_model(locate(name), self.name, self)
        return ModelDrafter(self._draft_models[name], self.step_costs)

    def _warm_up(self) -> None:
        """Compile the kernels and initialize the libraries, so that the first request does not pay for it."""
        on_gpu = self.model.weights.device.type == "cuda"
        # A GPU uses different kernels for short and long prompts.
        prompt_lengths = [3, 40] if on_gpu else [2] if self.backend == "cpu" else []
        for length in prompt_lengths:
            ids = min(length, self.max_context) * [0]
            self.add_scoring(ids, max(0, len(ids) - 2), prompt=True)
            while self.step():
                pass
        self.reset_prefix_cache()

    def _warn_if_truncated(self, sequence: Generation) -> None:
        generated = sequence.settled - sequence.prompt_length
        if sequence.finish_reason != LENGTH or not generated:
            return
        if generated < sequence.params.token_limit(self.max_context):
            log.warning(
                f"Stopped after {generated} new tokens: the context of {self.max_context} is full (see --max-context)."
            )
        elif sequence.params.chat:
            log.warning(f"The reply is cut after {generated:,} tokens. Raise --max-new-tokens for the rest.")
