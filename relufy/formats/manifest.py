"""What the runtime must know of a model besides its tensors. An export stores it as manifest.json."""

import math
from collections.abc import Collection
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from relufy.errors import UserError, check_version
from relufy.models.checkpoint.location import read_json_object
from relufy.models.families.family import ModelConfig
from relufy.models.history import History
from relufy.models.plan import DRELU, FAT, SHIFTED, THRESHOLD, Rule
from relufy.models.predictors import HEADS, NEURONS, Form

FORMAT = "relufy-export"
FORMAT_VERSION = 10
ACTIVATIONS = ("relu", "silu", "gelu", "gelu_tanh", SHIFTED, FAT, DRELU)
# [in, out] lets a kernel skip the rows of zero inputs; [out, in] lets it pick the rows of wanted outputs.
IN_OUT, OUT_IN = "in_out", "out_in"
_STORED_KEYS = {"hidden_size": "width", "intermediate_size": "neurons"}


def layouts_for(rules: dict[str, Rule], gated: bool, predicted: Collection[str] = ()) -> dict[str, str]:
    sites = {"qkv": "qkv", "o": "o", "gate": "up"}
    layouts = {name: IN_OUT if site in rules else OUT_IN for name, site in sites.items()}
    # What a predictor skips must be whole rows.
    layouts |= {"gate": OUT_IN} if NEURONS in predicted else {}
    layouts |= {"qkv": OUT_IN, "o": IN_OUT} if HEADS in predicted else {}
    # `up` and `down` keep a row per neuron, so that a dead neuron's weights are never read. But a threshold at `down`
    # tells which are dead only after `up` has run, so there `up` skips its inputs.
    up = IN_OUT if "up" in rules and rules["up"].kind == THRESHOLD else OUT_IN
    return layouts | ({"up": up} if gated else {}) | {"down": IN_OUT}


@dataclass(frozen=True)
class Screening:
    """The head's screen is an int4 copy of it. The head scores only the ids that the screen puts near its best."""

    threshold: float  # for the screen's inputs
    margin: float  # in logits


@dataclass(frozen=True)
class Manifest:
    config: ModelConfig
    history: History
    activation: str
    layouts: list[dict[str, str]]  # per layer, for each matrix that the layer has
    rope_frequencies: list[float]  # none if positions are learned
    rope_scale: float
    tied_head: bool
    stop_ids: list[int]
    usable_ids: int  # the vocabulary may be padded beyond the tokenizer
    checksums: dict[str, int] = field(default_factory=dict)  # CRC-32 by file; before version 3 there are none
    # Per layer, by kind. A model has this list only if its firings were counted. Those sort a dense MLP's neurons.
    predictors: list[dict[str, Form]] = field(default_factory=list)
    # For the layers with a sliding window, if theirs differ.
    window_rope_frequencies: list[float] = field(default_factory=list)
    window_rope_scale: float = 1.0
    long_rope_frequencies: list[float] = field(default_factory=list)  # for texts past `ModelConfig.short_context`
    vocabulary_hash: str | None = None  # of the tokenizer, if the model has one
    generation: dict[str, Any] = field(default_factory=dict)  # what generation_config.json changes about decoding
    formats: dict[str, dict[str, str]] = field(default_factory=dict)  # each matrix's, by file and name
    screening: Screening | None = None
    dense_prompt: bool = False  # Thresholds apply to decoded tokens alone, and to a chat's earlier replies.

    def forms(self, layer: int) -> dict[str, Form]:
        return self.predictors[layer] if self.predictors else {}

    def to_json(self) -> dict[str, Any]:
        stored = asdict(self) | {"history": self.history.to_json()}
        shape = {_STORED_KEYS.get(name, name): value for name, value in stored.pop("config").items()}
        return {"format": FORMAT, "format_version": FORMAT_VERSION, "shape": shape} | stored

    @staticmethod
    def read(path: Path) -> "Manifest":
        stored = read_json_object(path)
        if stored.pop("format", None) != FORMAT:
            raise UserError(f"{path} is not the manifest of a relufy export.")
        check_version(version := stored.pop("format_version", None), FORMAT_VERSION, path)
        names = {key: name for name, key in _STORED_KEYS.items()}
        try:
            config = ModelConfig(**{names.get(key, key): value for key, value in stored.pop("shape").items()})
            config = replace(config, windows=tuple(config.windows), nope_layers=tuple(config.nope_layers))
            forms = stored.get("predictors", [])
            stored["predictors"] = [{kind: Form(**form) for kind, form in layer.items()} for layer in forms]
            if stored.get("screening") is not None:
                stored["screening"] = Screening(**stored["screening"])
            manifest = Manifest(config, History.from_json(stored.pop("history"), config.layers, path), **stored)
            missing = (version > 2 and not manifest.checksums.keys()) or (version > 6 and not manifest.formats)
            if missing or not manifest._consistent():
                raise TypeError("its values do not fit together")
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({error}). Export the model again.") from error
        return manifest

    def _consistent(self) -> bool:
        """Kernels do not check bounds, so whatever sizes their loops is checked here."""
        config, plan = self.config, self.history.plan
        sizes = (
            config.layers,
            config.hidden_size,
            config.intermediate_size,
            config.heads,
            config.kv_heads,
            config.head_size,
            config.context,
        )
        forms = [each for layer in self.predictors for each in layer.items()]
        gated = "up" in self.layouts[0]
        mixture = config.experts, config.active_experts, config.shared_experts, config.shared_gate
        return (
            all(isinstance(size, int) and size > 0 for size in (*sizes, config.vocab, self.usable_ids))
            and config.heads % config.kv_heads == 0
            and 2 * len(self.rope_frequencies) <= config.head_size
            and len(self.window_rope_frequencies) in (0, len(self.rope_frequencies))
            and len(self.long_rope_frequencies) == (len(self.rope_frequencies) if config.short_context else 0)
            and all(isinstance(size, int) and size >= 0 for size in (config.short_context, config.query_span))
            and (config.query_span > 0 or not config.query_beta)
            and (self._experts_fit() if any(mixture) else all(isinstance(each, int) for each in mixture))
            and len(config.windows) in (0, config.layers)
            and all(isinstance(window, int) and window >= 0 for window in config.windows)
            and all(isinstance(name, str) for group in self.formats.values() for name in group.values())
            and (not self.screening or all(0 <= each < math.inf for each in astuple(self.screening)))
            and isinstance(self.dense_prompt, bool)
            and self.activation in ACTIVATIONS
            and (self.activation == plan.kind if plan.stage else self.activation not in (SHIFTED, FAT, DRELU))
            and len(self.predictors) in (0, config.layers if plan.stage else 0)
            and all(kind in (NEURONS, HEADS) and form.rank in range(config.hidden_size + 1) for kind, form in forms)
            and self.layouts
            == [layouts_for(rules, gated, self.forms(index)) for index, rules in enumerate(plan.layers)]
        )

    def _experts_fit(self) -> bool:
        config = self.config
        return (
            all(isinstance(count, int) for count in (config.experts, config.active_experts, config.shared_experts))
            and isinstance(config.shared_gate, bool)
            and 0 < config.active_experts <= config.experts > 1
            and config.shared_experts >= 0
            and config.intermediate_size % config.experts_passed == 0
            and "up" in self.layouts[0]
            and config.input_norms
            and not config.post_norm
        )
