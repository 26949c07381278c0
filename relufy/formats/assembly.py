"""Assembling `Weights` from an export's named tensors, each checked against the manifest."""

from collections.abc import Callable
from dataclasses import replace

import torch

from relufy.errors import UserError
from relufy.formats.bit_planes import BitPlanes
from relufy.formats.format_names import parse_format
from relufy.formats.groups import OUTER, ROUTER, Group, Tensors, flatten, format_names, group_name
from relufy.formats.manifest import IN_OUT, Manifest
from relufy.formats.recurrent import vector_sizes
from relufy.formats.weight_formats import FLOATS, Codebook, Floats, Int8, Packed
from relufy.formats.weights import Layer, Matrix, Norm, PerLayerEmbedding, Predictor, Recurrence, Weights
from relufy.models.plan import thresholds_of
from relufy.models.predictors import FIRING, NEURONS, Form
from relufy.models.spec import AttentionSpec, ModelConfig, RecurrentSpec, site_of

ROUTER_NORM = "router_norm"  # Stored only where the experts' norm differs from the router's.
RECURRENCE, SINKS, CORRECTION_BIAS, EXPERT_BIAS = "recurrence", "sinks", "correction_bias", "expert_bias"
TABLE, PROJECTION, PROJECTION_NORM = "per_layer_table", "per_layer_projection", "per_layer_projection_norm"
LAYER_SCALE, EXPERT_SCALES = "scale", "expert_scales"
CARRIER = "carrier"  # Stored only for a bypass in an MLP whose `down` has no bias.


def layer_norms(config: ModelConfig, layer: int) -> dict[str, int]:
    """Return the size of each of a layer's norms, by its name in `Family`, in `Layer` and in an export."""
    pre_norm = config.input_norms and not config.post_norm
    by_site = {"qkv": "attention_norm", "up": "mlp_norm"} if pre_norm else {}
    sizes = {name: config.hidden_size for site, name in by_site.items() if site in config.specs[layer].sites}
    attends = layer in config.attentions
    if config.projection_norms and attends:
        sizes |= {"q_proj_norm": config.heads * config.head_size, "k_proj_norm": config.kv_heads * config.head_size}
    if config.post_norm or config.output_norms:
        sizes |= dict.fromkeys(("after_attention_norm", "after_mlp_norm"), config.hidden_size)
    if config.specs[layer].mlp.side_size:
        sizes |= dict.fromkeys(("side_norm", "after_side_norm", "after_experts_norm"), config.hidden_size)
    if config.head_norms and attends:
        names = ("query_norm", "key_norm") if config.attentions[layer].kv_source is None else ("query_norm",)
        sizes |= dict.fromkeys(names, config.for_layer(layer).head_size)
    return sizes | ({"per_layer_norm": config.hidden_size} if config.per_layer_size else {})


def assemble_groups(
    manifest: Manifest, groups: dict[str, Group], device: torch.device, predictors: bool = True
) -> Weights:
    """Assemble groups that are in memory."""
    manifest = replace(manifest, formats={name: format_names(group) for name, group in groups.items()})
    return assemble(manifest, lambda name: flatten(groups[name]), device, predictors)


def assemble(
    manifest: Manifest, fetch: Callable[[str], Tensors], device: torch.device, predictors: bool = True
) -> Weights:
    """Assemble the groups that `fetch` returns by name. On the CPU nothing is copied."""
    config = manifest.config

    def group(name: str) -> _Reader:
        return _Reader(name, fetch(name), manifest, device)

    layers = [_layer(manifest, index, group(group_name(index)), predictors) for index in range(config.layers)]
    for index, mixer in config.attentions.items():
        if mixer.kv_source is not None:
            layers[index] = replace(layers[index], key_norm=layers[mixer.kv_source].key_norm)
    outer, per_layer = group(OUTER), None
    if width := config.layers * config.per_layer_size:
        table, projection = (
            outer.matrix(TABLE, config.vocab, width),
            outer.matrix(PROJECTION, width, config.hidden_size),
        )
        per_layer = PerLayerEmbedding(table, projection, outer.norm(PROJECTION_NORM, config.per_layer_size, relu=False))
    embedding = outer.matrix("embedding", config.vocab, config.hidden_size)
    head = embedding if manifest.tied_head else outer.matrix("head", config.vocab, config.hidden_size)
    learned = not manifest.rope_frequencies and any(mixer.rope for mixer in config.attentions.values())
    positions = outer.matrix("positions", config.context, config.hidden_size) if learned else None
    final_norm = outer.norm("final_norm", config.hidden_size, relu=False) if config.final_norm else None
    approximate_head = None
    if manifest.screening and predictors:
        stored = outer.matrix("screen", config.hidden_size, config.vocab)
        approximate_head = replace(stored, in_out=True, threshold=manifest.screening.threshold)
    return Weights(manifest, embedding, positions, layers, final_norm, head, approximate_head, per_layer)


def _layer(manifest: Manifest, index: int, group: "_Reader", predictors: bool) -> Layer:
    config, plan, level = manifest.config, manifest.history.plan, manifest.level
    mlp, layouts, rules = config.specs[index].mlp, manifest.layouts[index], plan.layers[index]

    def matrix(name: str, inputs: int, outputs: int) -> Matrix:
        if name not in layouts:  # The layer lacks that sublayer.
            return Matrix.of_floats(torch.empty(0, 0))
        in_out, experts = layouts[name] == IN_OUT, mlp.experts_in(name)
        rows, columns = (inputs, outputs) if in_out else (outputs, inputs)
        threshold = thresholds_of(rules).get(site_of(name), 0.0) if in_out else 0.0
        cutoffs = tuple(level.cutoffs[index].get(name, ())) if level and in_out else ()
        stored, bias = (
            group.matrix(name, experts * rows, columns, experts, cutoffs),
            group.bias(name, experts * outputs),
        )
        return replace(stored, bias=bias, in_out=in_out, threshold=threshold, experts=experts)

    def predictor(kind: str, form: Form) -> Predictor:
        norm, units = (mlp_norm, mlp.all_neurons) if kind == NEURONS else (attention_norm, config.kv_heads)
        first = group.matrix(f"{kind}.first", form.rank, config.hidden_size) if form.rank else None
        last = group.matrix(f"{kind}.last", units, form.rank or config.hidden_size)
        last = replace(last, bias=group.vector(f"{kind}.last.bias", units), experts=mlp.experts_in(f"{kind}.last"))
        return Predictor(norm, first, last, form.ahead)

    relu = dict.fromkeys(("attention_norm", "mlp_norm"), plan.stage == 2)
    norms = {name: group.norm(name, size, relu.get(name, False)) for name, size in layer_norms(config, index).items()}
    attention_norm, mlp_norm = norms.pop("attention_norm", None), norms.pop("mlp_norm", None)
    has_carrier = mlp.bypass and group.bias("down", config.hidden_size) is None
    router = router_norm = None
    if mlp.experts and mlp_norm:
        router = group.matrix(ROUTER, mlp.experts + mlp.shared_gate, config.hidden_size)
        router = replace(router, bias=group.bias(ROUTER, router.outputs))
        router_norm = group.norm(ROUTER_NORM, config.hidden_size, False) if plan.biased or mlp.side_size else mlp_norm
        router_norm = router_norm._replace(relu=False)
    mixer, (projected_width, mixed_width) = config.specs[index].mixer, config.mixer_widths(index)
    per_layer, side = config.per_layer_size, mlp.side_size
    return Layer(
        recurrence=_recurrence(mixer, group) if isinstance(mixer, RecurrentSpec) else None,
        attention_norm=attention_norm,
        qkv=matrix("qkv", config.hidden_size, projected_width),
        o=matrix("o", mixed_width, config.hidden_size),
        mlp_norm=mlp_norm,
        gate=matrix("gate", config.hidden_size, mlp.expert_size),
        up=matrix("up", config.hidden_size, mlp.expert_size) if mlp.gated else None,
        down=matrix("down", mlp.expert_size, config.hidden_size),
        bypass=matrix("bypass", config.hidden_size, config.hidden_size) if mlp.bypass else None,
        bypass_norm=mlp_norm._replace(relu=False) if mlp.bypass and mlp_norm else None,
        rotation=matrix("rotation", config.hidden_size, config.hidden_size) if "rotation" in layouts else None,
        carrier=group.vector(CARRIER, config.hidden_size) if has_carrier else None,
        correction_bias=group.vector(CORRECTION_BIAS, mlp.experts) if mlp.sigmoid_routing else None,
        expert_bias=group.vector(EXPERT_BIAS, mlp.experts * config.hidden_size).view(mlp.experts, -1)
        if mlp.limit
        else None,
        sinks=group.vector(SINKS, config.heads) if isinstance(mixer, AttentionSpec) and mixer.sinks else None,
        per_layer_gate=matrix("per_layer_gate", config.hidden_size, per_layer) if per_layer else None,
        per_layer_out=matrix("per_layer_out", per_layer, config.hidden_size) if per_layer else None,
        scale=group.vector(LAYER_SCALE, 1) if config.layer_scales else None,
        side_gate=matrix("side_gate", config.hidden_size, side) if side else None,
        side_up=matrix("side_up", config.hidden_size, side) if side else None,
        side_down=matrix("side_down", side, config.hidden_size) if side else None,
        expert_scales=group.vector(EXPERT_SCALES, mlp.experts) if side else None,
        router=router,
        router_norm=router_norm,
        threshold=rules["down"].threshold if plan.stage else mlp.limit,
        predictors={kind: predictor(kind, form) for kind, form in manifest.forms(index).items() if predictors},
        firing=group.vector(FIRING, mlp.all_neurons) if manifest.predictors else None,
        **norms,
    )


def _recurrence(spec: RecurrentSpec, group: "_Reader") -> Recurrence:
    vectors = {name: group.vector(f"{RECURRENCE}.{name}", size) for name, size in vector_sizes(spec).items()}
    conv = vectors.pop("conv").view(spec.conv_size, -1)
    return Recurrence(conv, *(vectors.get(name, conv.new_empty(0)) for name in Recurrence._fields[1:]))


class _Reader:
    """Takes one group's tensors, and refuses any whose shape or dtype is not what the manifest implies."""

    def __init__(self, name: str, tensors: Tensors, manifest: Manifest, device: torch.device) -> None:
        self._name, self._tensors, self._manifest, self._device = name, tensors, manifest, device

    def matrix(self, name: str, rows: int, columns: int, experts: int = 1, cutoffs: tuple[float, ...] = ()) -> Matrix:
        formats = self._manifest.formats
        stated = formats.get(self._name, {}).get(name, "") if formats else _guess_format(self._tensors, name, columns)
        if not (found := parse_format(stated, columns, lambda suffix, *rest: self._take(f"{name}.{suffix}", *rest))):
            raise self._misfit(name)
        stored, planes = self._take(name, found.storage, None), found.planes if isinstance(found, BitPlanes) else 0
        if not found.fits(stored, rows, experts) or len(cutoffs) != planes:
            raise self._misfit(name)
        return Matrix(found.from_stored(stored), found, cutoffs=cutoffs)

    def vector(self, name: str, size: int) -> torch.Tensor:
        return self._take(name, torch.float32, (size,))

    def bias(self, name: str, size: int) -> torch.Tensor | None:
        return self.vector(f"{name}.bias", size) if f"{name}.bias" in self._tensors else None

    def norm(self, name: str, size: int, relu: bool) -> Norm:
        config = self._manifest.config
        return Norm(self.vector(name, size), self.bias(name, size), float(config.norm_eps), not config.rms_norm, relu)

    def _take(self, name: str, dtype: torch.dtype, shape: tuple[int, ...] | None) -> torch.Tensor:
        tensor = self._tensors.get(name)
        if tensor is None or shape not in (None, tensor.shape) or tensor.dtype != dtype:
            raise self._misfit(name)
        return tensor.to(self._device)

    def _misfit(self, name: str) -> UserError:
        return UserError(f"Tensor '{name}' of {self._name} does not fit the manifest. Export the model again.")


def _guess_format(tensors: Tensors, name: str, columns: int) -> str:
    """Return the format of a matrix in an export before version 7, whose manifest states none."""
    if (tensor := tensors.get(name)) is None:
        return ""
    if tensor.dtype in FLOATS.values():
        return Floats(columns, tensor.dtype).name
    levels, scales = (tensors.get(f"{name}.{suffix}") for suffix in ("levels", "column_scales"))
    packed: Packed = Int8(columns) if levels is None else Codebook(columns, levels.flatten())
    return replace(packed, grouped=tensor.shape[1:] == (packed.row_bytes,), column_scales=scales).name
