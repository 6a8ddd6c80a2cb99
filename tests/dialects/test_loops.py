"""Agent loops on the official SDKs give one sample, which is what the engine saw."""

import asyncio

import pytest

from tests.dialects.harnesses import HARNESSES, Chat, Messages, Responses, call_text
from tests.support.fake_engine import FakeEngine, Hold
from tests.support.media import audio, data_url, image, input_audio_part, noise_image, user, video, video_part
from tests.support.served import WEATHER, assert_exact
from tests.support.service import OMNI, QWEN, load_renderer, service

OSLO, BERN = call_text("weather", city="Oslo"), call_text("weather", city="Bërn 🏔")
SCRIPT = (
    f"<think>\nWhich city?\n</think>\n\nLet me look.\n{OSLO}",
    f"{OSLO}\n{BERN}",
    "",
    f"<think>\nAgain.\n</think>\n\n{BERN}",
    ' Sunny 🌞, with "wind".\n',
    "Bye.",
)


async def run_script(harness, engine):
    engine.script(*SCRIPT)
    harness.say("Where is ", image("red"), "this?")
    replies = []
    for step in range(len(SCRIPT)):
        replies.append(reply := await harness.ask())
        for call_id, _, arguments in reply.calls:
            harness.result(call_id, f"Map of {arguments['city']}:", noise_image(step), "Dry.")
        if not reply.calls or step == 1:
            harness.say("Go on.")
    return replies


async def test_a_tool_loop_gives_one_exact_sample(start, engine, kind, stream):
    api = await start(api_key="operator")
    harness = await kind.open(api, system="Be brief.", tools=[WEATHER], stream=stream)
    replies = await run_script(harness, engine)

    assert [
        (reply.reasoning, reply.text, [call[2]["city"] for call in reply.calls], reply.finish) for reply in replies
    ] == [
        ("Which city?", "Let me look.", ["Oslo"], "tool_calls"),
        ("", "", ["Oslo", "Bërn 🏔"], "tool_calls"),
        ("", "", [], "stop"),
        ("Again.", "", ["Bërn 🏔"], "tool_calls"),
        ("", ' Sunny 🌞, with "wind".\n', [], "stop"),
        ("", "Bye.", [], "stop"),
    ]
    assert [reply.usage for reply in replies] == [(len(each.prompt), len(each.completion)) for each in engine.completed]
    (sample,) = await harness.samples()
    assert_exact(sample, engine.completed[-1], engine)
    assert sample["turns"] == [reply.id for reply in replies]
    assert sum(sample["mask"]) == sum(reply.usage[1] for reply in replies)
    assert [turn["fork"] for turn in await harness.turns()] == [None] * len(SCRIPT)


async def test_every_dialect_gives_the_tokens_of_the_native_route(api, engine):
    samples = []
    for kind in HARNESSES:
        await run_script(harness := await kind.open(api, system="Be brief.", tools=[WEATHER]), engine)
        samples += await api.samples(harness.rollout, messages="true")

    rollout, parent, tail = await api.create(tools=[WEATHER]), None, []
    engine.script(*SCRIPT)
    for message in samples[0]["messages"]:
        if message["role"] == "assistant":
            parent, tail = await api.turn(rollout, parent, tail), []
        else:
            tail.append(message)
    (native,) = await api.samples(rollout)
    assert [sample["token_ids"] for sample in samples] == [native["token_ids"]] * 3


async def test_a_rollout_goes_on_after_a_restart_and_from_a_native_turn(engine, tmp_path, kind):
    async with service(engine.url, tmp_path) as api:
        harness = (await kind.open(api, {"tools": [WEATHER]})).say("Hi")
        engine.script("Hello.", OSLO)
        await api.turn(harness.rollout, None, "Hi")
        harness.history.append({"role": "assistant", "content": "Hello."})
        harness.result((await harness.say(image()).ask()).calls[0][0], "Dry.")
    async with service(engine.url, tmp_path) as harness.api:
        await harness.post()
        (sample,) = await harness.samples()
    assert len(sample["turns"]) == 3
    assert_exact(sample, engine.completed[-1], engine)


@pytest.mark.parametrize("kind", [Chat, Responses])
async def test_audio_and_video_keep_their_order(tmp_path, kind):
    clip = video_part(video())
    clip = clip if kind is Chat else {"type": "input_video", "video_url": clip["video_url"]["url"]}
    tone = {"type": "audio_url" if kind is Chat else "input_audio", "audio_url": data_url(audio(220), "audio/wav")}
    async with FakeEngine(OMNI) as engine, service(engine.url, tmp_path, OMNI) as api:
        harness = await kind.open(api)
        for parts in ([input_audio_part(audio()), kind.image(image())], [clip, tone]):
            harness.history.append(user(*parts))
            await harness.ask()
        (sample,) = await harness.samples()
    assert [item["modality"] for item in sample["media"]] == ["audio", "image", "video", "audio"]
    assert_exact(sample, engine.completed[-1], engine)


async def test_a_cut_reply_says_so_and_is_continued(api, engine, kind, stream):
    harness = await kind.open(api, stream=stream)
    engine.script("<think>\none two three four five")
    reply = await harness.say("Count.").ask(**{kind.max_tokens_field: 4})
    assert (reply.reasoning, reply.text, reply.finish) == ("one two", "", "length")
    await harness.say("Go on.").ask()
    (sample,) = await harness.samples()
    assert_exact(sample, engine.completed[-1], engine)


async def test_reasoning_between_texts_is_the_same_reply_when_resent(api, engine, kind, stream):
    harness = await kind.open(api, stream=stream)
    engine.script("<think>One.</think>Two.<think>Three.</think>Four.")
    await harness.say("Hi").ask()
    await harness.say("And?").ask()
    assert len(await harness.samples()) == 1


async def test_text_is_streamed_before_the_reply_ends_and_silence_is_filled(start, engine, kind):
    harness = (await kind.open(await start(keepalive_interval=0.02))).say("Hi")
    engine.script("alpha beta gamma delta epsilon")
    engine.fail(Hold(after=3))
    async with harness.api.http.post(harness.url, json=harness.body() | {"stream": True}) as response:
        assert response.content_type == "text/event-stream"
        await response.content.readuntil(b'"alpha"')
        await response.content.readuntil(b"event: ping\n" if kind is Messages else b": keep-alive\n")
        assert await harness.turns() == []
        engine.release()
        assert b"epsilon" in await response.read()
    assert len(await harness.samples()) == 1


async def test_the_sdks_pass_over_keep_alives(start, engine, kind):
    harness = await kind.open(await start(keepalive_interval=0.01), stream=True)
    engine.options.request_delay, engine.options.token_delay = 0.1, 0.03
    engine.script("Hello there.")
    assert (await harness.say("Hi").ask()).text == "Hello there."


async def test_the_native_turn_comes_on_request(api, engine, kind):
    harness = (await kind.open(api)).say(image())
    assert "logprobs" not in str(await harness.post()).replace("'logprobs': None", "")
    reply = await harness.post(include_turn=True)
    assert_exact((reply["choices"][0] if kind is Chat else reply)["turn"], engine.completed[-1], engine)
    async with api.http.post(harness.url, json=harness.body() | {"stream": True, "include_turn": True}) as response:
        assert (await response.text()).count('"turn":{"token_ids":') == 1


async def test_chat_samples_n_siblings_and_continues_the_chosen_one(api, engine, stream):
    harness = (await Chat.open(api, stream=stream)).say("Hi")
    engine.script("One.", "Two, longer.", "Three.")
    raw = (await harness.ask(n=3, keep=False)).raw
    assert [choice.index for choice in raw.choices] == [0, 1, 2]
    assert {choice.message.content for choice in raw.choices} == {"One.", "Two, longer.", "Three."}
    assert raw.usage.completion_tokens == sum(len(each.completion) for each in engine.completed)

    harness.history.append(raw.choices[1].message.model_dump())
    await harness.say("Why?").ask()
    turns = await harness.turns()
    assert (turns[-1]["parent"], [turn["fork"] for turn in turns]) == (raw.choices[1].turn_id, [None] * 4)


async def test_chat_logprobs_are_those_of_the_sample(api, engine, stream):
    harness = (await Chat.open(api, stream=stream)).say("Hi")
    engine.script("Snow 🏔 falls")
    entries = (await harness.ask(logprobs=True)).raw.choices[0].logprobs.content
    (sample,) = await harness.samples()
    assert [entry.logprob for entry in entries] == sample["logprobs"][-len(engine.completed[0].completion) :]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "Snow 🏔 falls<|im_end|>"


@pytest.mark.parametrize("kind", [Messages, Responses])
async def test_counting_tokens_gives_the_next_prompt_and_stores_nothing(api, engine, kind):
    harness = await kind.open(api, system="Be brief.", tools=[WEATHER])
    client = harness.client
    count = client.messages.count_tokens if kind is Messages else client.responses.input_tokens.count
    for step, parts in enumerate([("Hi",), ("And ", image()), ("More",)]):
        body = {key: value for key, value in harness.say(*parts).body().items() if key != "max_tokens"}
        counted = await asyncio.to_thread(count, **body)
        assert len(await harness.turns()) == step
        assert counted.input_tokens == (await harness.ask()).usage[0]


async def test_both_sdks_list_the_model(start, engine, kind):
    harness = await kind.open(await start(api_key="operator"), {"max_context_tokens": 999})
    models = harness.client.models
    (model,) = await asyncio.to_thread(lambda: list(models.list()))
    assert (model.id, model.max_model_len, model.max_input_tokens) == (QWEN, 999, 999)
    assert (await asyncio.to_thread(models.retrieve, "any/name")).id == "any/name"
    assert (await harness.api.call("GET", f"/rollouts/{harness.rollout}/v1/models/any/name"))["id"] == "any/name"


async def test_later_system_messages_reach_a_template_that_prints_only_the_first(api, engine, kind):
    harness = await kind.open(api, system="First.")
    role = "system" if kind is Messages else "developer"
    harness.history.append({"role": role, "content": "Second."})
    engine.script("Hello.", "Yes.")
    await harness.say("Hi").ask()
    harness.say("And?").history.append({"role": role, "content": "Third."})
    await harness.ask()
    (sample,) = await harness.samples()
    turns = [
        "system\nFirst.\n\nSecond.",
        "user\nHi",
        "assistant\nHello.",
        "user\nAnd?",
        "user\nThird.",
        "assistant\nYes.",
    ]
    assert load_renderer(QWEN).decode(sample["token_ids"]) == "\n".join(f"<|im_start|>{t}<|im_end|>" for t in turns)
