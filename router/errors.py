"""Errors that the router itself answers with. `protocol/error_formats.py` words them for each API."""

import msgspec

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_RETRY_AFTER_S = 1


class ApiError(Exception):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, retry_after_s: int | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s or (_RETRY_AFTER_S if status == 503 else None)

    @property
    def fields(self) -> dict[str, str | None]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def body(self) -> bytes:
        """In OpenAI's format."""
        return msgspec.json.encode({"error": self.fields})


def internal_error() -> ApiError:
    return ApiError(500, "internal_error", "The router failed; its log has the cause.")


def drop_tracebacks(error: BaseException | None) -> None:
    """Frees a handled error's frames, which hold the request's body.

    They often refer back to the error, and only a rare full garbage collection would free that cycle.
    """
    if error is not None:
        cause, context = error.__cause__, error.__context__
        error.__traceback__ = error.__cause__ = error.__context__ = None
        drop_tracebacks(cause)
        drop_tracebacks(context)
