"""Calls the engine for one turn until its reply is whole, and keeps what that takes within the byte budget."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager

from msgspec import Struct, structs

from turnbridge.budget import FREE, Hold, Stage
from turnbridge.engine.client import Session
from turnbridge.engine.errors import explain
from turnbridge.engine.pool import EnginePool
from turnbridge.engine.protocol import ONE_TOKEN, EngineFailure, EngineInfo, GenerateRequest, Refusal
from turnbridge.engine.retries import EngineCalls
from turnbridge.errors import EngineUnavailable
from turnbridge.media import MediaFile
from turnbridge.metrics import Metrics
from turnbridge.render import Renderer
from turnbridge.settings import Settings
from turnbridge.store import Rollout
from turnbridge.turn.checks import Generation
from turnbridge.turn.completion import Completion, KnownPrompt, OtherPrompt
from turnbridge.turn.plan import Plan
from turnbridge.wire.arrays import to_json
from turnbridge.wire.tokens import TurnDelta

_FILE_COST = 4
"""A file is in memory as itself, in base64, and in the request's body."""

Pieces = AsyncGenerator[tuple[Generation, TurnDelta]]


class Context(Struct, frozen=True):
    """What every turn of a service uses."""

    renderer: Renderer
    engines: EnginePool
    settings: Settings
    metrics: Metrics


@asynccontextmanager
async def _turn_timeout(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise EngineUnavailable(f"The engine did not end the reply in {seconds:g} s (turn_timeout).") from None


class Sampler:
    """`files` came with the request. The last answer counts in the budget until `close`, so store the turn first."""

    def __init__(self, context: Context, rollout: Rollout, session: Session, files: dict[str, MediaFile]) -> None:
        self.calls = EngineCalls(context.engines, session, context.settings, context.metrics)
        self.seconds = 0.0
        """Spent waiting for the engine."""
        self._context, self._rollout, self._files = context, rollout, files
        self._hold = Hold(context.engines.budget, rollout.id)
        self._spools = ExitStack()

    def close(self) -> None:
        self.calls.close()
        self._hold.release()
        self._spools.close()

    async def ready(self) -> EngineInfo:
        began = time.perf_counter()
        engine = await self.calls.ready()
        self.seconds += time.perf_counter() - began
        return engine

    async def measure(self, plan: Plan, known: KnownPrompt) -> Completion:
        """Samples one token, to be thrown away. The engine then has expanded, cached and routed the prompt."""
        plan = structs.replace(
            plan, sampling=ONE_TOKEN, budget=None, bans_phrases=False, num_top_logprobs=0, speech=None
        )
        completion = Completion(plan, self._context.renderer.decode, known)
        async for _ in self.sample(completion, is_streamed=False):
            pass
        return completion

    async def sample(self, completion: Completion, *, is_streamed: bool) -> Pieces:
        """It yields checked tokens: as they come, or else all at the end."""
        plan, calls = completion.plan, self.calls
        began, num_yielded = time.perf_counter(), 0
        async with _turn_timeout(self._context.settings.turn_timeout):
            while not completion.finish_reason:
                if (engine := await calls.ready()) is not plan.engine and engine.differences(plan.engine):
                    raise EngineUnavailable("The engine came back with other flags while this turn ran.")
                is_live, generation = is_streamed and not completion.is_measuring, completion.next_generation()
                try:
                    async with aclosing(self._generate(completion, generation)) as deltas:
                        async for delta in deltas:
                            if is_live:
                                received, num_yielded = time.perf_counter(), num_yielded + len(delta.token_ids)
                                yield generation, delta
                                began += time.perf_counter() - received  # that time was ours, not the engine's
                except EngineFailure as failure:
                    if num_yielded > len(completion.token_ids):  # their routing and weight versions never came
                        raise EngineUnavailable(f"The stream broke off. {explain(failure)}") from failure
                    await self._failed(completion, generation, failure)
                    continue

                completion.accept(generation)
                if num_yielded > len(completion.token_ids):
                    raise EngineUnavailable("The engine aborted a streamed reply that cannot be resumed exactly.")
                if is_streamed and num_yielded < len(completion.token_ids):  # it was held back while measuring
                    num_yielded += 1
                    yield generation, generation.as_delta()
                if not completion.finish_reason:
                    await self._set_aside(completion, generation)
                is_aborted = generation.finish_reason == "abort"
                await calls.answered(num_tokens=len(generation.token_ids), is_aborted=is_aborted)
        calls.close()
        self.seconds += time.perf_counter() - began
        if not is_streamed:
            yield generation, TurnDelta(completion.token_ids, [], "", "")

    async def _generate(self, completion: Completion, generation: Generation) -> AsyncGenerator[TurnDelta]:
        """One call to the engine."""
        request = generation.request
        async with aclosing(self.calls.generate(request, await self._files_for(request), self._hold)) as chunks:
            async for chunk in chunks:
                generation.add(chunk)
                if chunk.prompt:
                    completion.confirm_prompt(generation)
                if chunk.token_ids:
                    yield TurnDelta(chunk.token_ids, chunk.logprobs, "", "", chunk.top_logprobs)

    async def _files_for(self, request: GenerateRequest) -> list[MediaFile]:
        """The files whose data the engine needs, once there is room: from the request, or else from the store."""
        hashes, sent, rollout = self.calls.media_to_send(request), self._files, self._rollout
        sizes = (len(sent[key].data) if key in sent else rollout.media.size(key) for key in hashes)
        text = len(request.history) + 16 * len(request.token_ids) + 2 * len(to_json(request.sampling))
        await self._hold.take(_FILE_COST * sum(sizes) + text, Stage.ENGINE_REQUEST)
        return [sent.get(key) or await asyncio.to_thread(rollout.read_media, key) for key in hashes]

    async def _failed(self, completion: Completion, generation: Generation, failure: EngineFailure) -> None:
        """Returns when the call is worth making again."""
        generation.rows.clear()
        self._hold.release()
        # A prompt that expands to fewer tokens than it did is refused, since its routing would start past its end.
        may_be_other = isinstance(failure, Refusal) and failure.status == 400 and "routed_experts" in failure.message
        if not ((may_be_other or isinstance(failure, OtherPrompt)) and completion.forget_known()):
            completion.restarts += self.calls.was_discarded(failure)
            await self.calls.failed(failure, [each.attachment for each in completion.plan.tail.placeholders])

    async def _set_aside(self, completion: Completion, generation: Generation) -> None:
        """A weight update cuts all replies at once, and can last minutes. Their routing waits on the disk."""
        if not completion.token_ids:  # the reply starts again
            generation.rows.clear()
        for at, rows in enumerate(generation.rows):
            if len(rows.data) > FREE:
                generation.rows[at] = await self._rollout.spool(rows, self._spools)
        self._hold.release()
