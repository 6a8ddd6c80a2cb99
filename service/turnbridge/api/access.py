"""Who may call a route, and how many requests and body bytes may be in flight."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

from aiohttp import web

from turnbridge.concurrency import Caller, Pacer
from turnbridge.errors import BridgeError, Draining, Overloaded, TooLarge, Unauthorized
from turnbridge.service import Service
from turnbridge.settings import Settings

Access = Literal["probe", "public", "rollout", "operator"]
"""Probes and public routes take no key and skip admission. `rollout` routes also take that rollout's key."""

_PRIVATE_NAMES = (".localhost", ".local", ".internal", ".svc")
_ROLLOUT_SHARE = 4
"""A caller with only a rollout's key gets a quarter of each bound, so that one sandbox cannot starve the rest."""
_PROGRESS_BYTES, _STALL_SECONDS = 2**20, 2.0
"""An upload has stalled when its next mebibyte takes longer than this, so a trickle of bytes does not hide it."""
_TOO_MANY_BYTES = "Too many request bytes are in flight (max_bytes_in_flight)."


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


class _Rollout(Caller):
    """It lasts as long as a request or a task of the rollout does."""

    def __init__(self, share: _Pool) -> None:
        super().__init__()
        self.share = share


class Ticket:
    """The places and bytes that one admitted request holds, of the whole service's and of its rollout's share."""

    def __init__(self, admission: "Admission", share: _Pool | None) -> None:
        self.num_places = 0
        self.num_bytes = 0
        self.keyed_turns: list[asyncio.Task[None]] = []
        """They run on if the request ends first."""
        self.dropped_for: BridgeError | None = None
        """Why its upload was ended early."""
        self._admission, self._all, self._share = admission, admission.all, share
        self._pools = [self._all, share] if share else [self._all]
        self._weight, self._kept = 1, 0
        self._progressed_at = 0.0

    def count_turns(self, n: int) -> None:
        """A request for `n` siblings counts as `n` requests."""
        most = self._pools[-1].max_requests
        if n > most:
            raise TooLarge(f"This caller may have {most} turns in flight (max_requests).", "n")
        more = n - self.num_places
        if any(pool.num_requests + more > pool.max_requests for pool in self._pools):
            raise Overloaded("Too many requests are in flight (max_requests).")
        self.num_places = n
        for pool in self._pools:
            pool.num_requests += more

    def grow_to(self, num_bytes: int) -> None:
        if self.dropped_for:
            raise self.dropped_for
        more, share = num_bytes - self.num_bytes, self._share
        if num_bytes // _PROGRESS_BYTES > self.num_bytes // _PROGRESS_BYTES:
            self._progressed_at = time.monotonic()
        if (share and share.num_bytes + more > share.max_bytes) or not self._admission.make_room(more, self):
            raise Overloaded(_TOO_MANY_BYTES)
        self._add(more)

    @property
    def is_one_of_many(self) -> bool:
        """Whether its rollout's key has two more requests in flight."""
        return self._share is not None and self._share.num_requests > 2

    def weigh(self, weight: int, kept: int) -> None:
        """From now on each byte counts `weight` times in the rollout's share, and `kept` more count until the end.

        One request alone always fits.
        """
        if share := self._share:
            more = self.num_bytes * (weight - 1) + kept
            if share.num_bytes > self.num_bytes and share.num_bytes + more > share.max_bytes:
                raise Overloaded(_TOO_MANY_BYTES)
            share.num_bytes += more
            self._weight, self._kept = weight, kept

    def release(self) -> None:
        self.count_turns(0)
        self.shrink_to(0)
        if self._share:
            self._share.num_bytes -= self._kept

    def shrink_to(self, num_bytes: int) -> None:
        self._add(min(num_bytes - self.num_bytes, 0))

    def _add(self, num_bytes: int) -> None:
        self.num_bytes += num_bytes
        self._all.num_bytes += num_bytes
        if self._share:
            self._share.num_bytes += num_bytes * self._weight

    def begin_upload(self, timeout: asyncio.Timeout) -> None:
        self._progressed_at = time.monotonic()
        self._admission.uploads[self] = timeout

    def end_upload(self) -> None:
        self._admission.uploads.pop(self, None)

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._progressed_at > _STALL_SECONDS


class Admission:
    """Nothing here waits for room, so requests that each hold a part of it cannot block each other for good."""

    def __init__(self, settings: Settings, max_requests: int) -> None:
        self.all = _Pool(max_requests, settings.max_bytes_in_flight)
        self.pacer = Pacer()
        self.tickets: set[Ticket] = set()
        self.uploads: dict[Ticket, asyncio.Timeout] = {}
        """The bodies that are still arriving, oldest first."""
        self.is_closed = False
        """Set for the end of a drain, when nothing more is admitted."""
        self._share = (
            max(max_requests // _ROLLOUT_SHARE, 1),
            max(settings.max_bytes_in_flight // _ROLLOUT_SHARE, settings.max_body_bytes),
        )
        self._orphans: set[asyncio.Task[None]] = set()
        self._rollouts: WeakValueDictionary[str, _Rollout] = WeakValueDictionary()

    def caller(self, rollout_id: str) -> _Rollout:
        return self._rollouts.get(rollout_id) or self._rollouts.setdefault(rollout_id, _Rollout(_Pool(*self._share)))

    @contextmanager
    def admit(self, sandboxed_in: str | None) -> Iterator[Ticket]:
        ticket = Ticket(self, None if sandboxed_in is None else self.caller(sandboxed_in).share)
        ticket.count_turns(1)
        self.tickets.add(ticket)
        try:
            yield ticket
        finally:
            if orphans := {task for task in ticket.keyed_turns if not task.done()} - self._orphans:
                self._hold_for(ticket, orphans)
            else:
                self._release(ticket)

    def _hold_for(self, ticket: Ticket, orphans: set[asyncio.Task[None]]) -> None:
        """A keyed turn that has lost its caller keeps its place until it ends, and the last one frees the bytes."""

        def ended(task: asyncio.Task[None]) -> None:
            self._orphans.remove(task)
            orphans.remove(task)
            if orphans:
                ticket.count_turns(min(len(orphans), ticket.num_places))
            else:
                self._release(ticket)

        ticket.count_turns(min(len(orphans), ticket.num_places))
        self._orphans |= orphans
        for task in orphans:
            task.add_done_callback(ended)

    def _release(self, ticket: Ticket) -> None:
        ticket.release()
        self.tickets.remove(ticket)

    @property
    def num_awaited(self) -> int:
        """The places of the requests whose callers are still there."""
        return self.all.num_requests - len(self._orphans)

    def make_room(self, num_bytes: int, asker: Ticket) -> bool:
        """Stalled uploads give up their bytes, the largest first, when another request needs them."""
        if self.all.num_bytes + num_bytes > self.all.max_bytes:
            stalled = [each for each in self.uploads if each.num_bytes and each is not asker and each.is_stalled]
            stalled.sort(key=lambda each: each.num_bytes)
            while stalled and self.all.num_bytes + num_bytes > self.all.max_bytes:
                self._drop(stalled.pop(), Overloaded(f"{_TOO_MANY_BYTES} This body had stalled, and made way."))
        return self.all.num_bytes + num_bytes <= self.all.max_bytes

    def _drop(self, ticket: Ticket, why: BridgeError) -> None:
        ticket.dropped_for = why
        ticket.shrink_to(0)
        if not (timeout := self.uploads.pop(ticket)).expired():
            timeout.reschedule(0)

    async def wait_for_admitted(self) -> None:
        """Until the requests that are in flight now have ended. Stalled uploads are not waited for."""
        admitted = set(self.tickets)
        while admitted := admitted & self.tickets:
            for ticket in [each for each in self.uploads if each.is_stalled]:
                self._drop(ticket, Draining("The service is shutting down."))
            await asyncio.sleep(0.05)


ADMISSION = web.AppKey("admission", Admission)
TICKET = web.RequestKey("ticket", Ticket)
