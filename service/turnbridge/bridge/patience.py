"""How long one turn waits for the engine, and how often it tries again."""

import asyncio
import random
import time

from turnbridge.engine.client import Engine
from turnbridge.engine.http import Unreachable
from turnbridge.engine.refusals import PAUSED, UNREACHABLE, explain
from turnbridge.engine.wire import Refusal
from turnbridge.errors import EngineError, EngineUnavailable
from turnbridge.metrics import Metrics
from turnbridge.rollout.exchange import EngineFacts
from turnbridge.settings import Settings

_MAX_SERVER_ERRORS = 2
_MAX_DROPS = 8


class Patience:
    def __init__(self, engine: Engine, settings: Settings, metrics: Metrics) -> None:
        self.num_server_errors = 0
        self._health = engine.health
        self._settings = settings
        self._metrics = metrics
        self._num_waits = 0
        self._num_drops = 0
        self._since: dict[str, float] = {}

    def made_progress(self) -> None:
        self._num_waits = 0
        self._since.clear()

    async def facts(self) -> EngineFacts:
        while True:
            if facts := self._health.current:
                return facts
            try:
                async with asyncio.timeout(max(self._settings.pause_timeout, 10)):
                    return await self._health.facts()
            except TimeoutError:
                raise EngineUnavailable("The engine takes no work.") from None
            except (Unreachable, Refusal, EngineError) as error:
                if isinstance(error, EngineError) or not await self._wait_out(error, None):
                    raise EngineUnavailable(explain(error)) from error

    async def outlasts(self, error: Unreachable | Refusal, facts: EngineFacts) -> bool:
        """Waits until a failed call is worth making again, or returns False if it never is."""
        if isinstance(error, Refusal) and error.status == 500 and not await self._health.is_alive():
            error = Unreachable("it answers 500, and fails its health check")
        if isinstance(error, Unreachable):
            # A request that kills the engine, or always breaks its connection, must not be sent without end.
            self._num_drops += 1
            self._since.clear()
            if self._num_drops > _MAX_DROPS:
                raise EngineUnavailable(explain(error)) from error
        return await self._wait_out(error, facts)

    async def _wait_out(self, error: Unreachable | Refusal, facts: EngineFacts | None) -> bool:
        if isinstance(error, Unreachable) or error.status in UNREACHABLE:
            await self._hold("unreachable", self._settings.engine_retry_timeout, explain(error))
        elif error.status in PAUSED:
            await self.paused(facts)
        elif error.status == 500 and self.num_server_errors < _MAX_SERVER_ERRORS:
            self.num_server_errors += 1
            self._metrics.retries.labels("server_error").inc()
            await self._back_off()
        else:
            return False
        return True

    async def paused(self, facts: EngineFacts | None) -> None:
        limit = self._settings.pause_timeout
        await self._hold("paused", limit, f"The engine has taken no work for {limit:g} s (pause_timeout).", facts)

    async def _hold(self, reason: str, limit: float, complaint: str, resume: EngineFacts | None = None) -> None:
        deadline = self._since.setdefault(reason, time.monotonic()) + limit
        self._metrics.retries.labels(reason).inc()
        try:
            with self._metrics.held.track_inprogress():
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._back_off()
                    if resume:
                        await self._health.until_resumed(resume.model)
        except TimeoutError:
            raise EngineUnavailable(complaint) from None

    async def _back_off(self) -> None:
        self._num_waits += 1
        await asyncio.sleep(min(0.01 * 2 ** min(self._num_waits, 10), 1) * random.uniform(0.5, 1))
