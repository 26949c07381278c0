"""A recurrent mixer in plain torch, which the kernels must match. See `RecurrentSpec` for what it computes."""

import torch
from torch.nn import functional

from relufy.formats.weights import Recurrence
from relufy.kernels.batch import NO_SNAPSHOT
from relufy.models.spec import GATED_DELTA_NET, L2_NORM_EPS, MAMBA2, SHORT_CONV, RecurrentSpec

CHUNK_TOKENS = 64  # A chunk is computed by matmuls, whose work is quadratic in its length.


def recurrent_mixer(
    spec: RecurrentSpec, weights: Recurrence, projected: torch.Tensor, table: torch.Tensor, states: torch.Tensor
) -> torch.Tensor:
    """Compute `Backend.recurrence`."""
    mixed, rows = projected.new_empty(len(projected), spec.width), table.tolist()
    start = stop = 0
    for index, (slot, snapshot, length, row) in enumerate(rows):
        if row != index:
            mixed[index] = mixed[row]
            continue
        stop += length
        if index + 1 in (stop, start + CHUNK_TOKENS) or snapshot != NO_SNAPSHOT:
            chunk = slice(start, start := index + 1)
            mixed[chunk] = _mix_chunk(spec, weights, projected[chunk], states[slot])
        if snapshot != NO_SNAPSHOT:
            states[snapshot] = states[slot]
    return mixed


def _mix_chunk(spec: RecurrentSpec, weights: Recurrence, projected: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    inputs, gate, rest = projected.tensor_split([spec.conv_channels, spec.conv_channels + spec.width], 1)
    history = state[: spec.history_size].view(-1, spec.conv_channels)
    if spec.kind == SHORT_CONV:
        return _convolve(weights, inputs * rest, history) * gate
    convolved = functional.silu(_convolve(weights, inputs, history))
    queries, keys, values = convolved.tensor_split([spec.key_width, 2 * spec.key_width], 1)
    queries, keys = (
        each.unflatten(1, (spec.groups, -1)).transpose(0, 1).repeat_interleave(spec.heads // spec.groups, 0)
        for each in (queries, keys)
    )
    values = values.unflatten(1, (spec.heads, -1)).transpose(0, 1)
    strengths = steps = functional.softplus(rest[:, : spec.heads] + weights.step_bias).T[..., None]
    if spec.kind == GATED_DELTA_NET:
        queries, keys = (each * (each.square().sum(2, keepdim=True) + L2_NORM_EPS).rsqrt() for each in (queries, keys))
        queries, strengths = queries * spec.key_size**-0.5, rest[:, spec.heads :].sigmoid().T[..., None]
    memory = state[spec.memory_offset :].view(spec.heads, spec.key_size, -1)[..., : spec.value_size]
    scanned = _scan(spec, queries, keys, values, strengths, steps * weights.decay_rates[:, None, None], memory)
    scanned = (scanned + weights.skip[:, None, None] * values).transpose(0, 1).flatten(1)
    before, after = (functional.silu(gate), 1) if spec.kind == MAMBA2 else (1, functional.silu(gate))
    grouped = (scanned * before).unflatten(1, (-1, spec.norm_size))
    return functional.rms_norm(grouped, [spec.norm_size], eps=spec.norm_eps).flatten(1) * weights.gains * after


def _convolve(weights: Recurrence, inputs: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
    padded = torch.cat([history, inputs])
    history.copy_(padded[len(inputs) :])
    return (padded.unfold(0, len(weights.conv), 1) * weights.conv.T).sum(2) + weights.conv_bias


def _scan(
    spec: RecurrentSpec,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    strengths: torch.Tensor,
    log_decays: torch.Tensor,
    memory: torch.Tensor,
) -> torch.Tensor:
    """Return the outputs and update `memory`, in the chunkwise parallel form. The others are [heads, tokens, size]."""
    summed = log_decays.double().cumsum(1)  # Differences of long sums would lose digits in fp32.
    since_start, between = summed.exp().float(), (summed - summed.mT).clamp(max=0).exp().tril().float()
    updates = strengths * values
    if spec.kind == GATED_DELTA_NET:  # Each update subtracts what the memory and the earlier updates already recall.
        recalled, overlaps = strengths * since_start * (keys @ memory), strengths * between * (keys @ keys.mT)
        updates = torch.linalg.solve_triangular(overlaps, updates - recalled, upper=False, unitriangular=True)
    outputs = since_start * (queries @ memory) + (between * (queries @ keys.mT)) @ updates
    memory.copy_(since_start[:, -1:] * memory + (keys.mT * between[:, -1:]) @ updates)
    return outputs
