"""`modalities` and `audio` on the chat route, through OpenAI's SDK, against the fake engine."""

import base64

import openai
import pytest

from tests.dialects.harnesses import Chat, Messages, Responses, call_text
from tests.speech.helpers import samples_of
from tests.support.served import WEATHER, assert_exact, refused

SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "aiden", "format": "wav"}}


async def ask(chat, **fields):
    """The reply's message, which is left out of the history."""
    return (await chat.ask(keep=False, **SPOKEN | fields)).raw.choices[0].message


async def test_a_reply_has_its_audio_in_either_format(api, engine, stream):
    engine.script("It is red.", "It is red.")
    chat = (await Chat.open(api, stream=stream)).say("What colour?")
    message, wav = await ask(chat), engine.completed[0].speech["wav"]
    assert (message.content, message.audio.transcript) == ("It is red.", "It is red.")
    assert base64.b64decode(message.audio.data) == wav and message.audio.expires_at > 2e9
    raw = await ask(chat, audio={"voice": {"id": "aiden"}, "format": "pcm16"})
    assert base64.b64decode(raw.audio.data) == samples_of(wav).tobytes() and raw.audio.id != message.audio.id


RESENT = {
    "the id": lambda message: {"role": "assistant", "audio": {"id": message.audio.id}},
    "the id and null": lambda message: {"role": "assistant", "content": None, "audio": {"id": message.audio.id}},
    "the whole message": lambda message: message,
    "the audio": lambda message: {"role": "assistant", "audio": message.audio.model_dump()},
    "the text": lambda message: {"role": "assistant", "content": message.content},
}


@pytest.mark.parametrize("resent", RESENT.values(), ids=RESENT)
async def test_a_resent_history_goes_on_from_its_turns(api, engine, stream, resent):
    chat = await Chat.open(api, stream=stream)
    for text in ("One", "Two", "Three", "Four"):
        message = await ask(chat.say(text))
        chat.history.append(resent(message))
    (sample,) = await chat.samples()
    assert [speech["turn"] for speech in sample["speech"]] == sample["turns"] and len(sample["turns"]) == 4
    assert_exact(sample, engine.completed[-1], engine)


async def test_an_audio_id_picks_among_replies_with_one_text(api, engine):
    engine.script("Yes.", "Yes.", "Yes.")
    chat = (await Chat.open(api)).say("Well?")
    choices = (await chat.ask(keep=False, n=3, **SPOKEN)).raw.choices
    assert len({choice.message.audio.id for choice in choices}) == 3
    chat.history.append({"role": "assistant", "audio": {"id": choices[1].message.audio.id}})
    await ask(chat.say("Good"))
    last = (await chat.turns())[-1]
    assert (last["parent"], last["other_parents"]) == (choices[1].turn_id, [])


async def test_a_call_comes_back_beside_its_audio_id(api, engine):
    engine.script("Let me look.\n" + call_text("weather", city="Oslo"))
    chat = (await Chat.open(api, tools=[WEATHER])).say("Weather?")
    message = await ask(chat)
    chat.history.append({"role": "assistant", "audio": {"id": message.audio.id}, "tool_calls": message.tool_calls})
    chat.result(message.tool_calls[0].id, "Rain")
    await ask(chat)
    assert [turn["fork"] for turn in await chat.turns()] == [None, None] and len(await chat.samples()) == 1


async def test_an_edited_history_forks_with_the_stored_text_for_an_id(api, engine):
    engine.script("Forty-two.")
    chat = (await Chat.open(api)).say("What is it?")
    chat.history.append({"role": "assistant", "audio": {"id": (await ask(chat)).audio.id}})
    chat.history[0]["content"] = "What was it?"
    await ask(chat.say("Sure?"))
    last = (await chat.turns())[-1]
    assert (last["fork"]["reason"], last["messages"][1]["content"]) == ("message_changed", "Forty-two.")


@pytest.mark.parametrize(("harness_sampling", "voice"), [(False, "chelsie"), (True, "aiden")])
async def test_the_rollout_decides_whose_voice_counts(api, harness_sampling, voice):
    chat = await Chat.open(api, {"speech": {"voice": "chelsie"}, "harness_sampling": harness_sampling})
    await ask(chat.say("Hi"))
    assert (await chat.turns())[0]["speech"]["voice"] == voice


@pytest.mark.parametrize("kind", [Chat, Responses, Messages])
async def test_a_rollout_speaks_for_a_harness_that_asks_for_text(api, kind):
    harness = await kind.open(api, {"speech": {}})
    reply = await harness.say("Hi").ask()
    assert "UklGR" not in reply.raw.model_dump_json()  # how a WAV starts in base64
    assert (await harness.samples())[0]["speech"][0]["url"].startswith("data:audio/wav;base64,UklGR")


async def test_a_key_is_for_one_voice(api):
    chat, key = (await Chat.open(api)).say("Hi"), {"Idempotency-Key": "once"}
    first, again = await chat.post(key, **SPOKEN), await chat.post(key, **SPOKEN)
    assert first["choices"] == again["choices"]
    with refused(409, "idempotency_conflict"):
        await chat.post(key, **SPOKEN | {"audio": {"voice": "ethan"}})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"audio": {"voice": "aiden", "format": "mp3"}}, "audio.format"),
        ({"audio": {"voice": "alloy", "format": "wav"}}, "speech.voice"),
        ({"modalities": ["text"]}, "audio"),
        ({"modalities": ["audio", "image"]}, "modalities"),
        ({"messages": [{"role": "assistant", "audio": {"id": "audio_1"}}]}, "messages[0].audio.id"),
        ({"messages": [{"role": "assistant", "audio": {"id": 1}}]}, "messages[0].audio"),
        ({"messages": [{"role": "user", "content": "Hi", "audio": {"id": "audio_1"}}]}, "messages[0].audio"),
    ],
)
async def test_what_cannot_be_served_is_refused_by_name(api, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        await ask((await Chat.open(api)).say("Hi"), **fields)
    assert caught.value.param == param


async def test_an_engine_that_cannot_speak_is_unsupported_content(engine, start):
    engine.options.speaks, engine.options.stages = False, 1
    with refused(400, "unsupported_content", "speech"):
        await (await Chat.open(await start())).say("Hi").post(**SPOKEN)
