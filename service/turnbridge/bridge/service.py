"""The parts of one running service, wired together."""

import asyncio
import time

from turnbridge.bridge.pipeline import Pipeline
from turnbridge.bridge.rollouts import Rollouts
from turnbridge.bridge.turns import Turns
from turnbridge.engine.client import Engine
from turnbridge.errors import Draining
from turnbridge.media.intake import Intake
from turnbridge.metrics import Metrics
from turnbridge.render import Renderer
from turnbridge.settings import Settings
from turnbridge.store import Store

_LAG_INTERVAL = 0.25


class Bridge:
    """Make it inside the running event loop, and `close` it there."""

    def __init__(self, settings: Settings, renderer: Renderer, engine_url: str) -> None:
        self.settings = settings
        self.renderer = renderer
        self.is_draining = False
        self.store = store = Store(settings, renderer.fingerprint)
        self.metrics = metrics = Metrics()
        self.engine = Engine(engine_url, renderer, settings, metrics)
        self.rollouts = Rollouts(store, renderer, settings, metrics)
        self.pipeline = Pipeline(renderer, self.engine, store, settings, metrics)
        self.turns = Turns(self.pipeline, self.rollouts, store, metrics)

        metrics.engine_up.set_function(lambda: self.engine.health.current is not None)
        metrics.rollouts.set_function(lambda: store.num_rollouts)
        metrics.stored_bytes.set_function(lambda: store.num_bytes)
        metrics.free_bytes.set_function(store.free_bytes)
        metrics.min_free_bytes.set(settings.min_free_bytes)
        metrics.cache_bytes.set_function(lambda: self.rollouts.cached_bytes)
        self._chores = [asyncio.create_task(self._measure_lag())]
        if settings.idle_ttl:
            self._chores.append(asyncio.create_task(self.rollouts.expire_forever(settings.idle_ttl)))

    def intake(self) -> Intake:
        return Intake(self.renderer.modalities, self.settings)

    def cancel_turns(self) -> None:
        self.rollouts.cancel_all(Draining("The service is shutting down."))

    async def close(self) -> None:
        self.cancel_turns()
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, *self.rollouts.running(), return_exceptions=True)
        await self.engine.close()
        self.store.close()

    async def _measure_lag(self) -> None:
        while True:
            due = time.perf_counter() + _LAG_INTERVAL
            await asyncio.sleep(_LAG_INTERVAL)
            self.metrics.loop_lag.observe(max(time.perf_counter() - due, 0))
