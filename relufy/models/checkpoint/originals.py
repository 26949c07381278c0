"""Locates a local original model. Shared checkpoints record only its folder name and fingerprint, not its path."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from relufy.errors import UserError
from relufy.models.checkpoint.fingerprint import fingerprint
from relufy.models.checkpoint.hub import locate
from relufy.models.checkpoint.location import public_name, snapshot_of
from relufy.models.history import History

UNKNOWN = "unknown"  # The fingerprint of an original that no longer existed when its path was removed.
log = logging.getLogger(__name__)


def without_paths(history: History) -> History:
    """Return the history in its stored form. The path of a local original is saved in the user's state folder."""
    steps = [
        step | {"teacher": public_name(step["teacher"])} if step.get("teacher") else step for step in history.steps
    ]
    history, path = replace(history, steps=tuple(steps)), history.original
    if not os.path.isabs(path):
        return history
    if snapshot := snapshot_of(path):
        return replace(history, original=snapshot[0], original_revision=snapshot[1])
    if (found := _fingerprint_of(path)) != UNKNOWN and path not in _recorded_paths(found):
        try:
            _record_file(found).parent.mkdir(parents=True, exist_ok=True)
            with _record_file(found).open("ab") as file:
                file.write(os.fsencode(path) + b"\n")
        except (OSError, RuntimeError) as error:  # RuntimeError means that the user has no home folder.
            log.warning(f"Cannot record where {path} is ({error}). Keep it beside the result, where it will be found.")
    return replace(history, original=public_name(path), original_fingerprint=found)


def public_sources(data: Iterable[str]) -> list[str]:
    """Return the values of --data as a step records them."""
    return [public_name(os.path.expanduser(each)) for each in data]


def find_original(history: History, model: str) -> str:
    """Return the Hub id or the folder of the model that `model` was derived from."""
    if not history.original_fingerprint:
        return locate(history.original, history.original_revision) if history.original_revision else history.original
    others = []
    for place in _candidate_paths(history, model):
        if (found := _fingerprint_of(place)) != UNKNOWN:
            if found == history.original_fingerprint:
                return place
            others.append(place)
    reason = f"{others[0]} now holds another model" if others else "it is no longer where it was"
    raise UserError(
        f"{model} was made from the folder '{history.original}', and {reason}. "
        f"Put the original, or a link to it, beside {model} under that name."
    )


def originals_within(folder: Path, history: History, model: str) -> list[str]:
    """Return the paths inside `folder` that hold the model's original. Hashing is slow, so other paths are skipped."""
    wanted = history.original_fingerprint
    places = _candidate_paths(history, model) if wanted else [history.original]
    inside = [place for place in places if Path(place).resolve().is_relative_to(folder.resolve())]
    return [place for place in inside if not wanted or _fingerprint_of(place) == wanted]


def _candidate_paths(history: History, model: str) -> Iterator[str]:
    name = Path(history.original).name
    yield from (
        path for path in reversed(_recorded_paths(str(history.original_fingerprint))) if Path(path).name == name
    )
    near = Path(model).resolve().parents if os.path.exists(model) else ()
    yield from (str(folder / name) for folder in (*near, Path.cwd()) if folder / name != Path(model).resolve())


def _fingerprint_of(path: str) -> str:
    with suppress(UserError, OSError):
        return fingerprint(path)
    return UNKNOWN


def _recorded_paths(found: str) -> list[str]:
    with suppress(OSError, RuntimeError):
        return [os.fsdecode(line) for line in _record_file(found).read_bytes().splitlines()]
    return []


def _record_file(found: str) -> Path:
    root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return root / "relufy" / "originals" / Path(found).name
