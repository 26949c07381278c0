"""Counts the CPU cores to compute on. A step waits for its slowest thread, so efficiency cores would slow it down."""

import ctypes
import math
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# A core with this fraction of the fastest core's capacity counts as a performance core. ARM chips often have two kinds
# of large core and a third, small kind.
MIN_RELATIVE_CAPACITY = 0.75


def usable_cores(root: Path = Path("/")) -> int:
    """Return the number of CPUs in the affinity mask, capped by the lowest quota of any enclosing cgroup."""
    return min([len(_affinity()), *filter(None, map(_quota, _cgroup_folders(root)))])


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yield the v1 and v2 cgroup folders that limit this process's CPU use.

    In a container, the mount is often rooted at the container's own cgroup.
    """
    try:
        groups, mounts = ((root / "proc/self" / name).read_text(errors="replace") for name in ("cgroup", "mountinfo"))
    except OSError:  # These files exist only on Linux.
        return
    paths = {name: path for names, path in re.findall(r"(?m)^\d+:(.*?):(.*)", groups) for name in names.split(",")}
    for base, point, kind, options in re.findall(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)", mounts):
        controller = "" if kind == "cgroup2" else "cpu"
        if controller in paths and controller in ["", *options.split(",")]:
            group = PurePosixPath(paths[controller])
            inner = group.relative_to(base) if group.is_relative_to(base) else PurePosixPath()
            yield from (root / point.lstrip("/") / each for each in (inner, *inner.parents))


def _quota(cgroup: Path) -> int | None:
    """Return the cgroup's CPU quota in whole cores, or None if its quota file is missing or contains "max" or -1."""
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def performance_cores() -> int | None:
    """Return the number of physical performance cores, or None if the system reports only one kind of core."""
    if sys.platform == "darwin":
        count = ctypes.c_int()
        size = ctypes.c_size_t(4)
        ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.physicalcpu", ctypes.byref(count), ctypes.byref(size), None, 0)
        return count.value or None
    if sys.platform == "win32":
        records = ctypes.create_string_buffer(1 << 16)
        size = ctypes.c_ulong()
        found = ctypes.windll.kernel32.GetSystemCpuSetInformation(records, len(records), ctypes.byref(size), None, 0)
        return on_windows(records.raw[: size.value]) if found else None
    return on_linux(Path("/sys/devices"))


def on_windows(records: bytes) -> int | None:
    """Count the cores in the highest efficiency class, which is the fastest.

    Each SYSTEM_CPU_SET_INFORMATION record gives the group, core and efficiency class of one hardware thread.
    """
    classes, start = {}, 0
    while start < len(records):
        size, group, core, kind = struct.unpack_from("<I8xHxB2xB", records, start)
        classes[group, core] = kind
        start = start + size
    kinds = list(classes.values())
    return kinds.count(max(kinds)) if len(set(kinds)) > 1 else None


def on_linux(devices: Path) -> int | None:
    """Count the performance cores from sysfs. Intel's hybrid CPUs list them, and ARM CPUs give each core a capacity."""
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in _affinity()}
    if (listed := devices / "cpu_core/cpus").exists():
        spans = (part.split("-") for part in listed.read_text().strip().split(",") if part)
        fast = folders.keys() & {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
    else:
        files = {cpu: folder / "cpu_capacity" for cpu, folder in folders.items()}
        capacities = {cpu: int(file.read_text()) for cpu, file in files.items() if file.exists()}
        fast = {
            cpu for cpu, capacity in capacities.items() if capacity >= MIN_RELATIVE_CAPACITY * max(capacities.values())
        }
    if len(fast) in (0, len(folders)):
        return None
    return len({(folders[cpu] / "topology/thread_siblings_list").read_text() for cpu in fast})


def _affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
