"""A bound on the bytes that work under way holds in memory. Work that does not fit waits, and is never refused.

No work waits for more while it holds some, so the budget cannot deadlock.
"""

import asyncio
import heapq
from enum import IntEnum
from itertools import count

FREE = 2**16
"""Work up to this size is not counted and never waits. `max_requests` bounds how much of it there is."""
_SHARES = 8
"""One rollout gets at most an eighth of each lane, unless a single piece of work needs more."""


class Stage(IntEnum):
    """Work that is nearer its end goes first, because its memory is free sooner."""

    REPLY = 0
    ENGINE_ANSWER = 1
    STREAM_BACKLOG = 2
    ENGINE_REQUEST = 3


class _Semaphore:
    """Counts bytes. Waiters are served by rank, the lowest first, and then in the order that they came."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_held = 0
        self.num_users = 0
        self._waiters: list[tuple[tuple[Stage, int], int, int, asyncio.Future[None]]] = []
        self._order = count()

    async def acquire(self, size: int, rank: tuple[Stage, int]) -> None:
        if not self._waiters and self.num_held + size <= self.capacity:
            self.num_held += size
            return
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiters, (rank, next(self._order), size, granted))
        self.release(0)  # it may have gone to the front
        try:
            await granted
        except asyncio.CancelledError:
            self.release(0 if granted.cancelled() else size)
            raise

    def release(self, size: int) -> None:
        self.num_held -= size
        while self._waiters:
            *_, wanted, granted = self._waiters[0]
            if not granted.cancelled():
                if self.num_held + wanted > self.capacity:
                    return
                self.num_held += wanted
                granted.set_result(None)
            heapq.heappop(self._waiters)


class _Lane:
    def __init__(self, capacity: int) -> None:
        self.all = _Semaphore(capacity)
        self.share_size = capacity // _SHARES
        self.shares: dict[str, _Semaphore] = {}


class ByteBudget:
    """A quarter of it is a lane for small work, so that an ordinary turn never waits behind large ones."""

    def __init__(self, num_bytes: int) -> None:
        self.small, self.large = _Lane(num_bytes // 4), _Lane(num_bytes - num_bytes // 4)

    @property
    def num_held(self) -> int:
        return self.small.all.num_held + self.large.all.num_held


class Hold:
    """What one piece of a rollout's work holds of a budget. Release it when the work ends."""

    def __init__(self, budget: ByteBudget | None, rollout_id: str) -> None:
        self._budget, self._rollout_id = budget, rollout_id
        self._lane: _Lane | None = None
        self._held: list[tuple[_Semaphore, int]] = []

    @property
    def is_held(self) -> bool:
        return len(self._held) == 2  # its part of the rollout's share, and of the lane

    async def take(self, size: int, stage: Stage, progress: int = 0) -> None:
        """Gives up what it held, and waits for `size` bytes. Work that is larger than its lane runs alone there.

        Within a stage, the work with the most `progress` goes first. A reply and a stream's backlog are handled in
        pieces, so they count as no more than their rollout's share.
        """
        self.release()
        if size <= FREE or self._budget is None:
            return
        small = self._budget.small
        self._lane = lane = small if size <= small.share_size // 2 else self._budget.large
        share = lane.shares.get(self._rollout_id) or lane.shares.setdefault(
            self._rollout_id, _Semaphore(lane.share_size)
        )
        share.num_users += 1
        for semaphore in (share, lane.all):
            taken = min(size, lane.share_size if stage in (Stage.REPLY, Stage.STREAM_BACKLOG) else semaphore.capacity)
            await semaphore.acquire(taken, (stage, -progress))
            self._held.append((semaphore, taken))

    def release(self) -> None:
        lane, self._lane = self._lane, None
        if lane is None:
            return
        while self._held:
            semaphore, size = self._held.pop()
            semaphore.release(size)
        share = lane.shares[self._rollout_id]
        share.num_users -= 1
        if not share.num_users:
            del lane.shares[self._rollout_id]

    close = release


UNCOUNTED = Hold(None, "")
"""For work that runs inside the room of other work, and so must not wait for more."""
