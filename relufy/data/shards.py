"""Resolves a --data argument to the files that are read and the files that are skipped."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import numpy as np

from relufy.data import hub
from relufy.errors import UserError
from relufy.output import BOOKKEEPING

FORMATS = {name: name for name in ("parquet", "arrow", "csv", "tsv")}  # Maps a file extension to its format.
FORMATS |= dict.fromkeys(("jsonl", "ndjson", "json"), "json")
FORMATS |= dict.fromkeys(("txt", "text", "md", "markdown", "rst"), "txt")
COMPRESSIONS = "gz", "zst", "zstd", "bz2", "xz"
HUB_ALIASES = {"refinedweb": "tiiuae/falcon-refinedweb"}
# Next to tabular files, files with these names are dataset metadata and are skipped.
ABOUT = "it describes the data"
_METADATA_FILES = re.compile(r"(readme|licen[cs]e)\.(md|txt|rst)|(dataset_(infos?|dict)|state)\.json")


@dataclass(frozen=True)
class Shard:
    """A data file: a local path, or an hf:// address pinned to one revision."""

    address: str

    @property
    def compression(self) -> str | None:
        extension = self.address.lower().rpartition(".")[2]
        return extension if extension in COMPRESSIONS else None

    @property
    def extension(self) -> str:
        return PurePath(self.address.lower().removesuffix(f".{self.compression}")).suffix[1:]

    @property
    def format(self) -> str | None:
        return FORMATS.get(self.extension)

    @property
    def remote(self) -> bool:
        return self.address.startswith("hf://")


@dataclass(frozen=True)
class SampledShard(Shard):
    """Token ids sampled from a model, [samples, length]. They are held in memory, and the address is only a label."""

    ids: np.ndarray = field(compare=False, repr=False)


@dataclass
class Source:
    """The files that one --data argument resolves to."""

    shards: list[Shard] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # Maps each skipped address to the reason.


def find_source(name: str) -> Source:
    """Resolve `name` as an existing path if possible, otherwise as a glob, and otherwise as a Hub dataset."""
    source = Source()
    path = Path(os.path.expanduser(name))
    if name.startswith("hf://"):
        addresses = hub.matching_files(name)
    elif "://" in name:  # The rest of the URL may contain a password or a token, so the message omits it.
        raise UserError(f"--data takes no {name.partition(':')[0]}:// address. Download the file, or use hf://.")
    elif name and os.path.exists(path):
        addresses = list(_files([path], source.left_out, set()))
    elif glob.has_magic(name):
        addresses = list(_files(_matches(path, source.left_out), source.left_out, set()))
    elif not name or name[0] in "./~" or name.count("/") > 1 or Shard(name).format:
        raise UserError(f"--data '{name}' does not exist.")
    else:
        addresses = hub.train_split(HUB_ALIASES.get(name, name))
    shards = list(map(Shard, addresses))
    if shards and not shards[0].remote:
        shards.sort(key=lambda shard: shard.address)
    metadata = {shard for shard in shards if _METADATA_FILES.fullmatch(PurePath(shard.address).name.lower())}
    has_rows = any(shard.format not in (None, "txt") and shard not in metadata for shard in shards)
    for shard in shards:
        if not shard.format:
            source.left_out[shard.address] = "it is not in a known format"
        elif has_rows and shard in metadata:
            source.left_out[shard.address] = ABOUT
        else:
            source.shards.append(shard)
    if not source.shards:
        found = "".join(f" {address} is left out: {why}." for address, why in list(source.left_out.items())[:1])
        raise UserError(
            f"--data {name} names no file in a known format ({', '.join(FORMATS)}; "
            f"each may be compressed as {', '.join(COMPRESSIONS)}).{found}"
        )
    return source


def _files(paths: Iterable[Path], left_out: dict[str, str], seen: set[str]) -> Iterator[str]:
    """Yield the files in `paths`, recursively. Symlinks are followed, and a file reached twice is yielded once."""
    for path in sorted((path.absolute() for path in paths), key=lambda path: (path.is_symlink(), path)):
        if (real := os.path.realpath(path)) in seen:
            if path.is_symlink():
                left_out[str(path)] = "it is a link to data that is already read"
            continue
        seen.add(real)
        if os.path.isfile(path):
            yield str(path)
        elif not os.path.isdir(path):
            left_out[str(path)] = "it is a broken link, a pipe or a device"
        elif (path / BOOKKEEPING).is_dir():
            left_out[str(path)] = "it is an output of relufy"
        else:
            entries = list(path.iterdir())
            left_out |= {str(entry): "it is hidden" for entry in entries if entry.name[0] == "."}
            yield from _files((entry for entry in entries if entry.name[0] != "."), left_out, seen)


def _matches(pattern: Path, left_out: dict[str, str]) -> Iterator[Path]:
    """Yield the glob's matches. Its existing prefix is taken literally, because folder names may contain brackets."""
    root = next(parent for parent in (*pattern.parents, Path()) if parent.is_dir())
    for match in map(Path, glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)):
        if outputs := [root / each for each in match.parents[:-1] if (root / each / BOOKKEEPING).is_dir()]:
            left_out[str(outputs[-1].absolute())] = "it is an output of relufy"
        else:
            yield root / match
