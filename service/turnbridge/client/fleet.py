"""Calls that every replica answers for itself. A service with no proxy before it is a fleet of one."""

import asyncio
import re
from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct, structs

from turnbridge.client.transport import Request, Transport, decode
from turnbridge.errors import BridgeError, EngineUnavailable, RolloutNotFound, RouteNotFound

T = TypeVar("T")

ALONE = ""
"""Stands for the name of a service that is called directly."""


class _Replica(Struct):
    name: str


class _Replicas(Struct):
    replicas: list[_Replica]


def replica_in(rollout_id: str) -> str:
    name, separator, _ = rollout_id.partition("_")
    if not (separator and re.fullmatch(r"[A-Za-z0-9-]+", name)):
        raise RolloutNotFound(f"There is no rollout {rollout_id[:100]!r}.")
    return name


class Fleet:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._has_proxy: bool | None = None

    async def names(self) -> list[str]:
        """Those that are down or not ready too. The proxy is asked each time, because replicas join."""
        if self._has_proxy is False:
            return [ALONE]
        try:
            listed = decode(await self.transport.fetch(Request("GET", ("replicas",))), _Replicas).replicas
        except RouteNotFound:
            self._has_proxy = False
            return [ALONE]
        self._has_proxy = True
        if not listed:
            raise EngineUnavailable("The proxy has not heard from any replica yet.")
        return [replica.name for replica in listed]

    async def name_of(self, rollout_id: str) -> str:
        name = replica_in(rollout_id)
        if self._has_proxy is None:
            await self.names()
        return name if self._has_proxy else ALONE

    async def fetch(self, name: str, request: Request, retry_for: float | None = None) -> bytes:
        path = request.path if name == ALONE else ("replicas", name, *request.path)
        return await self.transport.fetch(structs.replace(request, path=path), retry_for)

    async def on_each(self, request: Request, retry_for: float | None = None) -> list[bytes]:
        """Calls all replicas at once. It raises only when all have been tried, and names each that failed."""
        names = await self.names()
        calls = (self.fetch(name, request, retry_for) for name in names)
        return all_or_raise(names, await asyncio.gather(*calls, return_exceptions=True))


def all_or_raise(names: Sequence[str], results: Sequence[T | BaseException]) -> list[T]:
    failed = {name: result for name, result in zip(names, results, strict=True) if isinstance(result, BaseException)}
    for name, error in failed.items():
        if name == ALONE or not isinstance(error, BridgeError):
            raise error
    if errors := [error for error in failed.values() if isinstance(error, BridgeError)]:
        worst = min(errors, key=lambda error: error.retryable)
        causes = " ".join(f"{name}: {error}" for name, error in failed.items())
        raise type(worst)(f"{len(failed)} of {len(names)} replicas failed. {causes}", worst.param) from worst
    return [result for result in results if not isinstance(result, BaseException)]
