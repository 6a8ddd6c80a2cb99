"""What every route uses: how it is declared, how it reads its request, and how it reports an error."""

import logging
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct

from turnbridge.api.access import ADMISSION, Access
from turnbridge.api.body import receive
from turnbridge.concurrency import offload
from turnbridge.errors import BridgeError, ContextLengthExceeded, InvalidRequest, TooLarge, Unauthorized
from turnbridge.intake import decode_json, invalid_request
from turnbridge.json_scan import Body
from turnbridge.logs import fields
from turnbridge.service import Service
from turnbridge.wire.arrays import to_json
from turnbridge.wire.rollouts import ErrorBody, ErrorDetail

log = logging.getLogger(__name__)

T = TypeVar("T")
Q = TypeVar("Q", bound=Struct)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
ErrorForm = Callable[[BridgeError], object]
"""An error as a dialect's JSON body."""


def native_error(error: BridgeError) -> ErrorBody:
    return ErrorBody(ErrorDetail(error.code, error.message, error.param))


class Doc(Struct, frozen=True):
    """A route's entry in `/openapi.json`. Its keys and its common errors follow from the `Route`."""

    summary: str
    reply: Any = None
    """The type of its JSON, or the media types of other bytes as a tuple. None is no body."""
    status: int = 200
    body: Any = None
    query: type[Struct] | None = None
    events: dict[str, Any] = {}
    """The type of each server-sent event's data, by the event's name, when the body asks for a stream."""
    msgpack: bool = False
    errors: tuple[type[BridgeError], ...] = ()
    reference: str | None = None
    """The URL of the vendor's reference, for a route that follows one."""


class Route(Struct, frozen=True):
    method: str
    path: str
    handler: Handler
    access: Access = "operator"
    error_form: ErrorForm = native_error
    is_turn: bool = False
    """Its errors count as outcomes of turns."""
    doc: Doc | None = None


SERVICE = web.AppKey("service", Service)
ROUTE = web.RequestKey("route", Route)
TURN_ID = web.RequestKey("turn_id", str)
RECEIVED = web.RequestKey("received", float)
"""When the body had arrived, by `perf_counter`."""

_HEADER_TEXT = re.compile(r"[ -~]{1,512}")


def json_response(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")


async def read_body(request: web.Request) -> Body:
    # A harness summarises its history when it hears that the context is full, and gives up on any other error.
    is_prompt = request[ROUTE].is_turn or request[ROUTE].access == "rollout"
    body = await receive(request, request.app[SERVICE].settings, ContextLengthExceeded if is_prompt else TooLarge)
    request[RECEIVED] = time.perf_counter()
    await request.app[ADMISSION].pacer.wait()
    return body


async def read_json(request: web.Request, shape: type[T]) -> T:
    return await decode_body(request, (await read_body(request)).joined(), shape)


async def decode_body(request: web.Request, body: bytes, shape: type[T]) -> T:
    """No body reads as `{}`."""
    return await offload(len(body), decode_json, body or b"{}", shape, request.app[SERVICE].settings)


def idempotency_key(request: web.Request) -> str | None:
    key = request.headers.get("Idempotency-Key")
    if key is not None and not _HEADER_TEXT.fullmatch(key):
        raise InvalidRequest("Idempotency-Key must be 1 to 512 printable ASCII characters.", "Idempotency-Key")
    return key


def retry_count(request: web.Request) -> int:
    """OpenAI's and Anthropic's SDKs number their attempts from 0."""
    text = request.headers.get("x-stainless-retry-count", "")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else 0


def trace_headers(request: web.Request) -> dict[str, str]:
    """W3C trace context has a receiver drop what it cannot parse."""
    headers = request.headers
    return {
        name: headers[name] for name in ("traceparent", "tracestate") if _HEADER_TEXT.fullmatch(headers.get(name, ""))
    }


def read_query(request: web.Request, shape: type[Q]) -> Q:
    """A list field takes a repeated key, and a dict field takes keys of the form `FIELD.KEY`."""
    kinds = {field.encode_name: field.default_factory for field in msgspec.structs.fields(shape)}
    values: dict[str, object] = {}
    nested: dict[str, dict[str, str]] = {}
    for key in dict.fromkeys(request.query):
        given = request.query.getall(key)
        name, dot, inner = key.partition(".")
        if kinds.get(key) is list:
            values[key] = given
        elif len(given) > 1:
            raise InvalidRequest(f"{key[:100]!a} is given more than once.")
        elif dot and kinds.get(name) is dict:
            nested.setdefault(name, {})[inner] = given[0]
        else:
            values[key] = given[0]
    try:
        msgspec.json.encode([values, nested])  # refuses bytes that were not UTF-8
        return msgspec.convert(values | nested, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise invalid_request(str(error)) from error


def report(request: web.Request, error: BridgeError) -> None:
    metrics, route = request.app[SERVICE].metrics, request.get(ROUTE)
    metrics.errors.labels(error.code).inc()
    if route and route.is_turn:
        metrics.turns.labels(error.code).inc()
    line = fields(
        route=route and f"{route.method} {route.path}",
        rollout=ascii(request.match_info.get("id", ""))[1:-1][:100] or None,
        turn=request.get(TURN_ID),
        code=error.code,
        # A caller's own error can quote what it sent, which stays out of the log.
        cause=error.message if error.status >= 429 else None,
    )
    log.log(logging.WARNING if error.status >= 500 else logging.INFO, "request failed", extra=line)


def break_off(request: web.Request, error: BridgeError) -> None:
    """For an error in the middle of a body. Only a broken connection can take back a 200."""
    report(request, error)
    if request.transport:
        request.transport.abort()


def error_response(request: web.Request, error: BridgeError, form: ErrorForm) -> web.Response:
    report(request, error)
    response = json_response(to_json(form(error)), error.status)
    # Lets a proxy tell a real 404 from that of a replica which has been given a dead one's address.
    response.headers["X-Turnbridge-Replica"] = request.app[SERVICE].settings.replica
    response.headers["x-should-retry"] = "true" if error.retryable else "false"
    if error.status in (429, 503, 507):
        response.headers["Retry-After"] = "5" if error.status == 507 else "1"
    if isinstance(error, Unauthorized):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
