"""Keep the facts about the engine current, through pauses and restarts."""

import asyncio
import logging
from contextlib import suppress

from msgspec import structs

from turnbridge.engine.http import EngineHttp, Unreachable
from turnbridge.engine.probe import one_token, probe
from turnbridge.engine.refusals import PAUSED, explain
from turnbridge.engine.wire import Refusal
from turnbridge.errors import EngineError
from turnbridge.logs import fields
from turnbridge.render import Renderer
from turnbridge.rollout.exchange import EngineFacts
from turnbridge.settings import Settings

log = logging.getLogger(__name__)

_POLL = 1.0
_PAUSED_POLL = 0.2
_HEALTH_TIMEOUT = 10
_PAUSED_POLL_TIMEOUT = 60
_PROBE_TIMEOUT = 3600  # its token waits in the engine's queue, behind the turns of other replicas


class EngineHealth:
    """A restart can change the engine's flags, so facts hold only while one kept-alive connection lasts."""

    def __init__(self, url: str, renderer: Renderer, settings: Settings) -> None:
        self.problem = "The engine has not been reached yet."
        self.epoch = 0
        """Counts the probes, each of which may have found a new engine."""
        self._renderer = renderer
        self._num_ranks = settings.engine_ranks
        self._http = EngineHttp(url, settings.engine_api_key)
        self._watch = EngineHttp(url, settings.engine_api_key)
        self._facts: EngineFacts | None = None
        self._witness: asyncio.Transport | None = None
        self._probing: asyncio.Task[EngineFacts] | None = None
        self._waiting: asyncio.Task[None] | None = None
        self._monitor = asyncio.create_task(self._run())

    async def close(self) -> None:
        tasks = [task for task in (self._monitor, self._probing, self._waiting) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._http.close()
        await self._watch.close()

    @property
    def current(self) -> EngineFacts | None:
        if self._facts and self._witness and self._witness.is_closing():
            self.forget("The connection to the engine was closed.")
        return self._facts

    def forget(self, problem: str) -> None:
        self._facts = None
        if problem != self.problem:
            log.warning("engine not ready", extra=fields(cause=problem))
        self.problem = problem

    async def facts(self) -> EngineFacts:
        """Raises what the probe ran into: `Unreachable`, `Refusal` or `EngineError`."""
        if facts := self.current:
            return facts
        if self._probing is None or self._probing.done():
            self._probing = asyncio.create_task(self._probe())
            self._probing.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._probing)

    async def until_resumed(self, model: str) -> None:
        """One small request polls for all held turns, rather than each sending its whole prompt again and again."""
        if self._waiting is None or self._waiting.done():
            self._waiting = asyncio.create_task(self._poll_paused(model))
        await asyncio.shield(self._waiting)

    async def _poll_paused(self, model: str) -> None:
        with suppress(Unreachable, EngineError, TimeoutError):  # the held turns will meet it themselves
            while True:
                try:
                    async with asyncio.timeout(_PAUSED_POLL_TIMEOUT):
                        await one_token(self._http, self._renderer, model)
                    return
                except Refusal as error:
                    if error.status not in PAUSED:
                        return
                await asyncio.sleep(_PAUSED_POLL)

    async def _probe(self) -> EngineFacts:
        try:
            witness = await self._ping(self._watch)
            try:
                async with asyncio.timeout(_PROBE_TIMEOUT):
                    facts = await self._ask()
            except TimeoutError:
                raise Refusal(503, "no token came") from None
        except (Unreachable, Refusal, EngineError) as error:
            self.forget(explain(error))
            raise
        self._facts, self._witness, self.problem = facts, witness, ""
        self.epoch += 1
        log.info("engine ready", extra=fields(**structs.asdict(facts)))
        return facts

    async def _ask(self) -> EngineFacts:
        """The pings keep the witness open while a busy engine takes its time, and end the wait for a dead one."""
        asking = asyncio.create_task(probe(self._http, self._renderer, self._num_ranks))
        asking.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            while not (await asyncio.wait([asking], timeout=_POLL))[0]:
                self.forget("The engine is up, and has not yet answered a request for one token.")
                await self._ping(self._watch)
            return asking.result()
        finally:
            asking.cancel()

    async def is_alive(self) -> bool:
        """Asks now. vLLM's frontend outlives a dead engine core for a while, and answers 500 to every request."""
        try:
            await self._ping(self._http)
        except Unreachable as error:
            self.forget(explain(error))
            return False
        return True

    async def _ping(self, http: EngineHttp) -> asyncio.Transport | None:
        """The connection that it went over, unless the server does not keep connections alive."""
        try:
            async with asyncio.timeout(_HEALTH_TIMEOUT):
                await http.fetch("/health")
        except TimeoutError:
            raise Unreachable("/health did not answer") from None
        except Refusal as error:
            raise Unreachable(f"/health answered {error.status}") from error
        transport = http.last_transport
        return None if transport is None or transport.is_closing() else transport

    async def _run(self) -> None:
        while True:
            try:
                await (self._ping(self._watch) if self.current else self.facts())
            except (Unreachable, Refusal, EngineError) as error:
                self.forget(explain(error))
            await asyncio.sleep(_POLL)
