"""A reply that the caller starts, and a cut reply that goes on."""

import json

import pytest

from tests.dialects.harnesses import Chat, Messages
from tests.support.media import image, image_part, noise_image, user
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact, refused
from tests.support.service import QWEN, load_renderer

OPENING = "<|im_start|>assistant\n"


@pytest.fixture(params=[Chat, Messages], ids=["chat", "messages"])
def kind(request):
    return request.param


def assistant(text, **fields):
    return {"role": "assistant", "content": text} | fields


def text_of(token_ids):
    return load_renderer(QWEN).decode(token_ids)


def trained(sample):
    return text_of([token for token, is_trained in zip(sample["token_ids"], sample["mask"], strict=True) if is_trained])


async def go_on(harness, text, **fields):
    """Asks for the continuation of `text`, and puts both into the history as one message."""
    flags = {"continue_final_message": True, "add_generation_prompt": False} if isinstance(harness, Chat) else {}
    reply = await harness.ask(keep=False, messages=[*harness.history, assistant(text)], extra_body=flags, **fields)
    return reply, text + reply.text


async def native(api, rollout, parent, messages, **sampling):
    body = {
        "parent": parent and parent["id"],
        "messages": messages,
        "sampling": sampling,
        "continue_final_message": True,
    }
    return await api.call("POST", f"/rollouts/{rollout}/turns", body)


@pytest.mark.parametrize(("prefill", "rest"), [("The sky is", " blue."), ("The sky is ", "blue."), ("<|im_end|>", "!")])
async def test_a_prefill_is_outside_the_loss_and_stays_on_its_branch(api, engine, kind, stream, prefill, rest):
    harness = (await kind.open(api, stream=stream)).say("Sky?")
    engine.script(rest, "Yes.")
    reply, whole = await go_on(harness, prefill)
    assert reply.text == rest
    assert text_of(engine.completed[0].prompt).endswith(OPENING + prefill)
    assert engine.completed[0].prompt.count(151645) == 1
    harness.history.append(assistant(whole))
    await harness.say("Sure?").ask()
    (sample,) = await api.samples(harness.rollout, messages="true")
    assert trained(sample) == f"{rest}<|im_end|>Yes.<|im_end|>"
    assert [message["content"] for message in sample["messages"]] == ["Sky?", whole, "Sure?", "Yes."]
    assert_exact(sample, engine.completed[-1], engine)


@pytest.mark.parametrize("prefill", ["", "Well,"])
async def test_a_cut_reply_goes_on_from_its_own_tokens(api, engine, kind, stream, prefill):
    harness = (await kind.open(api, stream=stream)).say("Count.")
    engine.script(" one two three", " three four five", " five.", "Yes.")
    text = (
        (await go_on(harness, prefill, max_tokens=2))[1]
        if prefill
        else (await harness.ask(keep=False, max_tokens=2)).text
    )
    _, text = await go_on(harness, text, max_tokens=2)
    _, text = await go_on(harness, text)
    assert text == f"{prefill} one two three four five."
    harness.history.append(assistant(text))
    await harness.say("Done?").ask()
    (sample,) = await api.samples(harness.rollout, messages="true")
    assert (len(sample["turns"]), trained(sample)) == (4, " one two three four five.<|im_end|>Yes.<|im_end|>")
    assert [message["content"] for message in sample["messages"]] == ["Count.", text, "Done?", "Yes."]
    assert_exact(sample, engine.completed[-1], engine)
    assert len((await api.call("GET", f"/rollouts/{harness.rollout}/outline"))["turns"]) == 4


async def test_a_harness_may_write_into_a_reply_after_a_stop_string(api, engine, kind):
    harness = (await kind.open(api, {"sampling": {"stop": "</search>"}})).say("Who?")
    engine.script("<search>cats</search>", " Tom.")
    asked = (await harness.ask(keep=False)).text
    _, text = await go_on(harness, f"{asked}</search> Found: Tom<|im_end|>.")
    (sample,) = await api.samples(harness.rollout, messages="true")
    assert text_of(sample["token_ids"]).endswith(f"{OPENING}{text}<|im_end|>")
    assert (trained(sample), sample["token_ids"].count(151645)) == ("<search>cats</search> Tom.<|im_end|>", 2)
    assert sample["messages"][-1]["content"] == text


async def test_an_edited_cut_reply_is_a_prefill_of_its_own(api, engine, kind):
    harness = (await kind.open(api)).say("Count.")
    engine.script("one two three", " three.")
    await harness.ask(keep=False, max_tokens=2)
    await go_on(harness, "uno two")
    assert [trained(sample) for sample in await harness.samples()] == ["one two", " three.<|im_end|>"]


@pytest.mark.parametrize("cut", range(1, 22, 4))
async def test_a_reply_cut_anywhere_in_reasoning_or_a_call_ends_as_a_whole_one(api, engine, cut):
    token_ids = load_renderer(QWEN).encode(f"<think>\nIs it wet there?\n</think>\n\n{WEATHER_CALL}")
    engine.script(token_ids, token_ids[cut:])
    rollout = await api.create(tools=[WEATHER])
    first = await api.turn(rollout, None, [user(image_part(image()))], max_tokens=cut)
    second = await native(api, rollout, first, [])
    (call,) = second["message"]["tool_calls"]
    assert (json.loads(call["function"]["arguments"]), second["tool_call_errors"]) == ({"city": "Oslo"}, [])
    assert "".join(turn["message"].get("reasoning_content", "") for turn in (first, second)) == "Is it wet there?"
    assert all(second["sampled"])
    await api.turn(rollout, second, [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"}])
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


async def test_a_prefill_may_open_a_call(api, engine):
    prefill, rest = WEATHER_CALL.split('"Oslo"')
    engine.script(f'"Oslo"{rest}')
    turn = await native(api, await api.create(tools=[WEATHER]), None, [user("Hi"), assistant(prefill)])
    assert (turn["message"]["content"], turn["message"]["tool_calls"][0]["function"]["arguments"]) == (
        None,
        '{"city": "Oslo"}',
    )


@pytest.mark.parametrize(
    ("more", "added", "message"),
    [
        (assistant(None, reasoning_content=" Wait,"), " Wait,", {"content": "", "reasoning_content": " no."}),
        (assistant("Answer:"), "\n</think>\n\nAnswer:", {"content": " no."}),
    ],
)
async def test_cut_reasoning_can_be_prolonged_or_closed(api, engine, more, added, message):
    engine.script("<think>\nHm, well, so", " no.")
    rollout = await api.create()
    turn = await native(api, rollout, await api.turn(rollout, None, "Hi", max_tokens=5), [more])
    assert text_of(turn["token_ids"]).replace("\n", "") == f"{added} no.<|im_end|>".replace("\n", "")
    assert turn["message"] == {"role": "assistant"} | message


async def test_what_cannot_be_continued_is_refused(api, engine):
    rollout = await api.create(tools=[WEATHER])
    ended, call = await api.turn(rollout, None, "Hi"), {"id": "c", "function": {"name": "weather"}}
    for parent, messages, sampling, code, cause in [
        (ended, [], {}, "invalid_request", "was not cut"),
        (None, [], {}, "invalid_request", "nothing to continue"),
        (None, [user("Hi")], {}, "invalid_request", "needs an assistant message"),
        (
            None,
            [user("Hi"), assistant("{")],
            {"structured_outputs": {"json_object": True}},
            "invalid_request",
            "grammar",
        ),
        (None, [user("Hi"), assistant("", tool_calls=[call])], {}, "unsupported_content", "tool calls"),
        (None, [user("Hi"), assistant("", reasoning_content="Hm")], {}, "unsupported_content", "drop this prefill"),
    ]:
        with refused(400, code, match=cause):
            await native(api, rollout, parent, messages, **sampling)
    assert len(engine.exchanges) == 1


async def test_a_reply_cut_at_any_token_is_exported_as_if_it_had_not_been(api, engine):
    calls = f"{WEATHER_CALL}\n{WEATHER_CALL.replace('Oslo', 'Rome')}"
    token_ids = load_renderer(QWEN).encode(f"<think>\nIs it\n\nwet?\n</think>\n\nYes.\n\nIt is.\n{calls}")
    for cut in range(2, len(token_ids)):
        engine.script(token_ids, token_ids[cut:])
        rollout = await api.create(tools=[WEATHER])
        first = await api.turn(rollout, None, "Hi", max_tokens=cut)
        second = await native(api, rollout, first, [])
        whole = (await api.samples(rollout, messages="true"))[0]["messages"][-1]
        given = [call for turn in (first, second) for call in turn["message"].get("tool_calls", [])]
        assert [json.loads(call["function"]["arguments"])["city"] for call in given] == ["Oslo", "Rome"], cut
        assert whole == assistant("Yes.\n\nIt is.", reasoning_content="Is it\n\nwet?", tool_calls=given), cut


async def test_whitespace_that_the_harness_strips_from_a_cut_reply_is_given_again(api, engine):
    harness = (await Messages.open(api)).say("Count.")
    engine.script("one\n\n", "two")
    cut = await harness.ask(keep=False, max_tokens=2)
    assert (await go_on(harness, cut.text.rstrip()))[1] == "one\n\ntwo"


async def test_the_same_prefill_again_is_another_sample(api, engine, kind):
    harness = (await kind.open(api, {"sampling": {"stop": "\n"}})).say("Sum?")
    engine.script("\n", " 42")
    await go_on(harness, "Answer:")
    await go_on(harness, "Answer:")
    assert engine.completed[0].prompt == engine.completed[1].prompt


async def test_of_two_equal_cut_replies_the_one_that_its_call_names_goes_on(api, engine):
    rollout, cut = await api.create(tools=[WEATHER]), []

    async def chat(*messages, **fields):
        body = {"messages": [user("Hi"), *messages], "include_turn": True, **fields}
        return (await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", body))["choices"][0]["turn"]

    for thought in ("cat", "dog"):
        token_ids = load_renderer(QWEN).encode(f"<think>\n{thought}\n</think>\n\n{WEATHER_CALL}\nAnd")
        engine.script(token_ids)
        cut.append(await chat(max_tokens=len(token_ids)))
    calls = cut[0]["message"]["tool_calls"]
    named = await chat(assistant("And", tool_calls=calls), continue_final_message=True)
    assert (named["parent"], named["other_parents"]) == (cut[0]["id"], [])
    renamed = assistant("And", tool_calls=[calls[0] | {"id": "mine"}])
    guessed = await chat(renamed, continue_final_message=True)
    assert (guessed["parent"], guessed["other_parents"]) == (cut[1]["id"], [cut[0]["id"]])


async def test_a_cut_reply_goes_on_where_the_media_window_moved(api, engine, kind):
    harness = await kind.open(api, {"media_window": {"keep": 1, "max": 1}})
    engine.script("Seen.", "one two three", " three.", "Yes.")
    await harness.say(noise_image(0)).ask()
    cut = await harness.say(noise_image(1)).ask(keep=False, max_tokens=2)
    harness.history.append(assistant((await go_on(harness, cut.text))[1]))
    await harness.say("Done?").ask()
    samples = await harness.samples()
    assert list(map(trained, samples)) == ["Seen.<|im_end|>", "one two three.<|im_end|>Yes.<|im_end|>"]


@pytest.mark.parametrize("is_cut", [False, True], ids=["prefilled", "cut and continued"])
async def test_a_continued_message_that_is_thrown_away_is_abandoned(api, engine, kind, is_cut):
    harness = (await kind.open(api)).say("Count.")
    engine.script(*["one two three"] * is_cut, " three.", "1 2 3")
    await go_on(harness, (await harness.ask(keep=False, max_tokens=2)).text if is_cut else "one two")
    await harness.say("Use digits.").ask()
    assert [sample["abandoned"] for sample in await harness.samples()] == [True, False]
