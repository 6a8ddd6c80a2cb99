"""The client's logic. The blocking client runs this same code on a loop of its own."""

import asyncio
import math
import os
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from msgspec import Struct

from turnbridge.client import parts
from turnbridge.client.fleet import Fleet
from turnbridge.client.samples import Export, Sample, Turn
from turnbridge.client.transport import Request, Transport, decode, to_json
from turnbridge.errors import BridgeError, InvalidRequest, RouteNotFound
from turnbridge.wire.policy import PolicyStatus
from turnbridge.wire.rollouts import RolloutCreated, RolloutPage, RolloutSummary, RolloutTree, TurnSummary
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.tokens import TurnDelta

if TYPE_CHECKING:
    from turnbridge.audit.report import Audit

DEFAULT_URL = "http://127.0.0.1:8400"
_POLICY_RETRY = 5.0  # seconds: a trainer should hear soon of a replica that is down

TurnRef = str | Turn | TurnSummary
Leaves = TurnRef | Iterable[TurnRef] | None


class _Replica(Struct):
    name: str


class _Replicas(Struct):
    replicas: list[_Replica]


def _id_of(turn: TurnRef) -> str:
    return turn if isinstance(turn, str) else turn.id


def _leaf_query(leaf: Leaves) -> list[tuple[str, str]]:
    return [("leaf", _id_of(turn)) for turn in ([leaf] if isinstance(leaf, TurnRef) else leaf or ())]


def _query(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(key, value if isinstance(value, str) else to_json(value).decode()) for key, value in values.items()]


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


class AsyncRollout:
    def __init__(self, transport: Transport, found: RolloutCreated | RolloutTree, last_turn: str | None = None) -> None:
        self.id = found.id
        self.base_url = found.base_url
        self.anthropic_base_url = found.anthropic_base_url
        self.api_key = found.api_key
        self.last_turn = last_turn
        """The id of the turn that the next goes on from, unless it names a parent."""
        self._transport = transport

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    async def _turn_request(self, messages: parts.Messages, parent: TurnRef | None, **fields: Any) -> Request:
        parent = self.last_turn if parent == "last" else parent and _id_of(parent)
        tail = parts.as_list(messages)
        tail = await asyncio.to_thread(parts.encode, tail) if parts.needs_encoding(tail) else parts.encode(tail)
        body = to_json({"parent": parent, "messages": tail, **fields})
        return Request("POST", ("rollouts", self.id, "turns"), body, headers={"Idempotency-Key": str(uuid.uuid4())})

    def _went_on(self, body: bytes) -> Turn:
        turn = decode(body, Turn)
        self.last_turn = turn.id
        return turn

    async def turn(self, /, messages: parts.Messages, parent: TurnRef | None = "last", **sampling: Any) -> Turn:
        """Send the new messages and get the reply. `parent=None` starts another root."""
        return self._went_on(await self._transport.fetch(await self._turn_request(messages, parent, sampling=sampling)))

    async def stream(
        self, /, messages: parts.Messages, parent: TurnRef | None = "last", **sampling: Any
    ) -> AsyncGenerator[TurnDelta | Turn]:
        """Like `turn`. It yields pieces of the reply as they are sampled, and last the turn."""
        request = await self._turn_request(messages, parent, sampling=sampling, stream=True)
        async with aclosing(self._transport.events(request)) as events:
            async for name, data in events:
                yield self._went_on(data) if name == b"turn" else decode(data, TurnDelta)

    async def finish(
        self, reward: SupportsFloat | None = None, metadata: Mapping[str, Any] | None = None
    ) -> RolloutSummary:
        """End the rollout. Calling it again sets the reward and adds metadata."""
        reward = None if reward is None else float(reward)
        if reward is not None and not math.isfinite(reward):  # JSON would make it null, which means no reward
            raise InvalidRequest(f"The reward is {reward}.", "reward")
        body = to_json(_given(reward=reward, metadata=metadata))
        return decode(
            await self._transport.fetch(Request("POST", ("rollouts", self.id, "finish"), body)), RolloutSummary
        )

    async def samples(
        self, leaf: Leaves = None, *, messages: bool = False, routed_experts: bool = True
    ) -> list[Sample]:
        """One for each branch, oldest first, or for each turn in `leaf`."""
        if not (leaves := _leaf_query(leaf)) and leaf is not None:  # the service would take no leaf for all of them
            return []
        options = {"messages": messages, "media": "inline" if messages else "table", "routed_experts": routed_experts}
        query, accept = _query(options) + leaves, {"Accept": "application/msgpack"}
        body = await self._transport.fetch(Request("GET", ("rollouts", self.id, "samples"), None, query, accept))
        return decode(body, Export, is_msgpack=True).with_urls()

    async def tree(self) -> RolloutTree:
        """Its options and every turn, without token arrays."""
        return await _tree(self._transport, self.id)

    async def audit(self, leaf: Leaves = None) -> "Audit":
        """Send each branch through the engine again, and compare."""
        from turnbridge.audit.report import Audit

        request = Request("POST", ("rollouts", self.id, "audit"), query=_leaf_query(leaf))
        return decode(await self._transport.fetch(request), Audit)

    async def delete(self) -> None:
        await self._transport.fetch(Request("DELETE", ("rollouts", self.id)))


async def _tree(transport: Transport, rollout_id: str) -> RolloutTree:
    return decode(await transport.fetch(Request("GET", ("rollouts", rollout_id))), RolloutTree)


class AsyncClient:
    """`url` and `api_key` default to `TURNBRIDGE_URL` and `TURNBRIDGE_API_KEY`.

    A call waits for its reply without limit. One that fails in a way that may pass is retried for `retry_for` seconds.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None, *, retry_for: float = 300) -> None:
        url = url or os.environ.get("TURNBRIDGE_URL") or DEFAULT_URL
        self._transport = Transport(url, api_key or os.environ.get("TURNBRIDGE_API_KEY"), retry_for)
        self._fleet = Fleet(self._transport)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. They also close when the client is dropped or its loop ends."""
        await self._transport.close()

    async def wait_until_ready(self, timeout: float = 1800) -> None:
        """Wait for a service that is still starting, and for its engine."""
        deadline = asyncio.get_running_loop().time() + timeout
        while True:
            try:
                async with self._transport.open(Request("GET", ("readyz",))):
                    return
            except BridgeError as error:
                if not error.retryable or asyncio.get_running_loop().time() >= deadline:
                    raise
            await asyncio.sleep(0.25)

    async def create(
        self,
        /,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        sampling: Mapping[str, Any] | Sampling | None = None,
        metadata: Mapping[str, Any] | None = None,
        group: str | None = None,
        **options: Any,
    ) -> AsyncRollout:
        """Takes every field of `RolloutOptions`."""
        body = to_json(_given(tools=tools, sampling=sampling, metadata=metadata, group=group, **options))
        created = await self._transport.fetch(Request("POST", ("rollouts",), body))
        return AsyncRollout(self._transport, decode(created, RolloutCreated))

    async def rollout(self, rollout_id: str) -> AsyncRollout:
        """Reattach. Its next turn goes on from the newest whose reply reached a caller."""
        tree = await _tree(self._transport, rollout_id)
        return AsyncRollout(self._transport, tree, next((t.id for t in reversed(tree.turns) if t.delivered), None))

    async def set_policy(
        self, version: str | int, path: str | os.PathLike[str] | None = None, adapter: str | None = None
    ) -> list[PolicyStatus]:
        """Move every replica's engines to this version, all at once. With `path`, they load the weights from it.

        If any replica fails or is down, it raises after trying them all, and names those. Calling it again is safe.
        """
        body = to_json(_given(version=version, path=None if path is None else os.fspath(path), adapter=adapter))
        replies = await self._fleet.on_each(Request("PUT", ("policy",), body), _POLICY_RETRY)
        return [decode(reply, PolicyStatus) for reply in replies]

    async def policy(self) -> list[PolicyStatus]:
        """Each replica's expected version, and the state of its engines."""
        replies = await self._fleet.on_each(Request("GET", ("policy",)), _POLICY_RETRY)
        return [decode(reply, PolicyStatus) for reply in replies]

    async def forget_policy(self) -> None:
        """Make every replica forget its expected version, for a new run on an old data folder."""
        await self._fleet.on_each(Request("DELETE", ("policy",)), _POLICY_RETRY)

    async def rollouts(
        self,
        *,
        group: str | None = None,
        finished: bool | None = None,
        metadata: Mapping[str, Any] | None = None,
        order: Literal["oldest", "newest"] = "oldest",
        page_size: int = 100,
    ) -> AsyncGenerator[RolloutSummary]:
        """Every rollout that matches all the filters, a page at a time. Behind the proxy, replica after replica."""
        filters = _given(group=group, finished=finished, order=order, limit=page_size)
        filters |= {f"metadata.{key}": value for key, value in (metadata or {}).items()}
        page = None
        try:
            page = await self._page((), filters)
            roots: list[tuple[str, ...]] = [()]
        except InvalidRequest:  # as the proxy answers, since one replica's list would look whole
            if not (roots := [("replicas", name) for name in await self._replicas()]):
                raise
        for root in roots:
            page = page or await self._page(root, filters)
            while page:
                for summary in page.rollouts:
                    yield summary
                page = await self._page(root, filters | {"after": page.next}) if page.next else None

    async def _page(self, root: tuple[str, ...], filters: dict[str, Any]) -> RolloutPage:
        return decode(
            await self._transport.fetch(Request("GET", (*root, "rollouts"), query=_query(filters))), RolloutPage
        )

    async def _replicas(self) -> list[str]:
        try:
            return [
                each.name
                for each in decode(await self._transport.fetch(Request("GET", ("replicas",))), _Replicas).replicas
            ]
        except RouteNotFound:
            return []
