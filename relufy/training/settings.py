"""The settings of a training run. config.py loads them from the user's config and options."""

import json
import math
import operator
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any

from relufy.counts import parse_count

ALL_TOKENS = 10**18  # The value of `tokens` when `epochs` alone limits a run.
# Each setting is annotated with a parser, which returns its value or raises a ValueError that says what it takes.
Parser = Callable[[Any], Any]
_RELATIONS = {"above": operator.gt, "least": operator.ge, "below": operator.lt, "most": operator.le}


def _number(kind: type = float, **bounds: float) -> Parser:
    def parse(value: Any) -> Any:
        try:  # YAML reads 1e-3 as text.
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        inside = math.isfinite(number) and all(_RELATIONS[word](number, bound) for word, bound in bounds.items())
        if not inside or kind(number) != number:
            limits = " and ".join(f"{'at ' * word.endswith('st')}{word} {bound}" for word, bound in bounds.items())
            raise ValueError(f"Give a {'whole ' * (kind is int)}number, {limits}.")
        return kind(number)

    return parse


def _one_of(*choices: Any) -> Parser:
    def parse(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"Give {' or '.join(map(str, choices))}.")
        return value

    return parse


def _flag(value: Any) -> bool:
    yes, no = ("true", "yes", "on", "y", "t", "1"), ("false", "no", "off", "n", "f", "0")
    if isinstance(value, list | dict) or str(value).lower() not in yes + no:
        raise ValueError("Give true or false.")
    return str(value).lower() in yes


def _name(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("Give a name, in quotes if it looks like something else.")
    return value


def _names(value: Any) -> list[str]:
    return [_name(each) for each in (value if isinstance(value, list) else [value])]


def _sources(value: Any) -> list[str]:
    if not (names := _names(value)):
        raise ValueError("Give at least one source.")
    return names


def _count(value: Any) -> int:
    return parse_count("a list" if isinstance(value, list | dict) else value)


def _count_or_zero(value: Any) -> int:
    return 0 if str(value) == "0" else _count(value)


def _two_shares(value: Any) -> tuple[float, ...]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("Give two numbers, such as [0.9, 0.95].")
    return tuple(map(_share, value))


_share, _positive, _whole = _number(least=0, below=1), _number(above=0), _number(int, least=1)


@dataclass(frozen=True)
class Settings:
    format_version: Annotated[int, _one_of(1)] = 1
    stage: Annotated[int | None, _number(int, least=1, most=2)] = None  # The model stage that these settings are for.
    data: Annotated[list[str], _sources] = field(default_factory=lambda: ["refinedweb"])
    text_column: Annotated[str | None, _name] = None
    tokens: Annotated[int, _count] = 10**6
    epochs: Annotated[int | None, _whole] = None
    shuffle: Annotated[bool, _flag] = True
    held_out_tokens: Annotated[int, _count_or_zero] = 4096
    seq_len: Annotated[int | None, _count] = None
    batch_tokens: Annotated[int | None, _count] = None
    lr: Annotated[float | None, _positive] = None
    lr_scale: Annotated[float, _positive] = 1.0
    bypass_lr_scale: Annotated[float, _positive] = 1.0
    centered_lr_scale: Annotated[float, _positive] = 1.0
    schedule: Annotated[str, _one_of("linear", "constant")] = "linear"
    warmup: Annotated[float, _share] = 0.1
    betas: Annotated[tuple[float, float], _two_shares] = (0.9, 0.95)
    weight_decay: Annotated[float, _number(least=0)] = 0.0
    clip_norm: Annotated[float, _positive] = 1.0
    loss_on: Annotated[str, _one_of("all", "assistant")] = "all"
    distill: Annotated[float, _number(least=0, most=1)] = 0.0
    match: Annotated[float, _number(least=0)] = 0.0
    teacher: Annotated[str | None, _name] = None
    sparsity: Annotated[float | None, _share] = None
    hold_norm_sparsity: Annotated[bool, _flag] = False
    blocks_skipped: Annotated[float | None, _number(above=0, below=1)] = None
    move_thresholds: Annotated[bool, _flag] = True
    straight_through: Annotated[bool, _flag] = True
    center_inputs: Annotated[bool, _flag] = True
    train: Annotated[str, _one_of("all", "blocks", "mlp")] = "all"
    lora: Annotated[bool, _flag] = False
    lora_rank: Annotated[int, _whole] = 16
    seed: Annotated[int, _number(int, least=0, below=2**32)] = 0
    micro_batch_tokens: Annotated[int | None, _count] = None
    gradient_checkpointing: Annotated[bool, _flag] = False
    fsdp: Annotated[bool, _flag] = False
    trackers: Annotated[list[str], _names] = field(default_factory=list)
    measure_every: Annotated[int | None, _whole] = None
    save_every: Annotated[int, _whole] = 200
    keep: Annotated[int, _whole] = 2

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))

    @property
    def has_teacher(self) -> bool:
        return bool(self.distill or self.match)

    @property
    def sites(self) -> tuple[str, ...]:
        """The sites whose projections are trained."""
        return ("up", "down") if self.train == "mlp" else ("qkv", "o", "up", "down")

    def identity(self) -> dict[str, Any]:
        """Return the settings that determine the result. The rest may change when a run resumes."""
        free = {"format_version", "micro_batch_tokens", "gradient_checkpointing", "fsdp", "trackers", "save_every"}
        free |= {"keep", "measure_every", "stage"}
        # The teacher and the data are identified by their contents, so their files may move.
        return {key: value for key, value in self.to_json().items() if key not in free | {"teacher", "data"}}

    def step_tokens(self, seq_len: int) -> int:
        """By default the batch grows with the square root of the budget: 1,024 tokens for 64k, 700k for 30B."""
        windows = max(1, round(4 * math.sqrt(self.tokens) / seq_len))
        return min(self.batch_tokens or windows * seq_len, self.tokens)

    def lr_factor(self, step: int, steps: int) -> float:
        """Return the fraction of the peak learning rate at `step`, counted from 0."""
        warmup = math.ceil(self.warmup * steps)
        if step < warmup:
            return (step + 1) / warmup
        return 1.0 if self.schedule == "constant" else (steps - step) / (steps - warmup)
