"""The errors that end a command with a message, not a traceback."""


class UserError(ValueError):
    """Bad input. The message says what is wrong, with the value, and how to fix it."""


class JobStopped(RuntimeError):
    """A job could not go on, through no mistake in its input."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def check_version(found: object, newest: int, what: object) -> None:
    """Refuse a stored format that this release does not know."""
    if found not in range(1, newest + 1):
        raise UserError(f"{what} has format version {found!r}, and this relufy reads up to {newest}. Upgrade relufy.")
