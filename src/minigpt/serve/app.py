"""The routes of the server."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import resources
from pathlib import PurePath
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from minigpt.sample import LanguageModel
from minigpt.serve.access import AccessControl
from minigpt.serve.errors import ApiError, build_json_response
from minigpt.serve.requests import (
    MAX_BODY_BYTES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    parse_request,
)
from minigpt.serve.responses import ChatResponseBuilder, CompletionResponseBuilder, Json, ResponseBuilder
from minigpt.serve.worker import EngineWorker, Job, Update

_CACHED_PROMPT_COUNT = 8
_PLAYGROUND_FILES = {
    "/": ("index.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    "/playground.js": ("playground.js", "text/javascript"),
    "/client.js": ("client.js", "text/javascript"),
    "/tokens.js": ("tokens.js", "text/javascript"),
}
_PLAYGROUND_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def build_app(models: Mapping[str, LanguageModel], api_key: str | None = None) -> Starlette:
    """An ASGI application for `models`, by name. Without `api_key`, it accepts only loopback host names."""
    api = _Api(models)

    @asynccontextmanager
    async def run_worker(app: Starlette) -> AsyncIterator[None]:
        app.state.worker = EngineWorker()
        try:
            yield
        finally:
            app.state.worker.stop_thread()

    chat = partial(api.generate_response, ChatRequest, ChatResponseBuilder)
    completion = partial(api.generate_response, CompletionRequest, CompletionResponseBuilder)
    routes = [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", completion, methods=["POST"]),
        Route("/v1/models", api.list_models),
        Route("/v1/models/{name:path}", api.get_model),
        Route("/health", _get_health),
        *(Route(path, _get_playground_file) for path in _PLAYGROUND_FILES),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(AccessControl, api_key)],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _handle_error),
        lifespan=run_worker,
    )


class _Api:
    def __init__(self, models: Mapping[str, LanguageModel]) -> None:
        self.engines = {
            name: lm.create_engine(min_row_count=_CACHED_PROMPT_COUNT) for name, lm in models.items()
        }
        self.start_time = int(time.time())
        for engine in self.engines.values():  # so that the first request does not pay for these
            engine.tokenizer.encode("")
            engine.decoder.get_max_batch_size(1)

    async def list_models(self, request: Request) -> Response:
        return build_json_response({"object": "list", "data": list(map(self._describe_model, self.engines))})

    async def get_model(self, request: Request) -> Response:
        return build_json_response(self._describe_model(self._resolve_name(request.path_params["name"])))

    async def generate_response(
        self, request_class: type[GenerationRequest], builder_class: type[ResponseBuilder], request: Request
    ) -> "_GenerationResponse":
        body = parse_request(await _read_body(request), request_class)
        name = self._resolve_name(body.model)
        engine = self.engines[name]
        sequences = await run_in_threadpool(body.create_sequences, engine.tokenizer, engine.block_size)
        builder = builder_class(body, name, engine.tokenizer, sequences)
        return _GenerationResponse(request.app.state.worker, Job(engine, sequences), builder)

    def _resolve_name(self, name: str | None) -> str:
        """A served name, or its last component if that is unique. With one model, the name may be absent."""
        if name in self.engines:
            return name
        matches = [served for served in self.engines if name is None or PurePath(served).name == name]
        if len(matches) != 1:
            raise ApiError(
                404, f"model must be one of: {', '.join(self.engines)}.", "model", "model_not_found"
            )
        return matches[0]

    def _describe_model(self, name: str) -> Json:
        engine = self.engines[name]
        extensions = {"context_length": engine.block_size, "chat": bool(engine.tokenizer.chat_template)}
        return {
            "id": name,
            "object": "model",
            "created": self.start_time,
            "owned_by": "minigpt",
            **extensions,
        }


@dataclass
class _GenerationResponse:
    """An ASGI response that runs a job, and releases it as soon as the client disconnects."""

    worker: EngineWorker
    job: Job
    builder: ResponseBuilder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.worker.submit_job(self.job)
        watcher = asyncio.create_task(self._watch_connection(receive))
        try:
            with suppress(ClientDisconnect, OSError):
                if self.builder.request.stream:
                    return await self._send_stream(send)
                async for _ in self._iterate_updates():
                    pass
                await build_json_response(self.builder.build_whole_body())(scope, receive, send)
        finally:
            watcher.cancel()
            self.worker.release_job(self.job)

    async def _watch_connection(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.job.updates.put_nowait(ClientDisconnect())

    async def _iterate_updates(self) -> AsyncIterator[Update]:
        unfinished_count = len(self.job.sequences)
        while unfinished_count:
            if isinstance(update := await self.job.updates.get(), Exception):
                raise update
            unfinished_count -= update.finish is not None
            yield update

    async def _send_stream(self, send: Send) -> None:
        events: list[Json] = []  # those that are ready together go in one write
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for update in self._iterate_updates():
                events.append(self.builder.build_chunk(update))
                if self.job.updates.empty():
                    await send(
                        {"type": "http.response.body", "body": _encode_events(events), "more_body": True}
                    )
                    events.clear()
            if self.builder.request.stream_options.include_usage:
                events.append(self.builder.build_usage_body())
        except ApiError as error:
            events.append(error.body)
        await send({"type": "http.response.body", "body": _encode_events(events) + b"data: [DONE]\n\n"})


def _encode_events(events: list[Json]) -> bytes:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


async def _read_body(request: Request) -> bytes:
    """An oversized body is discarded as it arrives: a client that is still sending would miss the 413."""
    chunks, size = [], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) <= MAX_BODY_BYTES:
            chunks.append(chunk)
        elif size > 16 * MAX_BODY_BYTES:
            break
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body must have at most {MAX_BODY_BYTES:,} bytes.")
    return b"".join(chunks)


async def _get_health(request: Request) -> Response:
    return build_json_response({"status": "ok", "sequences": request.app.state.worker.sequence_count})


async def _get_playground_file(request: Request) -> Response:
    name, media_type = _PLAYGROUND_FILES[request.scope["path"]]
    content = resources.files("minigpt.serve").joinpath("playground", name).read_bytes()
    return Response(content, headers=_PLAYGROUND_HEADERS, media_type=media_type)


async def _handle_error(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:100]}")
    return (
        error if isinstance(error, ApiError) else ApiError(400, "The body is incomplete.")
    ).build_response()
