"""Who may call a route, and how many requests and body bytes may be in flight. Both come before the body is read."""

import asyncio
import hmac
import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

from aiohttp import web

from turnbridge.concurrency import Pacer
from turnbridge.errors import Overloaded, TooLarge, Unauthorized
from turnbridge.service import Service
from turnbridge.settings import Settings

Access = Literal["probe", "public", "rollout", "operator"]
"""Probes and public routes take no key and skip admission. `rollout` routes also take that rollout's key."""

_PRIVATE_NAMES = (".localhost", ".local", ".internal", ".svc")
_ROLLOUT_SHARE = 4
"""A caller with only a rollout's key gets a quarter of each bound, so that one sandbox cannot starve the rest."""


def authorize(request: web.Request, access: Access, service: Service) -> bool:
    """True when the caller has only a rollout's key."""
    operator_key = service.settings.api_key
    if access == "probe":
        return False
    if operator_key is None:
        _refuse_web_pages(request, service.settings.public_url)
    if access == "rollout" and "id" not in request.match_info:
        # At the fixed URL the key names the rollout. From here on, the request is like one that has the id in its path.
        request.match_info["id"] = _named_rollout(request, service)
    if operator_key is None or access == "public" or _holds(request, operator_key):
        return False
    if access == "rollout":
        rollout_id = request.match_info["id"]
        if any(service.store.rollout_of(key, rollout_id) == rollout_id for key in _offered_keys(request)):
            return True
    needed = "this rollout's key or the operator's" if access == "rollout" else "the operator's key"
    raise Unauthorized(f"This route needs {needed}, as a bearer token or in x-api-key.")


def _offered_keys(request: web.Request) -> tuple[str, str]:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")


def _holds(request: web.Request, key: str) -> bool:
    return any(hmac.compare_digest(text.encode(errors="replace"), key.encode()) for text in _offered_keys(request))


def _named_rollout(request: web.Request, service: Service) -> str:
    named = {rollout_id for key in _offered_keys(request) if (rollout_id := service.store.rollout_of(key))}
    if len(named) > 1:
        raise Unauthorized("The bearer token and x-api-key are the keys of two different rollouts.")
    if not named:
        raise Unauthorized("At /v1 the key says which rollout. Send its api_key as a bearer token or in x-api-key.")
    return named.pop()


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


class _Pool:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.max_requests = max_requests
        self.max_bytes = max_bytes
        self.num_requests = 0
        self.num_bytes = 0


class Ticket:
    """The places and bytes that one admitted request holds."""

    def __init__(self, pools: list[_Pool]) -> None:
        self.num_places = 0
        self.num_bytes = 0
        self.keyed_turns: list[asyncio.Task[None]] = []
        """They run on if the request ends first."""
        self._pools = pools

    def count_turns(self, n: int) -> None:
        """A request for `n` siblings counts as `n` requests."""
        most = min(pool.max_requests for pool in self._pools)
        if n > most:
            raise TooLarge(f"This caller may have {most} turns in flight (max_requests).", "n")
        more = n - self.num_places
        if any(pool.num_requests + more > pool.max_requests for pool in self._pools):
            raise Overloaded("Too many requests are in flight (max_requests).")
        self.num_places = n
        for pool in self._pools:
            pool.num_requests += more

    def grow_to(self, num_bytes: int) -> None:
        more = num_bytes - self.num_bytes
        if more > 0:
            if any(pool.num_bytes + more > pool.max_bytes for pool in self._pools):
                raise Overloaded("Too many request bytes are in flight (max_bytes_in_flight).")
            self.add(more)

    def shrink_to(self, num_bytes: int) -> None:
        self.add(min(num_bytes - self.num_bytes, 0))

    def add(self, num_bytes: int) -> None:
        self.num_bytes += num_bytes
        for pool in self._pools:
            pool.num_bytes += num_bytes


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.all = _Pool(settings.max_requests, settings.max_bytes_in_flight)
        self.is_idle = asyncio.Event()
        self.is_idle.set()
        self.pacer = Pacer()
        self._max_body = settings.max_body_bytes
        self._shares: dict[str, _Pool] = {}
        self._orphans: set[asyncio.Task[None]] = set()

    @contextmanager
    def admit(self, sandboxed_in: str | None) -> Iterator[Ticket]:
        pools = [self.all] if sandboxed_in is None else [self.all, self._shares.get(sandboxed_in) or self._new_share()]
        ticket = Ticket(pools)
        ticket.count_turns(1)
        if sandboxed_in is not None:
            self._shares[sandboxed_in] = pools[1]
        self.is_idle.clear()
        try:
            yield ticket
        finally:
            for task in ticket.keyed_turns:
                if not task.done() and task not in self._orphans:
                    self._adopt(task, ticket.num_bytes, pools, sandboxed_in)
            ticket.count_turns(0)
            self._release(ticket, sandboxed_in)
            if not self.all.num_requests:
                self.is_idle.set()

    def _adopt(self, task: asyncio.Task[None], size: int, pools: list[_Pool], sandboxed_in: str | None) -> None:
        """A keyed turn with no caller counts until it ends, as at least 256 KiB at the defaults."""
        ticket = Ticket(pools)
        ticket.add(max(size, self.all.max_bytes // self.all.max_requests, 1))
        self._orphans.add(task)
        task.add_done_callback(self._orphans.discard)
        task.add_done_callback(lambda _: self._release(ticket, sandboxed_in))

    def _release(self, ticket: Ticket, sandboxed_in: str | None) -> None:
        ticket.shrink_to(0)
        if sandboxed_in is not None and not ((share := self._shares[sandboxed_in]).num_requests or share.num_bytes):
            del self._shares[sandboxed_in]

    def _new_share(self) -> _Pool:
        whole = self.all
        return _Pool(
            max(whole.max_requests // _ROLLOUT_SHARE, 1), max(whole.max_bytes // _ROLLOUT_SHARE, self._max_body)
        )


ADMISSION = web.AppKey("admission", Admission)
TICKET = web.RequestKey("ticket", Ticket)
