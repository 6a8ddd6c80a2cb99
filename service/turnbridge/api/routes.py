"""How a route is declared, and what its handler can reach."""

from collections.abc import Awaitable, Callable
from typing import Literal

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


class Route(Struct, frozen=True):
    method: str
    path: str
    handler: Handler
    access: Literal["probe", "public", "rollout", "operator"] = "operator"
    """Probes and public routes take no key and skip admission. `rollout` routes also take that rollout's key."""
    error_form: ErrorForm = native_error
    is_turn: bool = False
    """Its errors count as outcomes of turns."""


def json_response(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")
