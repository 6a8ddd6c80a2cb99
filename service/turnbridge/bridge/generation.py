"""Get one whole reply out of an engine that may be paused, aborted or restarted on the way."""

import time
from collections.abc import Callable

from turnbridge.bridge.patience import Patience
from turnbridge.engine.client import Caller, Engine
from turnbridge.engine.http import Unreachable
from turnbridge.engine.refusals import blame, explain
from turnbridge.engine.wire import Refusal
from turnbridge.errors import EngineUnavailable
from turnbridge.metrics import Metrics
from turnbridge.rollout.answer import Answer
from turnbridge.rollout.draft import Draft
from turnbridge.rollout.exchange import Chunk, Query

Show = Callable[[int, list[int], list[float]], None]
"""Takes the prompt's length, and checked tokens with their logprobs."""


class Generation:
    def __init__(self, draft: Draft, caller: Caller, engine: Engine, patience: Patience, metrics: Metrics) -> None:
        self.checking_seconds = 0.0
        """The part of `run` that was our own work."""
        self._draft = draft
        self._caller = caller
        self._engine = engine
        self._patience = patience
        self._metrics = metrics
        self._num_shown = 0

    async def run(self, show: Show | None) -> None:
        draft = self._draft
        while not draft.finish_reason:
            if await self._patience.facts() != draft.plan.engine:
                raise EngineUnavailable("The engine came back with other flags while this turn ran.")
            is_measuring = draft.is_measuring
            query, answer = draft.ask()
            if not await self._call(query, answer, None if is_measuring else show):
                continue
            draft.accept(answer)
            if is_measuring and show and draft.token_ids:
                self._show(show, answer, answer.token_ids, answer.logprobs)
            self._require_shown_kept("The engine aborted a reply that cannot be resumed without changing its odds.")
            if answer.finish_reason == "abort":
                self._metrics.retries.labels("abort").inc()
            if answer.token_ids:
                self._patience.made_progress()
            else:
                await self._patience.paused(draft.plan.engine)

    async def _call(self, query: Query, answer: Answer, show: Show | None) -> bool:
        """False when the call failed and should be made again."""
        facts = self._draft.plan.engine

        def receive(chunk: Chunk) -> None:
            began = time.perf_counter()
            answer.add(chunk)
            if show and chunk.token_ids:
                self._show(show, answer, chunk.token_ids, chunk.logprobs)
            self.checking_seconds += time.perf_counter() - began

        try:
            # A bare 500 follows a request that was rejected late, and sending its media again mends that.
            with_data = self._patience.num_server_errors > 0
            await self._engine.generate(query, facts, self._caller, receive, with_data=with_data)
        except (Unreachable, Refusal) as error:
            # The routing rows and weight versions of a broken stream's tokens never came.
            self._require_shown_kept(f"The stream broke off. {explain(error)}")
            if await self._patience.outlasts(error, facts):
                return False
            assert isinstance(error, Refusal)
            raise blame(error, query.new_media, self._caller.options.adapter) from error
        return True

    def _show(self, show: Show, answer: Answer, token_ids: list[int], logprobs: list[float]) -> None:
        assert answer.tail is not None
        self._num_shown += len(token_ids)
        show(self._draft.plan.branch.num_tokens + len(answer.tail.token_ids), token_ids, logprobs)

    def _require_shown_kept(self, why: str) -> None:
        if self._num_shown > len(self._draft.token_ids):
            raise EngineUnavailable(why)
