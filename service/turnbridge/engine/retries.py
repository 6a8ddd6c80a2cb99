"""Calls to the engines for one turn or audit: the one place that waits for an engine, and decides on another try."""

import asyncio
import math
import random
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from functools import partial

from blake3 import blake3
from msgspec import structs

from turnbridge.budget import Hold
from turnbridge.chat import Attachment
from turnbridge.engine import shield
from turnbridge.engine.client import Channel, Session
from turnbridge.engine.errors import PAUSED, UNREACHABLE, caller_error, explain
from turnbridge.engine.pool import EnginePool, Lease
from turnbridge.engine.protocol import (
    UNNAMED,
    Chunk,
    EngineFailure,
    EngineInfo,
    GenerateRequest,
    MediaMiss,
    Refusal,
    TooMuchMedia,
    Unreachable,
    WrongWeights,
)
from turnbridge.errors import BridgeError, EngineError, EngineUnavailable, StaleWeights
from turnbridge.media import MediaFile
from turnbridge.metrics import Metrics
from turnbridge.settings import Settings

_MAX_SERVER_ERRORS = 2
_MAX_DROPS = 8
"""A request that kills the engine, or always breaks its connection, must not be sent without end."""
_MAX_MEDIA_MISSES = 3
"""After this many, the engine is taken to cache nothing, and gets all files in one request."""


class EngineCalls:
    """For each call: await `ready`, iterate over `generate`, then await `failed` or `answered`. Last, `close` it."""

    def __init__(self, pool: EnginePool, session: Session, settings: Settings, metrics: Metrics) -> None:
        self.session = session
        """After `ready`, it has the policy's LoRA and cache salt."""
        self._asked = session
        self._pool, self._settings, self._metrics = pool, settings, metrics
        self._lease: Lease | None = None
        self._max_files = math.inf
        self._num_media_misses = self._num_server_errors = self._num_waits = self._num_drops = 0
        self._waiting_since: dict[str, float] = {}

    def close(self) -> None:
        if self._lease:
            self._lease.release()

    async def ready(self) -> EngineInfo:
        """Waits for an engine that takes work and has the right weights."""
        self.close()
        asked = self._asked
        while (lease := self._pool.lease(asked.group or asked.rollout_id, asked.adapter)) is None:
            await self._wait_for_engine()
        self._lease = lease
        if lease.salt or lease.reported != UNNAMED:  # no other weights may share this one's prefix cache
            salt = blake3(repr((asked.cache_salt, lease.salt, lease.reported)).encode()).hexdigest(16)
            suffix = asked.media_suffix + lease.salt
            self.session = structs.replace(asked, adapter=lease.adapter, cache_salt=salt, media_suffix=suffix)
        else:
            self.session = asked
        return lease.info

    @property
    def weight_version(self) -> str | None:
        """The one that the engine had at the last `ready`."""
        return (self._lease.version or self._lease.reported) if self._lease else None

    def media_to_send(self, request: GenerateRequest) -> list[str]:
        """The hashes of the files whose data the next call needs. A bare 500 can also mean that one was lost."""
        hashes = [item.hash for item in request.media]
        if self._num_media_misses or self._num_server_errors:
            return list(dict.fromkeys(hashes))
        return self._channel(request).lacks(hashes, self.session)

    def _channel(self, request: GenerateRequest) -> Channel:
        assert self._lease
        channels, is_pinned = self._lease.engine.channels, request.media and self._lease.info.has_many_frontends
        return channels.pinned(self.session.rollout_id) if is_pinned else channels.shared

    async def generate(self, request: GenerateRequest, files: list[MediaFile], hold: Hold) -> AsyncGenerator[Chunk]:
        """One call's chunks, under their true weight versions. Raises `EngineFailure`. See `Channel` for `hold`."""
        assert self._lease
        lease, channel, num_sampled = self._lease, self._channel(request), 0
        if files and self._num_media_misses < _MAX_MEDIA_MISSES:
            files = await channel.fill_cache(request, files, self.session, lease.info, self._max_files)
        if request.rewrites and request.media and request.rewrites.would_change(request.history, request.token_ids):
            call = partial(channel.generate, session=self.session, info=lease.info)
            if isinstance(second := await shield.expanded(request, request.rewrites, files, call), Chunk):
                yield second
                return
            request, files = second, []
        async with aclosing(channel.generate(request, files, self.session, lease.info, hold)) as chunks:
            del files
            async for chunk in chunks:
                num_sampled += len(chunk.token_ids)
                yield lease.checked(chunk, num_sampled)

    async def answered(self, *, num_tokens: int, is_aborted: bool) -> None:
        """An abort with no token means that the engine is pausing, so this waits for it."""
        self._num_media_misses = 0
        if is_aborted:
            self._metrics.retries.labels("abort").inc()
        if num_tokens:
            self._num_waits = 0
            self._waiting_since.clear()
        else:
            await self._wait_for_resume()

    def was_discarded(self, failure: EngineFailure) -> bool:
        """Whether the call was sampling, and was thrown away for its weights."""
        return isinstance(failure, WrongWeights) or bool(self._lease and self._lease.is_void)

    async def failed(self, failure: EngineFailure, new_media: Sequence[Attachment]) -> None:
        """Returns when the call is worth making again. If it never will be, this raises the caller's error."""
        assert self._lease
        lease, status = self._lease, failure.status if isinstance(failure, Refusal) else None
        if isinstance(failure, MediaMiss):
            self._num_media_misses += 1
            self._metrics.retries.labels("media_miss").inc()
        elif isinstance(failure, TooMuchMedia) and self._num_media_misses < _MAX_MEDIA_MISSES:
            self._max_files = failure.num_files // 2
        elif isinstance(failure, TooMuchMedia):
            raise EngineError("The engine can neither cache this branch's media nor decode all of it in one request.")
        elif isinstance(failure, WrongWeights) or lease.is_void:
            await self._hold("stale_weights", self._settings.pause_timeout, StaleWeights(explain(WrongWeights())))
        elif status == 404 and lease.has_policy_adapter:  # it was unloaded for the next one, or lost in a restart
            complaint = f"The engine no longer has the policy's LoRA, {lease.adapter!r}. Call PUT /policy."
            await self._hold("stale_weights", self._settings.pause_timeout, StaleWeights(complaint))
        else:
            if status == 500 and not await lease.engine.is_alive():
                failure = Unreachable("it answers 500, and fails its health check")
            if isinstance(failure, Unreachable):
                self._num_drops += 1
                self._waiting_since.clear()
                if self._num_drops > _MAX_DROPS:
                    raise EngineUnavailable(explain(failure)) from failure
            if not await self._wait_out(failure) and isinstance(failure, Refusal):
                raise caller_error(failure, new_media, self.session.adapter) from failure

    async def _wait_for_engine(self) -> None:
        """Returns when an engine may have become ready."""
        pool, limit = self._pool, self._settings.pause_timeout
        statuses, changed = pool.status(), pool.policy.changed
        unprobed = [engine for engine in pool.engines if engine.info is None]
        if any(status.state == "updating" for status in statuses):
            await self._hold("paused", limit, self._pause_timeout(), changed)
        elif stale := next((status for status in statuses if status.state == "stale"), None):
            complaint = f"No engine has had the right weights for {limit:g} s (pause_timeout). {stale.problem}"
            await self._hold("stale_weights", limit, StaleWeights(complaint), changed)
        elif unprobed:
            probes = [engine.probing() for engine in unprobed]
            done, running = await asyncio.wait(probes, timeout=max(limit, 10), return_when=asyncio.FIRST_COMPLETED)
            if not done:
                raise EngineUnavailable("The engine takes no work.")
            errors = [task.exception() for task in done]
            if all(errors) and running:  # one of several engines is down, and another may be about to answer
                done, _ = await asyncio.wait(running, timeout=max(limit, 10), return_when=asyncio.FIRST_COMPLETED)
                errors += [task.exception() for task in done]
            if all(errors):  # a paused engine is worth the longest wait
                error = max(errors, key=lambda error: isinstance(error, Refusal) and error.status in PAUSED)
                assert isinstance(error, Exception)
                if not (isinstance(error, EngineFailure) and await self._wait_out(error)):
                    raise EngineUnavailable(explain(error)) from error
        else:
            raise EngineUnavailable(" ".join(status.problem or "" for status in statuses))

    async def _wait_out(self, failure: EngineFailure) -> bool:
        """False if waiting cannot help."""
        if not isinstance(failure, Refusal) or failure.status in UNREACHABLE:
            await self._hold("unreachable", self._settings.engine_retry_timeout, EngineUnavailable(explain(failure)))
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
        self._num_media_misses = min(self._num_media_misses, 1)  # a pause explains them, since it empties the cache
        await self._hold("paused", self._settings.pause_timeout, self._pause_timeout())

    def _pause_timeout(self) -> BridgeError:
        return EngineUnavailable(
            f"The engine has taken no work for {self._settings.pause_timeout:g} s (pause_timeout)."
        )

    async def _hold(self, reason: str, limit: float, error: BridgeError, until: asyncio.Event | None = None) -> None:
        """`limit` bounds all the waits for one reason since the last token came. Then `error` is raised."""
        if reason not in self._waiting_since or until is None:
            self._metrics.retries.labels(reason).inc()
        deadline = self._waiting_since.setdefault(reason, time.monotonic()) + limit
        with self._metrics.held.track_inprogress(), suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                await (until.wait() if until else self._back_off())
                if reason == "paused" and self._lease and not until:
                    await self._lease.engine.until_resumed()
            return
        raise type(error)(error.message)  # a new one, since a traceback through this frame would lead back to it

    async def _back_off(self) -> None:
        self._num_waits += 1
        await asyncio.sleep(min(0.01 * 2 ** min(self._num_waits, 10), 1) * random.uniform(0.5, 1))
