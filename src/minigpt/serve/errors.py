"""Errors in the format of OpenAI's API."""

import json
from typing import Any

from starlette.responses import Response

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        error_type = _ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": error_type, "param": param, "code": code}}

    def build_response(self) -> Response:
        return build_json_response(
            self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None
        )


def build_json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, because a request's strings may hold lone surrogates, which UTF-8 cannot encode."""
    return Response(json.dumps(body), status, headers, "application/json")
