"""The server's FastAPI application: its routes, authentication, error replies and streaming.

It serves OpenAI's completions and chat API, and the `PUT /api` of Megatron's text generation server. A route parses its
`Body` into the engine's `Request`s, one per sequence to generate, and hands them to the `Service`, which runs the
engine. `http` is always the HTTP request. A `RefusalError` is an error reply with its status.
"""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import fastapi
import prometheus_client as prometheus
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from mxla.errors import InputError
from mxla.inference.requests import OutputDelta, Request
from mxla.inference.server.bodies import GenerationBody, ServedModel
from mxla.inference.server.chats import ChatBody
from mxla.inference.server.completions import CompletionBody
from mxla.inference.server.megatron import MegatronBody
from mxla.inference.server.openai import Json, OpenAiBody
from mxla.inference.server.refusals import RefusalError
from mxla.inference.server.service import Service
from mxla.inference.server.tokens import DetokenizeBody, TokenizeBody

_MAX_BODY_BYTES = 8 * 2**20


def make_app(served: ServedModel, service: Service, api_key: str | None) -> fastapi.FastAPI:
    """Builds the application. With an `api_key`, every route but /health requires it as a bearer token."""
    app = fastapi.FastAPI(openapi_url=None)
    model_card = {
        "id": served.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "mxla",
        "max_model_len": served.context,
    }

    async def authorize(http: fastapi.Request) -> None:
        if not api_key:
            return
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        # Starlette decodes headers as Latin-1, so this gives back the client's bytes. The comparison's time is fixed.
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), api_key.encode()):
            raise RefusalError(401, "Send the server's API key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    async def error_response(_: fastapi.Request, error: Exception) -> Response:
        """Answers with an error in OpenAI's format, and counts it."""
        if isinstance(error, RefusalError):
            refusal = error
        elif isinstance(error, HTTPException):  # An unknown route or method.
            refusal = RefusalError(error.status_code, f"{error.detail}. The routes are: {', '.join(routes)}.")
        else:  # An `InputError`.
            refusal = RefusalError(400, str(error))
        service.metrics.refusals.labels(refusal.status).inc()
        return _json_response(refusal.body, refusal.status)

    def generation_route(body_type: type[GenerationBody]) -> Callable[[fastapi.Request], Awaitable[Response]]:
        """Returns a handler that parses a body of this type and generates. Slow work runs off the event loop."""

        async def route(http: fastapi.Request) -> Response:
            body = await run_in_threadpool(body_type.parse, await _read_body(http))
            service.check_capacity(body.num_sequences())  # Refuses too many, before the work of tokenizing.
            requests = await run_in_threadpool(body.requests, served)
            deltas = service.generate(requests)
            if isinstance(body, OpenAiBody) and body.stream:
                chunks = body.chunks(served, requests, deltas)
                # The response starts only with the first chunk, so that an error until then gets its own status.
                first_chunk = await _unless_disconnected(http, anext(chunks))
                return _EventStream(first_chunk, chunks)
            outputs = await _unless_disconnected(http, _collect_outputs(requests, deltas))
            return await run_in_threadpool(lambda: _json_response(body.reply(served, requests, outputs)))

        return route

    def token_route(body_type: type[TokenizeBody | DetokenizeBody]) -> Callable[[fastapi.Request], Awaitable[Response]]:
        async def route(http: fastapi.Request) -> Response:
            content = await _read_body(http)
            return await run_in_threadpool(lambda: _json_response(body_type.parse(content).answer(served)))

        return route

    async def health() -> Response:
        if service.failure:
            return _json_response({"status": "failed"}, 503)
        return _json_response({"status": "ok"})

    async def models() -> Response:
        return _json_response({"object": "list", "data": [model_card]})

    async def model(name: str) -> Response:
        if name != served.name:
            raise RefusalError(404, f"The only model is {served.name}.", code="model_not_found")
        return _json_response(model_card)

    async def metrics() -> Response:
        return Response(prometheus.generate_latest(service.metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    routes: dict[str, Callable[..., Any]] = {
        "POST /v1/completions": generation_route(CompletionBody),
        "POST /v1/chat/completions": generation_route(ChatBody),
        "POST /tokenize": token_route(TokenizeBody),
        "POST /detokenize": token_route(DetokenizeBody),
        "GET /v1/models": models,
        "GET /v1/models/{name:path}": model,
        "PUT /api": generation_route(MegatronBody),
        "GET /metrics": metrics,
        "GET /health": health,
    }
    for name, endpoint in routes.items():
        method, path = name.split()
        dependencies = [] if endpoint is health else [fastapi.Depends(authorize)]
        app.add_api_route(path, endpoint, methods=[method], dependencies=dependencies)
    for error_type in (RefusalError, InputError, HTTPException):
        app.add_exception_handler(error_type, error_response)
    # 499 is nginx's status for a client that has closed the connection.
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=499))
    return app


def _json_response(value: Any, status: int = 200) -> Response:
    """Encodes a reply as ASCII JSON, which can also quote a client's string that is not valid Unicode."""
    return Response(json.dumps(value), status, media_type="application/json")


async def _read_body(http: fastapi.Request) -> bytes:
    """Reads a request's body, and refuses it with 413 as soon as it is known to be too large."""
    too_large = RefusalError(413, f"The body is larger than {_MAX_BODY_BYTES // 2**20} MiB.")
    if int(http.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    async for part in http.stream():
        content += part
        if len(content) > _MAX_BODY_BYTES:
            raise too_large
    return bytes(content)


async def _unless_disconnected[T](http: fastapi.Request, work: Awaitable[T]) -> T:
    """Awaits `work`, or cancels it and raises `ClientDisconnect` if the client leaves first.

    The body must have been read: after it, the only message that ASGI can deliver is the disconnect.
    """
    task = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        disconnect.cancel()


async def _collect_outputs(
    requests: Sequence[Request], deltas: AsyncIterator[tuple[int, OutputDelta]]
) -> list[OutputDelta]:
    """Returns each request's whole output. `deltas` yields pieces of output, each with the index of its request."""
    by_request: list[list[OutputDelta]] = [[] for _ in requests]
    async for index, delta in deltas:
        by_request[index].append(delta)
    return [OutputDelta.joined(parts) for parts in by_request]


class _EventStream(StreamingResponse):
    """Streams chunks as server-sent events. However it ends, it closes their source, which cancels the generation."""

    def __init__(self, first_chunk: Json, later_chunks: AsyncGenerator[Json]) -> None:
        async def events() -> AsyncIterator[str]:
            yield f"data: {json.dumps(first_chunk)}\n\n"
            try:
                async for chunk in later_chunks:
                    yield f"data: {json.dumps(chunk)}\n\n"
            except RefusalError as refusal:
                yield f"data: {json.dumps(refusal.body)}\n\n"
            yield "data: [DONE]\n\n"

        super().__init__(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._source = later_chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._source):
            await super().__call__(scope, receive, send)
