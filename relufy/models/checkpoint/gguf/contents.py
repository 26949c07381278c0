"""The metadata and tensors read from a GGUF file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import ReaderTensor

from relufy.errors import UserError

_REQUIRED = object()


@dataclass(frozen=True)
class Contents:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, ReaderTensor]  # Only the tensors of the text model.
    has_vision: bool

    @property
    def architecture(self) -> str:
        return self.value("general.architecture")

    @property
    def layers(self) -> int:
        """The blocks for multi-token prediction come last, and are not part of the model."""
        return self.setting("block_count") - self.setting("nextn_predict_layers", 0)

    def value(self, key: str, default: Any = _REQUIRED) -> Any:
        if (found := self.metadata.get(key, default)) is _REQUIRED:
            raise UserError(f"{self.path} lacks the key {key}. Convert or download the model again.")
        return found

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return the metadata value for `key`, prefixed with the architecture name."""
        return self.value(f"{self.architecture}.{key}", default)

    def shape(self, tensor: str) -> tuple[int, ...]:
        """Return a tensor's shape in torch's dimension order, which is the reverse of GGUF's."""
        if tensor not in self.tensors:
            raise UserError(f"The tensors of {self.path} do not fit its model: {tensor} is missing.")
        return tuple(map(int, reversed(self.tensors[tensor].shape)))
