"""Writes modeling_relufy.py, which `trust_remote_code=True` loads. It holds no text from a user or a model."""

from dataclasses import MISSING, fields, is_dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from relufy.models.families.table import family_of
from relufy.models.history import History
from relufy.models.remote.bundle import bundle
from relufy.models.remote.modeling import WithRules
from relufy.models.structure import restructuring_steps

MODULE = "modeling_relufy"
_HEADER = '"""The sparsity rules of this checkpoint. relufy generated this file from its own source."""\n\n'
_NEEDS_VERSION_5 = """\
if transformers.__version__.startswith("4."):
    raise ImportError("This checkpoint needs transformers 5, since version 4 builds its layers differently.")


"""
# The config has its own class, since transformers would otherwise load all models of the family with this code.
_CLASSES_CODE = """\
class Relufy{AutoConfig}(transformers.{AutoConfig}):
    pass


class Rules(WithRules):
    relufy_family = {family}
    relufy_steps = ({steps})


class Relufy{AutoModel}(Rules, transformers.{AutoModel}):
    config_class = Relufy{AutoConfig}


class Relufy{AutoModelForCausalLM}(Rules, transformers.{AutoModelForCausalLM}):
    config_class = Relufy{AutoConfig}
"""


def write_remote_code(folder: Path, model: Any, config: Any, history: History) -> None:
    """Write the file, and name it in `config`, which is about to be saved for `model`."""
    family, types = family_of(config), set[type]()
    steps = restructuring_steps(family, history.plan)
    classes = {"AutoConfig": config, "AutoModel": model.base_model, "AutoModelForCausalLM": model}
    names = {auto: type(each).__name__.removeprefix("FSDP") for auto, each in classes.items()}
    code = _CLASSES_CODE.format(
        **names,
        family=_literal(family, types, "\n    "),
        steps="".join(f"{each.__name__}, " for each in steps).rstrip(),
    )
    # Version 4 has other modules for experts and recurrent layers, and one RoPE base for all of OLMo 3's layers.
    two_bases = (
        config.model_type == "olmo3" and len({each["rope_theta"] for each in config.rope_parameters.values()}) > 1
    )
    version_check = _NEEDS_VERSION_5 * bool(family.mixture or family.recurrent or two_bases)
    source = bundle([WithRules, *steps, *types], version_check + code)
    (folder / f"{MODULE}.py").write_text(_HEADER + source, "utf-8")
    config.auto_map = {auto: f"{MODULE}.Relufy{name}" for auto, name in names.items()}


def _literal(value: Any, types: set[type], newline: str) -> str:
    """Return a value as an expression, without default fields, and add the dataclasses in it to `types`."""
    if is_dataclass(value):
        types.add(type(value))
        inner = newline + "    "
        changed = [
            f"{inner}{each.name}={_literal(getattr(value, each.name), types, inner)},"
            for each in fields(value)
            # `unsupported` and `settings` may quote the config, and the rules read neither.
            if each.name not in ("unsupported", "settings")
            and getattr(value, each.name)
            != (each.default if each.default_factory is MISSING else each.default_factory())
        ]
        return f"{type(value).__name__}({''.join(changed)}{newline * bool(changed)})"
    if isinstance(value, tuple) and value and is_dataclass(value[0]):
        return " + ".join(f"({_literal(each, types, newline)},) * {len(list(run))}" for each, run in groupby(value))
    return repr(value)
