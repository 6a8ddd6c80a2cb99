"""Errors in each SDK's terms, retries, and callers that leave."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp import web

from tests.dialects.harnesses import SDK_ERRORS, Chat, Messages, Responses
from tests.support.fake_engine import Hold, Mutate, StreamError
from tests.support.served import refused
from tests.support.service import eventually, service

RETRY = {"x-stainless-retry-count": "1"}


@pytest.mark.parametrize("size", [100, 100_000])
async def test_a_full_context_is_told_in_the_vendors_words(start, engine, kind, stream, size):
    engine.options.max_model_len = 64
    harness = await kind.open(await start(), stream=stream)
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as caught:
        await harness.say("word " * size).ask()
    error = caught.value.body["error"] if kind is Messages else caught.value.body
    assert (error["type"], error["code"]) == ("invalid_request_error", "context_length_exceeded")
    assert error["param"] == kind.history_field
    assert error["message"].startswith(
        "prompt is too long" if kind is Messages else "This model's maximum context length is"
    )


async def test_refusals_are_the_sdks_own_errors_and_are_not_retried(start, kind):
    api = await start(api_key="operator")
    harness, other = (await kind.open(api)).say("Hi"), await kind.open(api)

    async def error_name(**options):
        harness.client = client.with_options(max_retries=2, **options)
        with pytest.raises(SDK_ERRORS) as caught:
            await harness.ask()
        assert caught.value.request.headers["x-stainless-retry-count"] == "0"
        if kind is Messages:
            anthropic.types.ErrorResponse.model_validate(caught.value.body)
        return type(caught.value).__name__

    client = harness.client
    assert await error_name(api_key=other.client.api_key) == "AuthenticationError"
    await api.finish(harness.rollout)
    assert await error_name() == "ConflictError"
    await api.delete(harness.rollout)
    assert await error_name() == "NotFoundError"


async def test_a_prefix_mismatch_comes_before_any_event(api, engine, kind):
    harness = await kind.open(api, stream=True)
    await harness.say("Hi").ask()
    engine.fail(Mutate(lambda reply: reply["prompt_token_ids"].__setitem__(1, 5)))
    with pytest.raises(SDK_ERRORS, match="do not exactly extend") as caught:
        await harness.say("And?").ask()
    assert caught.value.status_code == 502


async def test_a_failure_in_a_stream_raises_in_the_sdk_and_stores_nothing(api, engine, kind):
    harness = await kind.open(api, stream=True)
    engine.options.token_delay = 0.01
    engine.fail(StreamError(after=4, status=400))
    with pytest.raises((openai.APIError, anthropic.APIError), match="The engine answered 400"):
        await harness.say("Hi").ask()
    assert await harness.turns() == []


async def test_a_failed_response_ends_with_the_event_that_codex_reads(api, engine):
    harness = (await Responses.open(api)).say("Hi")
    engine.fail(Hold(after=4))
    async with api.http.post(harness.url, json=harness.body() | {"stream": True}) as response:
        await api.finish(harness.rollout)
        error, failed = (
            json.loads(text.partition("data: ")[2]) for text in (await response.text()).split("\n\n")[-3:-1]
        )
    assert openai.types.responses.ResponseErrorEvent.model_validate(error).code == "rollout_finished"
    assert openai.types.responses.ResponseFailedEvent.model_validate(failed).response.status == "failed"


async def test_a_marked_retry_replays_and_an_unmarked_one_is_a_sibling(engine, tmp_path, kind, stream):
    async with service(engine.url, tmp_path) as api:
        harness = await kind.open(api, stream=stream)
        for _ in range(3):
            await harness.say("Hi").ask()
        first = await harness.say("And?").ask(keep=False)
        assert (await harness.ask(keep=False, extra_headers=RETRY))[:-1] == first[:-1]
        second = await harness.ask(keep=False)
        assert second.id != first.id
    async with service(engine.url, tmp_path) as harness.api:
        assert (await harness.post(RETRY))["id"] == second.id
        assert (await harness.post(RETRY, **{kind.max_tokens_field: 5}))["id"] != second.id
        assert [turn["fork"] for turn in await harness.turns()] == [None] * 6


async def test_an_sdk_that_loses_a_reply_gets_the_same_one_again(api, engine, kind, aiohttp_server):
    lost = []

    async def lossy_proxy(request):
        headers = {name: value for name, value in request.headers.items() if name.lower().startswith("x-stainless")}
        reply = await api.call("POST", request.path, await request.json(), headers=headers)
        if lost:
            return web.json_response(reply)
        lost.append(reply["id"])
        return web.Response(status=502, headers={"retry-after-ms": "1"})

    app = web.Application()
    app.router.add_post("/{path:.*}", lossy_proxy)
    proxy, harness = await aiohttp_server(app), await kind.open(api)
    url = str(proxy.make_url(harness.client.base_url.path))
    harness.client = harness.client.with_options(base_url=url, max_retries=1)
    assert [(await harness.say("Hi").ask()).id] == lost
    assert len(engine.exchanges) == 1


async def test_a_retry_replays_every_choice(api, engine):
    harness = (await Chat.open(api)).say("Hi")
    for first, again in [({}, RETRY), [{"Idempotency-Key": "k"}] * 2]:
        choices = (await harness.post(first, n=3))["choices"]
        assert len({choice["turn_id"] for choice in choices}) == 3
        assert (await harness.post(again, n=3))["choices"] == choices
    assert len(engine.exchanges) == 6


async def test_an_idempotency_key_names_one_request(api, engine, kind):
    harness, key = await kind.open(api), {"Idempotency-Key": "k"}
    await harness.say("Hi").ask()
    first = await harness.say("And?").post(key)
    assert (await harness.post(key))["id"] == first["id"]
    harness.history[0]["content"] = "Ho"
    with refused(409, "idempotency_conflict"):
        await harness.post(key)


async def test_trace_context_reaches_the_engine(api, engine, kind):
    trace = f"00-{'1' * 32}-{'2' * 16}-01"
    await (await kind.open(api)).say("Hi").post({"traceparent": trace})
    assert engine.completed[0].headers["traceparent"] == trace


async def leave(harness, engine, stream, headers=None):
    engine.fail(Hold(after=3))
    request = asyncio.create_task(harness.post(headers, stream=stream) if not stream else read_on(harness, headers))
    await engine.until_held()
    request.cancel()
    await asyncio.wait([request])

    async def has_left():
        return await harness.api.metric("requests_in_flight") == 0

    await eventually(has_left)


async def read_on(harness, headers):
    async with harness.api.http.post(harness.url, json=harness.body() | {"stream": True}, headers=headers) as response:
        await response.read()


async def test_a_caller_that_leaves_cancels_the_engine_call(api, engine, kind, stream):
    harness = (await kind.open(api)).say("Hi")
    await leave(harness, engine, stream)
    await engine.until_idle()
    assert engine.exchanges[0].client_left
    assert await harness.turns() == []


async def test_a_reply_that_nobody_saw_is_exported_once_it_is_replayed(api, engine, kind, stream):
    harness, key = (await kind.open(api, stream=stream)).say("Hi"), {"Idempotency-Key": "k"}
    await leave(harness, engine, stream, key)
    engine.release()
    await eventually(harness.turns)
    assert await harness.samples() == []
    reply = await harness.ask(extra_headers=key)
    assert [sample["turns"] for sample in await harness.samples()] == [[reply.id]]


async def test_a_twin_that_was_seen_is_preferred_to_a_newer_one_that_was_not(api, engine, kind):
    harness = (await kind.open(api)).say("Hi")
    engine.script(*["The very same words."] * 2)
    seen = await harness.ask()
    reply = harness.history.pop()
    await leave(harness, engine, False, {"Idempotency-Key": "k"})
    engine.release()

    async def is_stored():
        return len(await harness.turns()) == 2

    await eventually(is_stored)
    harness.history.append(reply)
    await harness.say("And?").ask()
    assert [sample["turns"][0] for sample in await harness.samples()] == [seen.id]


async def test_limits_count_the_whole_history(start, kind):
    harness = await kind.open(await start(max_messages=6, max_json_depth=8))
    for _ in range(3):
        await harness.say("Hi").ask()
    with refused(413, "too_large", kind.history_field):
        await harness.say("Hi").post()
    with refused(413, "too_large"):
        await harness.post(
            **{kind.history_field: harness.history[:1]}, **kind.schema({"a": json.loads("[" * 9 + "]" * 9)})
        )
