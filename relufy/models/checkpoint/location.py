"""From a MODEL argument, a folder or a hub id, to the files that transformers would load."""

import json
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from relufy.errors import UserError
from relufy.models.checkpoint.gguf.cache import unpacked
from relufy.models.checkpoint.gguf.parts import parts_of
from relufy.output import recover

CONFIG, ADAPTER, MANIFEST = "config.json", "adapter_config.json", "manifest.json"
# In the order in which transformers looks for them.
_WEIGHTS = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"


def is_export(name: str | Path) -> bool:
    recover(Path(name))  # Every look at a folder starts here.
    return os.path.isfile(Path(name) / MANIFEST) and not (Path(name) / CONFIG).exists()


def is_gguf(name: str) -> bool:
    """Ollama keeps its files under their hashes, so a file's first bytes count as well as its suffix."""
    if not os.path.isfile(name):
        return False
    with open(name, "rb") as file:
        return file.read(4) == b"GGUF" or name.lower().endswith(".gguf")


def address_of(name: str) -> str:
    """A name for the model that holds in any working directory."""
    if os.path.isfile(name) and len(parts_of(Path(name))) > 1:
        return str(Path(name).parent.resolve() / Path(name).name)
    return str(Path(name).resolve()) if os.path.exists(name) else name


def public_name(name: str) -> str:
    """Return a name that tells nothing of this machine: a hub's as it is, a snapshot's id, or a path's last part."""
    if name.startswith("hf://") or is_hub_id(name):
        return name
    return snapshot[0] if (snapshot := snapshot_of(name)) else Path(os.path.abspath(name)).name


def is_hub_id(name: str) -> bool:
    return not (os.path.exists(name) or _is_path(name))


def snapshot_of(path: str) -> tuple[str, str] | None:
    """Return the Hub id and the commit, if `path` is a snapshot's folder in the Hub cache."""
    if not (found := re.search(r"models--([\w.-]+)/snapshots/([0-9a-f]{40})$", Path(path).as_posix())):
        return None

    from huggingface_hub import constants

    in_cache = Path(path).resolve().is_relative_to(Path(constants.HF_HUB_CACHE).resolve())
    return (found[1].replace("--", "/"), found[2]) if in_cache else None


def repair_advice(damaged: Path, otherwise: str) -> str:
    """The Hub's client trusts its cache, so running a command again would not replace the file."""
    if not (snapshot := snapshot_of(str(damaged.parent))):
        return otherwise
    words = "hf", "download", snapshot[0], damaged.name, "--revision", snapshot[1], "--force-download"
    return f"Fetch it again with `{shlex.join(words)}`."


def export_refused(name: str) -> UserError:
    return UserError(f"{name} is an export, which only the runtime reads. Give its checkpoint.")


def adapter_path(name: str) -> Path | None:
    """Return the config of the model's PEFT adapter, if it has one."""
    return optional_file(name, ADAPTER)


def optional_file(name: str, file: str) -> Path | None:
    if not is_hub_id(name):
        return path if os.path.isfile(path := Path(name) / file) else None
    with suppress(UserError):  # If the hub is at fault, fetching config.json will say so.
        return _from_hub(name, file)
    return None


def base_of(name: str) -> str:
    """Return the model that has the config and the weights: `name`, unless that is an adapter or a GGUF file."""
    if is_gguf(name):
        return unpacked(name)
    if os.path.isfile(Path(name) / CONFIG) or not (adapter := adapter_path(name)):
        return name
    base = read_json_object(adapter).get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise UserError(f"{adapter} names no base model. Set its base_model_name_or_path.")
    return base


def config_path(name: str) -> Path:
    """The model's config.json, fetched from the hub unless `name` is a folder."""
    if is_export(name):
        raise export_refused(name)
    if (base := base_of(name)) == name:
        return _own_config(name)
    try:
        return _own_config(base)
    except UserError as error:
        raise UserError(f"{name} is an adapter, and needs its base model. {error}") from error


def weight_files(config: Path) -> list[Path]:
    """Return the files, beside a local `config`, that transformers reads the weights from."""
    candidates = [config.parent / name for name in _weight_names(config)]
    if not (file := next(filter(Path.is_file, candidates), None)) or file.suffix != ".json":
        return [file] if file else []
    if not isinstance(places := read_json_object(file).get("weight_map"), dict):
        raise UserError(f"{file} has no weight_map. Copy or download the model again.")
    return sorted({config.parent / str(shard) for shard in places.values()})


def fetch_weight_files(name: str) -> list[Path]:
    """Return the weight files of a folder, or download those of a hub model."""
    config = _own_config(name)
    if not os.path.exists(name):
        failure = _download_first(name, _weight_names(config))
        if not weight_files(config):
            raise UserError(f"The hub did not give the weights of {name}. {failure}")
        for file in weight_files(config):
            _from_hub(name, file.relative_to(config.parent).as_posix())
    if not (files := weight_files(config)):
        raise UserError(f"{name} has no weights: no {' or '.join(_weight_names(config))}.")
    return files


def _weight_names(config: Path) -> list[str]:
    named = read_json_object(config).get("transformers_weights")
    return [str(named)] if named else list(_WEIGHTS)


def _download_first(name: str, files: list[str]) -> UserError | None:
    """Download the first of `files` that the hub has. If it has none, return the error for the first."""
    from huggingface_hub.errors import EntryNotFoundError

    failures = []
    for file in files:
        try:
            _from_hub(name, file)
            return None
        except UserError as error:
            if not isinstance(error.__cause__, EntryNotFoundError):
                raise
            failures.append(error)
    return failures[0]


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is empty, cut off or not JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return content


def open_tensors(path: Path, mapped: bool = True) -> Any:
    """Open a safetensors file. The library checks that the header covers the file exactly."""
    try:
        return safe_open(path, framework="pt", backend="mmap" if mapped else "pread")
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. Copy or download the model again.") from error
    except SafetensorError as error:
        advice = repair_advice(path, "Copy or download it again.")
        raise UserError(f"{path} is empty, cut off or damaged ({error}). {advice}") from error


def _is_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or os.path.isabs(name)


def _own_config(name: str) -> Path:
    if os.path.exists(name):
        if not (Path(name) / CONFIG).is_file():
            raise UserError(f"{name} is not a folder with a config.json: it is no model, or its job did not finish.")
        return Path(name) / CONFIG
    if name.lower().endswith(".gguf"):
        raise UserError(f"The file {name} does not exist. If it is on the hub, fetch it first with `hf download`.")
    if _is_path(name):
        raise UserError(f"The model folder {name} does not exist.")
    return _from_hub(name, CONFIG)


def _from_hub(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    try:
        return Path(hf_hub_download(name, file))
    except GatedRepoError as error:
        raise UserError(
            f"{name} is a gated model, and you have no access. Accept its terms on its page at the hub, then log in "
            "with `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        reason = " ".join(str(error).split())
        raise UserError(f"{name} is not a folder, and the hub did not give its {file}: {reason}") from error
