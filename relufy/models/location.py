"""From a MODEL argument, a folder or a hub id, to its files."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from relufy.errors import UserError, first_line

MANIFEST = "manifest.json"


def is_export(name: str | Path) -> bool:
    return (Path(name) / MANIFEST).is_file() and not (Path(name) / "config.json").exists()


def address_of(name: str) -> str:
    """A name for the model that holds in any working directory."""
    return str(Path(name).resolve()) if Path(name).exists() else name


def config_path(name: str) -> Path:
    """The model's config.json, fetched from the hub unless `name` is a folder."""
    if is_export(name):
        raise UserError(f"{name} is an export, which only `run`, `evaluate` and `bench` read. Give its checkpoint.")
    if Path(name).exists():
        if not (Path(name) / "config.json").is_file():
            raise UserError(f"{name} is not a folder with a config.json: it is no model, or its job did not finish.")
        return Path(name) / "config.json"
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"The model folder {name} does not exist.")

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise UserError(f"{name} is not a folder, and the hub has no such model for us: {first_line(error)}") from error


def fingerprint(name: str) -> str:
    """Tells one model from another quickly: by its hub commit, or by its config and samples of its weights."""
    config = config_path(name)
    if not Path(name).exists():
        return config.parent.name[:15]
    digest = hashlib.sha256(config.read_bytes())
    for path in sorted(file for file in config.parent.iterdir() if file.suffix in (".safetensors", ".bin")):
        with path.open("rb") as file:
            for sample in range(256):
                file.seek(path.stat().st_size * sample // 256)
                digest.update(file.read(4096))
    return digest.hexdigest()[:15]


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is empty, cut off or not JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object.")
    return content


def open_tensors(path: Path) -> Any:
    """Map a safetensors file. The library checks that the header covers the file exactly."""
    try:
        return safe_open(path, framework="pt")
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. Copy or download the model again.") from error
    except SafetensorError as error:
        raise UserError(f"{path} is empty, cut off or damaged ({error}). Copy or download it again.") from error
