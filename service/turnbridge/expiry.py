"""Deletes the rollouts that have not changed for `idle_ttl` seconds, whatever the machine's clock does meanwhile."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from turnbridge.errors import RolloutNotFound
from turnbridge.logs import fields
from turnbridge.metrics import Metrics
from turnbridge.store import Rollout, Store

log = logging.getLogger(__name__)


class Cutoff:
    """Rollouts are stamped by the wall clock, which can step. The monotonic clock says how much time really passed."""

    def __init__(self, ttl: float) -> None:
        self._ttl = ttl
        self._readings: deque[tuple[float, float]] = deque()
        """The monotonic time, and how far the wall clock was ahead of it. Only the first is `ttl` old."""

    def at(self, monotonic: float, wall: float) -> float | None:
        """Whatever has an earlier stamp is at least `ttl` old. None until the readings span that long."""
        readings, then = self._readings, monotonic - self._ttl
        readings.append((monotonic, wall - monotonic))
        while len(readings) > 1 and readings[1][0] <= then:
            readings.popleft()
        return then + min(ahead for _, ahead in readings) if readings[0][0] <= then else None


async def expire(ttl: float, store: Store, delete: Callable[[Rollout], Awaitable[None]], metrics: Metrics) -> None:
    """Runs until it is cancelled. Time that the service spent down is not time that a rollout spent idle."""

    async def delete_if_idle(rollout_id: str, before: float) -> None:
        try:
            if not store.is_in_use(rollout_id):
                with suppress(RolloutNotFound), store.open(rollout_id, keep=False) as rollout:
                    if rollout.summary().updated_at < before:
                        await delete(rollout)
                        metrics.expired.inc()
        except Exception:
            log.exception("expiry failed", extra=fields(rollout=rollout_id))

    cutoff = Cutoff(ttl)
    while True:
        try:
            if (before := cutoff.at(time.monotonic(), time.time())) is not None:
                for rollout_id in await store.unchanged_since(before):
                    await delete_if_idle(rollout_id, before)
                    await asyncio.sleep(0)
        except Exception:
            log.exception("expiry failed")
        await asyncio.sleep(min(ttl / 4, 60))
