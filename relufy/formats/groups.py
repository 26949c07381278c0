"""Groups of tensors. An export has one for each layer and one for the rest, each in a safetensors file."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save

from relufy.formats.format_names import parse_format
from relufy.formats.weight_formats import Floats, Int8, in_groups
from relufy.formats.weights import Matrix
from relufy.models.checkpoint.location import open_tensors
from relufy.tensor_file import save_tensors

OUTER = "outer"  # The embeddings, the final norm and the LM head.
ROUTER = "router"  # This matrix is never quantized.
CACHE_LINE = 64
Tensors = dict[str, torch.Tensor]
Group = Mapping[str, torch.Tensor | Matrix]


def group_name(layer: int | None) -> str:
    """Return the name of a layer's group. None stands for the outer group."""
    return OUTER if layer is None else f"layer-{layer:03d}"


def all_groups(layers: int) -> list[int | None]:
    return [None, *range(layers)]


def matrices_of(group: Group) -> dict[str, Matrix]:
    return {name: each for name, each in group.items() if isinstance(each, Matrix)}


def to_int8(weights: torch.Tensor, grouped: bool = True) -> Matrix:
    """Quantize by rounding to nearest, which loses almost nothing at 8 bits."""
    int8 = Int8(weights.shape[1], grouped=grouped)
    rows = weights.new_empty(len(weights), int8.row_bytes, dtype=torch.uint8)
    for slab in int8.slabs(weights):
        groups = in_groups(weights[slab].float())
        scales = (groups.abs().amax(2 if grouped else (1, 2), keepdim=True) / 127).half()
        codes = (groups / scales).nan_to_num(0).round().clamp(-127, 127)
        rows[slab] = int8.pack(codes.to(torch.int8), scales[..., 0])
    return Matrix(rows, int8)


def rest_in_int8(group: Group, grouped: bool = True) -> Group:
    """Quantize to int8 every matrix that is still in floating point, except a router."""
    floats = {name: each for name, each in matrices_of(group).items() if isinstance(each.format, Floats)}
    return {**group} | {name: to_int8(each.weight, grouped) for name, each in floats.items() if name != ROUTER}


def flatten(group: Group) -> Tensors:
    """Return the tensors that a file holds. A format's extra tensors are named after their matrix."""
    tensors = {
        name: each.format.to_stored(each.weight) if isinstance(each, Matrix) else each for name, each in group.items()
    }
    for name, matrix in matrices_of(group).items():
        # Matrices may share a codebook, and safetensors refuses shared memory.
        tensors |= {f"{name}.{suffix}": each.clone() for suffix, each in matrix.format.extras().items()}
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def format_names(group: Group) -> dict[str, str]:
    return {name: matrix.format.name for name, matrix in matrices_of(group).items()}


def write_group(path: Path, group: Group) -> None:
    """Write a file for `read_group`, without copying the tensors."""
    save_tensors(flatten(group), path, _metadata(group))


def write_aligned_group(path: Path, group: Group) -> None:
    """Like `write_group`, but pad the header with spaces so that the largest matrix starts on a cache line."""
    content = memoryview(save(flatten(group), _metadata(group)))
    size = int.from_bytes(content[:8], "little")
    header, data = content[8 : 8 + size], content[8 + size :]
    spans = [each["data_offsets"] for name, each in json.loads(bytes(header)).items() if name != "__metadata__"]
    start = max(spans, key=lambda span: span[1] - span[0])[0]
    padding = -(8 + size + start - start % 4) % CACHE_LINE  # The vectors before it must stay aligned too.
    with path.open("wb") as file:
        file.writelines([(size + padding).to_bytes(8, "little"), header, b" " * padding, data])


def read_group(path: Path) -> Group:
    """Map a file that this release wrote. An export's files are read through its manifest instead."""
    tensors, matrices = map_tensors(path), dict[str, Matrix]()
    with open_tensors(path) as file:
        described = json.loads(file.metadata()["formats"])
    for name, (format_name, columns) in described.items():
        found = parse_format(format_name, columns, lambda suffix, *_: tensors.pop(f"{name}.{suffix}"))  # noqa: B023
        assert found
        matrices[name] = Matrix(found.from_stored(tensors.pop(name)), found)
    return {**tensors, **matrices}


def map_tensors(path: Path) -> Tensors:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _metadata(group: Group) -> dict[str, str]:
    described = {name: (matrix.format.name, matrix.format.columns) for name, matrix in matrices_of(group).items()}
    return {"formats": json.dumps(described, sort_keys=True)}
