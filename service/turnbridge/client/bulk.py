"""Listing, exporting and deleting many rollouts, on every replica."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict, TypeVar
from urllib.parse import urlencode

from msgspec import structs

from turnbridge.client.fleet import Fleet, all_or_raise
from turnbridge.client.samples import Export, Sample
from turnbridge.client.transport import MSGPACK, Request, decode, to_query
from turnbridge.errors import InvalidRequest
from turnbridge.wire.rollouts import Deleted, Order, RolloutPage, RolloutSummary

T = TypeVar("T")

BATCH_BYTES = 2**28
MAX_PAGE = 1000
_MAX_URL = 8150  # aiohttp and nginx take a request line of 8 KB
_BYTES_PER_TOKEN = 24  # a sample's arrays, beside what is stored

_SORT_KEYS: dict[str, Callable[[RolloutSummary], float]] = {
    "finished": lambda summary: summary.finish_order or 0,
    "reward": lambda summary: math.inf if summary.reward is None else summary.reward,
    "reward_desc": lambda summary: math.inf if summary.reward is None else -summary.reward,
    "tokens": lambda summary: summary.num_tokens,
    "tokens_desc": lambda summary: -summary.num_tokens,
    "sampled": lambda summary: summary.num_sampled,
    "sampled_desc": lambda summary: -summary.num_sampled,
    "duration": lambda summary: (summary.finished_at or summary.updated_at) - summary.created_at,
    "duration_desc": lambda summary: summary.created_at - (summary.finished_at or summary.updated_at),
}


class Filters(TypedDict, total=False):
    """A rollout must match all that are given. None is no filter."""

    group: str | None
    finished: bool | None
    failed: bool | None
    cut: bool | None
    forked: bool | None
    bad_call: bool | None
    min_reward: float | None
    max_reward: float | None
    min_tokens: int | None
    max_tokens: int | None
    min_sampled: int | None
    max_sampled: int | None
    weight_version: str | None
    min_version: int | None
    metadata: Mapping[str, Any] | None


def filter_values(filters: Mapping[str, Any]) -> dict[str, Any]:
    """As the service spells them."""
    if unknown := [name for name in filters if name not in Filters.__annotations__]:
        raise InvalidRequest(f"{unknown[0]} is not a filter. Use {', '.join(Filters.__annotations__)}.", unknown[0])
    plain = {name: value for name, value in filters.items() if name != "metadata" and value is not None}
    return plain | {f"metadata.{key}": value for key, value in (filters.get("metadata") or {}).items()}


# Listing


async def page(fleet: Fleet, replica: str, values: Mapping[str, Any], retry_for: float | None = None) -> RolloutPage:
    request = Request("GET", ("rollouts",), query=to_query(values))
    return decode(await fleet.fetch(replica, request, retry_for), RolloutPage)


async def summaries_on(
    fleet: Fleet, replica: str, values: dict[str, Any], retry_for: float | None = None
) -> AsyncGenerator[RolloutSummary]:
    after: dict[str, str] = {}
    while True:
        found = await page(fleet, replica, values | after, retry_for)
        for summary in found.rollouts:
            yield summary
        if found.next is None or len(found.rollouts) < values["limit"]:  # `order=finished` always has a next
            return
        after = {"after": found.next}


async def summaries(
    fleet: Fleet, filters: Mapping[str, Any], order: Order = "oldest", page_size: int = MAX_PAGE
) -> AsyncGenerator[RolloutSummary]:
    """By age, one replica after another. In any other order the replicas' lists are merged."""
    values = filter_values(filters) | {"order": order, "limit": page_size}
    lists = [summaries_on(fleet, replica, values) for replica in await fleet.names()]
    if (key := _SORT_KEYS.get(order)) is None:
        for each in lists:
            async for summary in each:
                yield summary
        return
    heads = {each: head for each in lists if (head := await anext(each, None))}
    while heads:
        first = min(heads, key=lambda each: key(heads[each]))
        yield heads.pop(first)
        if head := await anext(first, None):
            heads[first] = head


# Exporting and deleting by id


def export_size(summary: RolloutSummary) -> int:
    """About how many bytes its samples have, if its branches share little."""
    return summary.bytes * 4 // 3 + _BYTES_PER_TOKEN * summary.num_tokens


def batched(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """In order. Only a batch of one item can be above the limit."""
    batch: list[T] = []
    size = 0
    for item in items:
        if batch and size + size_of(item) > limit:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += size_of(item)
    if batch:
        yield batch


async def _by_id(fleet: Fleet, ids: Sequence[str], request: Request) -> list[bytes]:
    """As few calls as the ids fit in. Replicas are called at once, and each gets one call at a time."""
    by_replica: dict[str, list[str]] = {}
    for rollout_id in dict.fromkeys(ids):
        by_replica.setdefault(await fleet.name_of(rollout_id), []).append(rollout_id)

    async def call(replica: str) -> list[bytes]:
        room = _MAX_URL - len(f"{fleet.transport.url.raw_path}/replicas/{replica}/rollouts?{urlencode(request.query)}")
        chunks = batched(by_replica[replica], lambda rollout_id: len(f"&id={rollout_id}"), room)
        queries = ([*request.query, *(("id", each) for each in chunk)] for chunk in chunks)
        return [await fleet.fetch(replica, structs.replace(request, query=query)) for query in queries]

    results = await asyncio.gather(*map(call, by_replica), return_exceptions=True)
    return [reply for replies in all_or_raise(list(by_replica), results) for reply in replies]


async def samples_of(
    fleet: Fleet, rollouts: Sequence[RolloutSummary], query: list[tuple[str, str]]
) -> dict[str, list[Sample]]:
    """By rollout. One that has no sample, or that was deleted or damaged since it was listed, is not there."""
    found: dict[str, list[Sample]] = {}
    for failed in {summary.failed for summary in rollouts}:  # the service sends failed ones only when asked to
        ids, rest = [each.id for each in rollouts if each.failed == failed], query + to_query({"failed": failed})
        replies = await _by_id(fleet, ids, Request("GET", ("samples",), None, rest, MSGPACK))
        while replies:
            for sample in decode(replies.pop(), Export, is_msgpack=True).whole_samples():
                found.setdefault(sample.rollout, []).append(sample)
    return found


async def delete_ids(fleet: Fleet, ids: Sequence[str]) -> int:
    return _count(await _by_id(fleet, ids, Request("DELETE", ("rollouts",))))


async def delete_matching(fleet: Fleet, filters: Mapping[str, Any]) -> int:
    if not (values := filter_values(filters)):
        raise InvalidRequest("Say which rollouts to delete: give them, or a filter such as group or metadata.")
    return _count(await fleet.on_each(Request("DELETE", ("rollouts",), query=to_query(values))))


def _count(replies: list[bytes]) -> int:
    return sum(decode(reply, Deleted).deleted for reply in replies)
