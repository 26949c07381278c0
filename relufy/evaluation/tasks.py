"""lm-eval's tasks, on a checkpoint or through the runtime. Importing this needs the `tasks` extra."""

import math
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from relufy.engine.engine import Engine
from relufy.engine.sampling.params import SamplingParams
from relufy.errors import NotFinite, UserError, finite, first_line

NEW_TOKENS = 256  # lm-eval's default
# The zero-shot tasks of "ReLU Strikes Back", which `paper` stands for.
PAPER = "arc_easy", "arc_challenge", "hellaswag", "boolq", "piqa", "lambada_openai", "triviaqa", "winogrande", "sciq"


class Tasks:
    """The tasks and their data, which are loaded before any weights."""

    def __init__(self, names: list[str], limit: int | None) -> None:
        names = list(dict.fromkeys(each for name in names for each in (PAPER if name == "paper" else [name])))
        self._names, self._limit = names, limit
        self._manager = TaskManager(include_defaults=not all(Path(name).is_file() for name in names))
        try:
            with redirect_stdout(sys.stderr):
                self._manager.load(names)
        except Exception as error:  # It may come from lm-eval, YAML, datasets or the Hub.
            raise UserError(f"Cannot load --tasks {','.join(names)}: {first_line(error)}") from error

    def scores(self, model: Any, tokenizer: Any) -> dict[str, dict[str, float]]:
        """Return the scores of an `Engine` or a transformers model."""
        harness = _EngineLM(model, tokenizer) if isinstance(model, Engine) else HFLM(model, tokenizer=tokenizer)
        if not isinstance(model, Engine):  # An accuracy would hide a NaN.
            model.get_output_embeddings().register_forward_hook(lambda _, __, logits: finite(logits))
        with redirect_stdout(sys.stderr):
            found = simple_evaluate(
                harness, tasks=self._names, task_manager=self._manager, limit=self._limit, log_samples=False
            )
        return {task: _finite_metrics(task, metrics) for task, metrics in found["results"].items()}


def _finite_metrics(task: str, metrics: dict[str, Any]) -> dict[str, float]:
    """Return the finite metrics. The standard error of a single example is undefined, and is omitted."""
    values = {name.removesuffix(",none"): value for name, value in metrics.items() if isinstance(value, float)}
    for name in (name for name, value in values.items() if not math.isfinite(value) and "stderr" not in name):
        raise NotFinite(f"The {name} of {task}")
    return {name: value for name, value in values.items() if math.isfinite(value)}


class _EngineLM(TemplateLM):
    def __init__(self, engine: Engine, tokenizer: Any) -> None:
        super().__init__()
        self._engine, self.tokenizer = engine, tokenizer

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens is not False, verbose=False)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._scores([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = (self.tok_encode(request.args[0]) for request in requests)
        windows = (get_rolling_token_windows(ids, self.prefix_token_id, self._engine.max_context, 1) for ids in texts)
        return [sum(self._scores([make_disjoint_window(window)])[0][0] for window in each) for each in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        size, texts = self._engine.options.max_sequences, list[str]()
        for first in range(0, len(requests), size):
            texts += self._continue([request.args for request in requests[first : first + size]])
        return texts

    def _scores(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Score the continuations of contexts, a batch at a time. A shared context is computed once."""
        engine, found = self._engine, []
        for first in range(0, len(pairs), engine.options.max_sequences):
            group, sequences = pairs[first : first + engine.options.max_sequences], []
            for context, continuation in group:
                ids = (context + continuation)[-engine.max_context - 1 : -1]
                sequences.append(
                    engine.add_scoring(ids, max(0, len(ids) - len(continuation)), bool(engine.options.lazy))
                )
            engine.wait(sequences)
            for sequence, (_, continuation) in zip(sequences, group, strict=True):
                log_probs, wanted = sequence.logits.log_softmax(-1), torch.tensor(continuation)
                found.append(
                    (log_probs.gather(1, wanted[:, None]).sum().item(), torch.equal(log_probs.argmax(-1), wanted))
                )
        return found

    def _continue(self, group: list[tuple[str, dict[str, Any]]]) -> list[str]:
        engine, sequences = self._engine, []
        for prompt, options in group:
            count, until = options.get("max_gen_toks", NEW_TOKENS), options.get("until") or []
            temperature = options.get("temperature", 1.0) if options.get("do_sample") else 0.0
            stop = [each for each in ([until] if isinstance(until, str) else until) if each]
            ids = self.tok_encode(prompt)[-max(1, engine.max_context - count) :]
            sequences.append(engine.add_request(ids, SamplingParams(count, temperature, stop=stop, seed=0)))
        engine.wait(sequences)
        return ["".join(engine.text(sequence)) for sequence in sequences]
