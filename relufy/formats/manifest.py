"""What the runtime must know of a model besides its tensors. An export stores it as manifest.json."""

import math
from collections.abc import Collection
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from relufy.errors import UserError, check_version
from relufy.models.checkpoint.location import read_json_object
from relufy.models.history import History
from relufy.models.plan import DRELU, FAT, SHIFTED, SQUARED, Rule, has_relu, input_site
from relufy.models.predictors import HEADS, NEURONS, Form
from relufy.models.spec import (
    CLAMPED_SWISH,
    RECURRENT_KINDS,
    SHORT_CONV,
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelConfig,
    RecurrentSpec,
)

FORMAT = "relufy-export"
FORMAT_VERSION = 15
ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh", SHIFTED, FAT, DRELU, SQUARED, CLAMPED_SWISH)
# [in, out] lets a kernel skip the rows of zero inputs; [out, in] lets it pick the rows of wanted outputs.
IN_OUT, OUT_IN = "in_out", "out_in"
# The stored keys of the fields of `MlpSpec`.
_MLP_KEYS = {
    "intermediate_size": "neurons",
    "experts": "experts",
    "active_experts": "active_experts",
    "normalized_routing": "normalised_routing",
    "shared_experts": "shared_experts",
    "shared_gate": "shared_gate",
    "sigmoid_routing": "sigmoid_routing",
    "routing_scale": "routing_scale",
    "limit": "limit",
    "side_size": "side_size",
}


def layouts_for(rules: dict[str, Rule], spec: LayerSpec, predicted: Collection[str] = ()) -> dict[str, str]:
    """Return the layout of each of a layer's matrices, so that whatever a token skips is whole rows."""
    layouts = {name: IN_OUT if input_site(name, rules) in rules or name == "down" else OUT_IN for name in spec.matrices}
    if spec.mlp.gated and has_relu(rules):  # The gate tells which neurons are active, so `up` keeps a row for each.
        layouts["up"] = OUT_IN
    if NEURONS in predicted:
        layouts["gate"] = OUT_IN
    if HEADS in predicted:
        layouts |= {"qkv": OUT_IN, "o": IN_OUT}
    return layouts


@dataclass(frozen=True)
class Screening:
    """The settings of the approximate LM head, an int4 copy that picks the candidates for the full head to score."""

    threshold: float  # For its inputs.
    margin: float  # Candidates are within this many logits of its best.


@dataclass(frozen=True)
class Level:
    """A quality level of an export in bit planes. All levels share the weights."""

    kl: float  # From the original, in the worst domain of `optimize`'s held-out text.
    cutoffs: list[dict[str, list[float]]]  # By layer, matrix and plane.


@dataclass(frozen=True)
class Manifest:
    config: ModelConfig
    history: History
    activation: str
    layouts: list[dict[str, str]]  # For each matrix of each layer.
    rope_frequencies: list[float]  # Empty if positions are learned, or all layers are NoPE.
    rope_scale: float
    tied_head: bool
    stop_ids: list[int]
    usable_ids: int  # The vocabulary may be padded beyond the tokenizer's ids.
    checksums: dict[str, int] = field(default_factory=dict)  # CRC-32 by file, from version 3 on.
    # For each layer, by kind. A model has this list only if it has firing rates, which sort a dense MLP's neurons.
    predictors: list[dict[str, Form]] = field(default_factory=list)
    # For the layers with a sliding window, if their RoPE differs.
    window_rope_frequencies: list[float] = field(default_factory=list)
    window_rope_scale: float = 1.0
    long_rope_frequencies: list[float] = field(default_factory=list)  # For sequences past `ModelConfig.short_context`.
    vocabulary_hash: str | None = None  # Of the tokenizer, if the model has one.
    generation: dict[str, Any] = field(default_factory=dict)  # What generation_config.json changes about decoding.
    formats: dict[str, dict[str, str]] = field(default_factory=dict)  # By group and matrix, from version 7 on.
    screening: Screening | None = None
    dense_prompt: bool = False  # Prefill is dense: thresholds apply only to decoded tokens and earlier replies.
    levels: list[Level] = field(default_factory=list)  # The first is the default, and the one that is loaded.

    @property
    def level(self) -> Level | None:
        return self.levels[0] if self.levels else None

    def within_kl(self, max_kl: float) -> "Manifest":
        """Return the manifest with its fastest level within `max_kl` first, or else its most accurate one."""
        chosen = min(self.levels, key=lambda each: (each.kl > max_kl, abs(each.kl - max_kl)))
        return replace(self, levels=[chosen, *(each for each in self.levels if each is not chosen)])

    def forms(self, layer: int) -> dict[str, Form]:
        return self.predictors[layer] if self.predictors else {}

    def site_layouts(self, layer: int) -> dict[str, str]:
        """Return the layouts of the matrices that read a site. The others are never quantized below 8 bits."""
        rules = self.history.plan.layers[layer]
        return {name: layout for name, layout in self.layouts[layer].items() if input_site(name, rules)}

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self) | {"history": self.history.to_json()}
        del stored["config"]
        return {"format": FORMAT, "format_version": FORMAT_VERSION, "shape": _to_shape(self.config)} | stored

    @staticmethod
    def read(path: Path) -> "Manifest":
        stored = read_json_object(path)
        if stored.pop("format", None) != FORMAT:
            raise UserError(f"{path} is not the manifest of a relufy export.")
        check_version(version := stored.pop("format_version", None), FORMAT_VERSION, path)
        try:
            history = History.from_json(stored.pop("history"), stored["shape"]["layers"], path)
            config = _from_shape(stored.pop("shape"), stored["layouts"])
            forms = stored.get("predictors", [])
            stored["predictors"] = [{kind: Form(**form) for kind, form in layer.items()} for layer in forms]
            if stored.get("screening") is not None:
                stored["screening"] = Screening(**stored["screening"])
            stored["levels"] = [Level(**each) for each in stored.get("levels", [])]
            manifest = Manifest(config, history, **stored)
            missing = (version > 2 and not manifest.checksums.keys()) or (version > 6 and not manifest.formats)
            if missing or not manifest._consistent():
                raise TypeError("its values do not fit together")
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({error}). Export the model again.") from error
        return manifest

    def _consistent(self) -> bool:
        """Kernels do not check bounds, so whatever sizes their loops is checked here."""
        config, plan = self.config, self.history.plan
        sizes = config.layers, config.hidden_size, config.heads, config.kv_heads, config.head_size, config.context
        forms = [each for layer in self.predictors for each in layer.items()]
        layers = enumerate(zip(plan.layers, config.specs, strict=True))
        return (
            all(isinstance(size, int) and size > 0 for size in (*sizes, config.vocab, self.usable_ids))
            and all(isinstance(size, int) and size >= 0 for size in (config.full_head_size, config.per_layer_size))
            and all(spec.per_layer_input == bool(config.per_layer_size) for spec in config.specs)
            and all(self._attention_fits(*each) for each in config.attentions.items())
            and len(self.long_rope_frequencies) == (len(self.rope_frequencies) if config.short_context else 0)
            and all(isinstance(size, int) and size >= 0 for size in (config.short_context, config.query_span))
            and (config.query_span > 0 or not config.query_beta)
            and all(map(self._mlp_fits, config.mlps))
            and (not config.recurrent or (bool(config.attentions) and _recurrent_fits(config.recurrent)))
            and all(isinstance(name, str) for group in self.formats.values() for name in group.values())
            and (not self.screening or all(0 <= each < math.inf for each in astuple(self.screening)))
            and isinstance(self.dense_prompt, bool)
            and all(map(self._level_fits, self.levels))
            and all(spec.sites for spec in config.specs)
            and (config.has_all_sites or not self.predictors)
            and self.activation in ACTIVATIONS
            and (self.activation != CLAMPED_SWISH or all(mlp.experts and mlp.limit for mlp in config.mlps))
            and (self.activation == plan.kind if plan.stage else self.activation not in (SHIFTED, FAT, DRELU))
            and len(self.predictors) in (0, config.layers if plan.stage and not plan.has_thresholds else 0)
            and all(kind in (NEURONS, HEADS) and form.rank in range(config.hidden_size + 1) for kind, form in forms)
            and (config.has_plain_attention or HEADS not in dict(forms))
            and self.layouts == [layouts_for(rules, spec, self.forms(index)) for index, (rules, spec) in layers]
        )

    def _attention_fits(self, layer: int, mixer: AttentionSpec) -> bool:
        own, frequencies = self.config.for_layer(layer), self.rope_frequencies
        source = self.config.attentions[layer if mixer.kv_source is None else mixer.kv_source]
        return (
            all(isinstance(size, int) and size > 0 for size in (mixer.window + 1, own.kv_heads))
            and own.heads % own.kv_heads == 0
            and 2 * len((mixer.window and self.window_rope_frequencies) or frequencies) <= own.head_size
            and (mixer.kv_source is None or (mixer.kv_source < layer and source == replace(mixer, kv_source=None)))
        )

    def _level_fits(self, level: Level) -> bool:
        cutoffs = (each for layer in level.cutoffs for matrix in layer.values() for each in matrix)
        return len(level.cutoffs) == self.config.layers and all(0 <= each < math.inf for each in (level.kl, *cutoffs))

    def _mlp_fits(self, mlp: MlpSpec) -> bool:
        counts = mlp.experts, mlp.active_experts, mlp.shared_experts, mlp.side_size
        if not all(isinstance(each, int) and each >= 0 for each in (mlp.intermediate_size, *counts)):
            return False
        if not (any(counts) or mlp.shared_gate):
            return True
        return (
            isinstance(mlp.shared_gate, bool)
            and 0 < mlp.active_experts <= mlp.experts > 1
            and mlp.intermediate_size > 0
            and mlp.intermediate_size % mlp.experts_per_token == 0
            and all(0 <= each < math.inf for each in (mlp.routing_scale, mlp.limit))
            and (mlp.gated or not mlp.limit)
            and not mlp.bypass
            and self.config.input_norms
            and not self.config.post_norm
        )


def _recurrent_fits(spec: RecurrentSpec) -> bool:
    sizes, scan_sizes = (spec.conv_size - 1, spec.heads, spec.value_size), (spec.groups, spec.key_size)
    if spec.kind not in RECURRENT_KINDS or not all(isinstance(each, int) for each in sizes + scan_sizes):
        return False
    if spec.kind == SHORT_CONV:
        return min(sizes) > 0 and spec.heads == 1 and not any(scan_sizes)
    return min(sizes + scan_sizes) > 0 and spec.heads % spec.groups == 0 and 0 <= spec.norm_eps < math.inf


def _to_shape(config: ModelConfig) -> dict[str, Any]:
    """Return the stored form of a config. It describes one MLP, and lists the layers that have a dense one instead."""
    shape = asdict(config)
    del shape["specs"]
    common, mixers = max(config.mlps, key=lambda mlp: mlp.experts), config.attentions
    windows = list(map(config.window, range(config.layers)))
    shape |= {"layers": config.layers, "width": shape.pop("hidden_size")}
    shape |= {key: getattr(common, name) for name, key in _MLP_KEYS.items()}
    return shape | {
        "dense_layers": {str(at): mlp.intermediate_size for at, mlp in enumerate(config.mlps) if mlp != common},
        "windows": windows if any(windows) else [],
        "nope_layers": [layer for layer, mixer in mixers.items() if not mixer.rope],
        "gated_attention": any(mixer.gated for mixer in mixers.values()),
        "sinks": any(mixer.sinks for mixer in mixers.values()),
        "values_from_keys": [layer for layer, mixer in mixers.items() if mixer.values_from_keys],
        "kv_sources": {str(layer): mixer.kv_source for layer, mixer in mixers.items() if mixer.kv_source is not None},
        "recurrent": config.recurrent and asdict(config.recurrent),
        "recurrent_layers": config.recurrent_layers,
    }


def _from_shape(shape: dict[str, Any], layouts: list[dict[str, str]]) -> ModelConfig:
    layers, dense, nope = shape.pop("layers"), shape.pop("dense_layers", {}), shape.pop("nope_layers", [])
    common = {name: shape.pop(key) for name, key in _MLP_KEYS.items() if key in shape}
    if len(windows := shape.pop("windows", []) or [0] * layers) != layers:
        raise TypeError("it does not have a window for each layer")
    recurrent, recurrent_layers = shape.pop("recurrent", None), shape.pop("recurrent_layers", [])
    gated, sinks = (bool(shape.pop(key, False)) for key in ("gated_attention", "sinks"))
    specs, from_keys, sources = [], shape.pop("values_from_keys", []), shape.pop("kv_sources", {})
    for layer, window in enumerate(windows):
        mlp = {"intermediate_size": dense[str(layer)]} if str(layer) in dense else common
        mlp_spec = MlpSpec(**mlp, gated="up" in layouts[layer], bypass="bypass" in layouts[layer])
        attention = AttentionSpec(window, layer not in nope, gated, sinks, layer in from_keys, sources.get(str(layer)))
        mixer: Any = RecurrentSpec(**recurrent) if layer in recurrent_layers else attention
        mixer = mixer if "qkv" in layouts[layer] else None
        specs.append(LayerSpec(mixer, mlp_spec, "rotation" in layouts[layer], "per_layer_gate" in layouts[layer]))
    return ModelConfig(tuple(specs), hidden_size=shape.pop("width"), **shape)
