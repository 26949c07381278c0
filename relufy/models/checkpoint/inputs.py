"""The files that a job reads, which its --out must not hold."""

import os
from collections.abc import Sequence
from pathlib import Path

from relufy.models.checkpoint.loading import load_config
from relufy.models.checkpoint.location import base_of
from relufy.models.checkpoint.originals import originals_within
from relufy.models.history import history_of
from relufy.output import Inputs


def inputs_of(name: str, data: Sequence[str], out: Path, teacher: str | None = None) -> Inputs:
    inputs = [("input model", name), ("base model", base_of(name))]
    inputs += [("teacher", teacher), ("teacher's base model", base_of(teacher))] if teacher else []
    inputs += [("original model", each) for each in originals_within(out, history_of(load_config(name)), name)]
    return inputs + [("data", os.path.expanduser(each)) for each in data if each != "self"]
