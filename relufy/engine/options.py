"""`RuntimeOptions`: how a model is loaded and run. The CLI imports this module, so it must not import torch."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from relufy.errors import UserError, check_integer

if TYPE_CHECKING:
    import torch


def check_max_kl(max_kl: object) -> None:
    if max_kl is not None and (
        isinstance(max_kl, bool) or not (isinstance(max_kl, int | float) and 0 < max_kl < math.inf)
    ):
        raise UserError(f"--max-kl is {max_kl!r}. Give a positive number, such as 0.05.")


@dataclass(frozen=True)
class RuntimeOptions:
    """The keyword arguments of `Engine.load`. Add a new option here, in `cli/options.py`, and where it is used."""

    device: str | None = None
    dtype: "str | torch.dtype | None" = None
    backend: str | None = None
    max_context: int | None = None
    max_sequences: int = 32  # Sequences beyond this number wait in the queue.
    cache_tokens: int | None = None  # The maximum size of the KV cache in tokens, across all sequences.
    kv_cache: str | None = None  # The KV cache format: "int8", or None for the model's dtype.
    threads: int | None = None
    dense: bool = False
    autotune: bool = False
    predictors: bool = True
    gpu_budget: str | int | None = None
    lazy: bool | str = False
    max_kl: float | None = None  # Picks a quality level of an export from `optimize`.

    def __post_init__(self) -> None:
        check_integer("max_sequences", self.max_sequences, 1, 1024)
        for name, value in ("--max-context", self.max_context), ("cache_tokens", self.cache_tokens):
            if value is not None:
                check_integer(name, value, 1)
        if self.max_context and self.cache_tokens and self.cache_tokens < self.max_context:
            raise UserError(f"cache_tokens is {self.cache_tokens}, which cannot hold a context of {self.max_context}.")
        if self.kv_cache not in (None, "int8"):
            raise UserError(f"kv_cache is {self.kv_cache!r}. Give 'int8', or leave it out to use the model's dtype.")
        check_max_kl(self.max_kl)
        if not isinstance(self.lazy, bool | str | None):
            raise UserError(f"lazy is {self.lazy!r}. Give True, False, or a schedule like '12:0.2,21:0.1'.")

    @property
    def predicts(self) -> bool:
        return self.predictors and not self.dense
