"""Refusals, in each kind's error body."""

from typing import Any

_TYPES = {400: "BadRequestError", 404: "NotFoundError", 503: "ServiceUnavailableError"}


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, label: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self._param = param
        self._label = label or _TYPES.get(status, "InternalServerError" if status >= 500 else _TYPES[400])

    def body(self, kind: str) -> dict[str, Any]:
        fields = {"message": str(self), "type": self._label, "param": self._param, "code": self.status}
        return {"error": fields} if kind == "vllm" else {"object": "error", **fields, "param": None}


def bad_parameter(message: str, param: str, value: int | None = None) -> ApiError:
    shown = "" if value is None else f", value={value}"
    return ApiError(f"{message} (parameter={param}{shown})", param=param)


def schema_error(problem: dict[str, Any]) -> ApiError:
    return ApiError(f"1 validation error:\n  {problem}", param=problem["loc"], label="Bad Request")
