"""The routes, and what guards them."""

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
from mxla.inference.server.bodies import Body, Served
from mxla.inference.server.megatron import Megatron
from mxla.inference.server.openai import Chat, Completion, Generation, Json
from mxla.inference.server.refusals import RefusalError
from mxla.inference.server.service import Service

MOST_BYTES = 8 * 2**20  # Of a body.


def make_app(served: Served, service: Service, api_key: str | None) -> fastapi.FastAPI:
    app = fastapi.FastAPI(openapi_url=None)
    card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "mxla"}
    card["max_model_len"] = served.context

    async def authorize(http: fastapi.Request) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        if api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), api_key.encode())
        ):
            raise RefusalError(401, "Send the server's API key as `Authorization: Bearer KEY`.", code="invalid_api_key")

    async def refuse(_: fastapi.Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = RefusalError(error.status_code, f"{error.detail}. The routes are: {', '.join(routes)}.")
        refusal = error if isinstance(error, RefusalError) else RefusalError(400, str(error))
        service.metrics.refusals.labels(refusal.status).inc()
        return _json(refusal.body, refusal.status)

    def generating(kind: type[Body]) -> Callable[[fastapi.Request], Awaitable[Response]]:
        async def route(http: fastapi.Request) -> Response:
            body = await run_in_threadpool(kind.parse, await _content(http))
            service.check_room(body.sequences())  # Before the work of tokenizing.
            requests = await run_in_threadpool(body.requests, served)
            pieces = service.answer(requests)
            if isinstance(body, Generation) and body.stream:
                chunks = body.chunks(served, requests, pieces)
                # Until the first, an error can still have its own status.
                return _Events(await _unless_gone(http, anext(chunks)), chunks)
            answers = await _unless_gone(http, _whole(requests, pieces))
            return await run_in_threadpool(lambda: _json(body.reply(served, requests, answers)))

        return route

    async def health() -> Response:
        return _json({"status": "failed"}, 503) if service.failure else _json({"status": "ok"})

    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    async def model(name: str) -> Response:
        if name != served.name:
            raise RefusalError(404, f"The only model is {served.name}.", code="model_not_found")
        return _json(card)

    async def metrics() -> Response:
        return Response(prometheus.generate_latest(service.metrics.registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    routes: dict[str, Callable[..., Any]] = {
        "POST /v1/completions": generating(Completion),
        "POST /v1/chat/completions": generating(Chat),
        "GET /v1/models": models,
        "GET /v1/models/{name:path}": model,
        "PUT /api": generating(Megatron),
        "GET /metrics": metrics,
        "GET /health": health,
    }
    for name, endpoint in routes.items():
        method, path = name.split()
        guards = [fastapi.Depends(authorize)] * (endpoint is not health)
        app.add_api_route(path, endpoint, methods=[method], dependencies=guards)
    for kind in (RefusalError, InputError, HTTPException):
        app.add_exception_handler(kind, refuse)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=499))
    return app


def _json(value: Any, status: int = 200) -> Response:
    """In ASCII, which can also quote a name that is not Unicode."""
    return Response(json.dumps(value), status, media_type="application/json")


async def _content(http: fastapi.Request) -> bytes:
    too_large, content = RefusalError(413, f"The body is larger than {MOST_BYTES // 2**20} MiB."), bytearray()
    if int(http.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    async for part in http.stream():
        content += part
        if len(content) > MOST_BYTES:
            raise too_large
    return bytes(content)


async def _unless_gone[T](http: fastapi.Request, work: Awaitable[T]) -> T:
    """Once the body is read, the only message left to receive is that the client has gone."""
    working, gone = asyncio.ensure_future(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        gone.cancel()


async def _whole(requests: Sequence[Request], pieces: AsyncIterator[tuple[int, OutputDelta]]) -> list[OutputDelta]:
    found: list[list[OutputDelta]] = [[] for _ in requests]
    async for number, piece in pieces:
        found[number].append(piece)
    return list(map(OutputDelta.joined, found))


class _Events(StreamingResponse):
    """Server-sent events. However the response ends, it closes its source."""

    def __init__(self, first: Json, others: AsyncGenerator[Json]) -> None:
        async def events() -> AsyncIterator[str]:
            yield f"data: {json.dumps(first)}\n\n"
            try:
                async for chunk in others:
                    yield f"data: {json.dumps(chunk)}\n\n"
            except RefusalError as refusal:
                yield f"data: {json.dumps(refusal.body)}\n\n"
            yield "data: [DONE]\n\n"

        super().__init__(events(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._source = others

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._source):
            await super().__call__(scope, receive, send)
