"""Several texts, on any threads, taking turns with an engine's one cache."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from relufy.jit import check_not_forked
from relufy.kernels.cache import Cache


@dataclass(eq=False)
class Text:
    tokens: int = 0  # How many of the cache's slots it still needs.
    saved: list[torch.Tensor] | None = None  # Their copy, while another text has the cache.


class Turns:
    def __init__(self, cache: Cache, kernel_lock: AbstractContextManager[Any]) -> None:
        self._cache, self._kernel_lock, self._lock, self._process = cache, kernel_lock, threading.RLock(), os.getpid()
        # The reference is weak, so that a stream which its caller has dropped is not copied.
        self._holder: weakref.ref[Text] | None = None

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keep other threads waiting."""
        check_not_forked(self._process)
        with self._lock:
            yield

    @contextmanager
    def turn(self, text: Text) -> Iterator[None]:
        """Inside, the cache holds what it held at the end of the text's last turn."""
        with self.alone(), self._kernel_lock:
            if (holder := self._holder and self._holder()) is not text:
                if holder and holder.tokens:
                    holder.saved = self._cache.save(holder.tokens)
                self._holder = None
                if text.saved:
                    self._cache.restore(text.saved)
                self._holder, text.saved = weakref.ref(text), None
            yield
