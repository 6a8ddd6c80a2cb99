"""The life of rollouts: creating, caching, finishing, deleting and expiring them."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from blake3 import blake3

from turnbridge.bridge.live import LiveRollout
from turnbridge.bridge.offload import TEXT_COST, offload
from turnbridge.errors import BridgeError, RolloutFinished, RolloutNotFound
from turnbridge.logs import fields
from turnbridge.metrics import Metrics
from turnbridge.render import Renderer
from turnbridge.rollout.plan import check_sampling
from turnbridge.settings import Settings
from turnbridge.store import Store
from turnbridge.store.store import unlink_all, writing
from turnbridge.wire.arrays import to_json
from turnbridge.wire.rollouts import FinishRequest, RolloutOptions, RolloutSummary

log = logging.getLogger(__name__)

_REST_SECONDS = 60
"""After this long unused, a rollout has probably ended, and reading it again costs little beside the wait."""


class Rollouts:
    def __init__(self, store: Store, renderer: Renderer, settings: Settings, metrics: Metrics) -> None:
        self.cached_bytes = 0
        self._store = store
        self._renderer = renderer
        self._settings = settings
        self._metrics = metrics
        self._in_use: dict[str, LiveRollout] = {}
        self._resting: OrderedDict[str, LiveRollout] = OrderedDict()
        """Least recently used first. Only these can be dropped."""

    async def create(self, options: RolloutOptions) -> str:
        setup = options.setup
        await offload(TEXT_COST * len(to_json(setup)), self._renderer.check_setup, setup)
        if options.sampling:
            check_sampling(options.sampling)
        row = self._store.create(f"{self._settings.replica}_{secrets.token_hex(12)}", options)
        log.info("rollout created", extra=fields(rollout=row.id))
        return row.id

    def key_of(self, rollout_id: str) -> str:
        """Derived rather than stored, so that it is checked without touching the rollout."""
        secret = bytes.fromhex(self._store.secret)
        return "tbr-" + blake3(rollout_id.encode(errors="replace"), key=secret).hexdigest(24)

    @contextmanager
    def use(self, rollout_id: str) -> Iterator[LiveRollout]:
        """While it is in use, there is one `LiveRollout` for an id."""
        rollout = self._in_use.get(rollout_id) or self._resting.pop(rollout_id, None) or self._load(rollout_id)
        rollout.require_exists()
        self.hold(rollout)
        try:
            yield rollout
        finally:
            self.release(rollout)

    def hold(self, rollout: LiveRollout) -> None:
        rollout.num_users += 1
        self._in_use[rollout.id] = rollout

    def release(self, rollout: LiveRollout) -> None:
        rollout.num_users -= 1
        keep = bool(rollout.num_users) or not rollout.is_deleted
        weight = rollout.weight if keep else 0
        self.cached_bytes += weight - rollout.counted_weight
        rollout.counted_weight = weight
        if not rollout.num_users:
            del self._in_use[rollout.id]
            if keep:
                self._resting[rollout.id] = rollout
        now = rollout.last_used = time.monotonic()
        while self._resting and (
            self.cached_bytes > self._settings.cache_bytes
            or next(iter(self._resting.values())).last_used < now - _REST_SECONDS
        ):
            self.cached_bytes -= self._resting.popitem(last=False)[1].counted_weight

    def _load(self, rollout_id: str) -> LiveRollout:
        row = self._store.index.find(rollout_id) if rollout_id.isascii() else None
        if row is None:
            raise RolloutNotFound(f"There is no rollout {rollout_id[:100]!r}.")
        return LiveRollout(row, self._store)

    async def finish(self, rollout: LiveRollout, request: FinishRequest) -> RolloutSummary:
        """Finishing again may set the reward and add metadata. The turns never change."""
        index = self._store.index
        async with rollout.lock:
            rollout.require_exists()
            before = index.summary(rollout.row)
            reward = before.reward if request.reward is None else request.reward
            with writing():
                index.finish(rollout.row, reward, before.metadata | (request.metadata or {}), time.time())
            rollout.is_finished = True
            _cancel_flights(rollout, RolloutFinished(f"Rollout {rollout.id} was finished while this turn ran."))
            log.info("rollout finished", extra=fields(rollout=rollout.id))
            return index.summary(rollout.row)

    async def delete(self, rollout: LiveRollout) -> None:
        async with rollout.lock:
            rollout.require_exists()
            links = self._store.delete(rollout.row)
            rollout.is_deleted = True
            _cancel_flights(rollout, RolloutNotFound(f"Rollout {rollout.id} was deleted while this turn ran."))
        log.info("rollout deleted", extra=fields(rollout=rollout.id))
        await asyncio.shield(offload(rollout.tree.end + 2**18 * len(links), unlink_all, links))

    def running(self) -> list[asyncio.Task[None]]:
        flights = (flight for rollout in self._in_use.values() for flight in rollout.flights.values())
        return [flight.task for flight in flights if flight.task and not flight.task.done()]

    def cancel_all(self, why: BridgeError) -> None:
        for rollout in list(self._in_use.values()):
            _cancel_flights(rollout, why)

    async def expire_forever(self, ttl: float) -> None:
        await asyncio.sleep(ttl)  # time that the service spent down is not time that a rollout spent idle
        while True:
            cutoff = time.time() - ttl
            for rollout_id in await asyncio.to_thread(self._store.index.idle, cutoff):
                with suppress(BridgeError), self.use(rollout_id) as rollout:
                    if rollout.num_users == 1 and self._store.index.summary(rollout.row).updated_at < cutoff:
                        await self.delete(rollout)
                        self._metrics.expired.inc()
                await asyncio.sleep(0)
            await asyncio.sleep(min(ttl / 4, 60))


def _cancel_flights(rollout: LiveRollout, why: BridgeError) -> None:
    for flight in rollout.flights.values():
        flight.cancel(why)
    rollout.drop_caches()
