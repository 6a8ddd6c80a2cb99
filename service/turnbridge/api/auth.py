"""Who may call a route."""

import hmac
import ipaddress
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import web

from turnbridge.api.routes import BRIDGE, Route
from turnbridge.errors import Unauthorized

_PRIVATE_NAMES = (".localhost", ".local", ".internal", ".svc")


def authorize(request: web.Request, route: Route) -> bool:
    """True when the caller has only a rollout's key."""
    bridge = request.app[BRIDGE]
    operator_key = bridge.settings.api_key
    if route.access == "probe":
        return False
    if operator_key is None:
        _refuse_web_pages(request, bridge.settings.public_url)
        return False
    if route.access == "public" or _holds(request, operator_key):
        return False
    if route.access == "rollout" and _holds(request, bridge.rollouts.key_of(request.match_info["id"])):
        return True
    needed = "this rollout's key or the operator's" if route.access == "rollout" else "the operator's key"
    raise Unauthorized(f"This route needs {needed}, as a bearer token or in x-api-key.")


def _holds(request: web.Request, key: str) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    return any(hmac.compare_digest(text.encode(errors="replace"), key.encode()) for text in offered)


def _refuse_web_pages(request: web.Request, public_url: str | None) -> None:
    """A page can post across origins, or point its own DNS name at this machine to become the same origin."""
    origin = request.headers.get("Origin")
    if origin is not None and origin.partition("://")[2].lower() != request.host.lower():
        raise Unauthorized("Requests from a web page of another origin are refused.", "Origin")
    if not _is_ours(request.host, public_url):
        raise Unauthorized("With no --api-key, a public host name must be the one in --public-url.", "Host")


@lru_cache(maxsize=64)
def _is_ours(host: str, public_url: str | None) -> bool:
    """Whether nobody else can have this name in public DNS."""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        if "." not in name or name.endswith(_PRIVATE_NAMES) or name == urlsplit(public_url or "").hostname:
            return True
        return bool(ipaddress.ip_address(name))
    return False
