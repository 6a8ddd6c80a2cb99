"""Spoken turns on the native route, through the Python client, against the fake engine."""

import asyncio
import base64
import io
import random
import wave

import pyarrow.parquet
import pytest

from tests.speech.helpers import assert_same_speech, frames
from tests.support.fake_engine import Abort, Drop, Mutate, StreamError
from tests.support.media import image, image_part, user
from tests.support.served import assert_exact, refused
from tests.support.service import Refused, service
from turnbridge.cli.files import sample_file
from turnbridge.client import AsyncClient, BridgeError, FormatWarning, IncompleteExport


@pytest.fixture
async def client(api):
    async with AsyncClient(api.url, retry_for=0) as client:
        yield client


async def take(rollout, messages, stream, **options):
    if not stream:
        return await rollout.turn(messages, **options)
    return [event async for event in rollout.stream(messages, **options)][-1]


def stored_files(tmp_path):
    return list((tmp_path / "data/media").iterdir())


async def test_each_turns_speech_reaches_the_turn_the_tree_and_the_sample(api, client, engine, stream):
    rollout = await client.create(speech={"voice": "Chelsie", "sampling": {"temperature": 0.9, "top_k": 50}})
    first = await take(rollout, [user("Look", image_part(image()))], stream)
    silent = await take(rollout, "Quietly", stream, speech=False)
    last = await take(rollout, "Again", stream, speech={"voice": "aiden", "sampling": {"top_k": 5, "max_tokens": 4}})

    assert [exchange.request.get("speech") for exchange in engine.completed] == [
        {"voice": "chelsie", "sampling_params": {"max_tokens": 13, "temperature": 0.9, "top_k": 50}},
        None,
        {"voice": "aiden", "sampling_params": {"max_tokens": 4, "temperature": 0.9, "top_k": 5}},
    ]
    (sample,), summaries = await rollout.samples(), (await rollout.tree()).turns
    assert silent.speech is None and summaries[1].speech is None
    for turn, exported, at in zip((first, last), sample.speech, (0, 2), strict=True):
        for speech in (turn.speech, exported):
            assert_same_speech(speech, engine.completed[at].speech)
            assert (speech.turn, speech.sampling) == (turn.id, summaries[at].speech.sampling)
    assert (first.speech.finish_reason, last.speech.finish_reason) == ("stop", "length")
    assert (last.speech.voice, last.speech.sampling.top_k, last.speech.seconds) == ("aiden", 5, (3 * 1920 - 555) / 24e3)
    assert_exact((await api.samples(rollout.id))[0], engine.completed[-1], engine)


async def test_speech_leaves_the_text_history_as_it_was(client, engine):
    samples = []
    for speech in (None, True):
        engine.script("One.", "Two.")
        rollout = await client.create()
        for text in ("First", "Second"):
            await rollout.turn(text, speech=speech)
        samples += await rollout.samples()
    assert [len(sample.speech) for sample in samples] == [0, 2]
    assert samples[0].token_ids.tolist() == samples[1].token_ids.tolist()
    assert samples[1].speech[0].voice == "ethan" and samples[1].speech[0].sampling.temperature == 1


async def test_a_rollouts_seed_differs_by_turn_and_a_turns_own_is_kept(client):
    rollout = await client.create(speech={"sampling": {"seed": 7}})
    turns = [await rollout.turn("Hi", speech=speech) for speech in (None, None, {"sampling": {"seed": 7}})]
    first, second, own = (turn.speech.sampling.seed for turn in turns)
    assert own == 7 and len({first, second, own}) == 3


async def test_speech_outlives_the_service_counts_in_bytes_and_goes_with_its_rollout(engine, tmp_path):
    key = {"Idempotency-Key": "once"}
    async with service(engine.url, tmp_path / "data") as api:
        rollout = await api.create(speech={"sampling": frames(400)})
        turn = await api.turn(rollout, None, "Hi", headers=key)
    assert (tmp_path / "data/rollouts" / rollout).stat().st_size < 2000  # the record holds neither codes nor sound
    async with service(engine.url, tmp_path / "data") as api:
        assert await api.turn(rollout, None, "Hi", headers=key) == turn and len(engine.exchanges) == 1
        assert (await api.samples(rollout))[0]["speech"] == [turn["speech"]]
        assert (await api.tree(rollout))["bytes"] > len(engine.completed[0].speech["wav"]) + 400 * 16 * 4
        assert len(stored_files(tmp_path)) == 2
        await api.delete(rollout)
        assert stored_files(tmp_path) == []


async def test_a_key_is_for_one_speech(api):
    rollout = await api.create()
    body = {"parent": None, "messages": [user("Hi")], "speech": {"voice": "aiden"}}
    await api.call("POST", f"/rollouts/{rollout}/turns", body, headers={"Idempotency-Key": "once"})
    for other in (None, False, {"voice": "ethan"}):
        with refused(409, "idempotency_conflict"):
            await api.call(
                "POST", f"/rollouts/{rollout}/turns", body | {"speech": other}, headers={"Idempotency-Key": "once"}
            )


@pytest.mark.parametrize("start_of_file", [b"audio/wav", b"application/msgpack"])
async def test_a_damaged_file_takes_its_turn_out_of_the_export(client, tmp_path, start_of_file):
    rollout = await client.create()
    first = await rollout.turn("Hi")
    spoken = await rollout.turn("Speak", speech=True)
    (file,) = (file for file in stored_files(tmp_path) if file.read_bytes().startswith(start_of_file))
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.warns(IncompleteExport, match=spoken.id):
        (sample,) = await rollout.samples()
    assert (sample.turns, sample.speech) == ([first.id], [])


async def test_every_form_of_export_has_the_speech(api, client, engine, tmp_path):
    rollout = await client.create(speech={})
    await rollout.turn("Hi")
    await rollout.turn("Nothing", speech={"sampling": frames(0)})
    made = [exchange.speech for exchange in engine.completed]
    for (sample,) in ([each async for each in client.samples()], await rollout.samples(messages=True)):
        for speech, expected in zip(sample.speech, made, strict=True):
            assert_same_speech(speech, expected)
    table = await api.call("GET", f"/rollouts/{rollout.id}/samples?media=table")
    assert [(speech["url"], table["media"][speech["hash"]]) for speech in table["samples"][0]["speech"]] == [
        (None, speech.url) for speech in sample.speech
    ]
    with sample_file(str(tmp_path / "out.parquet")) as write:
        write(sample)
    (row,) = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [speech["codes"] for speech in row["speech"]] == [speech["codes"] for speech in made]
    with pytest.warns(FormatWarning, match="talker"):
        sample.to_slime()


@pytest.mark.parametrize("after", [3, 8], ids=["thinker", "talker"])
async def test_an_abort_starts_a_spoken_reply_again(client, engine, after):
    engine.fail(Abort(after=after))
    turn = await (await client.create(speech={}, sampling={"max_tokens": 8})).turn("Hi")
    aborted, whole = engine.completed
    assert (aborted.finish_reason, len(aborted.completion), aborted.prompt) == ("abort", after, whole.prompt)
    assert (turn.restarts, turn.token_ids.tolist()) == (1, whole.token_ids)
    assert_same_speech(turn.speech, whole.speech)


@pytest.mark.parametrize("fault", [Abort(after=3), Abort(after=8), Drop(after=7), StreamError(after=7)], ids=repr)
async def test_a_stream_that_loses_its_speech_stores_nothing(api, engine, tmp_path, fault):
    rollout = await api.create(speech={})
    engine.fail(fault)
    with pytest.raises(Refused, match="engine_unavailable"):
        await api.streamed_turn(rollout, None, "Hi")
    assert ((await api.tree(rollout))["turns"], stored_files(tmp_path)) == ([], [])


async def test_measuring_new_media_asks_for_no_speech(client, engine):
    rollout = await client.create(speech={}, max_context_tokens=200)
    turn = await rollout.turn([user(image_part(image()))])
    measuring, whole = engine.completed
    assert "speech" not in measuring.request and whole.prompt == measuring.prompt
    assert_same_speech(turn.speech, whole.speech)


def _wav(num_samples, channels=1, rate=24_000):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((channels, 2, rate, 0, "NONE", ""))
        sound.writeframes(bytes(2 * channels * num_samples))
    return file.getvalue()


def _replacing(name, change):
    return lambda reply: reply["speech"].update({name: change(reply["speech"][name])})


def _with_wav(data):
    return _replacing("wav", lambda _: base64.b64encode(data).decode())


MISFITS = {
    "without its speech": lambda reply: reply.pop("speech"),
    "cannot be read": _replacing("finish_reason", lambda _: "abort"),
    "14 tokens": _replacing("token_ids", lambda ids: [1] * 14),
    "a logprob for each": _replacing("logprobs", lambda values: values[1:]),
    "logprob for each of its": _replacing("logprobs", lambda values: [0.5, *values[1:]]),
    "does not fit its finish_reason": _replacing("finish_reason", lambda _: "length"),
    "codes do not fit": _replacing("codes", lambda rows: rows[::-1]),
    "do not fit the tokens": _replacing("codes", lambda rows: [row[:8] for row in rows]),
    "outside its codebook": _replacing("codes", lambda rows: [[*row[:-1], 2048] for row in rows]),
    "not a WAV": _with_wav(b"noise"),
    "not a whole WAV": _with_wav(_wav(7 * 1920)[:-2]),
    "mono": _with_wav(_wav(7 * 1920, channels=2)),
    "at 24000 Hz": _with_wav(_wav(7 * 1920, rate=16_000)),
    "does not fit 7 frames": _with_wav(_wav(6 * 1920)),
    "13441 samples": _with_wav(_wav(7 * 1920 + 1)),
}


async def test_speech_whose_parts_do_not_fit_is_an_error_and_stores_nothing(api, engine, tmp_path, stream):
    rollout = await api.create(speech={})
    for message, change in MISFITS.items():
        engine.fail(Mutate(change))
        with pytest.raises(Refused, match=f"engine_error.*{message}"):
            await (api.streamed_turn if stream else api.turn)(rollout, None, "Hi")
    assert ((await api.tree(rollout))["turns"], stored_files(tmp_path)) == ([], [])


async def test_no_damage_to_a_wav_header_is_an_internal_error(client, engine):
    rollout, chance, codes = await client.create(speech={}), random.Random(0), set()
    for _ in range(100):
        data = bytearray(_wav(7 * 1920))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(44)] = chance.choice([0, 1, 255, chance.randrange(256)])
        engine.fail(Mutate(_with_wav(data)))
        (outcome,) = await asyncio.gather(rollout.turn("Hi", parent=None), return_exceptions=True)
        codes.add(outcome.code if isinstance(outcome, BridgeError) else type(outcome).__name__)
    assert codes == {"engine_error", "Turn"}


async def test_an_engine_that_cannot_speak_is_never_asked_to(engine, start):
    engine.options.speaks, engine.options.stages = False, 1
    api = await start()
    with refused(400, "unsupported_content", "speech", "cannot speak"):
        await api.create(speech={})
    body = {"parent": None, "messages": [user("Hi")], "speech": {}}
    with refused(400, "unsupported_content", "speech", "cannot speak"):
        await api.call("POST", f"/rollouts/{await api.create()}/turns", body)
    assert engine.exchanges == []


async def test_a_vllm_omni_without_the_plug_in_gets_no_prompt(engine, start):
    engine.options.speaks = False
    api = await start(ready=False)
    with refused(400, "unsupported_content", "speech", "without the speech plug-in"):
        await api.turn(await api.create(speech={}), None, "Hi")
    with refused(503, "engine_unavailable", match="without the speech plug-in"):
        await api.turn(await api.create(), None, "Hi")
    assert (engine.num_probes, engine.num_requests) == (0, 0)


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"speech": {"voice": "alloy"}}, "invalid_request", "speech.voice"),
        ({"speech": {"sampling": {"min_tokens": 14}}}, "invalid_request", "speech.sampling.min_tokens"),
        ({"speech": {"sampling": {"top_k": "5"}}}, "invalid_request", "speech.sampling.top_k"),
        ({"speech": {"sampling": {"stop": "."}}}, "invalid_request", "speech.sampling.stop"),
        ({"sampling": {"stop": "."}}, "unsupported_content", "sampling.stop"),
        (
            {"messages": [user("Hi"), {"role": "assistant", "content": "Well"}], "continue_final_message": True},
            "unsupported_content",
            "continue_final_message",
        ),
    ],
)
async def test_what_cannot_be_spoken_is_refused_by_name(api, engine, fields, code, param):
    rollout = await api.create(speech={})
    with refused(400, code, param):
        await api.call("POST", f"/rollouts/{rollout}/turns", {"parent": None, "messages": [user("Hi")]} | fields)
    assert engine.exchanges == []


async def test_a_prompt_that_the_talker_refuses_is_sent_once_and_can_go_on_in_text(client, engine):
    engine.script("<|im_start|>oops")
    rollout = await client.create(speech={})
    await rollout.turn([user(image_part(image()))])
    with pytest.raises(BridgeError, match="im_start") as caught:
        await rollout.turn("Go on")
    assert (caught.value.code, caught.value.param, len(engine.exchanges)) == ("unsupported_content", "speech", 2)
    assert (await rollout.turn("Go on", speech=False)).speech is None


async def test_a_users_message_start_stays_text_and_is_spoken(client):
    assert (await (await client.create(speech={})).turn("<|im_start|>oops")).speech
