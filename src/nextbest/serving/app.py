"""The routes, and their OpenAPI description for the policy in service."""

import asyncio
import sqlite3
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from nextbest.data.actions.space import Schema
from nextbest.data.kinds import KINDS
from nextbest.data.layout import MOST_NESTING
from nextbest.errors import InputError
from nextbest.journal.format import CONTROL, POLICY
from nextbest.journal.records import Outcome, Question
from nextbest.policy.policy import Policy
from nextbest.serving.decider import Decider
from nextbest.serving.messages import MOST_BODY_BYTES, RefusalError, admit, parse, status_of

Handler = Callable[[bytes], Awaitable[Response]]
SHORT_BYTES = 20_000  # a longer request is scored alone, or its lists would widen every row
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

TEXT, TRUTH = {"type": "string"}, {"type": "boolean"}
REFUSALS = {
    "400": "The body is not JSON.",
    "401": "The token is missing or wrong.",
    "403": "A web page elsewhere sent this, and the service has no token.",
    "404": "No decision has this id.",
    "409": "The id is stored with other features, or its decision with another reward.",
    "413": f"The body is larger than {MOST_BODY_BYTES:,} bytes.",
    "422": f"A field is wrong, or nested deeper than {MOST_NESTING} levels.",
    "429": "Every available action has reached its --cap. Nothing was stored.",
    "503": "The journal cannot be written. Nothing was stored.",
}
MOST_EXAMPLES = 20


class App(Starlette):
    """The routes. A request that names one exactly skips Starlette's slow middleware."""

    def __init__(self, decider: Decider, token: bytes | None = None) -> None:
        self.decider, self.token = decider, token
        handlers = {
            ("POST", "/decide"): self.decide,
            ("POST", "/reward"): self.reward,
            ("GET", "/health"): self.health,
            ("GET", "/metrics"): self.counts,
            ("GET", "/openapi.json"): self.openapi,
        }
        self._direct: dict[tuple[Any, Any], ASGIApp] = {
            (method, path): Endpoint(path, handler, self)
            for (method, path), handler in handlers.items()
        }
        super().__init__(
            routes=[Route(path, to, methods=[verb]) for (verb, path), to in self._direct.items()],
            exception_handlers={HTTPException: _no_route},
            lifespan=lambda _: self._watching(),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        direct = self._direct.get((scope.get("method"), scope.get("path")))
        await (direct or super().__call__)(scope, receive, send)

    @asynccontextmanager
    async def _watching(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(each.watch()) for each in (self.decider, self.decider.commits)]
        yield
        for task in tasks:
            task.cancel()
        self.decider.journal.close()

    async def decide(self, body: bytes) -> Response:
        return _answer(await self.decider.answer(parse(Question, body), len(body) >= SHORT_BYTES))

    async def reward(self, body: bytes) -> Response:
        outcome = parse(Outcome, body)
        return _answer({"id": str(outcome.id), "duplicate": await self.decider.reward(outcome)})

    async def health(self, _: bytes) -> Response:
        commits, journal = self.decider.commits, self.decider.journal
        if commits.fault:
            await commits.probe()
        if commits.fault:
            raise RefusalError(503, f"The journal cannot be written ({commits.fault}).")
        deployment = self.decider.deployment
        policy, broken = str(deployment.mixture.live.id), bool(deployment.live.fault)
        health = {"status": "ok", "policy": policy, "run_broken": broken}
        if journal.notice:
            health |= {"journal": str(journal.location), "journal_notice": journal.notice}
        return _answer(health)

    async def counts(self, _: bytes) -> Response:
        metrics = self.decider.metrics
        metrics.stale.set(bool(self.decider.deployment.live.fault))
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def openapi(self, _: bytes) -> Response:
        live = self.decider.deployment.mixture.live
        return _answer(openapi_document(live.policy, bool(self.token), str(live.id)))


@dataclass(frozen=True)
class Endpoint:
    """One route as a plain ASGI app: admit, read the body, handle it, and answer any refusal."""

    path: str
    handler: Handler
    app: App

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        try:
            if self.path != "/health" or not self.app.token:  # a load balancer has no token
                admit(scope, self.app.token)
            response = await self.handler(await _body(receive))
        except (RefusalError, InputError) as error:
            response = _answer({"detail": str(error)}, status_of(error))
        except sqlite3.Error as error:  # a failed write is a RefusalError by now
            response = _answer({"detail": f"The journal cannot be read ({error}). Try again."}, 503)
        await response(scope, receive, send)
        seconds = time.perf_counter() - started
        self.app.decider.metrics.answered(self.path, response.status_code, seconds)


async def _no_route(_: Request, error: Exception) -> Response:
    """Answer an unknown path, or a wrong method."""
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
    return Response(body, status, HEADERS.get(status), "application/json")


def openapi_document(policy: Policy, guarded: bool, served_id: str | None = None) -> Schema:
    """Describe the routes, with a policy's columns and actions.

    `guarded` says whether requests need a token. The requests' schemas come from pydantic.
    """

    def operation(name: str, summary: str, answer: Schema, *statuses: str) -> Schema:
        answers = {status: _response(REFUSALS[status], _ref("Refusal")) for status in statuses}
        return {"operationId": name, "summary": summary, "responses": {"200": answer, **answers}}

    def post(name: str, summary: str, body: str, answer: str, *statuses: str) -> Schema:
        statuses = ("400", refused, *statuses, "413", "422", "503")
        described = operation(name, summary, _response("Stored.", _ref(answer)), *statuses)
        return {"post": described | {"requestBody": {"required": True, **_content(_ref(body))}}}

    refused = "401" if guarded else "403"
    health = operation("health", "Whether it works", _response("It does.", _ref("Health")), "503")
    text = {"description": "Prometheus text.", "content": {"text/plain": {"schema": TEXT}}}
    document: Schema = {
        "openapi": "3.1.0",
        "info": {
            "title": f"nextbest policy {served_id or policy.id}",
            "version": version("nextbest"),
        },
        "paths": {
            "/decide": post("decide", "Choose an action", "Question", "Decision", "409", "429"),
            "/reward": post("reward", "Say what it earned", "Outcome", "Receipt", "404", "409"),
            "/health": {"get": health | {"security": []}},
            "/metrics": {"get": operation("metrics", "Counts and latency", text, refused)},
        },
        "components": {"schemas": _schemas(policy)},
    }
    document["paths"]["/decide"]["post"]["responses"]["200"]["links"] = {
        "reward": {"operationId": "reward", "requestBody": {"id": "$response.body#/id"}}
    }
    if guarded:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
    return document


def _schemas(policy: Policy) -> Schema:
    question, outcome = Question.model_json_schema(), Outcome.model_json_schema()
    fields, actions = question["properties"], policy.manifest.actions
    fields["features"] = _ref("Features")
    if "enum" in actions.action_schema():
        fields["available"]["anyOf"][0] |= {"items": _ref("Action"), "minItems": 1}
    for name in {"available", "candidates", "clicked"} - set(actions.request_fields):
        del (fields if name in fields else outcome["properties"])[name]
    probability = {
        "type": ["number", "null"],
        "description": "of this action; for amounts a density",
    }
    scores = {"type": "object", "additionalProperties": {"type": ["number", "null"]}}
    decision = _object(
        id=TEXT, action=_ref("Action"), probability=probability, scores=scores, policy=TEXT
    )
    decision["properties"]["explanation"] = {"type": "object"}
    decision["properties"]["warnings"] = {"type": "array", "items": TEXT}
    decision["properties"]["arm"] = {"enum": [POLICY, CONTROL], "description": "in an experiment"}
    return {
        "Question": question,
        "Features": _features(policy),
        "Action": actions.action_schema(),
        "Decision": decision,
        "Outcome": outcome,
        "Receipt": _object(id=TEXT, duplicate=TRUTH),
        "Health": _object(status=TEXT, policy=TEXT, run_broken=TRUTH),
        "Refusal": _object(detail=TEXT),
    }


def _features(policy: Policy) -> Schema:
    columns = {
        name: dict(KINDS[kind].json_schema) for name, kind in policy.manifest.features.items()
    }
    for name, kind in policy.manifest.features.items():
        if KINDS[kind].is_categorical and (common := policy.manifest.common_labels(name)):
            columns[name]["examples"] = sorted(common)[:MOST_EXAMPLES]
    return {
        "type": "object",
        "description": "The policy's columns; each may be missing. Others are only journaled. "
        'A name such as "a.b" may also be sent as the field "b" of an object "a".',
        "properties": columns,
    }


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _content(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _response(meaning: str, schema: Schema) -> Schema:
    return {"description": meaning, **_content(schema)}
