"""The limitations of macOS and Windows, simulated on Linux."""

import gc
import os
import re
import shutil
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from jobs import before_step
from relufy import cores, hardware
from relufy.cores import usable_cores
from relufy.errors import JobStopped

ROOT = Path(__file__).parent.parent


def write_files(root, files):
    for name, value in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(value))


V1 = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
V1 += "39 36 0:35 / /sys/fs/cgroup/cpuset rw,relatime - cgroup cgroup rw,cpuset\n"
V2 = "46 36 0:42 / /sys/fs/cgroup rw,nosuid,relatime - cgroup2 cgroup2 rw,nsdelegate\n"


def v1(group, quota):
    return {f"cpu,cpuacct/{group}/cpu.cfs_{name}_us": value for name, value in [("quota", quota), ("period", 50000)]}


@pytest.mark.parametrize(
    ("groups", "mounts", "limits", "cores"),
    [
        ("0::/", V2, {"cpu.max": "max 100000"}, 8),
        ("0::/", V2, {"cpu.max": "150000 100000"}, 2),
        ("0::/", V2, {"cpu.max": "9900000 100000"}, 8),
        ("0::/a/b", V2, {"a/b/cpu.max": "300000 100000", "other/cpu.max": "1 100000"}, 3),
        ("0::/a/b", V2, {"a/b/cpu.max": "600000 100000", "a/cpu.max": "400000 100000"}, 4),
        ("3:cpuset:/x\n2:cpu,cpuacct:/docker/1", V1.format("/docker/1"), v1(".", 25000), 1),
        ("2:cpu,cpuacct:/a/b\n1:cpuset:/x\n0::/", V1.format("/") + V2, v1("a/b", -1) | v1("a", 250000), 5),
        ("2:cpu,cpuacct:/", V1.format("/"), v1(".", -1), 8),
        ("2:cpu,cpuacct:/", V1.format("/docker/1"), v1(".", 100000), 2),
    ],
)
def test_threads_follow_the_affinity_and_the_quota(tmp_path, monkeypatch, groups, mounts, limits, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert usable_cores(tmp_path) == 8  # This is a system without cgroups.
    write_files(tmp_path / "proc/self", {"cgroup": groups + "\n", "mountinfo": mounts})
    write_files(tmp_path / "sys/fs/cgroup", limits)
    assert usable_cores(tmp_path) == cores


INTEL = {"cpu_core/cpus": "0-3,6\n"} | {
    f"system/cpu/cpu{cpu}/topology/thread_siblings_list": siblings
    for cpu, siblings in enumerate(["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"])
}


def arm(*capacities):
    parts = [{"cpu_capacity": each, "topology/thread_siblings_list": cpu} for cpu, each in enumerate(capacities)]
    return {f"system/cpu/cpu{cpu}/{name}": value for cpu, files in enumerate(parts) for name, value in files.items()}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        (INTEL, range(8), 3),
        (INTEL, [1, 4, 5], 1),
        (INTEL, [4, 5], None),
        (arm(280, 280, 280, 855, 855, 855, 855, 1024), range(8), 5),
        (arm(1024, 1024), range(2), None),
        ({}, range(8), None),
    ],
)
def test_linux_tells_the_performance_cores(tmp_path, monkeypatch, files, allowed, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    write_files(tmp_path, files)
    assert cores.on_linux(tmp_path) == expected


def test_windows_tells_the_performance_cores():
    def records(*threads):
        """Size, type, id, group, thread, core, cache, node, efficiency class and flags."""
        fields = ((32, 0, 256 + at, 0, at, core, 0, 0, kind, 0) for at, (core, kind) in enumerate(threads))
        return b"".join(struct.pack("<IIIH6B12x", *each) for each in fields)

    assert cores.on_windows(records((0, 1), (0, 1), (2, 1), (2, 1), (4, 0), (5, 0), (6, 0))) == 2
    assert cores.on_windows(records((0, 0), (1, 0))) is None


def test_threads_default_to_the_performance_cores_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(hardware, "performance_cores", lambda: 2)
    monkeypatch.setattr(hardware, "usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    before = torch.get_num_threads()
    found = [hardware.use_threads(5), hardware.use_threads()]
    monkeypatch.delenv("OMP_NUM_THREADS")
    found.append(hardware.use_threads())
    torch.set_num_threads(before)
    assert found == [5, 5, 2]


@pytest.mark.slow
def test_every_module_imports_without_those_of_unix():
    """Only relufy's own imports are blocked, because some libraries rightly need these modules on Linux."""
    files = [file for part in ("relufy", "cli", "recipes") for file in (ROOT / part).rglob("[a-z]*.py")]
    names = [
        ".".join(["relufy", *file.relative_to(ROOT).with_suffix("").parts]).replace("relufy.relufy", "relufy")
        for file in files
    ]
    program = f"""
import builtins, importlib
real = builtins.__import__
def without_unix(name, scope=None, *others, **options):
    ours = (scope or {{}}).get("__name__", "").startswith("relufy")
    if ours and name in ("fcntl", "resource", "termios", "pwd", "grp"):
        raise ImportError(name)
    return real(name, scope, *others, **options)
builtins.__import__ = without_unix
for name in {names}:
    importlib.import_module(name)
from relufy.recipes.bench import peak_memory
assert peak_memory() > 1e8
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not [file for file in files if "/proc" in file.read_text("utf-8")]


NO_HOME_OR_TEMP = """
import pwd, sys, tempfile

pwd.getpwuid = {}.__getitem__
tempfile._candidate_tempdir_list = list
from relufy.cli.main import main
main()
"""


@pytest.mark.slow
def test_a_user_with_no_home_and_no_temporary_folder_can_convert(checkpoint, text_file, tmp_path):
    command = [sys.executable, "-c", NO_HOME_OR_TEMP, "convert", checkpoint(), "--out", tmp_path, "--no-repair"]
    subprocess.run([*command, "--data", text_file, "--tokens", "256"], env={"HF_HUB_OFFLINE": "1"}, check=True)
    assert (tmp_path / "model.safetensors").exists()


@pytest.fixture
def like_windows(monkeypatch):
    """Forbid symlinks, and deleting or moving a file that is mapped or open. Yields the attempts."""
    attempts = []

    def held():
        paths = set(re.findall(r" (/.*)$", Path("/proc/self/maps").read_text(), re.MULTILINE))
        for descriptor in os.listdir("/proc/self/fd"):
            with suppress(OSError):
                paths.add(os.readlink(f"/proc/self/fd/{descriptor}"))
        return [Path(each) for each in paths if os.path.isfile(each) and not each.endswith("lock")]

    def guarded(real, count):
        def call(*paths, **options):
            folder = os.readlink(f"/proc/self/fd/{options['dir_fd']}") if options.get("dir_fd") else ""
            for path in (Path(folder, each).resolve() for each in paths[:count]):
                if any(each.is_relative_to(path) for each in held()):
                    attempts.append(path)
                    raise PermissionError(13, "It is in use", str(path))
            return real(*paths, **options)

        return call

    for name, count in {"unlink": 1, "remove": 1, "rename": 2, "replace": 2}.items():
        monkeypatch.setattr(os, name, guarded(getattr(os, name), count))
    monkeypatch.setattr(os, "symlink", lambda *paths, **_: attempts.append(paths))
    monkeypatch.setattr("relufy.output.LOCKS_MAPPED_FILES", True)
    gc.disable()  # A well-timed garbage collection would hide a bug.
    yield attempts
    gc.enable()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_command_makes_a_link_or_deletes_a_file_that_it_holds(
    cli, checkpoint, text_file, tmp_path, monkeypatch, like_windows
):
    source, data = shutil.copytree(checkpoint(), tmp_path / "adapted"), ["--data", text_file, "--tokens", 1024]
    get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoint()), LoraConfig()).save_pretrained(source)
    like_windows.clear()  # pytest makes a link to each new folder.

    def stop(_):
        raise JobStopped("The test has stopped it.")

    cli("convert", source, "--out", relu := tmp_path / "relu", *data, "--passes", 0)
    for command in "finetune", "compress":
        options = [relu, "--out", tmp_path / command, *data, "--batch-tokens", 192, "--set", "save_every=1"]
        with monkeypatch.context() as patch:
            before_step(patch, 3, stop)
            cli.error(command, *options, code=1)
        cli(command, *options, "--resume")
    cli("train-predictors", relu, "--out", out := tmp_path / "out", *data)
    for command in ["export", "--weights", "int4"], ["optimize", "--max-kl", 0.3]:
        cli(command[0], relu, *command[1:], "--out", out, *data, "--overwrite")
    assert not like_windows
    assert not (out / ".relufy/work").exists()
