"""`/openapi.json`, made from the routes and their wire types."""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from http import HTTPStatus
from importlib.metadata import metadata
from itertools import groupby
from typing import Any, get_type_hints

import msgspec
from aiohttp import web
from msgspec import Struct

from turnbridge import errors
from turnbridge.api.http import Doc, Route, json_response
from turnbridge.api.schemas import Schema, Schemas
from turnbridge.errors import BridgeError
from turnbridge.wire.rollouts import ErrorBody

_TURN_ERRORS = (
    errors.InvalidMedia,
    errors.UnsupportedContent,
    errors.ContextLengthExceeded,
    errors.TurnNotFound,
    errors.IdempotencyConflict,
    errors.RolloutFinished,
    errors.BudgetExceeded,
    errors.ModelChanged,
    errors.PrefixMismatch,
    errors.EngineError,
    errors.EngineUnavailable,
    errors.StaleWeights,
    errors.StorageFull,
)
_PATH_PARAMETERS = {
    "id": "The rollout's id.",
    "turn": "The turn's id.",
    "hash": "The SHA-256 of the file, in hexadecimal.",
}
_TURN_HEADERS = {
    "Idempotency-Key": (
        "A request that repeats a key gets the first one's turn, whether that is running or stored.",
        {"type": "string", "pattern": "^[ -~]{1,512}$"},
    ),
    "traceparent": ("W3C trace context, passed on to the engine.", {"type": "string"}),
    "tracestate": ("W3C trace context, passed on to the engine.", {"type": "string"}),
}
_LABEL_HEADER: Schema = {"description": "The turn's label, in place of `model`.", "schema": {"type": "string"}}
_REPLY_HEADERS = {
    "x-should-retry": {"description": "Whether the same request may succeed.", "schema": {"enum": ["true", "false"]}},
    "Retry-After": {"description": "Seconds to wait.", "required": True, "schema": {"type": "integer"}},
    "WWW-Authenticate": {"required": True, "schema": {"const": "Bearer"}},
}
_STATUS_HEADERS = {401: ["WWW-Authenticate"], 429: ["Retry-After"], 503: ["Retry-After"], 507: ["Retry-After"]}
_KEYS = {
    "operator": "The operator's key. A service with no `--api-key` checks no key.",
    "rollout": "The `api_key` of the rollout in the path. At `/v1` it says which rollout.",
}
_KEY_FORMS = {
    "Bearer": {"type": "http", "scheme": "bearer"},
    "Header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def route(all_routes: Callable[[], Sequence[Route]]) -> Route:
    """The document describes this route too, so it gets the routes late."""
    encoded = cache(lambda: msgspec.json.encode(document(all_routes())))

    async def reference(request: web.Request) -> web.Response:
        return json_response(await asyncio.to_thread(encoded))

    return Route("GET", "/openapi.json", reference, "public", doc=Doc("Read this document", dict[str, Any]))


def document(routes: Sequence[Route]) -> Schema:
    documented = [(route, route.doc) for route in routes if route.doc]
    schemas = Schemas(
        (kind for route, doc in documented for kind in _types(route, doc)),
        (doc.reply for _, doc in documented if doc.msgpack),
        {doc.query for _, doc in documented if doc.query},
    )
    paths: dict[str, Schema] = {}
    for route, doc in documented:
        paths.setdefault(template(route), {})[route.method.lower()] = _operation(route, doc, schemas)
    package = metadata("turnbridge")
    return {
        "openapi": "3.1.0",
        "info": {"title": "turnbridge", "version": package["Version"], "summary": package["Summary"]},
        "servers": [{"url": "."}],  # beside this document, whatever prefix a proxy adds
        "paths": paths,
        "components": {
            "schemas": schemas.components,
            "headers": _REPLY_HEADERS,
            "securitySchemes": {
                f"{key}{name}": form | {"description": text}
                for key, text in _KEYS.items()
                for name, form in _KEY_FORMS.items()
            },
        },
    }


def template(route: Route) -> str:
    """Its path without the patterns that aiohttp allows in a variable."""
    return re.sub(r"{(\w+):[^}]+}", r"{\1}", route.path)


def _error_type(route: Route) -> Any:
    kind = get_type_hints(route.error_form).get("return", object)
    return dict[str, Any] if kind is object else kind


def _types(route: Route, doc: Doc) -> Iterator[Any]:
    kinds = (doc.body, doc.reply, *doc.events.values(), _error_type(route))
    return (kind for kind in kinds if kind is not None and not isinstance(kind, tuple))


def _operation(route: Route, doc: Doc, schemas: Schemas) -> Schema:
    keys = {"operator": ["operator"], "rollout": ["operator", "rollout"]}.get(route.access, [])
    if route.access == "rollout" and "{id}" not in route.path:
        keys = ["rollout"]
    operation: Schema = {
        "operationId": route.method.lower() + re.sub(r"\W+", "_", template(route).rstrip("}")),
        "summary": doc.summary,
        "tags": [getattr(route.handler, "func", route.handler).__module__.replace(".api.", ".").split(".")[1]],
        "security": [{f"{key}{name}": []} for key in keys for name in _KEY_FORMS],
        "parameters": list(_parameters(route, doc, schemas)),
        "responses": {str(doc.status): _success(doc, schemas), **dict(_failures(route, doc, schemas))},
    }
    if doc.body is not None:
        content = {"application/json": {"schema": schemas.json(doc.body)}}
        operation["requestBody"] = {"required": not _may_be_empty(doc.body) or route.is_turn, "content": content}
    if doc.reference:
        operation["externalDocs"] = {"description": "The reference that this route follows.", "url": doc.reference}
    return operation


def _may_be_empty(kind: Any) -> bool:
    is_struct = isinstance(kind, type) and issubclass(kind, Struct)
    return is_struct and not any(field.required for field in msgspec.structs.fields(kind))


def _parameters(route: Route, doc: Doc, schemas: Schemas) -> Iterator[Schema]:
    for name in re.findall(r"{(\w+)}", template(route)):
        described = {"description": _PATH_PARAMETERS[name]} if name in _PATH_PARAMETERS else {}
        yield {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} | described
    if doc.query:
        query = schemas.queries[doc.query]
        for name, field in query["properties"].items():
            yield _query_parameter(name, dict(field)) | {"required": name in query["required"]}
    if route.path.endswith("/give-up"):
        yield {"name": "Idempotency-Key", "in": "header", "required": True, "schema": {"type": "string"}}
    if route.is_turn:
        for name, (text, schema) in _TURN_HEADERS.items():
            yield {"name": name, "in": "header", "description": text, "schema": schema}
    if route.is_turn and route.access == "rollout":
        yield {"name": "X-Turn-Label", "in": "header"} | _LABEL_HEADER


def _query_parameter(name: str, schema: Schema) -> Schema:
    described = {"description": schema.pop("description")} if "description" in schema else {}
    if schema.get("default", ...) is None:  # a query cannot spell null
        (schema,) = (option for option in schema["anyOf"] if option != {"type": "null"})
    if schema.get("type") == "object":  # OpenAPI has no style for `FIELD.KEY`, but can spread an object's keys
        schema |= {"propertyNames": {"pattern": rf"^{name}\."}}
    return {"name": name, "in": "query", "style": "form", "explode": True, "schema": schema} | described


def _success(doc: Doc, schemas: Schemas) -> Schema:
    content: dict[str, Schema] = {}
    notes = [f"{HTTPStatus(doc.status).phrase}."]
    if isinstance(doc.reply, tuple):
        content = {media_type: {} for media_type in doc.reply}
    elif doc.reply is not None:
        content["application/json"] = {"schema": schemas.json(doc.reply)}
    if doc.msgpack:
        content["application/msgpack"] = {"schema": schemas.packed(doc.reply)}
        notes.append("`Accept: application/msgpack` gives arrays as raw bytes, and keeps integer keys as integers.")
    if doc.events:
        events = [_event(name, schemas.json(kind)) for name, kind in doc.events.items()]
        content["text/event-stream"] = {"schema": {"type": "array", "items": {"anyOf": events}}}
        notes.append("`stream: true` gives server-sent events. A failure after the first bytes is the last event.")
    return {"description": " ".join(notes)} | ({"content": content} if content else {})


def _event(name: str, data: Schema) -> Schema:
    """OpenAPI 3.1 has no form for events. This is the one that 3.2 gives each item of a stream."""
    if not data:  # the vendor's reference has them
        return {"type": "object", "properties": {"event": {"type": "string"}, "data": {"type": "string"}}}
    text = {"type": "string", "contentMediaType": "application/json", "contentSchema": data}
    return {"type": "object", "properties": {"event": {"const": name}, "data": text}, "required": ["data"]}


def _errors(route: Route, doc: Doc) -> set[type[BridgeError]]:
    implied: list[tuple[object, tuple[type[BridgeError], ...]]] = [
        (route.access != "probe", (errors.Unauthorized,)),  # a public route refuses other origins when there is no key
        (route.access in ("operator", "rollout"), (errors.Overloaded, errors.Draining, BridgeError)),
        ("{id}" in route.path or route.access == "rollout", (errors.RolloutNotFound,)),
        (doc.query or doc.body, (errors.InvalidRequest,)),
        (doc.body, (errors.TooLarge,)),
        (route.is_turn, _TURN_ERRORS),
    ]
    return {*doc.errors, *(error for applies, group in implied if applies for error in group)}


def _failures(route: Route, doc: Doc, schemas: Schemas) -> Iterator[tuple[str, Schema]]:
    kind = _error_type(route)
    pairs = sorted({(error.status, error.code) for error in _errors(route, doc)})
    for status, group in groupby(pairs, key=lambda pair: pair[0]):
        codes, schema = [code for _, code in group], schemas.json(kind)
        if kind is ErrorBody:
            schema = schema | {"properties": {"error": {"properties": {"code": {"enum": codes}}}}}
        headers = [*(["x-should-retry"] if route.access != "probe" else []), *_STATUS_HEADERS.get(status, [])]
        reply = {
            "description": ", ".join(f"`{code}`" for code in codes),
            "headers": {name: {"$ref": f"#/components/headers/{name}"} for name in headers},
            "content": {"application/json": {"schema": schema}},
        }
        yield str(status), reply
