"""The OpenAPI description, with the columns and actions of the policy in service."""

from importlib.metadata import version

from nextbest.actions.space import Schema
from nextbest.journal.format import CONTROL, POLICY
from nextbest.journal.records import Outcome, Question
from nextbest.policies.policy import Policy
from nextbest.serving.messages import MOST_BODY_BYTES
from nextbest.tables.kinds import KINDS
from nextbest.tables.limits import MOST_NESTING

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


def openapi_document(policy: Policy, guarded: bool, served_id: str | None = None) -> Schema:
    """`guarded` says whether requests need a token."""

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
