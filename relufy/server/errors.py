"""Errors with the JSON format and the status codes of the OpenAI API."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi.responses import JSONResponse

from relufy.engine.text.prompts import PromptTooLong
from relufy.errors import NotFinite, UserError

_TYPES = {429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
log = logging.getLogger(__name__)


class ApiError(Exception):
    """An HTTP error response. `param` names the request field that caused it."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError):
        return ApiError(500 if isinstance(error, NotFinite) else 400, str(error))
    # The exception message may quote a prompt, so log only the exception type and the traceback.
    log.error(f"A request failed with {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}")
    return ApiError(500, f"The server failed with {type(error).__name__}.")


@contextmanager
def as_field_error(param: str) -> Iterator[None]:
    """Turn a UserError raised inside the block into an HTTP 400 error for the field `param`."""
    try:
        yield
    except UserError as error:
        code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
        raise ApiError(400, f"'{param}': {error}", param, code) from error
