"""An OpenAI-compatible HTTP server, with a playground."""

__lazy_modules__ = ["minigpt.sample", "minigpt.serve.app"]

import functools
import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import uvicorn

from minigpt.config.factories import ModelFactory
from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.resources import limit_openmp_spinning
from minigpt.sample import load
from minigpt.serve.app import build_app

__all__ = ["build_app", "serve_models"]

_SHUTDOWN_TIMEOUT_SECONDS = 120


def serve_models(
    models: str | Path | Sequence[str | Path],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    precision: str = "auto",
    device: str = "auto",
    model_factory: ModelFactory | None = None,
) -> None:
    """Serve each MODEL under the name given here, until SIGINT or SIGTERM. Port 0 takes any free port."""
    limit_openmp_spinning()  # the event loop needs a core too
    names = list(dict.fromkeys(map(str, [models] if isinstance(models, str | Path) else models)))
    if not names:
        raise UserError("Name a model, as in: minigpt serve runs/support")
    if api_key is not None and not (
        api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]
    ):
        raise UserError("--api-key must be printable ASCII without white space, and not empty.")
    with _bind_socket(host, port, has_api_key=api_key is not None) as listener:
        load_model = functools.partial(load, precision=precision, device=device, model_factory=model_factory)
        app = build_app({name: load_model(name) for name in names}, api_key)
        config = uvicorn.Config(
            app,
            log_level="warning",
            access_log=False,
            ws="none",
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        listener.listen(config.backlog)
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        log_info(f"Serving {', '.join(names)}. The playground is at {address}/ and the API at {address}/v1")
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _bind_socket(host: str, port: int, *, has_api_key: bool) -> socket.socket:
    """Bind before the models are loaded, so that a wrong address fails at once."""
    if not 0 <= port <= 65535:
        raise UserError(f"--port must be from 0 to 65535, not {port}.")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        if not (has_api_key or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(f"Other machines can reach {host}. Add --api-key KEY, or leave out --host.")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port} ({error}). Change --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: no token waits for an ACK
    return listener
