"""The one way that a turn goes: render, plan, engine, check, store."""

import asyncio
import logging
import time

from msgspec import structs

from turnbridge.bridge.flight import Ask, Flight, ReplyForm
from turnbridge.bridge.generation import Generation
from turnbridge.bridge.live import LiveRollout
from turnbridge.bridge.offload import HEAVY, TEXT_COST, offload
from turnbridge.bridge.patience import Patience
from turnbridge.bridge.reasoning import follow_template
from turnbridge.chat import Call, Message, Setup
from turnbridge.engine.client import Caller, Engine
from turnbridge.errors import EngineUnavailable, InvalidRequest, TooLarge
from turnbridge.logs import fields
from turnbridge.metrics import Metrics
from turnbridge.render import Renderer
from turnbridge.render.types import Reply, Tail
from turnbridge.rollout.branch import Branch
from turnbridge.rollout.draft import Draft
from turnbridge.rollout.flatten import StoredTurn, wire_turn
from turnbridge.rollout.marks import Mark, mark_messages, mark_setup
from turnbridge.rollout.plan import ModelTokens, Plan, mix_seed, settle_sampling
from turnbridge.rollout.records import TurnRecord
from turnbridge.rollout.tree import Node
from turnbridge.settings import Settings
from turnbridge.store import Store
from turnbridge.wire.arrays import to_json
from turnbridge.wire.sampling import Sampling, StructuredOutputs
from turnbridge.wire.tokens import Turn, TurnDelta

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, renderer: Renderer, engine: Engine, store: Store, settings: Settings, metrics: Metrics) -> None:
        self._renderer = renderer
        self._engine = engine
        self._store = store
        self._settings = settings
        self._metrics = metrics
        self._model = ModelTokens(
            renderer.stop_token_ids, renderer.banned_words, renderer.placeholder_ids, renderer.mm_token_type_id_map
        )

    async def run(self, rollout: LiveRollout, ask: Ask, flight: Flight) -> Turn:
        patience = Patience(self._engine, self._settings, self._metrics)
        ask = await follow_template(rollout, ask, self._renderer)
        flight.place = rollout.free_place(ask.parent)
        draft = Draft(await self._plan(rollout, ask, flight, patience), self._renderer.decode)
        reply = await self._sample(rollout, ask, flight, draft, patience)
        turn = self._assemble(ask, flight.turn_id, draft, reply)
        await self._keep(rollout, ask, flight, turn, draft.plan.branch)
        self._report(rollout, turn.record, flight)
        return wire_turn(turn, rollout.options.train_constrained)

    async def count_prompt(self, rollout: LiveRollout, ask: Ask) -> int:
        """The expanded tokens that this turn's prompt would have. New media takes one engine call to measure."""
        patience, scratch = Patience(self._engine, self._settings, self._metrics), Flight("", None, None)
        ask = await follow_template(rollout, ask, self._renderer)
        plan = await self._plan(rollout, ask, scratch, patience)
        if not plan.tail.placeholders:
            return plan.branch.num_tokens + len(plan.tail.token_ids)
        one_token = Sampling(max_tokens=1, temperature=1.0, top_k=1)
        draft = Draft(structs.replace(plan, sampling=one_token, budget=None), self._renderer.decode)
        await self._sample(rollout, structs.replace(ask, stream=False), scratch, draft, patience)
        return draft.num_prompt

    async def _plan(self, rollout: LiveRollout, ask: Ask, flight: Flight, patience: Patience) -> Plan:
        if not ask.messages:
            raise InvalidRequest("A turn needs at least one message.", "messages")
        branch = await rollout.branch(ask.parent) if ask.parent else Branch(ask.setup)
        began = time.perf_counter()
        facts = await patience.facts()
        flight.engine_seconds += time.perf_counter() - began
        sampling = (rollout.options.sampling or Sampling()).overridden_by(ask.sampling)
        if sampling.seed == -1:  # vLLM's spelling of no seed
            sampling = structs.replace(sampling, seed=None)
        elif sampling.seed is not None and ask.sampling.seed is None:
            sampling = structs.replace(sampling, seed=mix_seed(sampling.seed, flight.place or b""))
        sampling = settle_sampling(sampling, facts, accept_raw=self._settings.logprobs_mode == "raw_logprobs")
        room = facts.context_length - branch.num_tokens
        cost = TEXT_COST * (ask.text_size + (0 if ask.parent else len(to_json(ask.setup))))
        tail = await offload(cost, self._renderer.render, branch.setup, ask.messages, branch.previous, max_tokens=room)
        if len(branch.media) + len(tail.placeholders) > self._settings.max_media:
            raise TooLarge(f"A branch may hold {self._settings.max_media} media items (max_media).", "messages")
        if ask.form:
            sampling = structs.replace(sampling, structured_outputs=self._grammar(ask.form, branch.setup, tail))
        return Plan(branch, tail, sampling, self._model, facts, rollout.options.max_context_tokens)

    def _grammar(self, form: ReplyForm, setup: Setup, tail: Tail) -> StructuredOutputs:
        if form.schema is None:
            return self._renderer.call_grammar(setup, form.names, parallel=form.parallel, tail=tail)
        return self._renderer.answer_grammar(setup, form.schema, form.names, parallel=form.parallel, tail=tail)

    async def _sample(self, rollout: LiveRollout, ask: Ask, flight: Flight, draft: Draft, patience: Patience) -> Reply:
        plan = draft.plan
        parser = self._renderer.parser(plan.branch.setup, plan.tail, plan.sampling.stops)

        async def url_of(media_hash: str) -> bytes:
            if file := ask.files.get(media_hash):
                return await offload(len(file.data), lambda: file.url)
            return await asyncio.to_thread(lambda: self._store.files.read_media(media_hash).url)

        def show(num_prompt: int, token_ids: list[int], logprobs: list[float]) -> None:
            text = parser.feed(token_ids)
            flight.num_prompt = num_prompt
            flight.publish(TurnDelta(token_ids, logprobs, text.reasoning, text.content))

        caller = Caller(rollout.id, rollout.options, ask.trace, url_of, ask.stream)
        generation = Generation(draft, caller, self._engine, patience, self._metrics)
        began = time.perf_counter()
        try:
            async with asyncio.timeout(self._settings.turn_timeout):
                await generation.run(show if ask.stream else None)
        except TimeoutError:
            limit = self._settings.turn_timeout
            raise EngineUnavailable(f"The engine did not end the reply in {limit:g} s (turn_timeout).") from None
        flight.engine_seconds += time.perf_counter() - began - generation.checking_seconds
        if not ask.stream:
            parser.feed(draft.token_ids)
        is_cut = draft.finish_reason == "length"
        reply, rest = parser.finish(None if is_cut else draft.stop_reason, is_cut)
        if ask.stream and (rest.reasoning or rest.content):
            flight.publish(TurnDelta([], [], rest.reasoning, rest.content))
        return reply

    def _assemble(self, ask: Ask, turn_id: str, draft: Draft, reply: Reply) -> StoredTurn:
        assert draft.finish_reason
        plan, (tokens, routing) = draft.plan, draft.tokens()
        calls = self._name_calls(reply.calls, turn_id, plan.branch, ask.messages)
        record = TurnRecord(
            id=turn_id,
            parent=ask.parent,
            created_at=time.time(),
            setup=None if ask.parent else ask.setup,
            messages=ask.messages,
            reply=Message("assistant", (reply.content,) if reply.content else (), reply.reasoning, calls),
            carry=reply.carry,
            tokens=tokens,
            finish_reason="tool_calls" if calls and draft.finish_reason == "stop" else draft.finish_reason,
            stop_reason=draft.stop_reason,
            sampling=structs.replace(plan.sampling, max_tokens=draft.max_tokens),
            logprobs_mode=plan.engine.logprobs_mode,
            num_cached=draft.num_cached,
            fork=ask.fork,
            call_errors=reply.call_errors,
        )
        return StoredTurn(record, routing)

    def _name_calls(
        self, calls: tuple[Call, ...], turn_id: str, branch: Branch, tail: list[Message]
    ) -> tuple[Call, ...]:
        taken, named = {"", *(call.id for message in tail for call in message.calls)}, []
        for index, call in enumerate(calls):
            is_taken = call.id in taken or call.id in branch.call_ids
            named.append(
                structs.replace(call, id=self._renderer.new_call_id(f"{turn_id}/{index}")) if is_taken else call
            )
            taken.add(named[-1].id)
        return tuple(named)

    def _marks(self, ask: Ask, branch: Branch, reply: Message) -> list[Mark]:
        split, tools = self._renderer.split_reasoning, branch.setup.tools
        if ask.marks is not None:
            return ask.marks + mark_messages([reply], (), split, tools)
        calls = branch.previous.reply.calls if branch.previous else ()
        marks = mark_messages([*ask.messages, reply], calls, split, tools)
        return marks if ask.parent else [mark_setup(ask.setup), *marks]

    async def _keep(self, rollout: LiveRollout, ask: Ask, flight: Flight, turn: StoredTurn, branch: Branch) -> None:
        store, record, media = self._store, turn.record, list(ask.files.values())
        marks = self._marks(ask, branch, record.reply)
        assert flight.place is not None
        async with rollout.lock:
            flight.is_storing = True
            new_media = [file for file in media if not store.index.has_media(file.hash)]
            cost = HEAVY if self._settings.fsync else ask.size + len(turn.routing or b"")
            written = await offload(cost, store.write, rollout.row, rollout.tree.end, turn, new_media)
            extents = (written.record, written.routing)
            node = Node(record.id, record.parent, flight.place, marks, record.fork, ask.key, ask.fingerprint, *extents)
            store.commit(rollout.row, node, written, media, delivered=bool(flight.watchers))
            rollout.add(node, branch.extended([record]))
            if not flight.watchers:
                rollout.tree.undelivered.add(node.id)
            if record.parent in rollout.tree.undelivered:  # somebody has seen it after all
                rollout.set_delivered(record.parent, True)

    def _report(self, rollout: LiveRollout, record: TurnRecord, flight: Flight) -> None:
        tokens, metrics = record.tokens, self._metrics
        metrics.turns.labels("ok").inc()
        metrics.history_tokens.inc(tokens.start)
        metrics.tail_tokens.inc(tokens.first_sampled - tokens.start)
        metrics.sampled_tokens.inc(tokens.num_sampled)
        metrics.engine_seconds.observe(flight.engine_seconds)
        if record.fork:
            metrics.forks.labels(record.fork.reason).inc()
        line = fields(
            rollout=rollout.id,
            turn=record.id,
            parent=record.parent,
            prompt_tokens=tokens.first_sampled,
            sampled_tokens=tokens.num_sampled,
            finish_reason=record.finish_reason,
            fork=record.fork and record.fork.reason,
            engine_seconds=round(flight.engine_seconds, 4),
        )
        log.info("turn stored", extra=line)
