"""Error replies, in each engine kind's format."""

from typing import Any

_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}
_SCHEMA_LABEL = "Bad Request"
_ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "request_timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, label: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self._param = param
        self._label = label or _TYPES.get(status, "InternalServerError" if status >= 500 else _TYPES[400])

    def body(self, kind: str, path: str = "") -> dict[str, Any]:
        fields = {"message": str(self), "type": self._label, "param": self._param, "code": self.status}
        # vLLM checks the schema before the route's own handler, which translates all other errors.
        if path == "/v1/messages" and (kind == "sglang" or self._label != _SCHEMA_LABEL):
            label = self._label if kind == "vllm" else _ANTHROPIC_TYPES.get(self.status, "api_error")
            return {"type": "error", "error": {"type": label, "message": str(self)}}
        if path == "/generate":
            return {"error": {"message": str(self)}}
        if kind == "vllm" or path == "/v1/responses":
            return {"error": fields}
        return {"object": "error", **fields, "param": None}


def bad_parameter(message: str, param: str, value: int | None = None) -> ApiError:
    shown = "" if value is None else f", value={value}"
    return ApiError(f"{message} (parameter={param}{shown})", param=param)


def schema_error(problem: dict[str, Any]) -> ApiError:
    return ApiError(f"1 validation error:\n  {problem}", param=problem["loc"], label=_SCHEMA_LABEL)
