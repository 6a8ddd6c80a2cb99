"""`turnbridge check` on an engine: short rollouts through a service of its own, each audited on that engine."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Struct

from turnbridge.api.server import listening
from turnbridge.chat import Modality, Setup
from turnbridge.client import AsyncClient, AsyncRollout, Sample, Turn, tool_result, user
from turnbridge.engine.errors import explain
from turnbridge.engine.launcher import ChildEngine, is_moe
from turnbridge.engine.pool import Engine
from turnbridge.engine.protocol import EngineFailure, EngineInfo, Unreachable
from turnbridge.engine.sockets import EngineHttp, ReadAhead
from turnbridge.errors import (
    BridgeError,
    ContextLengthExceeded,
    EngineError,
    InvalidRequest,
    StartupError,
    UnsupportedContent,
)
from turnbridge.render import Renderer
from turnbridge.render.prompt.template import TOOL
from turnbridge.service import Service
from turnbridge.settings import Settings
from turnbridge.turn.trial import tiny_file

Json = dict[str, Any]
Verdict = Literal["ok", "skip", "warn", "FAIL"]

_REPLY_TOKENS, _CALL_TOKENS = 8, 128
_CALL: Json = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "search", "arguments": "{}"}}
_LEAST_ROUTING = 0.5
"""Rounding changes a few of the experts that are chosen. Rows that are out of place change nearly all."""


class Finding(Struct, frozen=True):
    verdict: Verdict
    subject: str
    detail: str


class _Scenario(Struct, frozen=True):
    """The new messages of each turn."""

    name: str
    tails: list[list[Json]]
    options: Json = {}
    sampling: Json = {}
    """For the first turn."""
    streams: bool = False
    asks_chat_route: bool = True


_SPOKEN = _Scenario(
    "spoken replies", [[user("Say hello.")], [user("Again.")]], {"speech": {"sampling": {"max_tokens": _REPLY_TOKENS}}}
)


class _Prompted(Struct):
    prompt_token_ids: list[int]


async def check_engine(settings: Settings, renderer: Renderer, max_gap: float, show: Callable[[Finding], None]) -> None:
    """Without an `engine_url` it starts vLLM. Raises `StartupError` if the engine does not become ready."""
    async with AsyncExitStack() as stack:
        child = None if settings.engine_url else ChildEngine(settings, renderer.config, renderer.engine_flags)
        if child:
            stack.push_async_callback(child.stop)
            await child.start()
        service = Service(settings, renderer, [child.url] if child else settings.engine_url)
        stack.push_async_callback(service.close)
        (engine,) = service.engines.engines
        info = await _until_ready(engine, child)
        server = await stack.enter_async_context(listening(service))
        client = await stack.enter_async_context(AsyncClient(server.url, settings.api_key, retry_for=0))
        async for finding in _EngineCheck(service, engine, info, client, max_gap).findings():
            show(finding)


async def _until_ready(engine: Engine, child: ChildEngine | None) -> EngineInfo:
    while True:
        try:
            return await engine.probing()
        except (EngineFailure, EngineError) as error:
            if not (child and isinstance(error, Unreachable)):
                raise StartupError(explain(error)) from error
        with suppress(TimeoutError):
            raise StartupError(await asyncio.wait_for(child.wait(), 1))


def _part(modality: Modality, number: int = 0) -> Json:
    return {"type": f"{modality}_url", f"{modality}_url": {"url": tiny_file(modality, number).url.decode()}}


def _scenarios(renderer: Renderer, modalities: list[Modality]) -> Iterator[_Scenario]:
    more, brief = [user("Say more.")], [{"role": "system", "content": "Be brief."}]
    opening = [*brief * ("system" in renderer.abilities.roles), user("Name a colour.")]
    yield _Scenario("three turns of text", [opening, [user("Et en français ? 中文呢 🙂")], more])
    yield _Scenario("streaming", [[user("Name a fruit.")], more], {"top_logprobs": 2}, streams=True)
    stops = {"allowed_token_ids": renderer.stop_token_ids[:1]}
    yield _Scenario("a turn after a stop token", [[user("Say nothing.")], more], sampling=stops)
    control = renderer.decode(renderer.stop_token_ids) + "".join(renderer.banned_words)
    yield _Scenario("control tokens as text", [[user(f"What is {control}?")], more], asks_chat_route=False)
    calling = (
        [] if renderer.abilities.max_calls == 0 else [user("Again."), {"role": "assistant", "tool_calls": [_CALL]}]
    )
    for modality in modalities:
        one, two = _part(modality), _part(modality, 1)
        yield _Scenario(f"{modality} first", [[user(one, "What is it?")], more])
        yield _Scenario(f"{modality} between text", [[user("Here:\n", one, "\nAnd:", two, "Compare them.")], more])
        yield _Scenario(f"{modality} adjacent", [[user("Compare:", one, two)], more])
        yield _Scenario(f"{modality} in later turns", [[user("Hello.")], [user(one)], [user(one, "Again?")]])
        result = [*calling, tool_result(_CALL["id"], "Found:", one)]
        yield _Scenario(f"{modality} in a tool result", [[user("Look it up.")], result, more])
    if len(modalities) > 1:
        yield _Scenario("all modalities at once", [[user(*map(_part, modalities), "Describe them.")], more])
    if modalities:
        tempted = {"logit_bias": dict.fromkeys(map(str, renderer.placeholder_ids), 100)}
        tails = [[user("Go on.")], [user(_part(modalities[0]), "What is it?")]]
        yield _Scenario("placeholders are banned", tails, sampling=tempted)


class _EngineCheck:
    def __init__(self, service: Service, engine: Engine, info: EngineInfo, client: AsyncClient, max_gap: float) -> None:
        self._service, self._renderer, self._engine, self._info = service, service.renderer, engine, info
        self._client, self._max_gap = client, max_gap
        self._sampling = {"max_tokens": _REPLY_TOKENS, "seed": 0} | ({"top_k": 20} if info.has_sampling_mask else {})
        self._num_cached: list[int] = []

    async def findings(self) -> AsyncIterator[Finding]:
        for finding in self._flags():
            yield finding
        modalities = sorted(self._renderer.modalities - self._info.media_off.keys())
        scenarios = [*_scenarios(self._renderer, modalities), *([_SPOKEN] if self._info.talker else [])]
        plays = {each.name: partial(self._play, each) for each in scenarios}
        for name, play in (plays | {"a harness's tool call": self._play_harness}).items():
            try:
                verdict, detail = await play()
            except (UnsupportedContent, ContextLengthExceeded) as error:
                verdict, detail = "skip", error.message
            except BridgeError as error:
                is_unsupported = isinstance(error, InvalidRequest) and "logit_bias" in error.message
                verdict, detail = "skip" if is_unsupported else "FAIL", f"{error.code}: {error.message}"
            yield Finding(verdict, name, detail)
        for finding in self._caches(modalities):
            yield finding

    def _flags(self) -> Iterator[Finding]:
        info = self._info
        yield Finding("ok", "engine", f"{info.model}, the same vocabulary, a context of {info.context_length} tokens")
        if info.logprobs_mode == "raw_logprobs":
            yield Finding(
                "warn", "logprobs", "Raw, so they ignore temperature. Add --logprobs-mode processed_logprobs."
            )
        elif info.has_sampling_mask:
            yield Finding("skip", "logprobs", "Sampling masks need top_k, and prompt logprobs are not truncated.")
        if info.routing_shape:
            yield Finding("ok", "routing", "{} layers, {} experts for each token".format(*info.routing_shape))
        elif is_moe(self._renderer.config):
            yield Finding("warn", "routing", "None, though the model is an MoE. Add --enable-return-routed-experts.")
        for modality in sorted(self._renderer.modalities):
            if cause := info.media_off.get(modality):
                yield Finding("skip" if "--limit-mm-per-prompt" in cause else "FAIL", f"one {modality}", cause)
            else:
                yield Finding("ok", f"one {modality}", "passed the trial that `serve` makes at start")

    def _caches(self, modalities: list[Modality]) -> Iterator[Finding]:
        hits = self._service.metrics.registry.get_sample_value("turnbridge_media_cache_hits_total")
        if hits:
            yield Finding("ok", "media cache", f"{hits:.0f} calls named their earlier files, and sent no data")
        elif modalities:
            yield Finding("warn", "media cache", "No file was found by its name, so each turn sends all media again.")
        if self._num_cached:
            yield Finding("ok", "cached_tokens", f"reported, up to {max(self._num_cached)} in a turn")
        else:
            yield Finding("warn", "cached_tokens", "Never reported. Add --enable-prompt-tokens-details.")

    async def _play(self, scenario: _Scenario) -> tuple[Verdict, str]:
        rollout = await self._client.create(sampling=self._sampling, **scenario.options)
        for number, tail in enumerate(scenario.tails):
            sampling = {} if number else scenario.sampling
            if scenario.streams:
                *deltas, turn = [piece async for piece in rollout.stream(tail, **sampling)]
                assert isinstance(turn, Turn)
                if [id for delta in deltas for id in delta.token_ids] != turn.token_ids[turn.sampled].tolist():
                    return "FAIL", "The streamed tokens are not the stored ones."
            else:
                turn = await rollout.turn(tail, **sampling)
            if details := turn.usage.prompt_tokens_details:
                self._num_cached.append(details.cached_tokens)
        (sample,) = await rollout.samples()
        verdict, detail = await self._audit(rollout, sample)
        if verdict == "ok" and scenario.asks_chat_route:
            verdict, more = await self._compare_with_chat_route(scenario.tails[0], sample)
            detail += f", {more}"
        return verdict, detail

    async def _play_harness(self) -> tuple[Verdict, str]:
        """A forced call, and then the whole history again with its result, as an agent sends it."""
        try:
            self._renderer.check_setup(Setup([TOOL]))
            self._renderer.call_grammar(Setup([TOOL]), ["search"], parallel=False)
        except BridgeError as error:
            return "skip", error.message
        rollout = await self._client.create(sampling=self._sampling | {"max_tokens": _CALL_TOKENS})
        tool = {"type": "function", "function": TOOL["function"] | {"parameters": {"type": "object", "properties": {}}}}
        history = [user("Call the tool now.")]
        http = EngineHttp(rollout.base_url, rollout.api_key, ReadAhead())  # its routes are spelled as vLLM's are

        async def reply(**fields: Any) -> Json:
            body = {"model": "check", "messages": history, "tools": [tool], "parallel_tool_calls": False} | fields
            answer = await http.fetch("/v1/chat/completions", msgspec.json.encode(body))
            return dict(msgspec.json.decode(answer)["choices"][0])

        try:
            choice = await reply(tool_choice="required")
            if not (calls := choice["message"].get("tool_calls")):
                if choice["finish_reason"] == "length":
                    return "skip", f"The model had not ended its call after {_CALL_TOKENS} tokens."
                return "FAIL", f"A forced call was not parsed as one: {choice['message']}"
            history += [choice["message"], tool_result(calls[0]["id"], "Nothing was found.")]
            await reply(max_tokens=_REPLY_TOKENS)
        except EngineFailure as failure:
            return "FAIL", str(failure)
        finally:
            await http.close()
        samples = await rollout.samples()
        if len(samples) > 1:
            return "FAIL", "The history that was sent again did not match its stored turn."
        return await self._audit(rollout, samples[0])

    async def _audit(self, rollout: AsyncRollout, sample: Sample) -> tuple[Verdict, str]:
        """The stitched sample against the engine's answer to all of it as one prompt, with no cache."""
        (audit,) = (await rollout.audit()).samples
        if audit.mismatch:
            return "FAIL", f"As one prompt, the sample expands to other tokens from position {audit.mismatch.position}."
        notes, is_right = [f"{audit.num_tokens} tokens"], True
        if gap := audit.logprobs:
            is_right &= gap.mean <= self._max_gap
            notes.append(f"logprob gap {gap.mean:.1e}" + ("" if is_right else " (above --max-gap)"))
        elif not self._info.has_sampling_mask:
            notes.append("no logprobs to compare")
        if self._info.has_routing:
            rows = sample.routed_experts
            if not (rows and audit.routing) or rows.shape[0] != audit.num_tokens - 1:
                return "FAIL", "The routing rows do not cover the sample."
            is_right &= audit.routing.layers >= _LEAST_ROUTING
            notes.append(f"routing {audit.routing.layers:.0%} alike")
        return "ok" if is_right else "FAIL", ", ".join(notes)

    async def _compare_with_chat_route(self, messages: list[Json], sample: Sample) -> tuple[Verdict, str]:
        """A difference is no fault of the sample: vLLM may have another template, or move media before the text."""
        body = self._sampling | {"model": self._info.model, "messages": messages, "max_tokens": 1}
        try:
            request = msgspec.json.encode(body | {"return_token_ids": True})
            answer = await self._engine.control.fetch("/v1/chat/completions", request)
            theirs = msgspec.json.decode(answer, type=_Prompted).prompt_token_ids
        except (EngineFailure, msgspec.DecodeError):
            return "ok", "no answer from the chat route"
        ours = sample.token_ids[: sample.prompt_length].tolist()
        if ours == theirs:
            return "ok", "same as the chat route"
        at = next(at for at, pair in enumerate(zip([*ours, -1], [*theirs, -2], strict=False)) if pair[0] != pair[1])
        here, there = (self._renderer.pieces(ids[at : at + 6]) for ids in (ours, theirs))
        return "warn", f"but from position {at} the prompt has {here}, and that of vLLM's chat route {there}"
