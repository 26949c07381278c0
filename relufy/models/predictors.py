"""A checkpoint's predictors and firing rates, in a file that is tied to the weights that they were made for."""

import json
import logging
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save

from relufy.errors import UserError, check_version, first_line
from relufy.models.checkpoint.location import open_tensors
from relufy.models.history import History
from relufy.models.spec import MlpSpec

if TYPE_CHECKING:
    from relufy.models.checkpoint.source import BlockSource

FORMAT_VERSION = 1
# In a folder of its own, since some tools take every safetensors file beside config.json for weights.
FILE = "predictors/predictors.safetensors"
NEURONS, HEADS = "neurons", "heads"
FIRING = "firing"
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Form:
    """A predictor is the matrix `KIND.last`, after `KIND.first` if it has a rank. Positive outputs mean active."""

    rank: int = 0
    ahead: bool = False  # It reads the block's input, so it can run in parallel with attention.


@dataclass(frozen=True)
class LayerPredictors:
    """Neurons are in the checkpoint's order."""

    tensors: dict[str, torch.Tensor]  # FIRING, the share of tokens on which each neuron fired, and the predictors'
    forms: dict[str, Form]
    skipped: dict[str, float]  # By kind, how many weights a token no longer reads, net of overhead.

    def of(self, kind: str) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name.startswith(f"{kind}.")}

    def size(self, kind: str) -> int:
        return sum(tensor.nbytes for tensor in self.of(kind).values())

    def worthwhile(self, weight_bytes: float, mlp: MlpSpec) -> "LayerPredictors":
        """Drop the predictors that cost more bytes than they save, for weights of that many bytes each."""
        kinds = [kind for kind in self.forms if self.skipped[kind] * weight_bytes > bytes_read(self.of(kind), mlp)]
        tensors = {name: tensor for name, tensor in self.tensors.items() if name.split(".")[0] in (FIRING, *kinds)}
        return LayerPredictors(tensors, {kind: self.forms[kind] for kind in kinds}, self.skipped)

    def order(self, mlp: MlpSpec) -> torch.Tensor | None:
        """Return the neurons' order in an export, most active first. A mixture keeps its order."""
        return None if mlp.experts else self.tensors[FIRING].argsort(descending=True, stable=True)


def bytes_read(tensors: dict[str, torch.Tensor], mlp: MlpSpec) -> float:
    """Return how much of a predictor's tensors a token reads."""
    return sum(each.nbytes * mlp.active_share(name.removesuffix(".bias")) for name, each in tensors.items())


def save_predictors(folder: Path, source: "BlockSource", layers: list[LayerPredictors]) -> None:
    tensors = {f"{index}.{name}": each for index, layer in enumerate(layers) for name, each in layer.tensors.items()}
    described = [
        {kind: asdict(form) | {"spared": layer.skipped[kind]} for kind, form in layer.forms.items()} for layer in layers
    ]
    notes = {"format_version": FORMAT_VERSION, "weights": _weights_checksum(source), "layers": described}
    notes["checksum"] = _checksum(described, tensors.values())
    (folder / FILE).parent.mkdir()
    (folder / FILE).write_bytes(save(tensors, {"relufy": json.dumps(notes)}))


def load_predictors(source: "BlockSource") -> list[LayerPredictors]:
    """Return each layer's predictors, or an empty list if the checkpoint has no such file."""
    if not (path := _find(source.name, source.history)):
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
    if checksum != _checksum(described, tensors.values()):
        raise UserError(f"{path} has been altered or damaged. {again}")
    if weights != _weights_checksum(source):
        raise UserError(f"{path} was made for other weights than those of {source.name}. {again}")
    return [
        LayerPredictors(
            {key.partition(".")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{index}.")},
            {kind: Form(each["rank"], each["ahead"]) for kind, each in layer.items()},
            {kind: each["spared"] for kind, each in layer.items()},
        )
        for index, layer in enumerate(described)
    ]


def predictors_checksum(layers: list[LayerPredictors]) -> int:
    return _checksum(None, (tensor for layer in layers for tensor in layer.tensors.values()))


def warn_of_dropping(name: str, history: History) -> None:
    if history.predicted:
        log.warning(f"The predictors of {name} are not carried over. Run `relufy train-predictors` on the result.")


def _find(name: str, history: History) -> Path | None:
    if Path(name).exists():
        return Path(name) / FILE if (Path(name) / FILE).exists() else None
    if not history.predicted:
        return None

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(name, FILE))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        raise UserError(f"Cannot fetch {FILE} of {name}: {first_line(error)}") from error


def _weights_checksum(source: "BlockSource") -> int:
    return _checksum(source.history.plan.to_json(), source.parameters())


def _checksum(values: Any, tensors: Iterable[torch.Tensor]) -> int:
    """Hash the tensors' bytes, but not their names or their order, which transformers may change."""
    sums = sorted(zlib.crc32(each.detach().contiguous().view(torch.uint8).numpy().data) for each in tensors)
    return zlib.crc32(json.dumps([values, sums], sort_keys=True).encode())
