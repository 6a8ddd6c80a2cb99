"""What a turn need not work out or fetch, because a sibling or a stored turn has the same prompt or the same start."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Generic, TypeVar

from msgspec import structs

from turnbridge.budget import FREE
from turnbridge.engine.retries import EngineCalls
from turnbridge.errors import BridgeError
from turnbridge.render.types import Tail
from turnbridge.rollout.records import TurnTokens, common_length, pack_ids
from turnbridge.rollout.tree import Digest
from turnbridge.store import Rollout, SharedRows
from turnbridge.turn.completion import NOTHING_KNOWN, KnownPrompt
from turnbridge.turn.plan import Plan, TurnRequest
from turnbridge.turn.sampler import Sampler
from turnbridge.wire.tokens import Fork

T = TypeVar("T")

_LEAST_TOKENS = 256
"""The routing of fewer tokens costs less to fetch again than to share."""


class Once(Generic[T]):
    """The first caller does the work, and all get its result or its error. If it is cancelled, the next takes over."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._outcome: tuple[T] | BridgeError | None = None

    async def get(self, work: Callable[[], Awaitable[T]]) -> T:
        async with self._lock:
            try:
                self._outcome = self._outcome or (await work(),)
            except BridgeError as error:
                self._outcome = error
        if isinstance(self._outcome, BridgeError):
            raise self._outcome
        return self._outcome[0]


class Siblings:
    """The `n` turns of one request, which differ only in their seeds."""

    def __init__(self) -> None:
        self.request: Once[TurnRequest] = Once()
        self.plan: Once[tuple[Plan, KnownPrompt]] = Once()
        self._spools = ExitStack()
        self._num_members = 0

    @contextmanager
    def member(self) -> Iterator[None]:
        self._num_members += 1
        try:
            yield
        finally:
            self._num_members -= 1
            if not self._num_members:
                self._spools.close()

    async def prefill(self, plan: Plan, known: KnownPrompt, sampler: Sampler, rollout: Rollout) -> KnownPrompt:
        """One call takes the prompt's media to the engine and brings back its routing, so that no sibling has to."""
        num_unknown = len(plan.tail.token_ids) - len(known.token_ids) // 4
        has_media = plan.tail.placeholders or plan.branch.media
        if not (has_media or (plan.engine.has_routing and num_unknown >= _LEAST_TOKENS)):
            return known
        completion = await sampler.measure(plan, known)
        assert completion.tail
        if rows := completion.routing:
            # Each sibling fetches the last row itself, so that even a reply of one token comes with routing.
            last = rows.pop()
            shape = (last.shape[0] - 1, *last.shape[1:])
            last = structs.replace(last, shape=shape, data=last.data[: len(last.data) // last.shape[0] * shape[0]])
            rows.append(await rollout.spool(last, self._spools) if len(last.data) > FREE else last)
        return KnownPrompt(rows, pack_ids(completion.tail.token_ids), completion.tail)


async def known_from_store(
    plan: Plan, parent: str | None, digests: Sequence[Digest], fork: Fork | None, rollout: Rollout, calls: EngineCalls
) -> KnownPrompt:
    """The routing for as much of the tail as a stored turn of this parent starts with, if the same weights made it.

    A position's routing depends only on the tokens and media up to it.
    """
    if not plan.engine.has_routing or (len(plan.tail.token_ids) < _LEAST_TOKENS and not plan.tail.placeholders):
        return NOTHING_KNOWN
    if (node := rollout.closest_turn(parent, digests, fork, await rollout.damaged_turns())) is None:
        return NOTHING_KNOWN
    (record,) = await rollout.records([node])
    tokens, rows = record.tokens, record.tokens.rows
    has_same_weights = (record.model, record.adapter) == (plan.engine.model, calls.session.adapter) and all(
        span.version == calls.weight_version for span in tokens.weight_versions
    )
    if not (has_same_weights and rows and rows.start == plan.branch.num_rows):
        return NOTHING_KNOWN
    if (num_shared := count_shared_tokens(plan.tail, tokens)) < _LEAST_TOKENS:
        return NOTHING_KNOWN
    shared = SharedRows.of(node.id, rows, tokens.start + num_shared - rows.start)
    return KnownPrompt([shared], tokens.expanded[: 4 * num_shared])


def count_shared_tokens(tail: Tail, stored: TurnTokens) -> int:
    """How many of the stored turn's expanded tokens this tail will start with. It always leaves one of each out.

    The token before the first difference is left out too, since some processors merge it with what follows.
    """
    length = common_length(pack_ids(tail.token_ids[:-1]), stored.logical or stored.expanded) // 4
    logical_end = expanded_end = 0  # of the last media item that the two have in common
    for placeholder, item in zip_longest(tail.placeholders, stored.media):
        if placeholder is None:
            break
        if placeholder.offset + placeholder.length >= length or not item or item.hash != placeholder.attachment.hash:
            length = min(length, placeholder.offset)
            break
        logical_end, expanded_end = placeholder.offset + placeholder.length, item.offset + item.length - stored.start
    return min(expanded_end + max(length - 1 - logical_end, 0), stored.end - stored.start - 1)
