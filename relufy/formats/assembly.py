"""From named tensors to `Weights`, each checked against the manifest."""

from collections.abc import Callable
from dataclasses import replace

import torch

from relufy.errors import UserError
from relufy.formats.manifest import IN_OUT, Manifest
from relufy.formats.packing import FLOATS, PACKED_NAME, Floats, Packing
from relufy.formats.weights import Layer, Matrix, Norm, Predictor, Weights
from relufy.models.families.family import ModelConfig, site_of
from relufy.models.plan import THRESHOLD
from relufy.models.predictors import FIRING, NEURONS, Form

# Tensors come in groups, each a file of an export: one for every layer, and this one for the rest.
OUTER = "outer"
ROUTER = "router"  # This matrix is never rounded.
ROUTER_NORM = "router_norm"  # It is stored only where the repair of stage 2 has changed the norm for the experts.
Tensors = dict[str, torch.Tensor]


def layer_group(index: int) -> str:
    return f"layer-{index:03d}"


def group_names(manifest: Manifest) -> list[str]:
    return [OUTER, *map(layer_group, range(manifest.config.layers))]


def layer_norms(config: ModelConfig) -> dict[str, int]:
    """Return the size of each norm that a layer has, by its name in `Family`, in `Layer` and in an export."""
    led = config.input_norms and not config.post_norm
    sizes = dict.fromkeys(("attention_norm", "mlp_norm"), config.hidden_size) if led else {}
    if config.projection_norms:
        sizes |= {"q_proj_norm": config.heads * config.head_size, "k_proj_norm": config.kv_heads * config.head_size}
    if config.post_norm or config.output_norms:
        sizes |= dict.fromkeys(("after_attention_norm", "after_mlp_norm"), config.hidden_size)
    return sizes | (dict.fromkeys(("query_norm", "key_norm"), config.head_size) if config.head_norms else {})


def assemble(
    manifest: Manifest, fetch: Callable[[str], Tensors], device: torch.device, predictors: bool = True
) -> Weights:
    """Gather the groups that `fetch` returns by name. On the CPU nothing is copied.

    If the manifest states no formats yet, that of the result has those which the tensors are found to have.
    """
    config, formats = manifest.config, {}

    def group(name: str) -> _Group:
        opened = _Group(name, fetch(name), manifest, device)
        formats[name] = opened.formats
        return opened

    layers = [_layer(manifest, index, group(layer_group(index)), predictors) for index in range(config.layers)]
    outer = group(OUTER)
    embedding = outer.matrix("embedding", config.vocab, config.hidden_size)
    head = embedding if manifest.tied_head else outer.matrix("head", config.vocab, config.hidden_size)
    positions = None if manifest.rope_frequencies else outer.matrix("positions", config.context, config.hidden_size)
    final_norm = outer.norm("final_norm", config.hidden_size, relu=False) if config.final_norm else None
    screen = None
    if manifest.screening and predictors:
        screen = outer.matrix("screen", config.hidden_size, config.vocab)
        screen = replace(screen, in_out=True, threshold=manifest.screening.threshold)
    return Weights(replace(manifest, formats=formats), embedding, positions, layers, final_norm, head, screen)


def _layer(manifest: Manifest, index: int, group: "_Group", predictors: bool) -> Layer:
    config, layouts, rules = manifest.config, manifest.layouts[index], manifest.history.plan.layers[index]
    thresholds = {site: rule.threshold for site, rule in rules.items() if rule.kind == THRESHOLD}

    def matrix(name: str, inputs: int, outputs: int) -> Matrix:
        in_out, experts = layouts[name] == IN_OUT, config.stacked(name)
        rows, columns = (inputs, outputs) if in_out else (outputs, inputs)
        found, threshold = group.matrix(name, experts * rows, columns), thresholds.get(site_of(name), 0.0)
        bias = group.bias(name, experts * outputs)
        return replace(found, bias=bias, in_out=in_out, threshold=threshold, experts=experts)

    def predictor(kind: str, form: Form) -> Predictor:
        norm, units = (mlp_norm, config.all_neurons) if kind == NEURONS else (attention_norm, config.kv_heads)
        first = group.matrix(f"{kind}.first", form.rank, config.hidden_size) if form.rank else None
        last = group.matrix(f"{kind}.last", units, form.rank or config.hidden_size)
        last = replace(last, bias=group.vector(f"{kind}.last.bias", units), experts=config.stacked(f"{kind}.last"))
        return Predictor(norm, first, last, form.ahead)

    relu = dict.fromkeys(("attention_norm", "mlp_norm"), manifest.history.plan.stage == 2)
    norms = {name: group.norm(name, size, relu.get(name, False)) for name, size in layer_norms(config).items()}
    attention_norm, mlp_norm = norms.pop("attention_norm", None), norms.pop("mlp_norm", None)
    router = router_norm = None
    if config.experts and mlp_norm:
        router = group.matrix(ROUTER, config.experts + config.shared_gate, config.hidden_size)
        apart = manifest.history.plan.biased
        router_norm = group.norm(ROUTER_NORM, config.hidden_size, False) if apart else mlp_norm._replace(relu=False)
    return Layer(
        attention_norm=attention_norm,
        qkv=matrix("qkv", config.hidden_size, (config.heads + 2 * config.kv_heads) * config.head_size),
        o=matrix("o", config.heads * config.head_size, config.hidden_size),
        mlp_norm=mlp_norm,
        gate=matrix("gate", config.hidden_size, config.expert_size),
        up=matrix("up", config.hidden_size, config.expert_size) if "up" in layouts else None,
        down=matrix("down", config.expert_size, config.hidden_size),
        router=router,
        router_norm=router_norm,
        threshold=rules["down"].threshold if manifest.history.plan.stage else 0.0,
        predictors={kind: predictor(kind, form) for kind, form in manifest.forms(index).items() if predictors},
        firing=group.vector(FIRING, config.all_neurons) if manifest.predictors else None,
        **norms,
    )


class _Group:
    def __init__(self, name: str, tensors: Tensors, manifest: Manifest, device: torch.device) -> None:
        self._name, self._tensors, self._manifest, self._device = name, tensors, manifest, device
        self.formats = dict(manifest.formats.get(name, {}))

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        if not self._manifest.formats:
            self.formats[name] = self._find_format(name, columns)
        if (stated := self.formats.get(name, "")) in FLOATS:
            return Matrix(self._take(name, FLOATS[stated], rows, columns), None, in_out=False)
        if not (packed := PACKED_NAME.fullmatch(stated)):
            raise self._misfit(name)
        bits = int(packed["bits"])
        codebook = self._take(f"{name}.levels", torch.int8, 2**bits) if bits < 8 else None
        scales = self.vector(f"{name}.column_scales", columns) if packed["column"] else None
        packing = Packing(columns, codebook, packed["scales"] == "group", scales)
        return Matrix(self._take(name, torch.uint8, rows, packing.row_bytes), None, in_out=False, packing=packing)

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self._take(name, torch.float32, size)

    def bias(self, name: str, size: int) -> torch.Tensor | None:
        return self.vector(f"{name}.bias", size) if f"{name}.bias" in self._tensors else None

    def norm(self, name: str, size: int, relu: bool) -> Norm:
        config = self._manifest.config
        return Norm(self.vector(name, size), self.bias(name, size), float(config.norm_eps), not config.rms_norm, relu)

    def _find_format(self, name: str, columns: int) -> str:
        """Return the format of a matrix that has just been made, or that an export before version 7 holds."""
        tensor = self._tensors.get(name)
        if tensor is None or tensor.dtype not in (torch.uint8, *FLOATS.values()):
            raise self._misfit(name)
        if tensor.dtype != torch.uint8:
            return Floats(columns, tensor.dtype).name
        codebook, scales = (self._tensors.get(f"{name}.{part}") for part in ("levels", "column_scales"))
        packing = Packing(columns, None if codebook is None else codebook.flatten(), True, scales)
        return replace(packing, grouped=tensor.shape[1:] == (packing.row_bytes,)).name

    def _take(self, name: str, dtype: torch.dtype, *size: int) -> torch.Tensor:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != size or tensor.dtype != dtype:
            raise self._misfit(name)
        return tensor.to(self._device)

    def _misfit(self, name: str) -> UserError:
        return UserError(f"Tensor '{name}' of {self._name} does not fit the manifest. Export the model again.")
