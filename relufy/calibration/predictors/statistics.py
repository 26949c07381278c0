"""Collecting, for one block, the statistics that predictors are fitted to and the samples that they are evaluated on.

A unit is a neuron, or the attention heads that share a KV head. Its contribution to a token is the squared norm of what
it adds to the residual stream, relative to that of the stream.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from relufy.calibration.gram import add_gram, symmetrize
from relufy.calibration.pipeline.batches import Batch, autocast, matmul_dtype
from relufy.calibration.pipeline.step_cache import Result
from relufy.calibration.pipeline.sweeps import Pipeline, Visit
from relufy.calibration.ridge import Ridge
from relufy.errors import JobStopped, UserError
from relufy.hardware import Compute
from relufy.models.block import Block
from relufy.models.experts import Routing
from relufy.models.plan import Rule, has_norm_relu
from relufy.models.predictors import HEADS, NEURONS
from relufy.models.spec import SITES

# A window's first token has its own role: it is an attention sink, and the runtime does not predict for it.
FIRST, FIT, TUNE, HELD_OUT = range(4)
SAMPLE_TOKENS = 2048  # For TUNE, and for HELD_OUT.
MIN_WINDOWS = 8
MAX_TOKENS = 128_000  # The fits are linear, so more would gain nothing.
log = logging.getLogger(__name__)


def tokens_to_read(wanted: int) -> int:
    if wanted > MAX_TOKENS:
        log.warning(f"Reading {MAX_TOKENS:,} tokens, which is the most that predictors are fitted on.")
    return min(wanted, MAX_TOKENS)


@dataclass(frozen=True)
class Sample:
    """A row for each token. In a mixture, a token's units are the neurons of the experts that it has `chosen`."""

    inputs: torch.Tensor
    values: torch.Tensor  # The target: a gate minus its threshold, or the root of a group's contribution.
    contribution: torch.Tensor
    chosen: torch.Tensor  # [tokens, experts per token]. A dense MLP and the heads are the case of one expert.
    experts: int

    @staticmethod
    def of(
        inputs: torch.Tensor, values: torch.Tensor, contribution: torch.Tensor, routing: Routing | None = None
    ) -> "Sample":
        if routing:
            return Sample(inputs, values, contribution, routing.chosen, routing.experts)
        return Sample(inputs, values, contribution, inputs.new_zeros(len(inputs), 1, dtype=torch.int64), 1)

    @cached_property
    def routing(self) -> Routing:
        return Routing(self.chosen, torch.ones_like(self.chosen), self.experts)

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.inputs, self.values, self.contribution, self.chosen

    def rows(self, which: torch.Tensor) -> "Sample":
        inputs, values, contribution, chosen = (each[which] for each in self.tensors)
        return Sample(inputs, values, contribution, chosen, self.experts)

    def visits(self) -> torch.Tensor:
        """Return how many of the tokens are routed to each unit."""
        counts = torch.tensor(self.routing.counts, device=self.values.device)
        return counts.repeat_interleave(self.values.shape[1] // self.chosen.shape[1])


class Statistics:
    """Statistics of one layer's neurons or heads.

    `readout` gives the values from the inputs. With a `start`, it gives them from other vectors, and a map from the
    inputs to those is fitted, starting there.
    """

    def __init__(self, readout: torch.Tensor, start: torch.Tensor | None = None) -> None:
        self._readout, self._start, width = readout, start, (readout if start is None else start).shape[1]
        self._ridge = None if start is None else Ridge(width + 1, len(start), start.device)
        self.tokens, self._samples = 0, {role: list[Sample]() for role in (FIRST, TUNE, HELD_OUT)}
        self._sum, self._products = readout.new_zeros(width), readout.new_zeros(width, width)
        self.visits, self._fired, self._contribution, self._energy = readout.new_zeros(4, len(readout))

    def add(self, batch: Sample, read_out: torch.Tensor, roles: torch.Tensor, compute: Compute) -> None:
        """`read_out` holds the vectors from which `readout` gives the values."""
        for role, samples in self._samples.items():
            samples.append(batch.rows(roles == role))
        if not len((fit := batch.rows(roles == FIT)).inputs):
            return
        self.tokens += len(fit.inputs)
        self.visits += fit.visits()
        self._sum += fit.inputs.sum(0)
        add_gram(self._products, fit.inputs.to(matmul_dtype(compute)))
        self._fired += fit.routing.summed(fit.values > 0)
        self._contribution += fit.routing.summed(fit.contribution)
        self._energy += fit.routing.summed(fit.values.relu().square_())
        if self._ridge:
            inputs = nn.functional.pad(fit.inputs, (0, 1), value=1.0)
            self._ridge.add(inputs, read_out[roles == FIT], inputs.new_ones(1))

    def sample(self, role: int) -> Sample:
        parts = self._samples[role]
        inputs, values, contribution, chosen = map(torch.cat, zip(*(each.tensors for each in parts), strict=True))
        return Sample(inputs, values, contribution, chosen, parts[0].experts)

    @cached_property
    def matrix(self) -> torch.Tensor:
        """The best linear map from inputs to values, [units, hidden size]. Read it after the last `add`."""
        if self._ridge is None or self._start is None:
            return self._readout
        return self._readout @ self._ridge.solve(nn.functional.pad(self._start, (0, 1)))[:, :-1]

    @cached_property
    def scatter(self) -> torch.Tensor:
        """The centered Gram matrix of the inputs. Read it after the last `add`."""
        return symmetrize(self._products) - self._sum.outer(self._sum) / self.tokens

    def firing(self) -> torch.Tensor:
        return self._fired / self.tokens

    def importance(self) -> torch.Tensor:
        """Return each unit's contribution per squared value. One that was hardly active is assumed to be average."""
        contribution, energy = (each + each.mean() / 100 + 1e-30 for each in (self._contribution, self._energy))
        return contribution / energy


@dataclass(frozen=True)
class LayerStatistics:
    kinds: dict[str, Statistics]
    density: dict[str, float]  # By site, the share of its inputs that are not zero.


def fit_blocks(
    pipeline: Pipeline,
    windows: Sequence[torch.Tensor],
    fit: Callable[[Block, LayerStatistics], Result],
    heads: bool = False,
    ahead: bool = False,
) -> list[Result]:
    """Return what `fit` makes of each block's statistics. With `ahead`, predictors read the block's input."""
    windows, roles = assign_roles(windows)

    def observe(visit: Visit) -> Result:
        block, hidden = visit.block, visit.hidden
        watcher = _Watcher(block, pipeline.source.history.plan.layers[block.layer], heads, ahead)
        for batch in visit.batches:
            hidden[batch.rows] = watcher.forward(batch, hidden[batch.rows], roles[batch.rows], visit.compute)
        if not hidden.sum().isfinite():
            raise JobStopped("The text gave activations that are not finite. The model's weights may be damaged.")
        density = {site: float(count / len(hidden)) for site, count in watcher.active.items()}
        return fit(block, LayerStatistics(watcher.kinds, density))

    return pipeline.forward("predictors", windows, observe, "Fitting predictors").results()


def assign_roles(windows: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Return the windows, split up if they are few, and each token's role. Samples come from all over the text."""
    if len(_full_length(windows)) < MIN_WINDOWS:
        windows = [part for window in windows for part in window.chunk(MIN_WINDOWS) if len(part) > 2]
    if len(full := _full_length(windows)) < MIN_WINDOWS:
        raise UserError("There is too little text to fit predictors on and to evaluate them on. Give more --tokens.")
    stride = max(MIN_WINDOWS, len(full) * max(map(len, windows)) // SAMPLE_TOKENS)
    special = {1: TUNE, stride // 2: HELD_OUT}
    role_of = {index: special.get(turn % stride, FIT) for turn, index in enumerate(full)}
    roles = [[FIRST] + [role_of.get(index, FIT)] * (len(each) - 1) for index, each in enumerate(windows)]
    return list(windows), torch.cat([torch.tensor(each) for each in roles])


def _full_length(windows: Sequence[torch.Tensor]) -> list[int]:
    """Return the indexes of the windows that can be a sample. The few ids that end a short file would be noise."""
    longest = max(map(len, windows), default=0)
    return [index for index, window in enumerate(windows) if 2 * len(window) >= longest]


class _Watcher:
    def __init__(self, block: Block, rules: dict[str, Rule], heads: bool, ahead: bool) -> None:
        self._block, self._threshold, self._ahead, config = block, rules["down"].threshold, ahead, block.config
        self._clips = has_norm_relu(rules)
        gate, o, down = (block.weight(block.get(name)) for name in ("gate", "o", "down"))
        o, down = (
            matrix
            if (gains := block.output_gains(site)) is None
            else matrix * gains.repeat(len(matrix) // len(gains))[:, None]
            for site, matrix in (("o", o), ("down", down))
        )
        self.active = {site: gate.new_zeros(()) for site in SITES}
        self.kinds = {NEURONS: Statistics(gate, torch.eye(config.hidden_size, device=gate.device) if ahead else None)}
        self._down_sizes = down.unflatten(0, (block.mlp.all_experts, -1)).square().sum(1).flatten()
        if heads:
            self.kinds[HEADS] = Statistics(
                torch.eye(config.kv_heads, device=gate.device), gate.new_zeros(config.kv_heads, config.hidden_size)
            )
            groups = o.T.unflatten(0, (config.kv_heads, -1))
            self._overlaps = groups @ groups.mT  # These give the norm of a group's output without computing it.

    def forward(self, batch: Batch, hidden: torch.Tensor, roles: torch.Tensor, compute: Compute) -> torch.Tensor:
        with self._watching() as seen, autocast(compute):
            after = batch.forward(self._block, hidden)
        for site in SITES:
            self.active[site] += seen[site].count_nonzero() / seen[site].shape[1]
        per_stream, roles = 1 / after.square().sum(1, keepdim=True).clamp(min=1e-12), roles.to(after.device)
        inputs, routing = self._normed(hidden.to(after.device)) if self._ahead else seen["up"], seen.get("routing")
        sizes = routing.gather(self._down_sizes) if routing else self._down_sizes
        contribution = seen["down"].square().mul_(sizes).mul_(per_stream * seen.get("down scale", 1))
        sample = Sample.of(inputs, seen["gate"] - self._threshold, contribution, routing)
        self.kinds[NEURONS].add(sample, seen["up"], roles, compute)
        if HEADS in self.kinds:
            mixed = seen["o"].unflatten(1, (len(self._overlaps), -1)).transpose(0, 1)
            contribution = (mixed @ self._overlaps * mixed).sum(2).T.relu() * per_stream * seen.get("o scale", 1)
            self.kinds[HEADS].add(
                sample := Sample.of(seen["qkv"], contribution.sqrt(), contribution), sample.values, roles, compute
            )
        return after

    def _normed(self, x: torch.Tensor) -> torch.Tensor:
        """Return what the gate would read if the MLP came first."""
        inputs = self._block.routed(self._block.get("mlp_norm")(x))[0]
        return inputs.relu() if self._clips else inputs  # With a bypass, the ReLU is not part of the norm.

    @contextmanager
    def _watching(self) -> Iterator[dict[str, Any]]:
        """Record each site's inputs, the gate's outputs, the routing, and an output norm's squared scale."""
        seen: dict[str, Any] = {}

        def note(site: str, _: nn.Module, inputs: tuple[torch.Tensor], options: Any, output: torch.Tensor) -> None:
            seen.update(options)
            seen[site] = inputs[0].flatten(0, -2).float()
            if site == "up":
                seen["gate"] = output.flatten(0, -2).float()

        def note_scale(site: str, _: nn.Module, inputs: tuple[torch.Tensor]) -> None:
            squares = inputs[0].flatten(0, -2).float().square().mean(1, keepdim=True)
            seen[f"{site} scale"] = 1 / (squares + self._block.config.norm_eps)

        with ExitStack() as hooks:
            for site in SITES:
                reader = self._block.readers(site)[0]
                hooks.enter_context(reader.register_forward_hook(partial(note, site), with_kwargs=True))
            if self._block.config.output_norms:
                for site in "o", "down":
                    hooks.enter_context(
                        self._block.output_norm(site).register_forward_pre_hook(partial(note_scale, site))
                    )
            yield seen
