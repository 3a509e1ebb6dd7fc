"""Access control: the API key, and the checks that keep another site's page from using the server."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from minigpt.serve.errors import ApiError

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?")


class AccessControl:
    """ASGI middleware. Only `/v1` needs the key: the playground's files and `/health` reveal nothing."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self.app, self.api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._find_error(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (error.build_response() if error else self.app)(scope, receive, send)

    def _find_error(self, headers: Headers, path: str) -> ApiError | None:
        host = headers.get("host", "").lower()
        # By DNS rebinding, a page can reach a loopback address under its own host name.
        if self.api_key is None and not _LOOPBACK_HOST.fullmatch(host):
            return ApiError(
                403, "The Host header is not a loopback name. To serve other names, use --api-key."
            )
        if "origin" in headers and headers["origin"].lower() not in (f"http://{host}", f"https://{host}"):
            return ApiError(
                403, "The Origin header is that of another site, whose pages may not use this server."
            )
        if self.api_key is None or not path.startswith("/v1"):
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(key.encode(), self.api_key.encode()):
            return None
        return ApiError(401, "Send the server's key as `Authorization: Bearer KEY`.", code="invalid_api_key")
