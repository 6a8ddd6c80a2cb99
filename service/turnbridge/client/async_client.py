"""The client's logic. The blocking client runs this same code on a loop of its own."""

import asyncio
import math
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, Unpack

from turnbridge.client import bulk, parts
from turnbridge.client.fleet import Fleet
from turnbridge.client.groups import Group, GroupReader, Ledger
from turnbridge.client.samples import Export, Sample, Turn
from turnbridge.client.transport import MSGPACK, Request, Transport, decode, to_json, to_query
from turnbridge.errors import BridgeError, InvalidRequest
from turnbridge.wire.policy import PolicyStatus
from turnbridge.wire.rollouts import Omitted, Order, RolloutCreated, RolloutSummary, RolloutTree, TurnSummary
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.speech import SpeechOptions
from turnbridge.wire.tokens import TurnDelta, oldest_version

if TYPE_CHECKING:
    from turnbridge.audit.report import Audit

DEFAULT_URL = "http://127.0.0.1:8400"
_POLICY_RETRY = 5.0  # seconds: a trainer should hear soon of a replica that is down

TurnRef = str | Turn | TurnSummary
Leaves = TurnRef | Iterable[TurnRef] | None
Spoken = Mapping[str, Any] | SpeechOptions | bool | None
Labels = str | Iterable[str] | None


def _id_of(turn: TurnRef) -> str:
    return turn if isinstance(turn, str) else turn.id


def _leaf_query(leaf: Leaves) -> list[tuple[str, str]]:
    return [("leaf", _id_of(turn)) for turn in ([leaf] if isinstance(leaf, TurnRef) else leaf or ())]


def _sample_query(label: Labels, abandoned: bool | None, messages: bool, routed_experts: bool) -> list[tuple[str, str]]:
    labels = [label] if isinstance(label, str) else list(label or ())
    if label is not None and not labels:  # the service would take no label for all of them
        raise InvalidRequest("label is empty. Leave it out to get every turn.", "label")
    options = {"media": "inline" if messages else "table", "messages": messages, "routed_experts": routed_experts}
    return to_query(options | _given(abandoned=abandoned)) + [("label", each) for each in labels]


def _finite(reward: SupportsFloat, param: str) -> float:
    """JSON would make any other a null, which means no reward."""
    try:
        value = float(reward)
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    if not math.isfinite(value):
        raise InvalidRequest(f"{param} is {reward!r}, and must be a finite number.", param)
    return value


def _ids_in(item: Any) -> list[str]:
    """Of an id, of anything that has one, of a group, or of any number of those."""
    if isinstance(item, Group):
        return item.ids
    if isinstance(item, Sample):
        return [item.rollout]
    if isinstance(item, str) or hasattr(item, "id"):
        return [getattr(item, "id", item)]
    return [rollout_id for each in item for rollout_id in _ids_in(each)]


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
        body = to_json({"parent": parent, "messages": tail, **_given(**fields)})
        return Request("POST", ("rollouts", self.id, "turns"), body, headers={"Idempotency-Key": str(uuid.uuid4())})

    def _went_on(self, body: bytes) -> Turn:
        turn = decode(body, Turn)
        self.last_turn = turn.id
        return turn

    async def turn(
        self,
        /,
        messages: parts.Messages,
        parent: TurnRef | None = "last",
        *,
        label: str | None = None,
        continue_final_message: bool | None = None,
        speech: Spoken = None,
        omit: Sequence[Omitted] | None = None,
        **sampling: Any,
    ) -> Turn:
        """Send the new messages and get the reply. `parent=None` starts another root."""
        request = await self._turn_request(
            messages,
            parent,
            sampling=sampling,
            label=label,
            continue_final_message=continue_final_message,
            speech=speech,
            omit=omit,
        )
        return self._went_on(await self._transport.fetch(request))

    async def stream(
        self,
        /,
        messages: parts.Messages,
        parent: TurnRef | None = "last",
        *,
        label: str | None = None,
        continue_final_message: bool | None = None,
        speech: Spoken = None,
        omit: Sequence[Omitted] | None = None,
        **sampling: Any,
    ) -> AsyncGenerator[TurnDelta | Turn]:
        """Like `turn`. It yields pieces of the reply as they are sampled, and last the turn."""
        request = await self._turn_request(
            messages,
            parent,
            sampling=sampling,
            label=label,
            continue_final_message=continue_final_message,
            speech=speech,
            omit=omit,
            stream=True,
        )
        async with aclosing(self._transport.events(request)) as events:
            async for name, data in events:
                yield self._went_on(data) if name == b"turn" else decode(data, TurnDelta)

    async def finish(
        self,
        reward: SupportsFloat | None = None,
        metadata: Mapping[str, Any] | None = None,
        *,
        turn_rewards: Mapping[str, SupportsFloat] | None = None,
        failed: bool | None = None,
    ) -> RolloutSummary:
        """End the rollout. `turn_rewards` is by turn id. Calling it again changes only what is given."""
        reward = None if reward is None else _finite(reward, "reward")
        rewards = {turn: _finite(value, f"turn_rewards.{turn}") for turn, value in (turn_rewards or {}).items()}
        body = to_json(_given(reward=reward, metadata=metadata, turn_rewards=rewards or None, failed=failed))
        return decode(
            await self._transport.fetch(Request("POST", ("rollouts", self.id, "finish"), body)), RolloutSummary
        )

    async def samples(
        self,
        leaf: Leaves = None,
        *,
        label: Labels = None,
        abandoned: bool | None = None,
        messages: bool = False,
        routed_experts: bool = True,
    ) -> list[Sample]:
        """One for each branch, oldest first, or for each turn in `leaf`."""
        if not (leaves := _leaf_query(leaf)) and leaf is not None:  # the service would take no leaf for all of them
            return []
        query = _sample_query(label, abandoned, messages, routed_experts) + leaves
        body = await self._transport.fetch(Request("GET", ("rollouts", self.id, "samples"), None, query, MSGPACK))
        return decode(body, Export, is_msgpack=True).whole_samples()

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
        self, *, order: Order = "oldest", page_size: int = 100, **filters: Unpack[bulk.Filters]
    ) -> AsyncGenerator[RolloutSummary]:
        """Every rollout that matches all the filters, a page at a time, from every replica."""
        async for summary in bulk.summaries(self._fleet, filters, order, page_size):
            yield summary

    async def samples(
        self,
        rollouts: Iterable[RolloutSummary] | None = None,
        *,
        label: Labels = None,
        abandoned: bool | None = None,
        messages: bool = False,
        routed_experts: bool = True,
        batch_bytes: int = bulk.BATCH_BYTES,
        **filters: Unpack[bulk.Filters],
    ) -> AsyncGenerator[Sample]:
        """The samples of these rollouts, or else of all that match and did not fail, read a batch at a time."""
        query = _sample_query(label, abandoned, messages, routed_experts)
        if rollouts is None:
            wanted = {**filters, "failed": bool(filters.get("failed"))}
            rollouts = [summary async for summary in bulk.summaries(self._fleet, wanted)]
        elif bulk.filter_values(filters):
            raise InvalidRequest("Give either rollouts or filters.")
        for batch in bulk.batched(rollouts, bulk.export_size, batch_bytes):
            found = await bulk.samples_of(self._fleet, batch, query)
            for summary in batch:
                for sample in found.pop(summary.id, ()):
                    yield sample

    async def groups(
        self,
        cursor: str | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        group_size: int | None = None,
        min_version: int | None = None,
        keep: Callable[[RolloutSummary], bool] | None = None,
        wait: float | None = None,
        idle_timeout: float = 1800,
        label: Labels = None,
        abandoned: bool | None = None,
        messages: bool = False,
        routed_experts: bool = True,
        batch_bytes: int = bulk.BATCH_BYTES,
    ) -> AsyncGenerator[Group]:
        """Each group with its samples, once all its rollouts are finished or none has changed for `idle_timeout`.

        It starts after the group that `cursor` came from, and ends once none has come for `wait` seconds. Failed
        rollouts, those with weights below `min_version` and those that `keep` refuses are dropped unread.
        """
        for name, value in _given(idle_timeout=idle_timeout, group_size=group_size).items():
            if not value > 0:
                raise InvalidRequest(f"{name} must be above 0.", name)

        def is_kept(summary: RolloutSummary) -> bool:
            is_stale = min_version is not None and oldest_version(summary.weight_versions) < min_version
            return not (summary.failed or is_stale) and (keep is None or keep(summary))

        query, filters = _sample_query(label, abandoned, messages, routed_experts), {"metadata": metadata}
        reader = GroupReader(self._fleet, Ledger(cursor, group_size), bulk.filter_values(filters), idle_timeout)
        async with aclosing(reader.groups(is_kept, query, math.inf if wait is None else wait, batch_bytes)) as groups:
            async for group in groups:
                yield group

    async def delete(self, rollouts: Any = None, **filters: Unpack[bulk.Filters]) -> int:
        """Delete these groups, summaries, rollouts or ids, or else all that match the filters. Returns how many."""
        if rollouts is None:
            return await bulk.delete_matching(self._fleet, filters)
        if bulk.filter_values(filters):
            raise InvalidRequest("Give either rollouts or filters.")
        return await bulk.delete_ids(self._fleet, _ids_in(rollouts))
