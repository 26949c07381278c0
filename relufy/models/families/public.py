"""Public ReLU checkpoints that ship their own code. Each is a Llama with a plan, so none of that code is needed."""

from typing import Any

from relufy.errors import UserError
from relufy.models.families.family import NEEDS_RELUFY
from relufy.models.history import History
from relufy.models.plan import DRELU, FAT, SHIFTED, Plan, Rule

# By model type, the rule that each `hidden_act` means. ProSparse is the first; Bamboo and TurboSparse, the second.
PUBLIC = {"sparsellama": {"relu": "relu", "shiftrelu": SHIFTED, "fatrelu": FAT}, "bamboo": {"relu": DRELU}}


def as_llama(stored: dict[str, Any], name: str) -> dict[str, Any]:
    """The keys of a Llama config for the model whose config.json is `stored`."""
    keys = dict(stored)
    kinds, activation = PUBLIC[keys.pop("model_type")], keys.get("hidden_act")
    if activation not in kinds:
        raise UserError(f"{name} has the activation '{activation}'. Known for its family: {', '.join(kinds)}.")
    rule = Rule(kinds[activation], float(keys.pop("hidden_act_param", 0)))
    history = History(Plan.for_stage(1, keys["num_hidden_layers"], rule), "", "relu")
    # Bamboo is a Mistral, which computes as a Llama does until the text outgrows its sliding window.
    if window := keys.pop("sliding_window", None):
        keys["max_position_embeddings"] = min(window, keys.get("max_position_embeddings", window))
    activation = NEEDS_RELUFY if history.beyond_plain_relu else "relu"
    return keys | {"hidden_act": activation, "architectures": ["LlamaForCausalLM"], "relufy": history.to_json()}
