"""compress: cluster a model's weights to 2, 3 or 4 bits while training against the original, and export it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from relufy.data.corpus import Corpus, check_calibration
from relufy.errors import UserError
from relufy.formats.groups import Group, rest_in_int8
from relufy.formats.manifest import Manifest
from relufy.formats.storage import write_export
from relufy.formats.translate import check_runnable, describe, float_group
from relufy.hardware import Compute
from relufy.models.checkpoint.card import write_export_card
from relufy.models.checkpoint.loading import load_config, load_model, open_blocks
from relufy.models.checkpoint.location import MANIFEST
from relufy.models.history import History
from relufy.models.tokenizer.loading import has_chat_template
from relufy.progress import Progress, silent
from relufy.training.dkm.student import ClusteredStudent, starting_clusters
from relufy.training.run import Run
from relufy.training.settings import Settings

STARTING_TOKENS = 16_000  # For the GPTQ initialization.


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
    """With several processes, only the main one writes and returns the result."""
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
    command, title, marker, keeps_checkpoints = "compress", "Clustering", MANIFEST, False

    def _history(self) -> History:
        return Manifest.read(self._out / MANIFEST).history

    def _student(self, corpus: Corpus) -> ClusteredStudent:
        settings = self._settings
        assert self._bits
        windows = corpus.read("train", min(settings.tokens, STARTING_TOKENS), settings.seed, self._compute, silent)
        check_calibration(sum(map(len, windows)), "compress")
        clusters = starting_clusters(self._name, self._bits, windows, self._compute, self._progress)
        return ClusteredStudent(load_model(self._name), clusters, settings, self._compute.dtype)

    def _gathered(self, student: Any, history: History, tokenizer: Any, final: bool) -> Callable[[Path], None]:
        """An intermediate checkpoint holds only the training state."""
        clustered = dict(enumerate(student.packed_layers(self._processes.main))) if final else {}

        def write(folder: Path) -> None:
            source = open_blocks(self._name)
            manifest = describe(source.model, tokenizer, history=history)

            def make_group(layer: int | None) -> Group:
                if layer is None:
                    return rest_in_int8(float_group(source, manifest, None), grouped=False)
                return rest_in_int8({**float_group(source, manifest, layer), **clustered[layer]})

            write_export(folder, manifest, make_group, tokenizer)
            write_export_card(folder, self._name, history, [], has_chat_template(tokenizer))

        return write if final else lambda folder: None
