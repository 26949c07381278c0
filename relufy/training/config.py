"""Loading a run's settings. Options override --set, which overrides the config, which overrides the defaults."""

import reprlib
from collections.abc import Sequence
from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from typing import Any, get_args

import yaml

from relufy.counts import size_text
from relufy.encoding import decode
from relufy.errors import UserError
from relufy.training.settings import ALL_TOKENS, Settings

MAX_CONFIG_BYTES = 4_000_000


def load_settings(
    config: str | None, assignments: Sequence[str], options: dict[str, Any], defaults: dict[str, Any] | None = None
) -> Settings:
    values = _read_config(config) if config else {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment} has no value. Write it as KEY=VALUE.")
        values[key.strip().replace("-", "_")] = _parse_yaml(value, f"--set {assignment[:80]}")
    values |= {key: value for key, value in options.items() if value is not None}
    values = (defaults or {}) | ({} if values.get("epochs") is None else {"tokens": ALL_TOKENS}) | values
    known = {each.name: each for each in fields(Settings)}
    for key, value in values.items():
        if key not in known:
            raise UserError(f"There is no setting '{key}'. Known: {', '.join(known)}.")
        try:
            if value is not None or known[key].default is not None:
                values[key] = get_args(known[key].type)[1](value)
        except ValueError as error:
            raise UserError(f"The setting {key} cannot be {reprlib.repr(value)}: {error}") from None
    return Settings(**values)


def _read_config(name: str) -> dict[str, Any]:
    shipped = {file.name[:-5]: file for file in files("relufy.configs").iterdir() if file.name.endswith(".yaml")}
    file = Path(name) if Path(name).is_file() else shipped.get(name)
    if file is None:
        raise UserError(f"--config {name} is neither a file nor a shipped config ({', '.join(sorted(shipped))}).")
    with file.open("rb") as source:
        if len(content := source.read(MAX_CONFIG_BYTES + 1)) > MAX_CONFIG_BYTES:
            raise UserError(f"The config {name} is over {size_text(MAX_CONFIG_BYTES)}. Is it the right file?")
    values = _parse_yaml(decode(content, name), name)
    if not isinstance(values, dict):
        raise UserError(f"The config {name} is empty, or is not lines of `key: value`.")
    return values


class _Loader(yaml.SafeLoader):
    """Rejects duplicate keys, which PyYAML would silently overwrite, and keeps names like 2024-01-31 as strings."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise ValueError(f"line {key.start_mark.line + 1} sets '{key.value}' a second time")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _parse_yaml(text: str, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except RecursionError:
        raise UserError(f"{source} is nested too deeply.") from None
    except (yaml.YAMLError, ValueError, KeyError) as error:  # The last two come from value constructors.
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error
