"""Which device, number format and threads a job computes with."""

import ctypes
import gc
import os
import platform
from dataclasses import dataclass

import torch

from relufy.cores import performance_cores, usable_cores
from relufy.counts import size_text
from relufy.errors import JobStopped, UserError, check_integer

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MOST_THREADS = 1024
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Compute:
    device: torch.device
    dtype: torch.dtype

    @staticmethod
    def choose(device: str | None = None, dtype: str | None = None) -> "Compute":
        """By default, a GPU in bf16 if there is one, and otherwise the CPU in fp32."""
        chosen = parse_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if dtype:
            return Compute(chosen, parse_dtype(dtype))
        half = chosen.type == "cuda" and multiplies_natively(chosen, torch.bfloat16)
        return Compute(chosen, torch.bfloat16 if half else torch.float32)

    def for_estimates(self) -> "Compute":
        """Return bf16 on a CPU that multiplies it natively, for statistics that need no more precision."""
        native = self.device.type == "cpu" and multiplies_natively(self.device, torch.bfloat16)
        return Compute(self.device, torch.bfloat16) if native else self


def parse_dtype(name: str) -> torch.dtype:
    name = str(name).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in DTYPES:
        raise UserError(f"Unknown dtype '{name}'. Use one of: {', '.join(DTYPES)}.")
    return DTYPES[name]


def parse_device(name: str) -> torch.device:
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if {"cuda": "cuda:0"}.get(str(name), str(name)) not in present:
        raise UserError(f"This machine has no device '{name}'. Use one of: {', '.join(present)}.")
    return torch.device(name)


def multiplies_natively(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the hardware has matmuls in `dtype`. torch's emulation is 10 to 100 times slower than fp32."""
    if dtype == torch.float32:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)
    flags = ("avx512_bf16", "amx_bf16") if dtype == torch.bfloat16 else ("amx_fp16",)
    return any(torch.cpu.get_capabilities().get(flag) for flag in flags)


def free_memory(gpu: torch.device) -> int:
    """Return the bytes that torch can still use, with those that it has freed and keeps."""
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def check_room(device: torch.device, needs: dict[str, int], advice: str) -> None:
    """Stop before anything is loaded on a GPU that cannot hold it. `needs` gives bytes by purpose."""
    if device.type != "cuda":
        return
    free, total = free_memory(device), torch.cuda.mem_get_info(device)[1]
    if sum(needs.values()) > free:
        parts = ", ".join(f"{size_text(size)} for {purpose}" for purpose, size in needs.items())
        raise JobStopped(
            f"The model is too large for {device}, which has {size_text(free)} free of {size_text(total)}. "
            f"It needs {parts}. {advice}"
        )


def release_memory() -> None:
    """Return what one step of a long job has freed to the OS, so that the job does not grow."""
    # Hooks and Numba's first call leave reference cycles that hold tensors. The young generations are quick to collect.
    gc.collect(1)
    # glibc keeps freed memory that lies below a live allocation.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def use_threads(threads: int | None = None) -> int:
    """Set the threads of torch, which the cpu backend follows. By default, the performance cores that it may use."""
    if threads is not None:
        check_integer("threads", threads, 1, MOST_THREADS)
    else:
        fast = None if "OMP_NUM_THREADS" in os.environ else performance_cores()
        threads = min(torch.get_num_threads(), usable_cores(), fast or MOST_THREADS)
    torch.set_num_threads(threads)
    return torch.get_num_threads()
