"""Splitting a model's MLPs into GPU and CPU partitions, and moving weights between devices."""

from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from relufy.formats.weights import Layer, Matrix, Norm, Recurrence, Weights


def split(weights: Weights, hot: list[int], device: torch.device) -> tuple[Weights, Weights | None]:
    """Return the weights on `device` with each layer's first `hot` neurons, and a partition with any others."""
    rest = [range(count, mlp.intermediate_size) for count, mlp in zip(hot, weights.manifest.config.mlps, strict=True)]
    cold = partition_of(weights, rest) if any(rest) else None
    return moved(partition_of(weights, [range(count) for count in hot]), device), cold


def partition_of(weights: Weights, neurons: Sequence[range]) -> Weights:
    """Slice each MLP to its range of neurons, which must start at a multiple of its formats' `cut_step`.

    The bias of `down` and the bypass stay with neuron 0. A partition has all of a mixture of experts, or none of it.
    """

    def cut(layer: Layer, span: range) -> Layer:
        if not layer.down.outputs:  # It has no MLP.
            return layer
        if layer.router:
            return replace(layer if span else _without_experts(layer), firing=None)
        down = _rows(layer.down, span)
        if 0 not in span:
            layer, down = replace(layer, bypass=None, carrier=None), replace(down, bias=None)
        gate, up = _outputs(layer.gate, span), layer.up and _outputs(layer.up, span)
        return replace(layer, gate=gate, up=up, down=down, firing=None)

    return replace(weights, layers=[cut(*each) for each in zip(weights.layers, neurons, strict=True)])


def moved(weights: Weights, device: torch.device) -> Weights:
    """Move the weights to `device`. Shared tensors, such as a tied LM head, stay shared."""
    copies = {id(tensor): tensor.to(device) for tensor in _tensors(weights)}
    return _mapped(weights, lambda tensor: copies[id(tensor)])


def _without_experts(layer: Layer) -> Layer:
    nothing = replace(Matrix.of_floats(torch.empty(0, layer.down.outputs)), in_out=True, experts=layer.down.experts)
    predictors = {
        kind: replace(each, last=nothing) if each.last.experts > 1 else each for kind, each in layer.predictors.items()
    }
    return replace(layer, gate=nothing, up=layer.up and nothing, down=nothing, predictors=predictors)


def _rows(matrix: Matrix, span: range) -> Matrix:
    weight, cut_format = matrix.format.cut_rows(matrix.weight, span)
    return replace(matrix, weight=weight, format=cut_format)


def _outputs(matrix: Matrix, span: range) -> Matrix:
    part = slice(span.start, span.stop)
    matrix = replace(matrix, bias=None if matrix.bias is None else matrix.bias[part])
    if not matrix.in_out:
        return _rows(matrix, span)
    weight, cut_format = matrix.format.cut(matrix.weight, span)
    return replace(matrix, weight=weight, format=cut_format)


def bytes_in(part: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(part))


def _tensors(part: Any) -> list[torch.Tensor]:
    found: dict[int, torch.Tensor] = {}
    _mapped(part, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


def _mapped(part: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(part, torch.Tensor):
        return change(part)
    if isinstance(part, Norm | Recurrence):
        return type(part)(*_mapped(list(part), change))
    if isinstance(part, list):
        return [_mapped(each, change) for each in part]
    if isinstance(part, dict):
        return {key: _mapped(each, change) for key, each in part.items()}
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{each.name: _mapped(getattr(part, each.name), change) for each in fields(part)})
    return part
