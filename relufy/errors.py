"""Errors that end a command with a message instead of a traceback."""

import reprlib
from numbers import Integral
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class UserError(ValueError):
    """Invalid user input. The message says what is wrong, quotes the value, and says how to fix it."""


class JobStopped(RuntimeError):
    """A job could not continue, although its input was valid."""


class NotFinite(UserError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} is not finite. The model may be damaged, or overflow in this format: try float32 or bfloat16."
        )


def finite(logits: "torch.Tensor") -> "torch.Tensor":
    if logits.numel() and not all(each.isfinite() for each in logits.aminmax()):  # This needs no temporaries.
        raise NotFinite("A logit")
    return logits


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error message, for quoting in a relufy error."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def check_version(found: object, newest: int, what: object) -> None:
    """Raise UserError if this release cannot read the stored format version `found`."""
    if found not in range(1, newest + 1):
        raise UserError(f"{what} has format version {found!r}, and this relufy reads up to {newest}. Upgrade relufy.")


def check_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    whole = int(value) if isinstance(value, Integral) and not isinstance(value, bool) else None
    if whole is None or whole < least or (most is not None and whole > most):
        wanted = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise UserError(f"{name} is {reprlib.repr(value)}. Give a whole number {wanted}.")
