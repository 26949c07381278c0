"""One pass over the text, a block at a time, for what predictors are fitted to and judged on.

A unit is a neuron, or the heads that share a key and a value. Its worth to a token is the squared size of what it adds
to the residual stream, over that of the stream.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.pipeline.gram import add_gram, mirrored
from relufy.calibration.pipeline.ridge import Ridge
from relufy.calibration.pipeline.sweeps import Batch, enter, multiplying_in, product_dtype, visiting
from relufy.errors import JobStopped, UserError
from relufy.hardware import Compute
from relufy.models.experts import Routing, routed
from relufy.models.families.family import SITES, Family
from relufy.models.families.table import family_of
from relufy.models.history import history_of
from relufy.models.predictors import HEADS, NEURONS

# A window's first token is kept apart: it is unlike any other, and the runtime computes it whole.
FIRST, FIT, TUNE, HELD_OUT = range(4)
SAMPLE_TOKENS = 2048  # for TUNE, and for HELD_OUT
FEWEST_WINDOWS = 8
MOST_TOKENS = 128_000  # the fits are linear, so more would cost memory and gain nothing
log = logging.getLogger(__name__)


def tokens_to_read(wanted: int) -> int:
    if wanted > MOST_TOKENS:
        log.warning(f"Reading {MOST_TOKENS:,} tokens, which is the most that predictors are fitted on.")
    return min(wanted, MOST_TOKENS)


@dataclass(frozen=True)
class Sample:
    """A row for each token. In a mixture, a token's units are the neurons of the experts that it has `chosen`."""

    inputs: torch.Tensor
    values: torch.Tensor  # what a predictor estimates: a gate above its threshold, or the root of a group's worth
    worth: torch.Tensor
    chosen: torch.Tensor  # [tokens, experts passed]. A dense MLP and the heads are the case of one expert.
    experts: int

    @staticmethod
    def of(inputs: torch.Tensor, values: torch.Tensor, worth: torch.Tensor, routing: Routing | None = None) -> "Sample":
        if routing:
            return Sample(inputs, values, worth, routing.chosen, routing.experts)
        return Sample(inputs, values, worth, inputs.new_zeros(len(inputs), 1, dtype=torch.int64), 1)

    @cached_property
    def routing(self) -> Routing:
        return Routing(self.chosen, torch.ones_like(self.chosen), self.experts)

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.inputs, self.values, self.worth, self.chosen

    def rows(self, which: torch.Tensor) -> "Sample":
        inputs, values, worth, chosen = (each[which] for each in self.tensors)
        return Sample(inputs, values, worth, chosen, self.experts)

    def visits(self) -> torch.Tensor:
        """Return how many of the tokens pass each unit."""
        counts = torch.tensor(self.routing.counts, device=self.values.device)
        return counts.repeat_interleave(self.values.shape[1] // self.chosen.shape[1])


class Evidence:
    """On one layer's neurons or heads.

    `readout` gives the values from the inputs. With a `start`, it gives them from other vectors, and a map from the
    inputs to those is fitted, starting there.
    """

    def __init__(self, readout: torch.Tensor, start: torch.Tensor | None = None) -> None:
        self._readout, self._start, width = readout, start, (readout if start is None else start).shape[1]
        self._ridge = None if start is None else Ridge(width + 1, len(start), start.device)
        self.tokens, self._samples = 0, {role: list[Sample]() for role in (FIRST, TUNE, HELD_OUT)}
        self._sum, self._products = readout.new_zeros(width), readout.new_zeros(width, width)
        self.visits, self._fired, self._worth, self._energy = readout.new_zeros(4, len(readout))

    def add(self, batch: Sample, read_out: torch.Tensor, roles: torch.Tensor, compute: Compute) -> None:
        """`read_out` holds the vectors from which `readout` gives the values."""
        for role, samples in self._samples.items():
            samples.append(batch.rows(roles == role))
        if not len((fit := batch.rows(roles == FIT)).inputs):
            return
        self.tokens += len(fit.inputs)
        self.visits += fit.visits()
        self._sum += fit.inputs.sum(0)
        add_gram(self._products, fit.inputs.to(product_dtype(compute)))
        self._fired += fit.routing.summed(fit.values > 0)
        self._worth += fit.routing.summed(fit.worth)
        self._energy += fit.routing.summed(fit.values.relu().square_())
        if self._ridge:
            inputs = nn.functional.pad(fit.inputs, (0, 1), value=1.0)
            self._ridge.add(inputs, read_out[roles == FIT], inputs.new_ones(1))

    def sample(self, role: int) -> Sample:
        parts = self._samples[role]
        inputs, values, worth, chosen = map(torch.cat, zip(*(each.tensors for each in parts), strict=True))
        return Sample(inputs, values, worth, chosen, parts[0].experts)

    @cached_property
    def matrix(self) -> torch.Tensor:
        """The one that best gives the values from the inputs, [units, width], once all the text is in."""
        if self._ridge is None or self._start is None:
            return self._readout
        return self._readout @ self._ridge.solve(nn.functional.pad(self._start, (0, 1)))[:, :-1]

    @cached_property
    def scatter(self) -> torch.Tensor:
        """The sum of `x x^T`, about the mean, once all the text is in."""
        return mirrored(self._products) - self._sum.outer(self._sum) / self.tokens

    def firing(self) -> torch.Tensor:
        return self._fired / self.tokens

    def importance(self) -> torch.Tensor:
        """A unit's worth over its squared value. One that hardly fired is taken to be like the rest."""
        return (self._worth + self._worth.mean() / 100 + 1e-30) / (self._energy + self._energy.mean() / 100 + 1e-30)


@dataclass(frozen=True)
class LayerEvidence:
    kinds: dict[str, Evidence]
    density: dict[str, float]  # by site, the share of its inputs that are not zero


@torch.no_grad()
def gather(
    model: Any, windows: Sequence[torch.Tensor], compute: Compute, heads: bool = False, ahead: bool = False
) -> Iterator[LayerEvidence]:
    """With `ahead`, the neurons' inputs are taken from the stream before attention."""
    family, (windows, roles) = family_of(model.config), _deal(windows)
    (hidden, by_layer), plan = enter(model, windows, compute.device), history_of(model.config).plan
    for block, rules, batches in zip(family.blocks_of(model), plan.layers, by_layer, strict=True):
        with visiting(block, compute.device):
            watcher = _Watcher(family, block, rules["down"].threshold, heads, ahead)
            for batch in batches:
                hidden[batch.rows] = watcher.through(batch, hidden[batch.rows], roles[batch.rows], compute)
        if not hidden.isfinite().all():
            raise JobStopped("The text gave activations that are not finite. The model's weights may be damaged.")
        yield LayerEvidence(watcher.kinds, {site: float(count / len(hidden)) for site, count in watcher.live.items()})


def _deal(windows: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The windows, cut up if they are few, and each token's role. The samples come from all over the text."""
    if len(_full_length(windows)) < FEWEST_WINDOWS:
        windows = [part for window in windows for part in window.chunk(FEWEST_WINDOWS) if len(part) > 2]
    if len(full := _full_length(windows)) < FEWEST_WINDOWS:
        raise UserError("There is too little text to fit predictors on and to judge them on. Give more --tokens.")
    stride = max(FEWEST_WINDOWS, len(full) * max(map(len, windows)) // SAMPLE_TOKENS)
    special = {1: TUNE, stride // 2: HELD_OUT}
    role_of = {index: special.get(turn % stride, FIT) for turn, index in enumerate(full)}
    roles = [[FIRST] + [role_of.get(index, FIT)] * (len(each) - 1) for index, each in enumerate(windows)]
    return list(windows), torch.cat([torch.tensor(each) for each in roles])


def _full_length(windows: Sequence[torch.Tensor]) -> list[int]:
    """Return the indexes of the windows that can be a sample. The few ids that end a short file would be noise."""
    longest = max(map(len, windows), default=0)
    return [index for index, window in enumerate(windows) if 2 * len(window) >= longest]


class _Watcher:
    def __init__(self, family: Family, block: nn.Module, threshold: float, heads: bool, ahead: bool) -> None:
        self._family, self._block, self._threshold, self._ahead = family, block, threshold, ahead
        gate, o, down = (family.matrix(family.readers(block, site)[0]) for site in ("up", "o", "down"))
        o, down = (
            matrix if (gains := family.output_gains(block, site)) is None else matrix * gains[:, None]
            for site, matrix in (("o", o), ("down", down))
        )
        config, self.live = family.config, {site: gate.new_zeros(()) for site in SITES}
        self.kinds = {NEURONS: Evidence(gate, torch.eye(config.hidden_size, device=gate.device) if ahead else None)}
        self._down_sizes = down.unflatten(0, (config.all_experts, -1)).square().sum(1).flatten()
        if heads:
            self.kinds[HEADS] = Evidence(
                torch.eye(config.kv_heads, device=gate.device), gate.new_zeros(config.kv_heads, config.hidden_size)
            )
            groups = o.T.unflatten(0, (config.kv_heads, -1))
            self._overlaps = groups @ groups.mT  # with these, a group's share of `o` is sized without being made

    def through(self, batch: Batch, hidden: torch.Tensor, roles: torch.Tensor, compute: Compute) -> torch.Tensor:
        with self._watching() as seen, multiplying_in(compute):
            after = batch.through(self._block, hidden)
        for site in SITES:
            self.live[site] += seen[site].count_nonzero() / seen[site].shape[1]
        per_stream, roles = 1 / after.square().sum(1, keepdim=True).clamp(min=1e-12), roles.to(after.device)
        inputs, routing = self._normed(hidden.to(after.device)) if self._ahead else seen["up"], seen.get("routing")
        sizes = routing.of_passed(self._down_sizes) if routing else self._down_sizes
        worth = seen["down"].square().mul_(sizes).mul_(per_stream * seen.get("down scale", 1))
        sample = Sample.of(inputs, seen["gate"] - self._threshold, worth, routing)
        self.kinds[NEURONS].add(sample, seen["up"], roles, compute)
        if HEADS in self.kinds:
            mixed = seen["o"].unflatten(1, (len(self._overlaps), -1)).transpose(0, 1)
            worth = (mixed @ self._overlaps * mixed).sum(2).T.relu() * per_stream * seen.get("o scale", 1)
            self.kinds[HEADS].add(sample := Sample.of(seen["qkv"], worth.sqrt(), worth), sample.values, roles, compute)
        return after

    def _normed(self, x: torch.Tensor) -> torch.Tensor:
        """Return what the gate would read if the MLP came first."""
        family, block = self._family, self._block
        return routed(family, block, block.get_submodule(family.mlp_norm)(x))[0] if family.mlp_norm else x

    @contextmanager
    def _watching(self) -> Iterator[dict[str, Any]]:
        """Each site's inputs, the gate's outputs, any routing, and the squared scale of a norm after `o` or `down`."""
        seen: dict[str, Any] = {}

        def note(site: str, _: nn.Module, inputs: tuple[torch.Tensor], options: Any, output: torch.Tensor) -> None:
            seen.update(options)
            seen[site] = inputs[0].flatten(0, -2).float()
            if site == "up":
                seen["gate"] = output.flatten(0, -2).float()
            elif site != "qkv" and self._family.config.output_norms:
                squares = output.flatten(0, -2).float().square().mean(1, keepdim=True)
                seen[f"{site} scale"] = 1 / (squares + self._family.config.norm_eps)

        with ExitStack() as hooks:
            for site in SITES:
                reader = self._family.readers(self._block, site)[0]
                hooks.enter_context(reader.register_forward_hook(partial(note, site), with_kwargs=True))
            yield seen
