"""A run's identity: everything that determines its result, which is checked on resuming. It contains no paths."""

import hashlib
import os
from pathlib import Path
from typing import Any

from relufy.data.corpus import Corpus
from relufy.data.shards import ABOUT, Shard, Source
from relufy.hardware import Compute
from relufy.models.checkpoint.fingerprint import digest, fingerprint
from relufy.models.checkpoint.location import config_path
from relufy.models.tokenizer.loading import count_ids, leading_token, vocabulary_hash
from relufy.text_options import SELF

# Data is hashed whole up to this size. Above it, evenly spaced blocks of each file are hashed.
HASHED_BYTES, BLOCKS = 1 << 28, 256
_FILES = {"model_files": "model", "teacher_files": "teacher", "data_files": "data", "tokenizer_files": "tokenizer"}


def identity_of(model: str, teacher: str | None, corpus: Corpus, compute: Compute) -> dict[str, Any]:
    """Return what identifies a run, apart from its settings."""
    sources = [
        corpus.sampled.key(compute) if name == SELF else _of_files(corpus.sources[name]) for name in corpus.names
    ]
    if (tokenizer := corpus.tokenizer) is not None:
        vocabulary = vocabulary_hash(tokenizer, count_ids(tokenizer))
        tokenizer = digest(vocabulary, tokenizer.chat_template, leading_token(tokenizer), tokenizer.eos_token_id)
    return {
        "dtype": str(compute.dtype).removeprefix("torch."),
        "model_files": fingerprint(model),
        "tokenizer_files": tokenizer,
        "teacher_files": teacher and fingerprint(teacher),
        "data_files": digest(sources),
    }


def changes(stored: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"the {_FILES[key]} has changed ({key})" if key in _FILES else f"{key} was {stored.get(key)} and is {value}"
        for key, value in now.items()
        if stored.get(key) != value
    ]


def _of_files(source: Source) -> list[Any]:
    """Return a key for each file. A Hub address already includes its revision."""
    block = max(64, HASHED_BYTES // len(source.shards) // BLOCKS)
    if not source.shards[0].remote and sum(os.path.getsize(each.address) for each in source.shards) <= HASHED_BYTES:
        block = HASHED_BYTES // BLOCKS
    return [each.address if each.remote else _of_blocks(Path(each.address), block) for each in source.shards]


def _of_blocks(path: Path, block: int) -> str:
    size = path.stat().st_size
    hashed, step = hashlib.sha256(str(size).encode()), max(block, size // BLOCKS)
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, step):
            file.seek(start)
            hashed.update(file.read(block))
    return hashed.hexdigest()


def identity_before_version_3(model: str, teacher: str | None, corpus: Corpus, names: list[str]) -> dict[str, Any]:
    """Those runs identified data by file names and sizes, and models by samples of their files."""
    shards = (shard for name, source in corpus.sources.items() for shard in files_before_version_3(name, source))
    files = [
        each.address if each.remote else (Path(each.address).name, os.path.getsize(each.address)) for each in shards
    ]
    return {
        "data": names,
        "model_files": _sampled_fingerprint(model),
        "teacher_files": teacher and _sampled_fingerprint(teacher),
        "data_files": hashlib.sha256(repr(files).encode()).hexdigest()[:15],
    }


def files_before_version_3(name: str, source: Source) -> list[Shard]:
    """Return the files that such a run read, which its saved positions refer to."""
    root = Path(name).expanduser().absolute()

    def was_read(shard: Shard) -> bool:
        below = Path(shard.address).relative_to(root) if root.is_dir() else Path()
        passed = any(part[0] == "_" for part in below.parts) or any(
            (root / up).is_symlink() for up in below.parents[:-1]
        )
        known = shard.extension in ("parquet", "jsonl", "json", "csv", "txt") and shard.compression in (None, "gz")
        return known and not passed

    about = [Shard(address) for address, why in source.left_out.items() if why == ABOUT]
    shards = sorted([*source.shards, *about], key=lambda shard: shard.address) if about else source.shards
    return list(filter(was_read, shards))


def _sampled_fingerprint(name: str) -> str:
    config = config_path(name)
    if not Path(name).exists():
        return config.parent.name[:15]
    hashed = hashlib.sha256(config.read_bytes())
    for path in sorted(file for file in config.parent.iterdir() if file.suffix in (".safetensors", ".bin")):
        with path.open("rb") as file:
            for sample in range(256):
                file.seek(path.stat().st_size * sample // 256)
                hashed.update(file.read(4096))
    return hashed.hexdigest()[:15]
