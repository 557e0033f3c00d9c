"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from nextbest.errors import InputError
from nextbest.serving.access import admit
from nextbest.serving.decider import Decider
from nextbest.serving.messages import MOST_BODY_BYTES, Outcome, Question, RefusalError, parse
from nextbest.serving.metrics import Metrics
from nextbest.serving.openapi import openapi_document
from nextbest.serving.run import ServedRun
from nextbest.serving.writer import Writer

Handler = Callable[[bytes], Awaitable[Response]]
SHORT_BYTES = 20_000  # a longer request is scored alone, or its lists would widen every row
ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Service:
    decider: Decider
    token: bytes | None

    @property
    def run(self) -> ServedRun:
        return self.decider.run

    @property
    def journal(self) -> Writer:
        return self.decider.journal

    @property
    def metrics(self) -> Metrics:
        return self.decider.metrics

    async def decide(self, body: bytes) -> Response:
        return _answer(await self.decider.answer(parse(Question, body), len(body) >= SHORT_BYTES))

    async def reward(self, body: bytes) -> Response:
        outcome = parse(Outcome, body)
        duplicate = await self.journal.add_reward(outcome)
        return _answer({"id": str(outcome.id), "duplicate": duplicate})

    async def health(self, _: bytes) -> Response:
        if self.journal.fault:
            await self.journal.recover()
        if self.journal.fault:
            raise RefusalError(503, f"The journal cannot be written ({self.journal.fault}).")
        broken = bool(self.run.fault)
        health = {"status": "ok", "policy": self.run.policy.id, "run_broken": broken}
        if notice := self.journal.notice:
            health |= {"journal": str(self.journal.whereabouts), "journal_notice": notice}
        return _answer(health)

    async def counts(self, _: bytes) -> Response:
        self.metrics.stale.set(bool(self.run.fault))
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def openapi(self, _: bytes) -> Response:
        return _answer(openapi_document(self.run.policy, guarded=bool(self.token)))


@dataclass(frozen=True)
class Endpoint:
    """A route as a plain ASGI app."""

    path: str
    handler: Handler
    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        try:
            if self.path != "/health" or not self.service.token:  # a load balancer has no token
                admit(scope, self.service.token)
            response = await self.handler(await _body(receive))
        except (RefusalError, InputError) as error:
            response = _answer({"detail": str(error)}, getattr(error, "status", 422))
        await response(scope, receive, send)
        seconds = time.perf_counter() - started
        self.service.metrics.answered(self.path, response.status_code, seconds)


class App(Starlette):
    """A request that names a route exactly skips the middleware, which is slow beside it."""

    def __init__(self, service: Service) -> None:
        handlers = {
            ("POST", "/decide"): service.decide,
            ("POST", "/reward"): service.reward,
            ("GET", "/health"): service.health,
            ("GET", "/metrics"): service.counts,
            ("GET", "/openapi.json"): service.openapi,
        }
        self._direct: dict[tuple[Any, Any], ASGIApp] = {
            (method, path): Endpoint(path, handler, service)
            for (method, path), handler in handlers.items()
        }
        super().__init__(
            routes=[Route(path, to, methods=[verb]) for (verb, path), to in self._direct.items()],
            exception_handlers={HTTPException: _astray},
            lifespan=lambda _: _watching(service),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        direct = self._direct.get((scope.get("method"), scope.get("path")))
        await (direct or super().__call__)(scope, receive, send)


@asynccontextmanager
async def _watching(service: Service) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(each.watch()) for each in service.decider.watched]
    yield
    for task in tasks:
        task.cancel()
    service.journal.close()


async def _astray(_: Request, error: Exception) -> Response:
    """For an unknown path, or a wrong method."""
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)


async def _body(receive: Receive) -> bytes:
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise RefusalError(400, "The body was cut short.")
        chunks.append(message.get("body", b""))
        size, more = size + len(chunks[-1]), message.get("more_body", False)
        if size > MOST_BODY_BYTES:
            raise RefusalError(
                413, f"The body is larger than the limit of {MOST_BODY_BYTES:,} bytes. Send less."
            )
    return b"".join(chunks)


def _answer(content: Any, status: int = 200) -> Response:
    body = to_json(content, inf_nan_mode="null")
    return Response(body, status, ADVICE.get(status), "application/json")
