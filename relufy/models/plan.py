"""The plan: which rule makes zeros at which site of which layer. Surgery, measuring and the runtime all read it."""

import math
from dataclasses import dataclass
from typing import Any

from relufy.errors import UserError
from relufy.models.families.family import NORMED_SITES, SITES

SHIFTED, FAT, DRELU, THRESHOLD = "shifted-relu", "fatrelu", "drelu", "threshold"
WITH_THRESHOLD = (SHIFTED, FAT, THRESHOLD)


@dataclass(frozen=True)
class Rule:
    """One way to make zeros.

    relu          max(x, 0). At `down` it takes the place of the MLP's activation; at `qkv` and `up` it follows the norm
    shifted-relu  max(x - threshold, 0), in place of the activation
    fatrelu       x where x >= threshold, in place of the activation
    drelu         ReLU in place of the activation, and on the output of `up` too
    threshold     the site's input where its size is at least that. The activation stays

    With `dense_sink`, a threshold leaves a text's first token dense. That token is an attention sink, and a few huge
    values set its norms' scale, so that all its others would fall under any threshold.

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
    def sound(self) -> bool:
        return math.isfinite(self.threshold) and (self.kind == SHIFTED or self.threshold >= 0)


RELU, BIASED_RELU = Rule("relu"), Rule("relu", biased=True)


@dataclass(frozen=True)
class Plan:
    """All layers have the same kinds of rule, each at its own threshold."""

    layers: tuple[dict[str, Rule], ...]

    @staticmethod
    def for_stage(stage: int, layers: int, down: Rule = RELU) -> "Plan":
        """Stage 0 makes no zeros."""
        rules = [{}, {"down": down}, {"qkv": RELU, "up": RELU, "down": down}][stage]
        return Plan(tuple(dict(rules) for _ in range(layers)))

    @property
    def kind(self) -> str | None:
        """What `convert --activation` calls it."""
        return self.layers[0]["down"].kind if self.layers[0] else None

    @property
    def stage(self) -> int:
        """How far ReLU has gone. Thresholds bring none."""
        return 0 if self.kind in (None, THRESHOLD) else 2 if "qkv" in self.layers[0] else 1

    @property
    def dense_sink(self) -> bool:
        return any(rule.dense_sink for rules in self.layers for rule in rules.values())

    @property
    def biased(self) -> bool:
        return any(rule.biased for rules in self.layers for rule in rules.values())

    def to_json(self) -> list[dict[str, Any]]:
        return [{site: rule.to_json() for site, rule in rules.items()} for rules in self.layers]

    @staticmethod
    def from_json(stored: Any, layers: int) -> "Plan":
        plan = Plan(tuple({site: Rule.from_json(rule) for site, rule in dict(rules).items()} for rules in stored))
        kinds = [{site: rule.kind for site, rule in rules.items()} for rules in plan.layers]
        every, dense_sink = [rule for rules in plan.layers for rule in rules.values()], plan.dense_sink
        sound = plan.to_json() == stored and all(rule.sound and rule.dense_sink == dense_sink for rule in every)
        biased = [{site for site, rule in rules.items() if rule.biased} for rules in plan.layers]
        sound &= not plan.biased or biased == [set(NORMED_SITES)] * layers
        if not sound or len(kinds) != layers or not any(kinds == [known] * layers for known in _KNOWN):
            raise UserError(f"The model's plan is not one that this relufy knows for {layers} layers. Upgrade relufy.")
        return plan


_KNOWN = [
    {},
    dict.fromkeys(SITES, THRESHOLD),
    *(
        norms | {"down": kind}
        for norms in ({}, {"qkv": "relu", "up": "relu"})
        for kind in ("relu", SHIFTED, FAT, DRELU)
    ),
]
