"""The plan: the sparsity rule at each site of each layer. Model surgery, measurement and the runtime all read it."""

import math
from dataclasses import dataclass
from typing import Any

from relufy.errors import UserError
from relufy.models.spec import NORMED_SITES, SITES, site_of

SHIFTED, FAT, DRELU, THRESHOLD = "shifted-relu", "fatrelu", "drelu", "threshold"
SQUARED = "relu2"
NATIVE = ("relu", SQUARED)  # transformers has activation functions of these names.
WITH_THRESHOLD = (SHIFTED, FAT, THRESHOLD)


@dataclass(frozen=True)
class Rule:
    """One way to make activations zero.

    relu          max(x, 0). At `down` it replaces the MLP's activation function; at `qkv` and `up` it follows the norm.
    shifted-relu  max(x - threshold, 0), in place of the activation function.
    fatrelu       x where x >= threshold, in place of the activation function.
    drelu         ReLU in place of the activation function, and on the output of `up` too.
    relu2         max(x, 0) squared. Only a model that was trained with it has this rule.
    threshold     Zeroes the site's inputs whose magnitude is below the threshold. The activation function stays.

    With `dense_sink`, a threshold leaves a sequence's first token dense. That token is an attention sink: a few massive
    activations dominate its norms, so all its other values would fall below any threshold.

    With `biased`, a ReLU's norm and the projections that read it have biases, whether or not their family does.
    """

    kind: str
    threshold: float = 0.0
    dense_sink: bool = False
    biased: bool = False

    def to_json(self) -> dict[str, Any]:
        stored = {"kind": self.kind} | ({"level": self.threshold} if self.kind in WITH_THRESHOLD else {})
        stored |= {"biased": True} if self.biased and self.kind == "relu" else {}
        return stored | ({"spares_first": True} if self.dense_sink and self.kind == THRESHOLD else {})

    @staticmethod
    def from_json(stored: Any) -> "Rule":
        return Rule(
            stored["kind"], stored.get("level", 0.0), stored.get("spares_first", False), stored.get("biased", False)
        )

    @property
    def valid(self) -> bool:
        return math.isfinite(self.threshold) and (self.kind == SHIFTED or self.threshold >= 0)


RELU, BIASED_RELU = Rule("relu"), Rule("relu", biased=True)


def thresholds_of(rules: dict[str, Rule]) -> dict[str, float]:
    """Return a layer's magnitude thresholds, by site."""
    return {site: rule.threshold for site, rule in rules.items() if rule.kind == THRESHOLD}


def has_relu(rules: dict[str, Rule]) -> bool:
    """Return whether a ReLU variant replaces the layer's activation function.

    The gate then decides which rows of `up` are read, so a threshold at the site `up` spares that matrix.
    """
    return "down" in rules and rules["down"].kind != THRESHOLD


def has_norm_relu(rules: dict[str, Rule]) -> bool:
    """Return whether the layer is at stage 2."""
    return "qkv" in _relu_kinds(rules)


def input_site(matrix: str, rules: dict[str, Rule]) -> str | None:
    """Return the site that a matrix reads. Some read none, such as a bypass that comes before a ReLU."""
    return None if site_of(matrix) not in SITES or (matrix == "bypass" and has_norm_relu(rules)) else site_of(matrix)


@dataclass(frozen=True)
class Plan:
    """Any site of any layer may have a threshold. ReLU rules are of the same kinds in all layers."""

    layers: tuple[dict[str, Rule], ...]

    @staticmethod
    def for_stage(stage: int, layers: int, down: Rule = RELU) -> "Plan":
        """Stage 0 has no rules."""
        rules = [{}, {"down": down}, {"qkv": RELU, "up": RELU, "down": down}][stage]
        return Plan(tuple(dict(rules) for _ in range(layers)))

    @property
    def rules(self) -> list[Rule]:
        return [rule for rules in self.layers for rule in rules.values()]

    @property
    def kind(self) -> str | None:
        """The plan's name as a value of `convert --activation`."""
        return _relu_kinds(self.layers[0]).get("down") or (THRESHOLD if any(self.layers) else None)

    @property
    def native_activation(self) -> str | None:
        """transformers' name for the activation function that is nearest to the plan's ReLU, if it has one."""
        return None if not self.stage else SQUARED if self.kind == SQUARED else "relu"

    @property
    def stage(self) -> int:
        """The stage of ReLU-fication: 1 has ReLU in the MLP, and 2 after the norms too."""
        return has_relu(self.layers[0]) + has_norm_relu(self.layers[0])

    @property
    def has_thresholds(self) -> bool:
        return any(map(thresholds_of, self.layers))

    @property
    def dense_sink(self) -> bool:
        return any(rule.dense_sink for rule in self.rules)

    @property
    def biased(self) -> bool:
        return any(rule.biased for rule in self.rules)

    def to_json(self) -> list[dict[str, Any]]:
        return [{site: rule.to_json() for site, rule in rules.items()} for rules in self.layers]

    @staticmethod
    def from_json(stored: Any, layers: int) -> "Plan":
        plan = Plan(tuple({site: Rule.from_json(rule) for site, rule in dict(rules).items()} for rules in stored))
        biased = [{site for site, rule in rules.items() if rule.biased} for rules in plan.layers]
        if not (
            len(plan.layers) == layers
            and plan.to_json() == stored
            and all(rules.keys() <= set(SITES) for rules in plan.layers)
            and all(rule.valid for rule in plan.rules)
            and len({rule.dense_sink for rule in plan.rules if rule.kind == THRESHOLD}) <= 1
            and (not plan.biased or biased == [set(NORMED_SITES)] * layers)
            and list(map(_relu_kinds, plan.layers)) in ([known] * layers for known in _KNOWN_RELUS)
        ):
            raise UserError(f"The model's plan is not one that this relufy knows for {layers} layers. Upgrade relufy.")
        return plan


def _relu_kinds(rules: dict[str, Rule]) -> dict[str, str]:
    return {site: rule.kind for site, rule in rules.items() if rule.kind != THRESHOLD}


_KNOWN_RELUS: list[dict[str, str]] = [{}] + [
    norms | {"down": kind} for norms in ({}, {"qkv": "relu", "up": "relu"}) for kind in (*NATIVE, SHIFTED, FAT, DRELU)
]
