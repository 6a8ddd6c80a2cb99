"""The engines behind the service: whether each can take turns, and which one a rollout gets."""

import asyncio
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import structs
from yarl import URL

from turnbridge.budget import ByteBudget
from turnbridge.engine.client import Channels
from turnbridge.engine.errors import PAUSED, explain
from turnbridge.engine.policy import Policy, is_named
from turnbridge.engine.probe import Trial, one_token, probe, read_version, version_of
from turnbridge.engine.protocol import Chunk, EngineFailure, EngineInfo, Refusal, Unreachable, WrongWeights
from turnbridge.engine.sockets import EngineHttp, ReadAhead
from turnbridge.errors import EngineError
from turnbridge.logs import fields
from turnbridge.metrics import Metrics
from turnbridge.render import Renderer
from turnbridge.rollout.records import join_versions
from turnbridge.settings import Settings
from turnbridge.wire.policy import EngineState, EngineStatus
from turnbridge.wire.tokens import WeightVersion

log = logging.getLogger(__name__)

T = TypeVar("T")
NewTrial = Callable[[Renderer, str], Trial]

_POLL = 1.0
_PAUSED_POLL = 0.2
_TRIAL_POLL = _ROUTE_POLL = 60.0
_HEALTH_TIMEOUT = 10
_PAUSED_POLL_TIMEOUT = 60
_PROBE_TIMEOUT = 3600  # its token waits in the engine's queue, behind the turns of other replicas
_MAX_PLACED = 65536


def _background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """A task whose failure matters only to those who await it."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task


class Engine:
    """One vLLM server.

    A restart can change its flags and loses its weights, so what is known of it is trusted only as long as one
    kept-alive connection to it stays open.
    """

    def __init__(
        self, url: str, policy: Policy, renderer: Renderer, settings: Settings, metrics: Metrics, new_trial: NewTrial
    ) -> None:
        self.url = url if url.startswith("unix:") else str(URL(url).with_user(None))
        ahead = ReadAhead()
        self.channels = Channels(url, settings.engine_api_key, ahead, metrics)
        self.control = EngineHttp(url, settings.engine_api_key, ahead)
        self.leases: set[Lease] = set()
        self.last_placed = 0.0
        self.reported: str | None = None
        """The weight version that it last reported."""
        self.run = ""
        """Names this run of its process."""
        self.is_updating = False
        self.num_updates = 0
        self.has_been_tried = False
        self.staleness: str | None = None
        self.problem = "The engine has not been reached yet."
        self._policy, self._renderer, self._num_ranks = policy, renderer, settings.engine_ranks
        self._watch = EngineHttp(url, settings.engine_api_key, ahead)
        self._trial = new_trial(renderer, self.url)
        self._is_up = False
        self._lacks_route_until = 0.0
        self._info: EngineInfo | None = None
        self._connection: asyncio.Transport | None = None
        self._probing: asyncio.Task[EngineInfo] | None = None
        self._waiting: asyncio.Task[None] | None = None
        self._monitors = [
            asyncio.create_task(monitor())
            for monitor in (self._monitor_health, self._monitor_version, self._monitor_media)
        ]

    async def close(self) -> None:
        tasks = [task for task in (*self._monitors, self._probing, self._waiting) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(self.channels.close(), self.control.close(), self._watch.close())

    @property
    def info(self) -> EngineInfo | None:
        if self._info and self._connection and self._connection.is_closing():
            self._is_up = False
            self._forget("The connection to the engine was closed.")
        return self._info

    @property
    def state(self) -> EngineState:
        info = self.info
        return (
            "updating"
            if self.is_updating
            else "stale"
            if self.staleness and self._is_up
            else "ready"
            if info
            else "down"
        )

    @property
    def vouched_version(self) -> str | None:
        """What the trainer said that it has, if it cannot be told its version."""
        state = self._policy.state
        return state.version if state.vouched.get(self.url) == self.run else None

    # Its weights

    def report(self, version: str) -> None:
        self._policy.observe(self.url, version)
        self.reported = version
        self.judge()

    def was_named(self, version: str) -> None:
        """By this service, so it is no news."""
        self._policy.record(self.url, version)
        self.reported = version

    def judge(self) -> None:
        """Call it whenever the policy or this engine's report has changed."""
        is_known = self.reported is None or self.vouched_version is not None
        staleness = None if is_known else self._policy.problem_with(self.reported or "")
        if staleness != self.staleness:
            if staleness:
                log.warning("engine has stale weights", extra=fields(engine=self.url, cause=staleness))
            else:
                log.info("engine has the right weights", extra=fields(engine=self.url, version=self.reported))
            self.staleness = staleness
            self._policy.notify()

    async def _monitor_version(self) -> None:
        while True:
            await asyncio.sleep(_POLL)
            await self.channels.keep_alive()
            before = self.num_updates, self.reported
            with suppress(EngineFailure, EngineError, TimeoutError):
                async with asyncio.timeout(_POLL):
                    version = await self._ask_version()
                is_current = not self.is_updating and before == (self.num_updates, self.reported)
                if version is not None and is_current:
                    self.report(version)

    async def _ask_version(self) -> str | None:
        """Without the weight routes it takes a token to ask, which is spent only on a stale engine."""
        if time.monotonic() >= self._lacks_route_until:
            try:
                return await read_version(self.control)
            except Refusal as refusal:
                if refusal.status in (404, 501):  # the engine logs each such request
                    self._lacks_route_until = time.monotonic() + _ROUTE_POLL
        if self.staleness and self._info:
            return version_of(await one_token(self.control, self._renderer, self._info.model))
        return None

    async def until_resumed(self) -> None:
        """One small request polls for all held turns, rather than each sending its whole prompt again and again."""
        if self._waiting is None or self._waiting.done():
            self._waiting = asyncio.create_task(self._poll_paused())
        await asyncio.shield(self._waiting)

    async def _poll_paused(self) -> None:
        with suppress(Unreachable, EngineError, TimeoutError):  # the held turns will run into the same failure
            while self._info and self.state == "ready":
                try:
                    async with asyncio.timeout(_PAUSED_POLL_TIMEOUT):
                        await one_token(self.control, self._renderer, self._info.model)
                    return
                except Refusal as error:
                    if error.status not in PAUSED:
                        return
                await asyncio.sleep(_PAUSED_POLL)

    # Its health

    def probing(self) -> asyncio.Task[EngineInfo]:
        """It raises what the probe ran into: `EngineFailure` or `EngineError`."""
        if self._probing is None or self._probing.done():
            self._probing = _background(self._probe())
        return self._probing

    async def _probe(self) -> EngineInfo:
        """Pings keep the watched connection open while the engine is busy, and end the wait if it dies."""
        asking, num_updates = None, self.num_updates
        try:
            connection = await self._ping(self._watch)
            answer = probe(self.control, self._renderer, self._num_ranks, self._trial)
            asking = _background(asyncio.wait_for(answer, _PROBE_TIMEOUT))
            while not (await asyncio.wait([asking], timeout=_POLL))[0]:
                self._forget("The engine is up, and has not yet answered a request for one token.")
                await self._ping(self._watch)
            if isinstance(asking.exception(), TimeoutError):
                raise Refusal(503, "no token came")
            info, version = asking.result()
        except (EngineFailure, EngineError) as error:
            self._forget(explain(error))
            raise
        finally:
            if asking:
                asking.cancel()
        self._info, self._connection, self.problem, self.has_been_tried = info, connection, "", True
        self.run, self._lacks_route_until = info.started_at or secrets.token_hex(8), 0.0
        for channel in self.channels.all():
            channel.forget_media()
        log.info("engine ready", extra=fields(engine=self.url, **structs.asdict(info)))
        self.report(version if num_updates == self.num_updates and not self.is_updating else self.reported or version)
        self._policy.notify()
        return info

    def _forget(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("engine not ready", extra=fields(engine=self.url, cause=problem))
        self._info, self.problem, self.has_been_tried = None, problem, True
        self._policy.notify()

    async def is_alive(self) -> bool:
        """Asks now. vLLM's frontend outlives a dead engine core for a while, and answers 500 to every request."""
        with suppress(Unreachable):
            await self._ping(self.control)
        return self._is_up

    async def _ping(self, http: EngineHttp) -> asyncio.Transport | None:
        """The connection that it went over, unless the server keeps none alive. A failure ends the engine's calls."""
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT):
                await http.fetch("/health")
        except (TimeoutError, EngineFailure) as error:
            cause = f"/health answered {error.status}" if isinstance(error, Refusal) else str(error)
            failure, self._is_up = Unreachable(cause or "/health did not answer"), False
            self._forget(explain(failure))
            self.control.abort()
            self.abort_calls()
            raise failure from error
        self._is_up, transport = True, http.last_transport
        return None if transport is None or transport.is_closing() else transport

    def abort_calls(self) -> None:
        for channel in self.channels.all():
            channel.http.abort()

    async def _monitor_health(self) -> None:
        while True:
            with suppress(EngineFailure, EngineError):
                await (self._ping(self._watch) if self.info else asyncio.shield(self.probing()))
            await asyncio.sleep(_POLL)

    async def _monitor_media(self) -> None:
        """A modality that was turned off for a server error gets further trials, while turns go on."""
        while True:
            await asyncio.sleep(_TRIAL_POLL)
            if (info := self.info) and self._trial.has_doubts:
                with suppress(EngineFailure, EngineError):
                    media_off = await self._trial.media_off(self.control, info)
                    if self._info is info:
                        self._info = structs.replace(info, media_off=media_off)
                        self._policy.notify()


class Lease:
    """The right to make one call to an engine, with the policy as it stood when that was granted."""

    def __init__(self, engine: Engine, info: EngineInfo, policy: Policy, own_adapter: str | None) -> None:
        self.engine, self.info = engine, info
        self.adapter, self.salt = own_adapter or policy.state.adapter, policy.state.salt
        self.has_policy_adapter = self.adapter is not None and own_adapter is None
        self.reported, self.num_updates = engine.reported or "", engine.num_updates
        self.version = engine.vouched_version
        """If set, this names the call's tokens, whatever the engine says."""
        self.is_void = False
        """Set when the weights were replaced under the call, at an unknown token."""
        engine.leases.add(self)

    def release(self) -> None:
        self.engine.leases.discard(self)

    def checked(self, chunk: Chunk, num_sampled: int) -> Chunk:
        """The chunk with true weight versions, or `WrongWeights`. `num_sampled` counts the call's tokens so far."""
        engine, spans = self.engine, chunk.weight_versions or ()
        news = [span.version for span in spans if span.version != self.reported]
        if news and not engine.is_updating and engine.num_updates == self.num_updates:
            engine.report(news[-1])
        if self.is_void or not all(map(is_named, news)) or (chunk.finish_reason and engine.state == "stale"):
            raise WrongWeights
        if self.version is None:
            return chunk
        named = join_versions([WeightVersion(self.version, 0, num_sampled)]) if chunk.finish_reason else None
        return structs.replace(chunk, weight_versions=named)


class EnginePool:
    def __init__(
        self,
        urls: Sequence[str],
        policy: Policy,
        renderer: Renderer,
        settings: Settings,
        metrics: Metrics,
        new_trial: NewTrial,
    ) -> None:
        self.policy = policy
        self.engines = [Engine(url, policy, renderer, settings, metrics, new_trial) for url in urls]
        self.budget = ByteBudget(settings.max_engine_bytes)
        metrics.engine_bytes.set_function(lambda: self.budget.num_held)
        self.update_lock = asyncio.Lock()
        self._updates: set[asyncio.Task[None]] = set()
        self._reference = self.engines[0]
        self._mismatches: dict[Engine, str] = {}
        self._placed: OrderedDict[str, Engine] = OrderedDict()

    def start(self, update: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = _background(update)
        self._updates.add(task)
        task.add_done_callback(self._updates.discard)
        return task

    async def close(self) -> None:
        for task in self._updates:
            task.cancel()
        await asyncio.gather(*self._updates, return_exceptions=True)
        await asyncio.gather(*(engine.close() for engine in self.engines))

    @property
    def info(self) -> EngineInfo | None:
        """What every engine must agree with: the first listed engine that answers, for as long as it does."""
        if self._reference.info is None and all(engine.has_been_tried for engine in self.engines):
            up = [engine for engine in self.engines if engine.info]
            self._reference = next((engine for engine in up if engine not in self._mismatches), self._reference)
        return self._reference.info

    def state_of(self, engine: Engine) -> EngineState:
        state, reference, info = engine.state, self.info, engine.info
        if state != "ready" or info is None or engine is self._reference:
            return state
        if reference is None:
            return "mismatched" if engine in self._mismatches else "down"
        if not (differences := info.differences(reference)):
            self._mismatches.pop(engine, None)
            return "ready"
        problem = f"It differs from {self._reference.url}: its {' and its '.join(differences)}. Start both alike."
        if self._mismatches.get(engine) != problem:
            log.warning("engines disagree", extra=fields(engine=engine.url, cause=problem))
            self._mismatches[engine] = problem
        return "mismatched"

    def status(self) -> list[EngineStatus]:
        statuses = []
        for engine in self.engines:
            state = self.state_of(engine)
            problems = {"stale": engine.staleness, "mismatched": self._mismatches.get(engine), "down": engine.problem}
            if info := engine.info:
                problems["ready"] = " ".join(map(info.why_off, info.media_off)) or None
            statuses.append(
                EngineStatus(engine.url, state, engine.vouched_version or engine.reported, problems.get(state))
            )
        return statuses

    def lease(self, group: str, own_adapter: str | None) -> Lease | None:
        """A group stays on its engine, for that engine's caches, and moves only if the engine is down or stale."""
        engine = self._placed.get(group)
        if engine is None or self.state_of(engine) not in ("ready", "updating"):
            ready = [engine for engine in self.engines if self.state_of(engine) == "ready"]
            if not ready:
                return None
            engine = min(ready, key=lambda engine: (len(engine.leases), engine.last_placed))
            engine.last_placed, self._placed[group] = time.monotonic(), engine
            if len(self._placed) > _MAX_PLACED:
                self._placed.popitem(last=False)
        self._placed.move_to_end(group)
        info = engine.info
        return Lease(engine, info, self.policy, own_adapter) if info and not engine.is_updating else None

    def release(self, rollout_id: str) -> None:
        """The rollout will take no more turns."""
        self._placed.pop(rollout_id, None)
        for engine in self.engines:
            engine.channels.release(rollout_id)
