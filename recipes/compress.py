"""compress: cluster a model's weights to 2, 3 or 4 bits while training against the original, and export it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from relufy.calibration.quantization.gptq import to_int8
from relufy.data.corpus import Corpus, check_calibration
from relufy.errors import UserError
from relufy.formats.assembly import Tensors, group_names
from relufy.formats.manifest import Manifest
from relufy.formats.storage import write_export
from relufy.formats.translate import check_runnable, describe, group_tensors
from relufy.hardware import Compute
from relufy.models.checkpoint.loading import load_config, load_model
from relufy.models.checkpoint.location import MANIFEST
from relufy.models.history import History
from relufy.progress import Progress, silent
from relufy.recipes.training_run import Run
from relufy.training.dkm.student import ClusteredStudent, starting_clusters
from relufy.training.settings import Settings

STARTING_TOKENS = 16_000  # for the rounding that training starts from


def compress(
    name: str,
    out: Path,
    bits: int,
    settings: Settings,
    *,
    compute: Compute,
    resume: bool,
    overwrite: bool,
    progress: Progress = silent,
) -> dict[str, Any] | None:
    """Of several processes, the main one alone writes, and returns the result."""
    check_runnable(load_config(name))
    if settings.lora or settings.train != "blocks":
        raise UserError("compress trains the blocks' clustered weights. Leave out the settings `lora` and `train`.")
    if settings.blocks_skipped:
        raise UserError("compress moves no thresholds. Leave out the setting `blocks_skipped`, or run finetune first.")
    result = _Compressing(name, out, settings, compute, progress, bits).finish(resume, overwrite)
    if result is None:
        return None
    return result | {"bits": bits, "bytes": sum(file.stat().st_size for file in out.iterdir() if file.is_file())}


class _Compressing(Run):
    command, title, marker, keeps_saves = "compress", "Clustering", MANIFEST, False

    def _history(self) -> History:
        return Manifest.read(self._out / MANIFEST).history

    def _student(self, corpus: Corpus) -> ClusteredStudent:
        settings, model = self._settings, load_model(self._name)
        assert self._bits
        windows = corpus.read("train", min(settings.tokens, STARTING_TOKENS), settings.seed, self._compute, silent)
        check_calibration(sum(map(len, windows)), "compress")
        clusters = starting_clusters(model, self._bits, windows, self._compute, self._progress)
        return ClusteredStudent(model, clusters, settings, self._compute.dtype)

    def _gathered(self, student: Any, history: History, tokenizer: Any, final: bool) -> Callable[[Path], None]:
        """A save on the way holds the training state alone."""
        layers = list(student.packed_layers(self._processes.main)) if final else []

        def write(folder: Path) -> None:
            if final:
                model = load_model(self._name)
                manifest = replace(describe(model, tokenizer), history=history)
                write_export(folder, manifest, export_groups(model, manifest, layers), tokenizer)

        return write


def export_groups(model: Any, manifest: Manifest, layers: list[Tensors]) -> Iterator[tuple[str, Tensors]]:
    """Whatever matrix is not among those of `layers` gets 8 bits."""
    for index, (group, clustered) in enumerate(zip(group_names(manifest), [{}, *layers], strict=True)):
        tensors = group_tensors(model, manifest, group, model.dtype) | clustered
        matrices = manifest.layouts[index - 1] if index else [name for name in tensors if tensors[name].ndim == 2]
        yield group, tensors | {name: to_int8(tensors[name], index > 0) for name in matrices if name not in clustered}
