"""A model that `llama-gguf-split` has divided among several files. Any of them names the whole."""

import re
from pathlib import Path

from relufy.errors import UserError

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.DOTALL)


def parts_of(file: Path) -> list[Path]:
    """Return the model's files in order. `file` must not be resolved, since the hub's cache links to unnamed blobs."""
    if not (named := _PART.fullmatch(file.name)) or not int(named["count"]):
        return [file]
    count = named["count"]
    parts = [file.with_name(f"{named['stem']}-{index + 1:05d}-of-{count}.gguf") for index in range(int(count))]
    if missing := next((each for each in parts if not each.is_file()), None):
        raise UserError(f"{file} is one part of a split model, and the part {missing.name} is not beside it.")
    return parts
