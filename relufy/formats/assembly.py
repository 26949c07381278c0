"""From named tensors to `Weights`, each checked against the manifest."""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from relufy.errors import UserError
from relufy.formats.manifest import IN_OUT, Manifest
from relufy.formats.packing import Packing
from relufy.formats.weights import Layer, Matrix, Norm, Predictor, Weights
from relufy.hardware import DTYPES
from relufy.models.family import Shape
from relufy.models.plan import RELU, THRESHOLD
from relufy.models.predictors import FIRING, NEURONS, Form

# Tensors come in groups, each a file of an export: one for every layer, and this one for the rest.
OUTER = "outer"
Tensors = dict[str, torch.Tensor]


def layer_group(index: int) -> str:
    return f"layer-{index:03d}"


def group_names(manifest: Manifest) -> list[str]:
    return [OUTER, *map(layer_group, range(manifest.shape.layers))]


def layer_norms(shape: Shape) -> dict[str, int]:
    """The size of each norm that a layer has, by its name in `Family`, in `Layer` and in an export."""
    sizes = {} if shape.post_norm else dict.fromkeys(("attention_norm", "mlp_norm"), shape.width)
    if shape.post_norm or shape.output_norms:
        sizes |= dict.fromkeys(("after_attention_norm", "after_mlp_norm"), shape.width)
    return sizes | (dict.fromkeys(("query_norm", "key_norm"), shape.head_size) if shape.head_norms else {})


def assemble(
    manifest: Manifest, fetch: Callable[[str], Tensors], device: torch.device, predictors: bool = True
) -> Weights:
    """Gather the groups that `fetch` returns by name. On the CPU nothing is copied."""
    shape = manifest.shape
    layers = [
        _layer(manifest, index, _Group(layer_group(index), fetch, device), predictors) for index in range(shape.layers)
    ]
    outer = _Group(OUTER, fetch, device)
    embedding = outer.matrix("embedding", shape.vocab, shape.width)
    head = embedding if manifest.tied_head else outer.matrix("head", shape.vocab, shape.width)
    positions = None if manifest.rope_frequencies else outer.matrix("positions", shape.context, shape.width)
    final_norm = outer.norm("final_norm", shape.width, relu=False) if shape.final_norm else None
    return Weights(manifest, embedding, positions, layers, final_norm, head)


def _layer(manifest: Manifest, index: int, group: "_Group", predictors: bool) -> Layer:
    shape, layouts, rules = manifest.shape, manifest.layouts[index], manifest.history.plan.layers[index]
    thresholds = {site: rule.level for site, rule in rules.items() if rule.kind == THRESHOLD}

    def matrix(name: str, inputs: int, outputs: int) -> Matrix:
        in_out = layouts[name] == IN_OUT
        found = group.matrix(name, *((inputs, outputs) if in_out else (outputs, inputs)))
        threshold = thresholds.get("up" if name == "gate" else name, 0.0)
        return replace(found, bias=group.bias(name, outputs), in_out=in_out, threshold=threshold)

    def predictor(kind: str, form: Form) -> Predictor:
        norm, units = (mlp_norm, shape.neurons) if kind == NEURONS else (attention_norm, shape.kv_heads)
        first = group.matrix(f"{kind}.first", form.rank, shape.width) if form.rank else None
        last = group.matrix(f"{kind}.last", units, form.rank or shape.width)
        return Predictor(norm, first, replace(last, bias=group.vector(f"{kind}.last.bias", units)), form.ahead)

    relu = {"attention_norm": rules.get("qkv") == RELU, "mlp_norm": rules.get("up") == RELU}
    norms = {name: group.norm(name, size, relu.get(name, False)) for name, size in layer_norms(shape).items()}
    attention_norm, mlp_norm = norms.pop("attention_norm", None), norms.pop("mlp_norm", None)
    return Layer(
        attention_norm=attention_norm,
        qkv=matrix("qkv", shape.width, (shape.heads + 2 * shape.kv_heads) * shape.head_size),
        o=matrix("o", shape.heads * shape.head_size, shape.width),
        mlp_norm=mlp_norm,
        gate=matrix("gate", shape.width, shape.neurons),
        up=matrix("up", shape.width, shape.neurons) if "up" in layouts else None,
        down=matrix("down", shape.neurons, shape.width),
        level=rules["down"].level if manifest.history.plan.stage else 0.0,
        predictors={kind: predictor(kind, form) for kind, form in manifest.forms(index).items() if predictors},
        firing=group.vector(FIRING, shape.neurons) if manifest.predictors else None,
        **norms,
    )


class _Group:
    def __init__(self, name: str, fetch: Callable[[str], Tensors], device: torch.device) -> None:
        self._name, self._tensors, self._device = name, fetch(name), device

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        if name not in self._tensors or self._tensors[name].dtype != torch.uint8:
            return Matrix(self._take(name, DTYPES.values(), rows, columns), None, in_out=False)
        levels = self._tensors.get(table := f"{name}.levels")
        if levels is not None:
            levels = self._take(table, [torch.int8], levels.numel() if levels.numel() in (4, 8) else 16)
        scales = self.vector(key, columns) if (key := f"{name}.column_scales") in self._tensors else None
        packing = Packing(columns, levels, column_scales=scales)
        if self._tensors[name].shape != (rows, packing.row_bytes):
            packing = replace(packing, grouped=False)
        weight = self._take(name, [torch.uint8], rows, packing.row_bytes)
        return Matrix(weight, None, in_out=False, packing=packing)

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self._take(name, [torch.float32], size)

    def bias(self, name: str, size: int) -> torch.Tensor | None:
        return self.vector(f"{name}.bias", size) if f"{name}.bias" in self._tensors else None

    def norm(self, name: str, size: int, relu: bool) -> Norm:
        return Norm(self.vector(name, size), self.bias(name, size), relu)

    def _take(self, name: str, dtypes: Collection[torch.dtype], *size: int) -> torch.Tensor:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != size or tensor.dtype not in dtypes:
            raise UserError(f"Tensor '{name}' of {self._name} does not fit the manifest. Export the model again.")
        return tensor.to(self._device)
