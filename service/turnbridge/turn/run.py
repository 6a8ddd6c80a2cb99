"""The steps of one turn: render the tail, plan, sample and check, parse the reply, store."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from functools import partial

from blake3 import blake3
from msgspec import structs

from turnbridge.chat import Call, Message, join_messages
from turnbridge.concurrency import TEXT_COST, offload
from turnbridge.engine.client import Session
from turnbridge.engine.protocol import EngineInfo, LacksPlugin
from turnbridge.errors import Damaged, EngineUnavailable, InvalidRequest, TooLarge, UnsupportedContent
from turnbridge.history.digests import digest_messages, digest_tail, either
from turnbridge.logs import fields
from turnbridge.media import MediaFile
from turnbridge.render import ReplyParser
from turnbridge.render.types import Reply, Tail
from turnbridge.rollout.records import TurnRecord
from turnbridge.rollout.tree import Branch, Digest, Node
from turnbridge.speech.plan import plan_speech
from turnbridge.speech.reply import checked_speech, wire_speech
from turnbridge.store import Rollout
from turnbridge.turn.checks import Generation
from turnbridge.turn.completion import NOTHING_KNOWN, Completion, KnownPrompt
from turnbridge.turn.plan import (
    Plan,
    Prompt,
    SpecialTokens,
    StoredTurn,
    TurnRequest,
    check_modalities,
    resolve_sampling,
)
from turnbridge.turn.prefill import with_prefill
from turnbridge.turn.rebuild import rebuilt_if_due
from turnbridge.turn.sampler import Context, Sampler
from turnbridge.turn.sharing import Siblings, known_from_store
from turnbridge.wire.arrays import to_json
from turnbridge.wire.rollouts import STREAM_INTERVAL
from turnbridge.wire.sampling import Sampling, StructuredOutputs
from turnbridge.wire.speech import SpeechOptions
from turnbridge.wire.tokens import TurnDelta

log = logging.getLogger(__name__)

_KEPT_ROUTING = 2**20
"""Routing up to this size stays in memory for the reply. More is read back from the store as it is written out."""


def _finished(parser: ReplyParser, completion: Completion) -> tuple[Reply, TurnDelta]:
    is_cut = completion.finish_reason == "length"
    return parser.finish(None if is_cut else completion.stop_reason, is_cut)


class TurnRun:
    def __init__(
        self, context: Context, rollout: Rollout, request: TurnRequest, turn_id: str, siblings: Siblings | None = None
    ) -> None:
        self.is_storing = False
        """Once this is set, the run must not be cancelled."""
        self._renderer, self._settings, self._metrics = context.renderer, context.settings, context.metrics
        self._rollout = rollout
        self._request = request
        self._turn_id = turn_id
        self._siblings = siblings
        self._sampler = Sampler(context, rollout, self._session(), request.files)

    @property
    def engine_seconds(self) -> float:
        return self._sampler.seconds

    async def steps(self) -> AsyncGenerator[Prompt | TurnDelta | StoredTurn]:
        """The prompt once it is checked, then the deltas of a streamed reply, then the stored turn."""
        rollout, request = self._rollout, await self._prepare()
        with rollout.tree.reserve_position(request.parent) as position, closing(self._sampler):
            plan, known = await self._plan(position)
            completion = Completion(plan, self._renderer.decode, known)
            parser = self._parser(plan)
            if request.prefill and plan.tail.num_prefilled:
                parser.resume(plan.prefilled_ids)
                parser.forget(request.prefill)

            has_begun = False
            async with aclosing(self._sampler.sample(completion, is_streamed=request.stream)) as pieces:
                async for generation, delta in pieces:
                    if not has_begun:
                        has_begun = True
                        yield self._prompt(plan, generation)
                    if request.stream:
                        text = parser.feed(delta.token_ids, goes_on=generation.goes_on)
                        yield structs.replace(delta, reasoning_content=text.reasoning_content, content=text.content)
                    else:
                        parser.add(delta.token_ids)

            reply, rest = _finished(parser, completion)
            if request.stream and (rest.reasoning_content or rest.content):
                yield rest
            stored = await self._store(completion, reply, position)
        yield stored

    async def count_prompt(self) -> int:
        """The expanded tokens that the prompt would have. Measuring new media takes one engine call."""
        await self._prepare()
        with closing(self._sampler):
            plan = await self._render_plan(b"")
            if not plan.tail.placeholders:
                return plan.branch.num_tokens + len(plan.tail.token_ids)
            return (await self._sampler.measure(plan, NOTHING_KNOWN)).num_prompt

    # Render and plan

    async def _prepare(self) -> TurnRequest:
        if self._siblings:
            own, shared = self._request, await self._siblings.request.get(self._prepared)
            self._request = structs.replace(shared, sampling=own.sampling, key=own.key, fingerprint=own.fingerprint)
        else:
            self._request = await self._prepared()
        return self._request

    async def _prepared(self) -> TurnRequest:
        rollout, request = self._rollout, self._request
        rollout.require_same_model()
        if not (request.messages or request.continues):
            raise InvalidRequest("A turn needs at least one message.", "messages")
        if request.parent is not None and request.parent in await rollout.damaged_turns():
            raise Damaged(f"Turn {request.parent} or one before it is damaged. Go on from an intact turn.", "parent")
        if request.continues:
            request = await with_prefill(request, rollout)
        may_rebuild = rollout.options.media_window or rollout.options.earlier_reasoning == "template"
        if may_rebuild and not request.extends_reply:
            request = await rebuilt_if_due(request, rollout, self._renderer)
        return request

    async def _plan(self, position: bytes) -> tuple[Plan, KnownPrompt]:
        if self._siblings is None:
            return await self._plan_prompt(position)
        plan, known = await self._siblings.plan.get(partial(self._plan_prompt, position))
        sampling, speech = self._sampling(position, plan.engine)
        return structs.replace(plan, sampling=structs.replace(plan.sampling, seed=sampling.seed), speech=speech), known

    async def _plan_prompt(self, position: bytes) -> tuple[Plan, KnownPrompt]:
        """The plan, and what need not be fetched for it."""
        rollout, request, sampler = self._rollout, self._request, self._sampler
        plan, known = await self._render_plan(position), NOTHING_KNOWN
        if rollout.tree.children[request.parent]:
            digests = self._digests(plan.branch)
            known = await known_from_store(plan, request.parent, digests, request.fork, rollout, sampler.calls)
        if self._siblings:
            known = await self._siblings.prefill(plan, known, sampler, rollout)
        return plan, known

    @property
    def _is_spoken(self) -> bool:
        return bool(self._rollout.options.speech if self._request.speech is None else self._request.speech)

    def _sampling(self, position: bytes, engine: EngineInfo) -> tuple[Sampling, SpeechOptions | None]:
        rollout, request = self._rollout, self._request
        seed_salt = b"%s/%d" % (position, rollout.seed_index) if rollout.seed_index else position
        accept_raw = self._settings.logprobs_mode == "raw_logprobs"
        sampling = resolve_sampling(request, rollout.options, seed_salt, engine, accept_raw=accept_raw)
        return sampling, plan_speech(request, rollout.options, seed_salt, engine.talker) if self._is_spoken else None

    async def _render_plan(self, position: bytes) -> Plan:
        rollout, request, renderer, settings = self._rollout, self._request, self._renderer, self._settings
        if request.files:
            await rollout.media.mend(request.files.values())
        branch = await rollout.branch(request.parent) if request.parent else Branch(request.setup)
        try:
            engine = await self._sampler.ready()
        except EngineUnavailable as error:
            if isinstance(error.__cause__, LacksPlugin) and self._is_spoken:
                raise UnsupportedContent(error.message, "speech") from error
            raise
        sampling, speech = self._sampling(position, engine)

        room = engine.context_length - branch.num_tokens
        cost = TEXT_COST * (request.text_size + (0 if request.parent else len(to_json(request.setup))))
        tail = await offload(cost, self._render, branch, room)
        if len(branch.media) + len(tail.placeholders) > settings.max_media:
            raise TooLarge(f"A branch may hold {settings.max_media} media items (max_media).", "messages")
        check_modalities(branch, tail, engine)
        if grammar := self._grammar(branch, tail):
            sampling = structs.replace(sampling, structured_outputs=grammar)
        return Plan(
            branch=branch,
            tail=tail,
            sampling=sampling,
            special=SpecialTokens.of(renderer),
            engine=engine,
            budget=rollout.options.max_context_tokens,
            num_top_logprobs=max(rollout.options.top_logprobs or 0, request.num_top_logprobs),
            budget_is_context=request.is_from_harness,
            bans_phrases=any(len(renderer.encode(word.lstrip())) > 1 for word in sampling.bad_words or ()),
            speech=speech,
        )

    def _render(self, branch: Branch, room: int) -> Tail:
        request, renderer = self._request, self._renderer
        if request.extends_reply and branch.previous:
            more = request.messages[0] if request.messages else Message("assistant")
            return renderer.render_continuation(more, branch.previous, max_tokens=room)
        render = renderer.render_prefill if request.prefill else renderer.render
        return render(branch.setup, request.messages, branch.previous, max_tokens=room)

    def _grammar(self, branch: Branch, tail: Tail) -> StructuredOutputs | None:
        if (must := self._request.constraint) is None:
            return None
        if must.schema is None:
            return self._renderer.call_grammar(branch.setup, must.names, parallel=must.parallel, tail=tail)
        return self._renderer.answer_grammar(branch.setup, must.schema, must.names, parallel=must.parallel, tail=tail)

    def _parser(self, plan: Plan) -> ReplyParser:
        keeps_stop = self._request.keeps_stop_string
        return self._renderer.parser(plan.branch.setup, plan.tail, plan.sampling.stops, keeps_stop=keeps_stop)

    # Sample

    def _session(self) -> Session:
        options, request = self._rollout.options, self._request
        salt = options.cache_salt
        if request.cache_salt:
            salt = blake3(to_json([salt, request.cache_salt])).hexdigest()
        return Session(
            rollout_id=self._rollout.id,
            group=options.group,
            adapter=options.adapter,
            cache_salt=salt,
            priority=options.priority,
            trace=request.trace,
            stream_interval=(options.stream_interval or STREAM_INTERVAL) if request.stream else None,
        )

    def _prompt(self, plan: Plan, generation: Generation) -> Prompt:
        assert generation.tail is not None
        model, tail = self._sampler.calls.session.adapter or plan.engine.model, generation.tail.token_ids
        return Prompt(model, plan.branch.expanded, tail, plan.branch.num_tokens + len(tail))

    # Store

    async def _store(self, completion: Completion, reply: Reply, position: bytes) -> StoredTurn:
        rollout, plan, routing = self._rollout, completion.plan, completion.routing
        record, spoken = self._record(completion, reply), list[MediaFile]()
        if plan.speech:
            sent = completion.speech
            speech, spoken = await offload(len(sent), checked_speech, sent, plan.speech, plan.engine.talker)
            record = structs.replace(record, speech=speech)
        node = self._node(record, plan.branch, position)
        async with rollout.lock:
            self.is_storing = True
            await rollout.append(node, record, routing, [*self._request.files.values(), *spoken], plan.branch)
        self._report(record)
        if len(routing) == 1 and len(routing[0].data) <= _KEPT_ROUTING and not self._siblings:
            record = record.with_routing(routing[0].data)
        return StoredTurn(record, wire_speech(record, *spoken) if spoken else None)

    def _record(self, completion: Completion, reply: Reply) -> TurnRecord:
        assert completion.finish_reason
        plan, request = completion.plan, self._request
        calls = self._with_ids(reply.calls, plan.branch)
        return TurnRecord(
            id=self._turn_id,
            parent=request.parent,
            created_at=time.time(),
            setup=None if request.parent else request.setup,
            messages=self._renderer.in_call_order(request.messages, plan.branch.previous),
            reply=Message("assistant", (reply.content,) if reply.content else (), reply.reasoning, calls),
            carry=reply.carry,
            tokens=completion.tokens(),
            finish_reason="tool_calls" if calls and completion.finish_reason == "stop" else completion.finish_reason,
            stop_reason=completion.stop_reason,
            sampling=structs.replace(plan.sampling, max_tokens=completion.max_tokens),
            logprobs_mode=plan.engine.logprobs_mode,
            num_cached=completion.num_cached,
            fork=request.fork,
            call_errors=reply.call_errors,
            other_parents=request.other_parents,
            is_restricted=request.is_restricted,
            restarts=completion.restarts,
            prefill=request.prefill,
            whole=request.prefill and self._whole(request.prefill, calls, completion),
            extends_reply=request.extends_reply,
            label=request.label,
            model=plan.engine.model,
            adapter=self._sampler.calls.session.adapter,
        )

    def _whole(self, prefill: Message, calls: tuple[Call, ...], completion: Completion) -> Message | None:
        """The prefill and the reply, read as one text. None if that would lose a prefill's media or give a new call."""
        parser = self._parser(completion.plan)
        parser.resume(completion.plan.prefilled_ids)
        parser.add(completion.token_ids)
        read, _ = _finished(parser, completion)
        if any(prefill.attachments) or len(read.calls) != len(prefill.calls + calls):
            return None
        return Message("assistant", (read.content,) if read.content else (), read.reasoning, prefill.calls + calls)

    def _with_ids(self, calls: tuple[Call, ...], branch: Branch) -> tuple[Call, ...]:
        """A call keeps the id that the model wrote, unless it wrote none or the branch has that id already."""
        taken, named = {"", *(call.id for message in self._request.messages for call in message.calls)}, []
        for index, call in enumerate(calls):
            if call.id in taken or call.id in branch.call_ids:
                call = structs.replace(call, id=self._renderer.new_call_id(f"{self._turn_id}/{index}"))
            named.append(call)
            taken.add(call.id)
        return tuple(named)

    def _digests(self, branch: Branch) -> list[Digest]:
        digests = self._request.digests or digest_tail(self._request.messages, branch, self._renderer.split_reasoning)
        self._request = structs.replace(self._request, digests=digests)  # a fork needs them twice
        return digests

    def _node(self, record: TurnRecord, branch: Branch, position: bytes) -> Node:
        """With the digests by which a resent history will find this turn."""
        request, split, tools = self._request, self._renderer.split_reasoning, branch.setup.tools
        before = request.prefill or request.messages[-1]
        (reply,), joined = digest_messages([record.reply], (), split, tools), None
        if before.role == "assistant":
            spellings = [join_messages([before, record.reply]), *filter(None, [record.whole])]
            joined = either(digest_messages(spellings, (), split, tools))
        return Node(
            id=record.id,
            parent=record.parent,
            position=position,
            digests=[*self._digests(branch), reply],
            joined=joined,
            rebuilt=request.rebuilt,
            extends_reply=record.extends_reply,
            call_ids=tuple(call.id for call in record.reply.calls),
            fork=record.fork,
            label=record.label,
            key=request.key,
            fingerprint=request.fingerprint,
            attempt=request.attempt,
        )

    def _report(self, record: TurnRecord) -> None:
        tokens, metrics = record.tokens, self._metrics
        metrics.turns.labels("ok").inc()
        metrics.history_tokens.inc(tokens.start)
        metrics.tail_tokens.inc(tokens.first_sampled - tokens.start)
        metrics.sampled_tokens.inc(tokens.num_sampled)
        metrics.engine_seconds.observe(self.engine_seconds)
        if record.fork:
            metrics.forks.labels(record.fork.reason).inc()
        line = fields(
            rollout=self._rollout.id,
            turn=record.id,
            parent=record.parent,
            prompt_tokens=tokens.first_sampled,
            sampled_tokens=tokens.num_sampled,
            finish_reason=record.finish_reason,
            fork=record.fork and record.fork.reason,
            engine_seconds=round(self.engine_seconds, 4),
        )
        log.info("turn stored", extra=line)
