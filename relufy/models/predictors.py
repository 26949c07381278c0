"""A checkpoint's predictors and firing rates, in a file that is tied to the weights that they were made for."""

import json
import logging
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from relufy.errors import UserError, check_version, first_line
from relufy.models.checkpoint.location import open_tensors
from relufy.models.families.family import ModelConfig
from relufy.models.history import History, history_of

FORMAT_VERSION = 1
# In a folder of its own, since some tools take every safetensors file beside config.json for weights.
FILE = "predictors/predictors.safetensors"
NEURONS, HEADS = "neurons", "heads"
FIRING = "firing"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Form:
    """A predictor is the matrix `KIND.last`, after `KIND.first` if it has a rank. It chooses its positive outputs."""

    rank: int = 0
    ahead: bool = False  # it reads the block's input, so it can run beside attention


@dataclass(frozen=True)
class LayerPredictors:
    """Neurons are in the checkpoint's order."""

    tensors: dict[str, torch.Tensor]  # FIRING, the share of tokens on which each neuron fired, and the predictors'
    forms: dict[str, Form]
    skipped: dict[str, float]  # by kind, how many weights a token no longer reads, less the overhead

    def of(self, kind: str) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name.startswith(f"{kind}.")}

    def size(self, kind: str) -> int:
        return sum(tensor.nbytes for tensor in self.of(kind).values())

    def paying(self, weight_bytes: float, config: ModelConfig) -> "LayerPredictors":
        """Without those that cost more than they save, where a weight takes that many bytes."""
        kinds = [kind for kind in self.forms if self.skipped[kind] * weight_bytes > bytes_read(self.of(kind), config)]
        tensors = {name: tensor for name, tensor in self.tensors.items() if name.split(".")[0] in (FIRING, *kinds)}
        return LayerPredictors(tensors, {kind: self.forms[kind] for kind in kinds}, self.skipped)

    def order(self, config: ModelConfig) -> torch.Tensor | None:
        """The neurons as an export has them, busiest first. A mixture is never split, so it keeps its order."""
        return None if config.experts else self.tensors[FIRING].argsort(descending=True, stable=True)


def bytes_read(tensors: dict[str, torch.Tensor], config: ModelConfig) -> float:
    """Return how much of a predictor's tensors a token reads."""
    return sum(each.nbytes * config.share_passed(name.removesuffix(".bias")) for name, each in tensors.items())


def save_predictors(folder: Path, model: Any, layers: list[LayerPredictors]) -> None:
    tensors = {f"{index}.{name}": each for index, layer in enumerate(layers) for name, each in layer.tensors.items()}
    described = [
        {kind: asdict(form) | {"spared": layer.skipped[kind]} for kind, form in layer.forms.items()} for layer in layers
    ]
    notes = {"format_version": FORMAT_VERSION, "weights": _weights_checksum(model), "layers": described}
    notes["checksum"] = _checksum(described, tensors)
    (folder / FILE).parent.mkdir()
    (folder / FILE).write_bytes(save(tensors, {"relufy": json.dumps(notes)}))


def load_predictors(name: str, model: Any) -> list[LayerPredictors]:
    """Those of the checkpoint `name`, which `model` was loaded from. None, if it has no such file."""
    if not (path := _find(name, model)):
        return []
    with open_tensors(path) as file:
        tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
    again = "Run `relufy train-predictors` again, or delete that file."
    try:
        notes = json.loads(metadata["relufy"])
        version, described, weights, checksum = map(
            notes.__getitem__, ("format_version", "layers", "weights", "checksum")
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} does not hold relufy's predictors. {again}") from error
    check_version(version, FORMAT_VERSION, path)
    if checksum != _checksum(described, tensors):
        raise UserError(f"{path} has been altered or damaged. {again}")
    if weights != _weights_checksum(model):
        raise UserError(f"{path} was made for other weights than those of {name}. {again}")
    return [
        LayerPredictors(
            {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{index}.")},
            {kind: Form(each["rank"], each["ahead"]) for kind, each in layer.items()},
            {kind: each["spared"] for kind, each in layer.items()},
        )
        for index, layer in enumerate(described)
    ]


def warn_of_leaving(name: str, history: History) -> None:
    if history.predicted:
        log.warning(f"The predictors of {name} are not carried on. Run `relufy train-predictors` on the result.")


def _find(name: str, model: Any) -> Path | None:
    if Path(name).exists():
        return Path(name) / FILE if (Path(name) / FILE).exists() else None
    if not history_of(model.config).predicted:
        return None

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(name, FILE))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise UserError(f"Cannot fetch {FILE} of {name}: {first_line(error)}") from error


def _weights_checksum(model: Any) -> int:
    return _checksum(history_of(model.config).plan.to_json(), dict(model.named_parameters()))


def _checksum(values: Any, tensors: dict[str, torch.Tensor]) -> int:
    """Of the tensors' bytes but not their names, which transformers may change. The order is that of the sums."""
    sums = sorted(zlib.crc32(each.detach().contiguous().view(torch.uint8).numpy().data) for each in tensors.values())
    return zlib.crc32(json.dumps([values, sums], sort_keys=True).encode())
