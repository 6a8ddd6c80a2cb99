"""The parts of one running service, and the operations on a rollout that involve more than one of them."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, get_args

from turnbridge.concurrency import TEXT_COST, offload
from turnbridge.engine.client import Session
from turnbridge.engine.policy import Policy
from turnbridge.engine.pool import EnginePool
from turnbridge.engine.retries import EngineCalls
from turnbridge.errors import Draining, InvalidRequest, RolloutFinished, RolloutNotFound
from turnbridge.expiry import expire
from turnbridge.history.digests import digest
from turnbridge.logs import fields
from turnbridge.metrics import Metrics
from turnbridge.render import Renderer
from turnbridge.render.model_files import load_model_files
from turnbridge.rollout.records import ModelIdentity
from turnbridge.settings import Settings
from turnbridge.speech.plan import resolve_speech
from turnbridge.store import Rollout, Store
from turnbridge.turn.inflight import TurnsInFlight
from turnbridge.turn.plan import check_sampling
from turnbridge.turn.sampler import Context
from turnbridge.turn.trial import MediaTrial
from turnbridge.wire.arrays import to_json
from turnbridge.wire.policy import EngineState
from turnbridge.wire.rollouts import FinishRequest, RolloutOptions, RolloutSummary

log = logging.getLogger(__name__)

_LAG_INTERVAL = 0.25
_ARCHITECTURE_KEYS = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size"),
    *("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"),
)


def load_renderer(settings: Settings) -> Renderer:
    files = load_model_files(
        settings.model,
        revision=settings.revision,
        tokenizer_name=settings.tokenizer,
        tokenizer_revision=settings.tokenizer_revision,
        trust_remote_code=settings.trust_remote_code,
    )
    return Renderer(files, settings.profile, settings.chat_template)


def _identify(renderer: Renderer) -> ModelIdentity:
    """The architecture is the model's type and its language model's sizes, which saving a checkpoint again keeps."""
    config: dict[str, Any] = renderer.config
    text = config.get("thinker_config") or config
    text = text.get("text_config") or text.get("llm_config") or text
    sizes = [text[key] for key in _ARCHITECTURE_KEYS if text.get(key)]
    architecture = digest([config.get("model_type"), sizes]).hex()
    return ModelIdentity(**renderer.fingerprint, architecture=architecture, media_types=renderer.mm_token_type_id_map)


class Service:
    """Make it inside the running event loop, and `close` it there."""

    def __init__(self, settings: Settings, renderer: Renderer, engine_urls: Sequence[str]) -> None:
        self.settings = settings
        self.renderer = renderer
        self.is_draining = False
        if renderer.no_media:
            log.warning("the model is served for text only", extra=fields(cause=renderer.no_media))
        self.store = store = Store(settings, _identify(renderer))
        self.metrics = metrics = Metrics()
        policy = Policy(store, waits_for_version=settings.wait_for_policy)
        self.engines = engines = EnginePool(engine_urls, policy, renderer, settings, metrics, MediaTrial)
        self.context = Context(renderer, engines, settings, metrics)
        self.turns = TurnsInFlight(self.context, store)

        def count_engines(state: EngineState) -> int:
            return sum(engines.state_of(engine) == state for engine in engines.engines)

        for state in get_args(EngineState):
            metrics.engines.labels(state).set_function(partial(count_engines, state))
        metrics.engine_up.set_function(lambda: engines.info is not None)
        metrics.rollouts.set_function(lambda: store.totals()[0])
        metrics.stored_bytes.set_function(lambda: store.totals()[1])
        metrics.free_bytes.set_function(store.free_bytes)
        metrics.min_free_bytes.set(settings.min_free_bytes)
        metrics.cache_bytes.set_function(lambda: store.cached_bytes)
        self._background = [asyncio.create_task(self._measure_lag())]
        if settings.idle_ttl:
            self._background.append(asyncio.create_task(expire(settings.idle_ttl, store, self.delete, metrics)))

    def stop_turns(self) -> None:
        self.is_draining = True
        self.turns.cancel(Draining("The service is shutting down."))

    async def close(self) -> None:
        self.stop_turns()
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, *self.turns.tasks(), return_exceptions=True)
        await self.engines.close()
        self.turns.failed_attempts.save()
        self.store.close()

    def engine_calls(self, session: Session) -> "closing[EngineCalls]":
        return closing(EngineCalls(self.engines, session, self.settings, self.metrics))

    async def create(self, options: RolloutOptions) -> str:
        if options.group_size is not None and options.group is None:
            raise InvalidRequest("group_size needs a group.", "group_size")
        await offload(TEXT_COST * len(to_json(options.setup)), self.renderer.check_setup, options.setup)
        if options.sampling:
            check_sampling(options.sampling, self.engines.info)
        if options.speech and (engine := self.engines.info):
            resolve_speech(options.speech, engine.talker)
        rollout_id = self.store.create(options)
        log.info("rollout created", extra=fields(rollout=rollout_id))
        return rollout_id

    async def finish(self, rollout: Rollout, request: FinishRequest) -> RolloutSummary:
        async with rollout.lock:
            rollout.finish(request)
            self.turns.cancel(RolloutFinished(f"Rollout {rollout.id} was finished while this turn ran."), rollout.id)
            self.engines.release(rollout.id)
            log.info("rollout finished", extra=fields(rollout=rollout.id))
            return rollout.summary()

    async def delete(self, rollout: Rollout) -> None:
        async with rollout.lock:
            freed = rollout.delete()
            self.turns.cancel(RolloutNotFound(f"Rollout {rollout.id} was deleted while this turn ran."), rollout.id)
            self.engines.release(rollout.id)
        log.info("rollout deleted", extra=fields(rollout=rollout.id))
        await freed

    async def _measure_lag(self) -> None:
        while True:
            due = time.perf_counter() + _LAG_INTERVAL
            await asyncio.sleep(_LAG_INTERVAL)
            self.metrics.loop_lag.observe(max(time.perf_counter() - due, 0))
