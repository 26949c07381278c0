"""A recurrent mixer in the runtime's layout, which is the same for every kind. See `RecurrentSpec`."""

from typing import Any

import torch

from relufy.models.spec import GATED_DELTA_NET, MAMBA2, RecurrentSpec


def vector_sizes(spec: RecurrentSpec) -> dict[str, int]:
    """Return the size of each of the mixer's vectors, by its name in `Recurrence`."""
    sizes = {"conv": spec.conv_size * spec.conv_channels, "conv_bias": spec.conv_channels}
    scan = dict.fromkeys(("step_bias", "decay_rates", "skip"), spec.heads) | {"gains": spec.width}
    return sizes | (scan if spec.groups else {})


def mixer_vectors(spec: RecurrentSpec, mixer: Any, conv: Any) -> dict[str, torch.Tensor]:
    """Return the vectors of transformers' module `mixer`, whose convolution is `conv`."""
    order = torch.arange(spec.conv_channels)
    if spec.kind == MAMBA2:
        order = projection_order(spec)[: spec.conv_channels] - spec.width
    bias = conv.weight.new_zeros(spec.conv_channels) if conv.bias is None else conv.bias[order]
    vectors = {"conv": conv.weight[order, 0].T.flatten(), "conv_bias": bias}
    if spec.groups:
        vectors |= {"step_bias": mixer.dt_bias, "decay_rates": -mixer.A_log.float().exp()}
        vectors["skip"] = mixer.D if spec.kind == MAMBA2 else torch.zeros_like(mixer.dt_bias)
        vectors["gains"] = mixer.norm.weight.repeat(spec.width // len(mixer.norm.weight))
    return vectors


def projection_order(spec: RecurrentSpec) -> torch.Tensor:
    """Return the row of transformers' input projections for each of the runtime's."""
    rows = torch.arange(spec.projected_width)
    if spec.kind == GATED_DELTA_NET:
        return rows
    if spec.kind == MAMBA2:
        gate, values, keys, queries, steps = rows.split([*2 * [spec.width], *2 * [spec.key_width], spec.heads])
        return torch.cat([queries, keys, values, gate, steps])
    input_gate, gate, values = rows.chunk(3)
    return torch.cat([values, gate, input_gate])
