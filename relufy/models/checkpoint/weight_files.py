"""Reading part of a checkpoint's weight files, with the names and shapes that transformers uses in memory."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from relufy.errors import UserError, first_line
from relufy.models.checkpoint.location import config_path, fetch_weight_files, open_tensors, read_json_object
from relufy.models.checkpoint.quantized import Quantized, find_quantized, is_activation_scale

Tensors = dict[str, torch.Tensor]
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}


class WeightFiles:
    """With `mapped`, tensors are memory-mapped. Otherwise they are read, which works for files larger than RAM."""

    def __init__(self, name: str, mapped: bool) -> None:
        self._name, self._mapped = name, mapped
        self._files, self._meta, self._pickled = dict[str, Path](), Tensors(), Tensors()
        for file in fetch_weight_files(name):
            if file.suffix == ".safetensors":
                self._index(file)
            else:
                self._pickled |= _load_pickle(file)
        self._meta |= {key: tensor.to("meta") for key, tensor in self._pickled.items()}
        self._quantized = dict[str, Quantized]()
        if settings := read_json_object(config_path(name)).get("quantization_config"):
            try:
                self._quantized = find_quantized(self._meta, settings)
            except (TypeError, AttributeError, ArithmeticError, ValueError) as error:
                raise UserError(f"The quantization_config of {name} does not fit its tensors: {error}") from error
            parts = {key for each in self._quantized.values() for key in each.keys}
            self._meta = {
                key: each for key, each in self._meta.items() if not (key in parts or is_activation_scale(key))
            }
            for key, each in self._quantized.items():
                self._meta[key] = torch.empty(each.shape, dtype=torch.bfloat16, device="meta")
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)  # (key, converter pattern)
        self._converters: dict[str, Any] = {}

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the largest tensor."""
        return max(self._meta.values(), key=torch.Tensor.numel, default=torch.empty(0)).dtype

    def match(self, model: Any) -> None:
        """Find the parameter of `model` that each stored tensor belongs to, as `from_pretrained` does."""
        mapping, expected = get_model_conversion_mapping(model), model.state_dict()
        renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, WeightConverter)]
        self._model = model
        self._converters = {pattern: each for each in converters for pattern in each.source_patterns}
        for key in sorted(self._meta, key=dot_natural_key):
            target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if target not in expected and key in expected:
                target, pattern = key, None
            self._sources[target].append((key, pattern))

    def read(self, wanted: Callable[[str], bool], meta: bool = False) -> Tensors:
        """Return the parameters whose names are `wanted`. With `meta`, only their shapes are read."""
        found = Tensors()
        with ExitStack() as stack:
            opened = cache(lambda file: stack.enter_context(open_tensors(file, self._mapped)))

            def stored(key: str) -> torch.Tensor:
                return self._pickled[key] if key in self._pickled else opened(self._files[key]).get_tensor(key)

            def tensor(key: str) -> torch.Tensor:
                if meta:
                    return self._meta[key]
                quantized = self._quantized.get(key)
                return quantized.dequantize(*map(stored, quantized.keys)) if quantized else stored(key)

            for target in filter(wanted, self._sources):
                found |= self._convert(target, tensor)
        return found

    def _convert(self, target: str, tensor: Callable[[str], torch.Tensor]) -> Tensors:
        """Return one parameter. Files may store it in parts, such as one for each expert."""
        first, pattern = self._sources[target][0]
        if pattern is None:
            return {target: tensor(first)}
        converter = deepcopy(self._converters[pattern])
        for key, pattern in self._sources[target]:
            converter.add_tensor(target, key, pattern, tensor(key))
        try:
            converted = converter.convert(target, model=self._model, config=self._model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            reason = f"{target} ({first_line(error)})"
            raise UserError(f"Weights of {self._name} are missing or do not fit its config: {reason}.") from error
        return {name: each[0] if isinstance(each, list) else each for name, each in converted.items()}

    def _index(self, file: Path) -> None:
        with open_tensors(file, mapped=False) as opened:
            for key in opened.keys():  # noqa: SIM118
                stored = opened.get_slice(key)
                self._files[key] = file
                self._meta[key] = torch.empty(stored.get_shape(), dtype=_DTYPES.get(stored.get_dtype()), device="meta")


def _load_pickle(file: Path) -> Tensors:
    try:
        return load_state_dict(file, weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # It comes from torch, pickle or zipfile.
        raise UserError(f"{file} is missing, cut off or damaged. Copy or download it again.") from error
