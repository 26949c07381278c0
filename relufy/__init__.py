"""Make most of a language model's activations zero, and run it on kernels that skip them.

The names in `__all__` are the public interface. Everything in the subpackages may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from relufy.errors import UserError
from relufy.temporary import ensure_temporary_folder

if TYPE_CHECKING:
    from relufy.engine.engine import Engine
    from relufy.models.checkpoint.loading import load_model

__version__ = "0.3.0"
__all__ = ["Engine", "UserError", "load_model"]

_HOMES = {"Engine": "relufy.engine.engine", "load_model": "relufy.models.checkpoint.loading"}

ensure_temporary_folder()


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `relufy --help` does not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'relufy' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
