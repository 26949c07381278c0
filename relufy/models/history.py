"""The `relufy` block of config.json: the plan, the original model, and the steps applied to it."""

from dataclasses import dataclass, replace
from typing import Any

from relufy.errors import UserError, check_version
from relufy.models.checkpoint.location import address_of
from relufy.models.families.family import NEEDS_RELUFY, Family
from relufy.models.families.table import family_of, has_bypass
from relufy.models.plan import NATIVE, THRESHOLD, Plan, Rule

FORMAT_VERSION = 7
PREDICTORS_STEP = "train-predictors"


@dataclass(frozen=True)
class History:
    plan: Plan
    original: str  # A hub id or a path. With `original_fingerprint`, it is the name of a folder: see originals.py.
    activation: str | None  # transformers' name for the MLP's activation function. Version 1 did not store it.
    steps: tuple[dict[str, Any], ...] = ()
    original_fingerprint: str | None = None
    bypass: bool = False  # In an MLP that is not gated, the bypass is only the bias of `down`.
    rotations: tuple[int, ...] = ()  # The layers after which the basis of the residual stream changes.
    original_revision: str | None = None  # The commit of a Hub model that was given with --revision.

    @property
    def beyond_plain_relu(self) -> bool:
        return self.plan.stage == 2 or any(rule.kind not in NATIVE for rule in self.plan.rules)

    def needs_relufy(self, family: Family) -> bool:
        """Return whether plain transformers would compute another model."""
        return self.beyond_plain_relu or bool(self.plan.stage and family.fixed_activation)

    @property
    def unrecovered(self) -> bool:
        """Whether the activation function was replaced with neither repair nor later fine-tuning."""
        for step in reversed(self.steps):
            if step["step"] in ("finetune", "compress"):
                return False
            if not step.get("repaired", step["tokens"]) and step.get("activation") != THRESHOLD:
                return True
        return False

    @property
    def norm_sparsity(self) -> float | None:
        """The sparsity that repair gave the ReLUs after the norms."""
        return next((step["norm_sparsity"] for step in self.steps if step.get("norm_sparsity")), None)

    @property
    def predicted(self) -> bool:
        """Whether predictors were trained for the current weights."""
        return bool(self.steps) and self.steps[-1]["step"] == PREDICTORS_STEP

    def then(self, step: dict[str, Any], plan: Plan | None = None) -> "History":
        plan = plan or self.plan
        return replace(self, plan=plan, activation=plan.native_activation or self.activation, steps=(*self.steps, step))

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "plan": self.plan.to_json(),
            "original": self.original,
            "original_fingerprint": self.original_fingerprint,
            "activation": self.activation,
            "bypass": self.bypass,
            "rotations": list(self.rotations),
            "steps": list(self.steps),
        } | ({"original_revision": self.original_revision} if self.original_revision else {})

    @staticmethod
    def from_json(block: Any, layers: int, source: object) -> "History":
        try:
            check_version(block["format_version"], FORMAT_VERSION, source)
            plan = Plan.from_json(block["plan"], layers)
            activation = plan.native_activation or block.get("activation")
            original, steps, fingerprint = block["original"], tuple(block["steps"]), block.get("original_fingerprint")
            revision = block.get("original_revision")
            names = original, fingerprint or "", revision or "", *(step["step"] for step in steps)
            if not all(isinstance(each, str) for each in names):
                raise TypeError("a name is not text")
            if not all(isinstance(step["tokens"], int) for step in steps):
                raise TypeError("a step's tokens are not a count")
            if not isinstance(bypass := block.get("bypass", False), bool):
                raise TypeError("bypass is neither true nor false")
            if bypass and plan.stage == 2 and block["format_version"] == 6:
                raise UserError(f"{source} has a stage-2 bypass from a development version. Convert the model again.")
            if not set(rotations := tuple(block.get("rotations", ()))) <= set(range(layers if plan.biased else 0)):
                raise ValueError("rotations are not layers of a repaired stage-2 model")
            return History(plan, original, activation, steps, fingerprint, bypass, rotations, revision)
        except UserError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"The relufy block of {source} is damaged ({error!r}). Convert the model again.") from error

    def write_to(self, config: Any) -> None:
        if self.bypass and not has_bypass(config):
            family = family_of(config)
            if family.bias_key:
                setattr(config, family.bias_key, True)
            if family.up:
                setattr(config, family.size_key, getattr(config, family.size_key) + family.config.hidden_size)
        config.relufy = self.to_json()
        self.guard(config)

    def guard(self, config: Any) -> None:
        """Set the activation function that config.json must name, so that transformers cannot ignore the plan."""
        family = family_of(config)
        family.set_activation(config, NEEDS_RELUFY if self.needs_relufy(family) else self.activation)


def history_of(config: Any) -> History:
    """A model that relufy never touched has no steps, and a stage-1 plan if it was trained with ReLU or its square."""
    family, name = family_of(config), config.name_or_path
    activation = family.activation_in(config)
    if hasattr(config, "relufy"):
        history = History.from_json(config.relufy, family.config.layers, name)
        original = history.original or address_of(name)  # A public ReLU model is its own original.
        return replace(history, original=original, activation=history.activation or activation)
    plan = Plan.for_stage(int(activation in NATIVE), family.config.layers, Rule(activation))
    return History(plan, address_of(name), activation)
