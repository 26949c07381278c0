"""The training loop: the learning rate schedule, checkpointing, and graceful shutdown on signals."""

import logging
import math
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any

from relufy.data.windows import Windows
from relufy.errors import JobStopped, UserError
from relufy.progress import Progress
from relufy.training.flops import peak_flops
from relufy.training.held_out import HeldOut, steps_between
from relufy.training.processes import Processes
from relufy.training.settings import Settings
from relufy.training.trainer import Trainer

_RESUME_HINT = "Continue with --resume."


class Loop:
    """Every process runs this loop in lockstep."""

    def __init__(
        self, trainer: Trainer, windows: Windows, held_out: HeldOut | None, settings: Settings, processes: Processes
    ) -> None:
        self._trainer, self._windows, self._settings, self._processes = trainer, windows, settings, processes
        self._peak_lr = settings.lr or trainer.default_rate
        self.step, self.tokens, self._loss = 0, 0, math.nan
        self._held_out = held_out
        self._before = self._latest = trainer.measure(held_out, starting=True) if held_out else None

    def run(
        self, title: str, log: Callable[[dict[str, Any]], None], save: Callable[[bool], None], progress: Progress
    ) -> None:
        """Train to the end of the budget or of the data. `save` is told whether its checkpoint is the final one."""
        settings, batch = self._settings, self._settings.step_tokens(self._windows.length)
        steps, saved = math.ceil(settings.tokens / batch), self.step
        every = settings.measure_every or steps_between(steps, batch, settings.held_out_tokens)
        progress(title, self.tokens, settings.tokens)
        with _deferring_signals() as signals:
            while self.step < steps:
                started = perf_counter()
                try:
                    windows, tokens = self._windows.take_share(min(batch, settings.tokens - self.tokens))
                except (UserError, JobStopped) as error:
                    if not self._trained:
                        raise
                    if self.step > saved:
                        save(False)
                    advice = f" {_RESUME_HINT}" * isinstance(error, JobStopped)  # Corrected data could not resume.
                    raise JobStopped(f"{error} The run is saved at step {self.step}.{advice}") from error
                if not tokens:
                    break
                lr = self._peak_lr * settings.lr_factor(self.step, steps)
                metrics = self._trainer.step(windows, lr, (self.step + 1) / steps)
                self.step, self.tokens = self.step + 1, self.tokens + tokens
                self._loss = self._loss if metrics["loss"] is None else metrics["loss"]
                speed = self._speed(tokens / (perf_counter() - started))
                if self._held_out and (self.step % every == 0 or self.step == steps):
                    metrics["held_out"] = self._latest = self._trainer.measure(self._held_out)
                log({"step": self.step, "tokens": self.tokens, **metrics, **speed})
                note = f"loss {self._loss:.3f}, " * self._trained + f"sparsity {metrics['sparsity']['down']:.0%}"
                if self._latest and self._latest["kl"] is not None:
                    note += f", held-out KL {self._latest['kl']:.3f}"
                note += f", {describe_speed(speed)}"
                progress(title, self.tokens, settings.tokens, note)
                (stop,) = self._processes.total([len(signals)])
                if self._trained and self.step < steps and (stop or self.step % settings.save_every == 0):
                    save(False)
                    saved = self.step
                    if stop:
                        raise JobStopped(f"Interrupted, and saved at step {self.step}. {_RESUME_HINT}")
            if not self._trained:
                raise UserError(
                    f"None of the {self.tokens:,} tokens was in an assistant's turn, so nothing was trained. "
                    "Give more --tokens, or leave out loss_on=assistant."
                )
            if self._held_out and self.step < steps:  # The data has ended early.
                self._latest = self._trainer.measure(self._held_out)
            save(True)

    @property
    def _trained(self) -> bool:
        """Whether any step has had a target, and so whether there is anything to save."""
        return not math.isnan(self._loss)

    def _speed(self, tokens_per_s: float) -> dict[str, Any]:
        flops = tokens_per_s * self._trainer.flops_per_token(self._windows.length) / self._processes.count
        peak = peak_flops(self._processes.compute)
        return {
            "tokens_per_s": tokens_per_s,
            "tflops": flops / 1e12,
            "mfu": peak and flops / peak,
            "micro_batch_tokens": self._trainer.micro_batch_tokens,
        }

    def held_out(self) -> dict[str, Any] | None:
        """Return the held-out metrics from before training and from the latest evaluation."""
        tokens = self._settings.held_out_tokens
        return {"tokens": tokens, "before": self._before, "after": self._latest} if self._held_out else None

    def summary(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "steps": self.step, "loss": self._loss, "lr": self._peak_lr}

    def state(self) -> dict[str, Any]:
        return {**self.summary(), "trainer": self._trainer.state(), "data": self._windows.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self.tokens, self._loss = state["steps"], state["tokens"], state["loss"]
        self._trainer.restore(state["trainer"])
        self._windows.restore(state["data"])


def describe_speed(speed: dict[str, Any]) -> str:
    share = f" ({speed['mfu']:.0%} of peak FLOPS)" if speed["mfu"] else ""
    return f"{speed['tokens_per_s']:,.0f} tokens/s{share}"


@contextmanager
def _deferring_signals() -> Iterator[list[float]]:
    """Defer Ctrl-C and a scheduler's SIGTERM to the end of the step, where a checkpoint can be saved."""
    times: list[float] = []

    def note(number: int, _: object) -> None:
        # Launchers forward signals, so one Ctrl-C can arrive twice in quick succession.
        if number == signal.SIGINT and times and perf_counter() - times[0] > 1:
            raise KeyboardInterrupt
        times.append(perf_counter())
        if number == signal.SIGINT and len(times) == 1:
            logging.getLogger(__name__).warning("Saving at the end of this step. Press Ctrl-C again to exit unsaved.")

    previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield times
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
