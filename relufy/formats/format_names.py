"""Reading a weight format from the name that a manifest states."""

import re
from collections.abc import Callable

import torch

from relufy.formats.bit_planes import BitPlanes
from relufy.formats.weight_formats import FLOATS, Codebook, Floats, Format, Int8

_PACKED_NAME = re.compile(r"int(?P<bits>[2348])-(?P<scales>group|row)(?P<column>-column)?")
_PLANES_NAME = re.compile(r"planes(?P<planes>[123])")
# Returns one of a format's extra tensors, given the suffix of its name, its dtype, and its shape if that is known.
TakeExtra = Callable[[str, torch.dtype, tuple[int, ...] | None], torch.Tensor]


def parse_format(name: str, columns: int, take: TakeExtra) -> Format | None:
    """Return the format of that name, or None if there is none."""
    if name in FLOATS:
        return Floats(columns, FLOATS[name])
    if parts := _PLANES_NAME.fullmatch(name):
        extras = {suffix: take(suffix, dtype, None) for suffix, dtype in BitPlanes.extra_dtypes().items()}
        return BitPlanes(columns, int(parts["planes"]), **extras)
    if not (parts := _PACKED_NAME.fullmatch(name)):
        return None
    bits, grouped = int(parts["bits"]), parts["scales"] == "group"
    scales = take("column_scales", torch.float32, (columns,)) if parts["column"] else None
    if bits == 8:
        return Int8(columns, grouped=grouped, column_scales=scales)
    return Codebook(columns, take("levels", torch.int8, (2**bits,)), grouped=grouped, column_scales=scales)
