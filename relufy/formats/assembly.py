"""From named tensors to `Weights`, each checked against the manifest."""

from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from relufy.errors import UserError
from relufy.formats.manifest import IN_OUT, Manifest
from relufy.formats.packing import Packing
from relufy.formats.weights import Layer, Matrix, Norm, Predictor, Weights
from relufy.hardware import DTYPES
from relufy.models.family import ModelConfig
from relufy.models.plan import RELU, THRESHOLD
from relufy.models.predictors import FIRING, NEURONS, Form

# Tensors come in groups, each a file of an export: one for every layer, and this one for the rest.
OUTER = "outer"
Tensors = dict[str, torch.Tensor]


def layer_group(index: int) -> str:
    return f"layer-{index:03d}"


def group_names(manifest: Manifest) -> list[str]:
    return [OUTER, *map(layer_group, range(manifest.config.layers))]


def layer_norms(config: ModelConfig) -> dict[str, int]:
    """The size of each norm that a layer has, by its name in `Family`, in `Layer` and in an export."""
    sizes = {} if config.post_norm else dict.fromkeys(("attention_norm", "mlp_norm"), config.hidden_size)
    if config.post_norm or config.output_norms:
        sizes |= dict.fromkeys(("after_attention_norm", "after_mlp_norm"), config.hidden_size)
    return sizes | (dict.fromkeys(("query_norm", "key_norm"), config.head_size) if config.head_norms else {})


def assemble(
    manifest: Manifest, fetch: Callable[[str], Tensors], device: torch.device, predictors: bool = True
) -> Weights:
    """Gather the groups that `fetch` returns by name. On the CPU nothing is copied."""
    config = manifest.config
    layers = [
        _layer(manifest, index, _Group(layer_group(index), fetch, device), predictors) for index in range(config.layers)
    ]
    outer = _Group(OUTER, fetch, device)
    embedding = outer.matrix("embedding", config.vocab, config.hidden_size)
    head = embedding if manifest.tied_head else outer.matrix("head", config.vocab, config.hidden_size)
    positions = None if manifest.rope_frequencies else outer.matrix("positions", config.context, config.hidden_size)
    final_norm = outer.norm("final_norm", config.hidden_size, relu=False) if config.final_norm else None
    return Weights(manifest, embedding, positions, layers, final_norm, head)


def _layer(manifest: Manifest, index: int, group: "_Group", predictors: bool) -> Layer:
    config, layouts, rules = manifest.config, manifest.layouts[index], manifest.history.plan.layers[index]
    thresholds = {site: rule.threshold for site, rule in rules.items() if rule.kind == THRESHOLD}

    def matrix(name: str, inputs: int, outputs: int) -> Matrix:
        in_out = layouts[name] == IN_OUT
        found = group.matrix(name, *((inputs, outputs) if in_out else (outputs, inputs)))
        threshold = thresholds.get("up" if name == "gate" else name, 0.0)
        return replace(found, bias=group.bias(name, outputs), in_out=in_out, threshold=threshold)

    def predictor(kind: str, form: Form) -> Predictor:
        norm, units = (mlp_norm, config.intermediate_size) if kind == NEURONS else (attention_norm, config.kv_heads)
        first = group.matrix(f"{kind}.first", form.rank, config.hidden_size) if form.rank else None
        last = group.matrix(f"{kind}.last", units, form.rank or config.hidden_size)
        return Predictor(norm, first, replace(last, bias=group.vector(f"{kind}.last.bias", units)), form.ahead)

    relu = {"attention_norm": rules.get("qkv") == RELU, "mlp_norm": rules.get("up") == RELU}
    norms = {name: group.norm(name, size, relu.get(name, False)) for name, size in layer_norms(config).items()}
    attention_norm, mlp_norm = norms.pop("attention_norm", None), norms.pop("mlp_norm", None)
    return Layer(
        attention_norm=attention_norm,
        qkv=matrix("qkv", config.hidden_size, (config.heads + 2 * config.kv_heads) * config.head_size),
        o=matrix("o", config.heads * config.head_size, config.hidden_size),
        mlp_norm=mlp_norm,
        gate=matrix("gate", config.hidden_size, config.intermediate_size),
        up=matrix("up", config.hidden_size, config.intermediate_size) if "up" in layouts else None,
        down=matrix("down", config.intermediate_size, config.hidden_size),
        threshold=rules["down"].threshold if manifest.history.plan.stage else 0.0,
        predictors={kind: predictor(kind, form) for kind, form in manifest.forms(index).items() if predictors},
        firing=group.vector(FIRING, config.intermediate_size) if manifest.predictors else None,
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
