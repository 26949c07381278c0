"""Selecting the backend and the device."""

import atexit
import logging
import os
import shutil
import tempfile
from typing import Any

import torch

from relufy.errors import UserError, first_line
from relufy.hardware import parse_device

BACKENDS = ("reference", "cpu", "triton")
# Triton officially supports 8.0 and later. Below that it lacks only tensor cores, which these kernels do not require.
OLDEST_GPU = (7, 5)
log = logging.getLogger(__name__)


def choose_backend(name: str | None, device: str | None) -> tuple[str, torch.device]:
    """Default to Triton if there is a GPU. An explicitly requested backend never falls back: it runs or raises."""
    if name is not None and name not in BACKENDS:
        raise UserError(f"There is no backend '{name}'. Use one of: {', '.join(BACKENDS)}.")
    target = parse_device(device or ("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu"))
    if name == "cpu" and target.type != "cpu":
        raise UserError(f"The cpu backend cannot run on {target}. Use --device cpu, or another --backend.")
    if name == "triton" and (obstacle := _triton_obstacle(target)):
        raise UserError(f"The triton backend cannot run: {obstacle}")
    if name or target.type == "cpu":
        return name or "cpu", target
    if not (obstacle := _triton_obstacle(target)):
        return "triton", target
    name, target = ("reference", target) if device else ("cpu", torch.device("cpu"))
    log.warning(f"Using the slower {name} backend, since the triton backend cannot run: {obstacle}")
    return name, target


def _triton_obstacle(device: torch.device) -> str | None:
    try:
        import triton
    except ImportError:
        return "Triton is not installed. It comes with the CUDA builds of torch for Linux."
    if triton.knobs.runtime.interpret:
        return None if device.type == "cpu" else "TRITON_INTERPRET is set. Unset it, or use --device cpu."
    if device.type == "cpu":
        return "it needs a CUDA device. Use --backend cpu, or set TRITON_INTERPRET=1 to check the kernels on a CPU."
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
        return "it needs compute capability {}.{}, and this GPU has {}.{}.".format(*OLDEST_GPU, *capability)
    try:
        _ensure_writable_cache(triton.knobs.cache)
    except OSError as error:
        return f"it has no folder to compile in ({error}). Set TRITON_CACHE_DIR to one that is writable."
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # This builds a C module, which can fail in many ways.
        return f"Triton needs a C compiler and Python's headers, and did not start ({first_line(error)})."
    return None


def _ensure_writable_cache(settings: Any) -> None:
    """Replace a read-only cache folder with a temporary one, because Triton cannot compile without a cache."""
    try:
        os.makedirs(settings.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=settings.dir).close()
    except OSError:
        settings.dir = tempfile.mkdtemp(prefix="relufy-triton-")
        atexit.register(shutil.rmtree, settings.dir, ignore_errors=True)
