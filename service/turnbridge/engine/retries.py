"""The one place that decides how long to wait for an engine, and whether a failed call is made again."""

import asyncio
import random
import time
from collections.abc import Sequence

from turnbridge.chat import Attachment
from turnbridge.engine.errors import PAUSED, UNREACHABLE, caller_error, explain
from turnbridge.engine.health import Engine
from turnbridge.engine.protocol import EngineFailure, EngineInfo, MediaMiss, Refusal, Unreachable
from turnbridge.errors import EngineError, EngineUnavailable
from turnbridge.metrics import Metrics
from turnbridge.settings import Settings

_MAX_SERVER_ERRORS = 2
_MAX_DROPS = 8
"""A request that kills the engine, or always breaks its connection, must not be sent without end."""


class Retries:
    """One for each turn or audit. Call `ready` before each call, and `failed` or `answered` after it."""

    def __init__(self, engine: Engine, settings: Settings, metrics: Metrics) -> None:
        self.engine = engine
        self._settings = settings
        self._metrics = metrics
        self._has_missed_media = False
        self._num_server_errors = 0
        self._num_waits = 0
        self._num_drops = 0
        self._waiting_since: dict[str, float] = {}

    async def ready(self) -> EngineInfo:
        """Waits for an engine that takes work."""
        while (info := self.engine.info) is None:
            try:
                async with asyncio.timeout(max(self._settings.pause_timeout, 10)):
                    return await self.engine.probed()
            except TimeoutError:
                raise EngineUnavailable("The engine takes no work.") from None
            except (EngineFailure, EngineError) as error:
                if isinstance(error, EngineError) or not await self._wait_out(error):
                    raise EngineUnavailable(explain(error)) from error
        return info

    def media_to_send(self, hashes: Sequence[str]) -> list[str]:
        """The files whose data the next call needs. A bare 500 can also mean that the engine has lost one."""
        if self._has_missed_media or self._num_server_errors:
            return list(dict.fromkeys(hashes))
        return self.engine.client.sent_media.lacks(hashes)

    async def answered(self, *, num_tokens: int, is_aborted: bool) -> None:
        """An abort with no token means that the engine is pausing, so this waits for it."""
        self._has_missed_media = False
        if is_aborted:
            self._metrics.retries.labels("abort").inc()
        if num_tokens:
            self._num_waits = 0
            self._waiting_since.clear()
        else:
            await self._wait_for_resume()

    async def failed(self, failure: EngineFailure, new_media: Sequence[Attachment], adapter: str | None) -> None:
        """Returns when the call is worth making again. If it never will be, this raises the caller's error."""
        if isinstance(failure, MediaMiss):
            self._has_missed_media = True
            self._metrics.retries.labels("media_miss").inc()
            return
        if isinstance(failure, Refusal) and failure.status == 500 and not await self.engine.is_alive():
            failure = Unreachable("it answers 500, and fails its health check")
        if isinstance(failure, Unreachable):
            self._num_drops += 1
            self._waiting_since.clear()
            if self._num_drops > _MAX_DROPS:
                raise EngineUnavailable(explain(failure)) from failure
        if not await self._wait_out(failure) and isinstance(failure, Refusal):
            raise caller_error(failure, new_media, adapter) from failure

    async def _wait_out(self, failure: EngineFailure) -> bool:
        """False if waiting cannot help."""
        if not isinstance(failure, Refusal) or failure.status in UNREACHABLE:
            await self._hold("unreachable", self._settings.engine_retry_timeout, explain(failure))
        elif failure.status in PAUSED:
            await self._wait_for_resume()
        elif failure.status == 500 and self._num_server_errors < _MAX_SERVER_ERRORS:
            self._num_server_errors += 1
            self._metrics.retries.labels("server_error").inc()
            await self._back_off()
        else:
            return False
        return True

    async def _wait_for_resume(self) -> None:
        limit = self._settings.pause_timeout
        await self._hold("paused", limit, f"The engine has taken no work for {limit:g} s (pause_timeout).")

    async def _hold(self, reason: str, limit: float, complaint: str) -> None:
        """`limit` bounds all the waits for one reason since the last token came."""
        deadline = self._waiting_since.setdefault(reason, time.monotonic()) + limit
        self._metrics.retries.labels(reason).inc()
        try:
            with self._metrics.held.track_inprogress():
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._back_off()
                    if reason == "paused" and (info := self.engine.info):
                        await self.engine.until_resumed(info.model)
        except TimeoutError:
            raise EngineUnavailable(complaint) from None

    async def _back_off(self) -> None:
        self._num_waits += 1
        await asyncio.sleep(min(0.01 * 2 ** min(self._num_waits, 10), 1) * random.uniform(0.5, 1))
