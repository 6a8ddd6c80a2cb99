"""What only Responses has: previous_response_id, item references, and custom and namespaced tools."""

import pytest

from tests.dialects.harnesses import Responses, call_text
from tests.support.media import image
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact, refused
from tests.support.service import QWEN, load_renderer


async def follow(harness, previous, *parts, **fields):
    harness.history = []
    return await harness.say(*parts).ask(previous_response_id=previous.id, **fields)


@pytest.mark.parametrize("system", [None, "Be brief."])
async def test_previous_response_id_is_a_parent(api, engine, stream, system):
    harness = await Responses.open(api, system=system, tools=[WEATHER], stream=stream)
    harness.history.append({"role": "developer", "content": "Use tools."})
    engine.script(*[WEATHER_CALL] * 5)
    reply = await harness.say("Hi").ask()
    whole = list(harness.history)
    for _ in range(4):
        harness.history = []
        harness.result(reply.calls[0][0], "Map:", image())
        reply = await harness.ask(previous_response_id=reply.id)
        whole += harness.history
    harness.history = whole
    harness.result(reply.calls[0][0], "Dry.")
    await harness.ask()
    (sample,) = await harness.samples()
    assert len(sample["turns"]) == 6
    assert_exact(sample, engine.completed[-1], engine)


async def test_previous_response_id_tells_twins_apart(api, engine):
    harness = (await Responses.open(api)).say("Hi")
    engine.script("Same.", "Same.")
    older, _ = await harness.ask(keep=False), await harness.ask(keep=False)
    await follow(harness, older, "And?")
    await follow(harness, older, "Or?")
    turns = await harness.turns()
    assert [turn["parent"] for turn in turns[2:]] == [older.id] * 2
    assert turns[3]["fork"] == {"reason": "message_changed", "message": 2, "turn": turns[2]["id"]}


@pytest.mark.parametrize(("then", "printed"), [("New.", "New.\n\nKept."), (None, "Kept.")])
async def test_instructions_do_not_carry_over(api, engine, then, printed):
    harness = await Responses.open(api, system="Old.")
    harness.history.append({"role": "developer", "content": "Kept."})
    first = await harness.say("Look: ", image()).ask()
    harness.system = then
    await follow(harness, await follow(harness, first, "And?"), "Or?")

    assert [turn["fork"] and turn["fork"]["reason"] for turn in await harness.turns()] == [None, "system_changed", None]
    _, sample = await harness.samples()
    assert_exact(sample, engine.completed[-1], engine)
    assert load_renderer(QWEN).decode(sample["token_ids"]).startswith(f"<|im_start|>system\n{printed}<|im_end|>")
    assert sum(sample["mask"]) == sum(len(each.completion) for each in engine.completed[1:])


async def test_unknown_ids_are_not_found(api):
    harness = (await Responses.open(api)).say("Hi")
    other = await (await Responses.open(api)).say("Hi").ask()
    with refused(404, "turn_not_found", "previous_response_id"):
        await harness.post(previous_response_id=other.id)
    with refused(404, "turn_not_found", "input[0]"):
        await harness.post(input=[{"type": "item_reference", "id": other.raw.output[0].id}])


async def test_references_stand_for_a_replys_items(api, engine, stream):
    harness = (await Responses.open(api, tools=[WEATHER], stream=stream)).say("Hi")
    engine.script(f"<think>A.</think>B.<think>C.</think>D.{WEATHER_CALL}\n{call_text('weather', city='Bern')}")
    reply = await harness.ask(keep=False)
    harness.history += [{"type": "item_reference", "id": item.id} for item in reply.raw.output]
    for call_id, _, _ in reply.calls:
        harness.result(call_id, "Dry.")
    await harness.ask()
    assert len(await harness.samples()) == 1


PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
SLEEP = {"type": "function", "name": "sleep", "parameters": {"type": "object", "properties": {}}}
NAMESPACES = [
    {"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]},
    {"type": "namespace", "name": "clock", "description": "About time.", "tools": [SLEEP]},
]


@pytest.mark.parametrize("as_item", [False, True])
async def test_custom_and_namespaced_tools_as_codex_sends_them(api, engine, stream, as_item):
    harness = await Responses.open(api, stream=stream)
    harness.history += [{"type": "additional_tools", "role": "developer", "tools": NAMESPACES}] if as_item else []
    fields = {} if as_item else {"tools": NAMESPACES}
    harness.say("Hi")
    for _ in range(4):
        engine.script(call_text("patch", input='a "b"') + call_text("clock__sleep"))
        patch, sleep = (await harness.ask(**fields)).raw.output
        assert (patch.type, patch.namespace, patch.name, patch.input) == (
            "custom_tool_call",
            "functions",
            "patch",
            'a "b"',
        )
        assert (sleep.type, sleep.namespace, sleep.name) == ("function_call", "clock", "sleep")
        harness.history.append({"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done."})
        harness.result(sleep.call_id, "Slept.")
    (sample,) = await harness.samples()
    assert all(text in load_renderer(QWEN).decode(sample["token_ids"]) for text in ("start: /.+/", "About time."))

    harness.history.append({"type": "additional_tools", "role": "developer", "tools": [SLEEP]})
    await harness.ask(**fields)
    await harness.say("And?").ask(**fields)
    assert [turn["fork"] and turn["fork"]["reason"] for turn in await harness.turns()][4:] == ["tools_changed", None]


@pytest.mark.parametrize("arguments", [{"patch": "a"}, {"input": "a", "more": 1}, {"input": 1}, {"input": '{"a": 1}'}])
async def test_a_custom_call_goes_on_whatever_arguments_the_model_wrote(api, engine, arguments):
    harness = (await Responses.open(api)).say("Hi")
    engine.script(call_text("patch", **arguments))
    (call,) = (await harness.ask(tools=[PATCH])).raw.output
    harness.history.append({"type": "custom_tool_call_output", "call_id": call.call_id, "output": "No."})
    await harness.post(tools=[PATCH])
    harness.history[1]["input"] += "b"
    await harness.post(tools=[PATCH])
    forks = [turn["fork"] and turn["fork"]["reason"] for turn in await harness.turns()]
    assert forks == [None, None, "tool_call_changed"]
