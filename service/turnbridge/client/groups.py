"""Groups as they complete. Each replica lists its rollouts in the order that they finished, and this joins the lists.

Nothing here changes the service. All that a reader has to remember is in its cursor.
"""

import asyncio
import base64
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from turnbridge.client import bulk
from turnbridge.client.fleet import ALONE, Fleet, replica_in
from turnbridge.client.samples import Sample
from turnbridge.errors import BridgeError, InvalidRequest
from turnbridge.wire.rollouts import RolloutPage, RolloutSummary

log = logging.getLogger("turnbridge.client")

_POLL_SECONDS = 30.0
_SWEEP_SECONDS = 30.0  # at most this long between looks for dead workers and for new replicas
_ANSWER_SECONDS = 5.0  # a replica that takes longer is not waited for while others have groups to give


class Group(Struct, frozen=True, kw_only=True):
    name: str | None
    rollouts: list[RolloutSummary]
    """Those that `samples` came from, in the order that they finished."""
    samples: list[Sample]
    dropped: list[RolloutSummary]
    """Finished, but failed, stale, or without a sample."""
    unfinished: list[RolloutSummary]
    """Those whose workers were given up on."""
    missing: int
    """How many it lacks of its `group_size`: the unfinished ones, and any that were never created."""
    cursor: str
    """Resumes after this group."""

    @property
    def ids(self) -> list[str]:
        return [summary.id for summary in (*self.rollouts, *self.dropped, *self.unfinished)]


class _Place(Struct, array_like=True):
    """How far one replica's list has been given out. Its numbers are rollouts' `finish_order`."""

    read: int = 0
    owed: set[int] = set()
    """Those up to `read` that have not been given. Groups finish interleaved, so `read` alone would not do."""
    given_up: set[str] = set()
    """The ids of rollouts that were given as unfinished. If one finishes after all, it is not waited for again."""


class _Closed(Struct):
    """A group that waits for no more rollouts."""

    name: str | None
    finished: list[RolloutSummary]
    unfinished: list[RolloutSummary]
    missing: int


Key = tuple[str, int]
"""A group's name and size."""


def _read_cursor(cursor: str | None) -> dict[str, _Place]:
    try:
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(cursor), type=dict[str, _Place]) if cursor else {}
    except (ValueError, TypeError) as error:
        raise InvalidRequest("This is not the cursor of a group.", "cursor") from error


class Ledger:
    """Which rollouts wait for their groups, and which have been given. It does no I/O."""

    def __init__(self, cursor: str | None, group_size: int | None) -> None:
        self.places = _read_cursor(cursor)
        self.closed: list[_Closed] = []
        self._group_size = group_size
        self._has_warned = False
        self._open: dict[Key, list[RolloutSummary]] = {}
        self._after = {name: min(place.owed, default=place.read + 1) - 1 for name, place in self.places.items()}

    def after(self, replica: str) -> int:
        """Where its next page starts. A resumed reader goes back to the first rollout that it is owed."""
        return self._after.get(replica, 0)

    def _key(self, summary: RolloutSummary) -> Key | None:
        size = summary.group_size or self._group_size
        return (summary.group, size) if summary.group is not None and size else None

    def _replica_of(self, summary: RolloutSummary) -> str:
        return ALONE if ALONE in self.places else replica_in(summary.id)

    def add_page(self, replica: str, page: RolloutPage) -> None:
        place, start = self.places.setdefault(replica, _Place()), self.after(replica)
        listed = {summary.finish_order or 0: summary for summary in page.rollouts}
        self._after[replica] = end = max(listed, default=start)
        # What is owed and is not listed where it belongs has been deleted.
        last = end if len(listed) == bulk.MAX_PAGE else math.inf
        place.owed -= {order for order in place.owed if start < order <= last and order not in listed}
        for order, summary in listed.items():
            if order > place.read or order in place.owed:
                place.owed.add(order)
                self._add(summary, is_late=summary.id in place.given_up)
        place.read = max(place.read, end)

    def _add(self, summary: RolloutSummary, *, is_late: bool) -> None:
        if (key := self._key(summary)) is None and summary.group is not None and not self._has_warned:
            self._has_warned = True
            log.warning("group %r has no group_size, so each of its rollouts comes alone", summary.group)
        if key is None or is_late:
            self.closed.append(_Closed(summary.group, [summary], [], key[1] - 1 if key else 0))
            return
        self._open.setdefault(key, []).append(summary)
        if len(self._open[key]) == key[1]:
            self.closed.append(_Closed(summary.group, self._open.pop(key), [], 0))

    def close_idle(self, unfinished: Mapping[str, list[RolloutSummary]], cutoff: float) -> None:
        """Closes each group in which nothing has changed since `cutoff`.

        `unfinished` has the replicas that answer. List it before the last pages, so that no rollout is in neither.
        """
        running: dict[Key, list[RolloutSummary]] = {key: [] for key in self._open}
        finished = {summary.id for members in self._open.values() for summary in members}
        finished.update(summary.id for closed in self.closed for summary in closed.finished)
        for replica, summaries in unfinished.items():
            place = self.places.setdefault(replica, _Place())
            place.given_up &= finished | {summary.id for summary in summaries}
            for summary in summaries:
                if (key := self._key(summary)) and summary.id not in finished and summary.id not in place.given_up:
                    running.setdefault(key, []).append(summary)
        for key, others in running.items():
            members = self._open.get(key, [])
            can_be_read = all(self._replica_of(summary) in unfinished for summary in members)
            if can_be_read and all(summary.updated_at < cutoff for summary in (*members, *others)):
                self._open.pop(key, None)
                self.closed.append(_Closed(key[0], members, others, key[1] - len(members)))

    def give(self, closed: _Closed) -> str:
        """The cursor after it."""
        for summary in closed.finished:
            place = self.places[self._replica_of(summary)]
            place.owed.discard(summary.finish_order or 0)
            place.given_up.discard(summary.id)
        for summary in closed.unfinished:
            self.places[self._replica_of(summary)].given_up.add(summary.id)
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self.places)).decode()


class GroupReader:
    def __init__(self, fleet: Fleet, ledger: Ledger, filters: dict[str, Any], idle_timeout: float) -> None:
        self._fleet, self._ledger, self._idle_timeout = fleet, ledger, idle_timeout
        self._filters = filters | {"limit": bulk.MAX_PAGE}
        self._replicas: list[str] = []
        self._polls: dict[str, asyncio.Task[RolloutPage | None]] = {}
        self._behind: set[str] = set()
        """Replicas whose last page was full."""
        self._failing: set[str] = set()
        self._silent_since: dict[str, float] = {}
        self._sweep_at = 0.0

    async def groups(
        self, keep: Callable[[RolloutSummary], bool], query: list[tuple[str, str]], wait: float, batch_bytes: int
    ) -> AsyncGenerator[Group]:
        def size_of(closed: _Closed) -> int:
            return sum(map(bulk.export_size, closed.finished))

        try:
            await self._start()
            while await self._until_closed(time.monotonic() + wait):
                ready, self._ledger.closed = self._ledger.closed, []
                for batch in bulk.batched(ready, size_of, batch_bytes):
                    kept = [summary for closed in batch for summary in closed.finished if keep(summary)]
                    found = await bulk.samples_of(self._fleet, kept, query)
                    for closed in batch:
                        # `keep` is asked again, since the trainer may have moved on while the group waited here.
                        own = {
                            each.id: found.pop(each.id) for each in closed.finished if each.id in found and keep(each)
                        }
                        yield self._group(closed, own)
        finally:
            _cancel(self._polls.values())

    def _group(self, closed: _Closed, samples: dict[str, list[Sample]]) -> Group:
        return Group(
            name=closed.name,
            rollouts=[summary for summary in closed.finished if summary.id in samples],
            samples=[sample for each in samples.values() for sample in each],
            dropped=[summary for summary in closed.finished if summary.id not in samples],
            unfinished=closed.unfinished,
            missing=closed.missing,
            cursor=self._ledger.give(closed),
        )

    async def _start(self) -> None:
        self._replicas = await self._fleet.names()
        if self._ledger.places and (ALONE in self._ledger.places) != (ALONE in self._replicas):
            raise InvalidRequest("A cursor from behind the proxy works only there, and so does a direct one.", "cursor")
        await self._read_pages(0, _ANSWER_SECONDS)

    async def _until_closed(self, deadline: float) -> bool:
        """False if no group has closed by the deadline. Every replica that answers is read to its end first."""
        has_swept = False  # since the deadline
        while not self._ledger.closed:
            now = time.monotonic()
            if self._behind:
                await self._read_pages(0, _ANSWER_SECONDS)
            elif has_swept:
                return False
            elif now >= min(self._sweep_at, deadline):
                await self._sweep()
                has_swept = now >= deadline and not self._behind
            else:
                await self._read_pages(_POLL_SECONDS, min(deadline, self._sweep_at) - now)
        return True

    async def _read_pages(self, hold: float, timeout: float) -> None:
        """With `hold`, replicas keep an empty page open and the first answer is enough. Without it, all are awaited."""
        if not hold:
            _cancel(self._polls.values())
            self._polls.clear()
        for replica in self._replicas:
            if replica not in self._polls:
                self._polls[replica] = asyncio.create_task(self._poll(replica, hold))
        when = asyncio.FIRST_COMPLETED if hold else asyncio.ALL_COMPLETED
        done, slow = await asyncio.wait(self._polls.values(), timeout=timeout, return_when=when)
        if slow and not hold and not any(poll.result() for poll in done):  # there is nothing else to do than to wait
            await asyncio.wait(slow, return_when=asyncio.FIRST_COMPLETED)
        self._behind.clear()
        for replica in [name for name, poll in self._polls.items() if poll.done()]:
            if page := self._polls.pop(replica).result():
                self._failing.discard(replica)
                self._ledger.add_page(replica, page)
                if len(page.rollouts) == bulk.MAX_PAGE:
                    self._behind.add(replica)

    async def _poll(self, replica: str, hold: float) -> RolloutPage | None:
        """None if it fails while another replica works. When all fail, the client's usual retries apply."""
        values = self._filters | {"order": "finished", "after": self._ledger.after(replica), "wait": hold}
        try:
            return await bulk.page(self._fleet, replica, values, retry_for=0)
        except BridgeError as error:
            if not error.retryable:
                raise
            if replica not in self._failing and replica != ALONE:
                log.warning("replica %s does not answer, so its groups wait: %s", replica, error)
            self._failing.add(replica)
        if self._failing.issuperset(self._replicas):
            return await bulk.page(self._fleet, replica, values | {"wait": 0})
        await asyncio.sleep(min(hold, 1))
        return None

    async def _sweep(self) -> None:
        """Finds new replicas, and closes the groups whose workers have gone quiet."""
        self._replicas = list(dict.fromkeys([*self._replicas, *await self._fleet.names()]))
        cutoff = time.time() - self._idle_timeout
        lists = await asyncio.gather(*map(self._unfinished, self._replicas))
        await self._read_pages(0, _ANSWER_SECONDS)
        if self._behind:
            return
        now, silent = time.monotonic(), self._failing.union(self._polls)
        pairs = zip(self._replicas, lists, strict=True)
        answered = {name: found for name, found in pairs if found is not None and name not in silent}
        self._silent_since = {
            name: self._silent_since.get(name, now) for name in self._replicas if name not in answered
        }
        # A replica that is silent may hold a group's live rollouts, so it gets as long to come back as a worker does.
        if all(now - since >= self._idle_timeout for since in self._silent_since.values()):
            self._ledger.close_idle(answered, cutoff)
        self._sweep_at = now + min(self._idle_timeout / 4, _SWEEP_SECONDS)

    async def _unfinished(self, replica: str) -> list[RolloutSummary] | None:
        """None if the replica does not answer. Its poll reports that."""
        values = self._filters | {"finished": False}
        try:
            async with asyncio.timeout(_ANSWER_SECONDS if len(self._replicas) > 1 else None):
                return [summary async for summary in bulk.summaries_on(self._fleet, replica, values, 0)]
        except (BridgeError, TimeoutError):
            return None


def _cancel(polls: Iterable[asyncio.Task[Any]]) -> None:
    for poll in polls:
        if not poll.cancel() and not poll.cancelled():
            poll.exception()  # marks it as seen, so that asyncio does not log it
