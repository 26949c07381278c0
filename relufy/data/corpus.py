"""Everything that --data names, checked before any weights load, and a report of what was read."""

import logging
import os
import random
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from relufy.data.documents import Chat
from relufy.data.domain_text import WINDOW, sample_by_domain
from relufy.data.domains import ByDomain, all_windows
from relufy.data.readers import read_pieces
from relufy.data.sampled import SampledText
from relufy.data.shards import Shard, Source, find_source
from relufy.data.stream import Encoder, Position, TokenStream
from relufy.data.windows import Windows, count_tokens
from relufy.errors import UserError
from relufy.hardware import Compute
from relufy.models.metadata import Metadata
from relufy.models.tokenizer.loading import has_tokenizer, load_tokenizer
from relufy.progress import Progress
from relufy.text_options import SELF, TextOptions

DEFAULT_SEQ_LEN = 512
HELD_OUT_TOKENS = 2048
SHARE_OF_SHORT_DATA = 4  # Data that has less to spare holds out at least one token in this many.
CHECKED_CHARS = 1 << 23
MOST_TOKENS = 10**8  # To sample, or to hold in memory from a stream that may have no end.
# Below the first, calibration is refused. Below the second, its result is poor.
FEWEST_TO_CALIBRATE, FEW_TO_CALIBRATE = 64, 1000
FILES_NAMED = 3  # For each remark. The rest are counted.
log = logging.getLogger(__name__)


def window_length(context: int, seq_len: int | None) -> int:
    if seq_len and seq_len > context:
        raise UserError(f"--seq-len {seq_len} is past the model's context of {context} tokens. Lower it.")
    return seq_len or min(DEFAULT_SEQ_LEN, context)


def check_calibration(tokens: int, job: str) -> None:
    if tokens < FEWEST_TO_CALIBRATE:
        raise UserError(
            f"{tokens} tokens are too few for {job}, which takes {FEWEST_TO_CALIBRATE} at the very least and wants "
            "thousands. Give more --tokens, or more --data."
        )
    if tokens < FEW_TO_CALIBRATE:
        log.warning(f"{tokens} tokens are few for {job}, so expect a poor result. Give several thousand.")


class Corpus:
    """`scratch` is the folder for the quantized copy that `self` text is sampled from."""

    def __init__(
        self,
        model: Metadata,
        names: Sequence[str],
        column: str | None,
        seq_len: int | None,
        scratch: Path | None = None,
    ) -> None:
        self._model, self._column, self._scratch, self._sampled_windows = model, column, scratch, 0
        self.seq_len = window_length(model.config.context, seq_len)
        self.names, self._noted = list(names), defaultdict[str, set[str]](set)
        self.sources = {name: find_source(name) for name in names if name != SELF}
        self.has_replies = False  # Whether the start of any file has a chat with an assistant's turn.
        for source in self.sources.values():
            self._check(source)
        self.left_out = {address: why for source in self.sources.values() for address, why in source.left_out.items()}
        self.names = [name for name in names if name == SELF or self.sources[name].shards]
        self._say_what_is_left_out()
        self.tokenizer = load_tokenizer(model.name) if self.sources or has_tokenizer(model.name) else None
        self._opened: list[Windows] = []

    @staticmethod
    def of(model: Metadata, text: TextOptions, scratch: Path | None = None) -> "Corpus":
        return Corpus(model, text.data, text.text_column, text.seq_len, scratch)

    @cached_property
    def sampled(self) -> SampledText:
        return SampledText(self._model.name, self._model.history, self._scratch)

    def sample_by_domain(
        self, name: str, tokens: int, seed: int, compute: Compute, progress: Progress
    ) -> tuple[list[torch.Tensor], ByDomain]:
        """Return text that the model `name` writes in each domain: calibration windows, and held-out windows."""
        length = min(WINDOW, self.seq_len)
        text, held_out = sample_by_domain(name, self.tokenizer, length, tokens, seed, compute, self._scratch, progress)
        self._sampled_windows += len(text) + len(all_windows(held_out))
        return text, held_out

    def shards(
        self, split: str, tokens: int, seed: int, compute: Compute, progress: Progress, *, shuffle: bool = False
    ) -> list[list[Shard]]:
        """Return the files of each source. `split` and `tokens` say which `self` text to sample, and how much."""
        sources = []
        for name in self.names:
            if name == SELF:
                check_bounded(tokens, "--data self")
                sources.append(self.sampled.shards(split, tokens, seed, compute, progress))
            else:
                sources.append(list(self.sources[name].shards))
                if shuffle:
                    random.Random(seed).shuffle(sources[-1])
        return sources

    def streams(
        self, sources: list[list[Shard]], count: int = 1, seed: int | None = None, mark_replies: bool = False
    ) -> list[TokenStream]:
        """Split each source into `count` data shards. Each has files of its own, or if they are few, a part of one.

        With a `seed`, the rows of each file are shuffled. With `mark_replies`, chats carry a loss mask.
        """
        streams, encoder = [], Encoder(self.tokenizer, self._model.config.vocab, mark_replies)
        for index in range(count):
            for files in sources:
                sharers = range(index % len(files), count, len(files))
                own, part = files[index % len(files) :: count], (sharers.index(index), len(sharers))
                streams.append(TokenStream(own, encoder, self._column, part, self._note, seed))
        return streams

    def windows(self, split: str, tokens: int, seed: int, compute: Compute, progress: Progress) -> Windows:
        """Open the data at its start, to be read in order and held in memory."""
        if any(shard.remote for source in self.sources.values() for shard in source.shards[:1]):
            check_bounded(tokens, "a stream from the hub, which this command holds in memory")
        self._opened.append(Windows(self.streams(self.shards(split, tokens, seed, compute, progress)), self.seq_len))
        return self._opened[-1]

    def read(self, split: str, tokens: int, seed: int, compute: Compute, progress: Progress) -> list[torch.Tensor]:
        """Return the first `tokens` ids, in order."""
        windows = self.windows(split, tokens, seed, compute, progress).take(tokens)
        self.check_enough(count_tokens(windows), tokens)
        return windows

    def read_with_held_out(
        self, tokens: int, seed: int, compute: Compute, progress: Progress, *, fewest: int = 2
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return text to calibrate on, and at least `fewest` tokens after it to measure on.

        If the data is too short for both, the calibration text gives way until a quarter is held out.
        """
        if self.names == [SELF] or not tokens:
            calibration = self.read("train", tokens, seed, compute, progress) if tokens else []
            return calibration, self.read("held-out", HELD_OUT_TOKENS, seed, compute, progress)
        windows = self.windows("train", tokens + HELD_OUT_TOKENS, seed, compute, progress)
        calibration, held_out = windows.take(tokens), windows.take(HELD_OUT_TOKENS)
        if (total := count_tokens([*calibration, *held_out])) < 2 * fewest:
            raise UserError(
                f"{', '.join(self.names)} holds too little text to calibrate on and to measure on: {total:,} tokens, "
                f"where this command takes at least {2 * fewest:,}. Give more --data."
            )
        wanted = min(HELD_OUT_TOKENS, max(fewest, total // SHARE_OF_SHORT_DATA))
        while calibration and (lacking := wanted - count_tokens(held_out)) > 0:
            last, lacking = calibration.pop(), max(2, lacking)  # A window of one id predicts nothing.
            if count_tokens(calibration) < total / 2 and len(last) >= lacking + 2:
                calibration.append(last[:-lacking])
                last = last[-lacking:]
            held_out.insert(0, last)
        self.check_enough(count_tokens(calibration), tokens)
        if (held := count_tokens(held_out)) < HELD_OUT_TOKENS - 1:
            log.warning(f"Holding out {held:,} of {total:,} tokens ({held / total:.0%}), not {HELD_OUT_TOKENS:,}.")
        return calibration, held_out

    def check_enough(self, found: int, wanted: int) -> None:
        if not found:
            raise UserError(f"{', '.join(self.names)} holds too little text: not even two tokens.")
        if found < wanted - 1:
            log.warning(f"The data ends after {found:,} tokens, short of the {wanted:,} asked for.")

    def report(self, *windows: Windows) -> dict[str, Any]:
        """Return what was read of `windows`, by default of all that it opened. Every process must call this."""
        opened = windows or self._opened
        positions = [Position(*at) for each in opened for at in each.state()["positions"]]
        pairs = zip((stream for each in opened for stream in each.streams), positions, strict=True)
        files = {shard for stream, at in pairs if at.token for shard in stream.shards[: at.shard + 1]}
        files |= {shard for each in opened if each.epoch for stream in each.streams for shard in stream.shards}
        found = {shard for source in self.sources.values() for shard in source.shards}
        counts = {key: sum(getattr(at, key) for at in positions) for key in ("documents", "blank_rows")}
        counts["documents"] += self._sampled_windows
        counts |= {"files": len(files & found), "files_found": len(found), "files_left_out": len(self.left_out)}
        return counts | {"sampled": SELF in self.names}

    def _check(self, source: Source) -> None:
        """Read the start of each file, and small files whole, so that most faults show before a job begins."""
        # Of thousands of downloads, the first stands for the rest.
        remote = source.shards[0].remote
        for shard in source.shards[:1] if remote else source.shards:
            left, has_text = 0 if remote else CHECKED_CHARS // len(source.shards), False
            for piece in read_pieces(shard, self._column, partial(self._note, shard.address)):
                has_text |= piece.content is not None
                if isinstance(piece.content, Chat):
                    self.has_replies |= any(turn["role"] == "assistant" for turn in piece.content.messages)
                if (left := left - 1 - piece.chars) < 0 and has_text:
                    break
            if not has_text:
                empty = not remote and not os.path.getsize(shard.address)
                source.left_out[shard.address] = "it is empty" if empty else "it holds no text"
        source.shards = [shard for shard in source.shards if shard.address not in source.left_out]

    def _say_what_is_left_out(self) -> None:
        by_reason = defaultdict(list)
        for address, why in self.left_out.items():
            by_reason[why].append(address)
        lines = [f"Left out {_some_of(addresses)}: {why}." for why, addresses in by_reason.items()]
        if not self.names:
            raise UserError(f"--data holds no text. {' '.join(lines)}")
        for line in lines:
            log.warning(line)

    def _note(self, address: str, remark: str, details: str) -> None:
        if address not in (files := self._noted[remark]):
            files.add(address)
            if len(files) <= FILES_NAMED:
                log.warning(f"{address} {remark}{f' ({details})' if details else ''}.")
            elif len(files) == FILES_NAMED + 1:
                log.warning(f"The same goes for {address}, and for any further files like it.")


def _some_of(addresses: list[str]) -> str:
    more = len(addresses) - FILES_NAMED
    kinds = ", ".join(sorted({f".{Shard(each).extension}" for each in addresses[FILES_NAMED:]} - {"."})[:8])
    return ", ".join(addresses[:FILES_NAMED]) + (f" and {more:,} more{f' ({kinds})' * bool(kinds)}" if more > 0 else "")


def check_bounded(tokens: int, what: str) -> None:
    if tokens > MOST_TOKENS:
        raise UserError(f"--tokens is {tokens:,}, and the most is {MOST_TOKENS:,} for {what}. Lower it, or give files.")
