"""What the block-wise commands share: a locked --out, and a work folder in it from which they resume."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from relufy import __version__
from relufy.calibration.pipeline.step_cache import StepCache
from relufy.calibration.pipeline.sweeps import Pipeline
from relufy.formats.storage import metadata_of
from relufy.hardware import Compute
from relufy.models.checkpoint.fingerprint import digest, fingerprint
from relufy.models.checkpoint.inputs import inputs_of
from relufy.models.checkpoint.loading import open_blocks
from relufy.output import Output, open_output
from relufy.progress import Progress
from relufy.text_options import TextOptions

if TYPE_CHECKING:
    from relufy.data.corpus import Corpus


@dataclass
class Job:
    name: str
    text: TextOptions
    compute: Compute
    progress: Progress
    output: Output
    cache: StepCache

    @cached_property
    def corpus(self) -> "Corpus":
        from relufy.data.corpus import Corpus  # An export in floats or int8 needs no data libraries.

        return Corpus.of(metadata_of(self.name), self.text, self.cache.root)

    @cached_property
    def pipeline(self) -> Pipeline:
        """The first use downloads a hub model's weights, so use `corpus` first, which checks the data."""
        return Pipeline(open_blocks(self.name), self.compute, self.cache, self.progress)

    def bytes_written(self) -> int:
        return sum((self.output.path / file).stat().st_size for file in self.output.written)


@contextmanager
def open_job(
    name: str, out: Path, text: TextOptions, overwrite: bool, compute: Compute, progress: Progress, *settings: Any
) -> Iterator[Job]:
    """`settings` are all that decides the cached results, other than the model, `compute` and the text."""
    with (
        open_output(out, inputs_of(name, text.data, out), overwrite=overwrite) as output,
        output.resumable(digest(__version__, fingerprint(name), str(compute), *settings)) as folder,
    ):
        yield Job(name, text, compute, progress, output, StepCache(folder))
