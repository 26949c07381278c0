"""Which of a CPU's cores to compute on. A step waits for its slowest thread, so efficiency cores would slow it down."""

import ctypes
import math
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

NEARLY_AS_FAST = 0.75  # of the fastest core. ARM chips often have two kinds of large core, and a third, small one.


def usable_cores(root: Path = Path("/")) -> int:
    """Return the CPU affinity, capped by the lowest quota of this process's cgroups and their parents."""
    return min([len(_affinity()), *filter(None, map(_quota, _cgroup_folders(root)))])


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yield the cgroups that limit the CPU, v1 and v2. In a container, a mount often starts at its own group."""
    try:
        groups, mounts = ((root / "proc/self" / name).read_text(errors="replace") for name in ("cgroup", "mountinfo"))
    except OSError:  # Only Linux has them.
        return
    paths = {name: path for names, path in re.findall(r"(?m)^\d+:(.*?):(.*)", groups) for name in names.split(",")}
    for base, point, kind, options in re.findall(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)", mounts):
        controller = "" if kind == "cgroup2" else "cpu"
        if controller in paths and controller in ["", *options.split(",")]:
            group = PurePosixPath(paths[controller])
            inner = group.relative_to(base) if group.is_relative_to(base) else PurePosixPath()
            yield from (root / point.lstrip("/") / each for each in (inner, *inner.parents))


def _quota(cgroup: Path) -> int | None:
    """Return the group's limit in whole cores. A group without one has no such file, or "max" or -1 in it."""
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def performance_cores() -> int | None:
    """Return how many physical cores are of the fast kind, or None if the system tells of no other kind."""
    if sys.platform == "darwin":
        count, size = ctypes.c_int(), ctypes.c_size_t(4)
        ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.physicalcpu", ctypes.byref(count), ctypes.byref(size), None, 0)
        return count.value or None
    if sys.platform == "win32":
        records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_ulong()
        found = ctypes.windll.kernel32.GetSystemCpuSetInformation(records, len(records), ctypes.byref(size), None, 0)
        return on_windows(records.raw[: size.value]) if found else None
    return on_linux(Path("/sys/devices"))


def on_windows(records: bytes) -> int | None:
    """Each SYSTEM_CPU_SET_INFORMATION gives a thread's group, core and efficiency class. The highest is the fastest."""
    classes, start = {}, 0
    while start < len(records):
        size, group, core, kind = struct.unpack_from("<I8xHxB2xB", records, start)
        classes[group, core], start = kind, start + size
    kinds = list(classes.values())
    return kinds.count(max(kinds)) if len(set(kinds)) > 1 else None


def on_linux(devices: Path) -> int | None:
    """Intel's hybrid CPUs list their large cores, and ARM's give each a capacity."""
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in _affinity()}
    if (listed := devices / "cpu_core/cpus").exists():
        spans = (part.split("-") for part in listed.read_text().strip().split(",") if part)
        fast = folders.keys() & {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    else:
        files = {cpu: folder / "cpu_capacity" for cpu, folder in folders.items()}
        capacities = {cpu: int(file.read_text()) for cpu, file in files.items() if file.exists()}
        fast = {cpu for cpu, capacity in capacities.items() if capacity >= NEARLY_AS_FAST * max(capacities.values())}
    if len(fast) in (0, len(folders)):
        return None
    return len({(folders[cpu] / "topology/thread_siblings_list").read_text() for cpu in fast})


def _affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
