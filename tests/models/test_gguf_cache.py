"""A corrupt, deleted or unwritable GGUF cache costs time but never changes the results."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from gguf_files import FILES, LOGITS, edited, last_logits
from safetensors import SafetensorError

import relufy
import tiny
from relufy.models.checkpoint import file_hash
from relufy.models.checkpoint.fingerprint import fingerprint
from relufy.models.checkpoint.gguf import unpack as gguf_file
from relufy.models.checkpoint.location import base_of
from relufy.models.tokenizer.loading import load_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "relufy" / "gguf"


@pytest.fixture
def file(tmp_path):
    return Path(shutil.copy(FILES / "llama.gguf", tmp_path))


def entry_of(file):
    return Path(base_of(str(file))).parent


def entries(cache):
    return {each for each in cache.iterdir() if each.is_dir()}


def assert_right(file):
    tiny.assert_near(last_logits(file), torch.tensor(LOGITS["llama"]), 3e-4)
    assert load_tokenizer(file).encode("The cat") == tiny.make_tokenizer(bos=True).encode("The cat")


def test_a_copied_or_renamed_file_is_not_unpacked_again(file, cache):
    made = (config := Path(base_of(str(file))) / "config.json").stat().st_mtime_ns
    assert_right(shutil.copy(file, file.with_name("copy")))
    assert_right(file.rename(file.with_name("renamed.gguf")))
    assert len(entries(cache)) == 1 and config.stat().st_mtime_ns == made


def test_the_cache_may_be_deleted_under_a_loaded_engine(file, cache):
    expected, engine = relufy.Engine.load(file).generate("The cat", 8), relufy.Engine.load(file)
    shutil.rmtree(cache.parent)
    assert engine.generate("The cat", 8) == expected
    shutil.rmtree(cache.parent)
    assert_right(file)


@pytest.mark.parametrize("damage", ["zeroed", "cut", "deleted"])
@pytest.mark.parametrize("pattern", ["*.safetensors", "config.json", "tokenizer.json", "*.json"])
def test_a_corrupt_entry_is_rebuilt(file, cache, pattern, damage):
    entry_of(file)
    for each in list(cache.rglob(pattern)):
        half = (content := each.read_bytes())[: len(content) // 2]
        each.unlink()
        if damage != "deleted":
            each.write_bytes(half.ljust(len(content) * (damage == "zeroed"), b"\0"))
    assert_right(file)


@pytest.mark.parametrize("cause", ["not a folder", "no home"])
def test_an_unwritable_cache_falls_back_to_a_temporary_folder(file, tmp_path, monkeypatch, cause):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    if cause == "no home":
        monkeypatch.delenv("XDG_CACHE_HOME")
        monkeypatch.setattr(Path, "home", no_home)
    else:
        (tmp_path / "cache").touch()
    assert_right(file)
    assert entry_of(file).is_relative_to(tempfile.gettempdir()) and not entry_of(file).is_relative_to(tmp_path)


@pytest.mark.slow
def test_a_temporary_folder_is_removed_at_exit_or_by_the_next_process_after_a_kill(file, tmp_path):
    (tmp_path / "cache").touch()
    (temporary := tmp_path / "tmp").mkdir()
    code = "import os, sys, relufy; relufy.load_model(sys.argv[1]); "
    for ending, left in ("os._exit(0)", 1), ("", 0):
        subprocess.run([sys.executable, "-c", code + ending, file], env=os.environ | {"TMPDIR": temporary}, check=True)
        assert len(list(temporary.glob("relufy-gguf-*"))) == left


def test_unpacked_weights_have_the_same_permissions_as_other_files(file):
    assert len({each.stat().st_mode for each in (entry_of(file) / "checkpoint").iterdir()}) == 1


def test_a_full_disk_is_reported_and_leaves_nothing_behind(cli, file, cache, monkeypatch):
    def full(*_):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    monkeypatch.setattr("relufy.tensor_file.save_file", full)
    assert "No space left" in cli.error("run", edited(file.parent, {"general.name": "new"}), "--prompt", "a", code=1)
    assert not entries(cache)


def test_unpacking_prunes_entries_that_are_unused_or_have_no_file_left(tmp_path, cache):
    files = {}
    for name in "kept", "copied", "deleted", "changed", "unused", "new":
        (tmp_path / name).mkdir()
        files[name] = edited(tmp_path / name, {"general.name": name})
    found = {name: entry_of(file) for name, file in files.items() if name != "new"}
    entry_of(shutil.copy(files["copied"], tmp_path / "copy.gguf"))
    files["copied"].unlink()
    files["deleted"].unlink()
    shutil.copy(FILES / "qwen2.gguf", files["changed"])
    for name, days in ("kept", 29), ("unused", 31):
        os.utime(found[name] / "sources.json", (then := time.time() - days * 86_400, then))
    # An earlier release keyed its entries by path, and could copy a neighboring tokenizer into them.
    (earlier := cache / "0123456789abcde" / "edcba9876543210").mkdir(parents=True)
    earlier.parent.with_suffix(".lock").touch()
    assert {entry_of(files["new"]), found["kept"], found["copied"]} == entries(cache)
    assert not earlier.parent.with_suffix(".lock").exists()


def test_a_file_that_changes_while_it_is_unpacked_leaves_no_entry(cli, file, cache, monkeypatch):
    def still_being_written(*given):
        warnings = unpack(*given)
        shutil.copy(FILES / "qwen2.gguf", file)
        return warnings

    unpack = gguf_file.unpack
    monkeypatch.setattr(gguf_file, "unpack", still_being_written)
    assert "changed while it was read" in cli.error("run", file, "--prompt", "a")
    assert not entries(cache)


def test_threads_that_load_a_file_at_once_share_one_entry(file, cache):
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(entry_of, [file] * 3)) == entries(cache)


def test_a_large_file_is_hashed_once_until_it_changes(file, monkeypatch):
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *given: hashed.append(given) or file_digest(*given))
    monkeypatch.setattr(file_hash, "MIN_CACHED_BYTES", 0)

    def in_a_new_process():
        file_hash._hash.cache_clear()
        return fingerprint(str(file))

    monkeypatch.setattr(file_hash, "TIMESTAMP_RESOLUTION_SECONDS", 1e6)  # A timestamp this recent cannot be trusted.
    first = in_a_new_process()
    monkeypatch.setattr(file_hash, "TIMESTAMP_RESOLUTION_SECONDS", -1)
    assert in_a_new_process() == in_a_new_process() == first and len(hashed) == 2
    shutil.copy(FILES / "qwen2.gguf", file)
    assert in_a_new_process() != first
