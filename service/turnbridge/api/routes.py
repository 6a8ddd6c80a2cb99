"""How a route is declared, and what its handler can reach."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

from aiohttp import web
from msgspec import Struct

from turnbridge.bridge.service import Bridge
from turnbridge.errors import BridgeError
from turnbridge.wire.rollouts import ErrorBody, ErrorDetail

BRIDGE = web.AppKey("bridge", Bridge)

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
    access: Literal["probe", "public", "rollout", "operator"] = "operator"
    """Probes and public routes take no key and skip admission. `rollout` routes also take that rollout's key."""
    error_form: ErrorForm = native_error
    is_turn: bool = False
    """Its errors count as outcomes of turns."""
    doc: Doc | None = None


def json_response(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")
