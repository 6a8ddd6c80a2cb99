"""What a harness's fields do to the engine's request, and which are refused."""

import json

import pytest

from tests.dialects.harnesses import Chat, Messages, Responses, call_text
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact, refused
from tests.support.service import QWEN, load_renderer

CLOCK = {"type": "function", "function": WEATHER["function"] | {"name": "clock"}}
KNOBS = {"temperature": 0.2, "top_p": 0.5, "top_k": 3, "seed": 7, "presence_penalty": 1.0, "frequency_penalty": 0.5}
SCHEMA = {"type": "object", "properties": {"sky": {"type": "string"}}, "required": ["sky"]}


def prompt(engine):
    return load_renderer(QWEN).decode(engine.completed[-1].prompt)


def params(engine):
    return engine.completed[-1].request["sampling_params"]


async def test_the_trainer_owns_the_distribution_unless_it_opts_out(api, engine, kind):
    harness = (await kind.open(api, {"sampling": {"temperature": 0.7}})).say("Hi")
    await harness.post(**KNOBS | {"top_p": 99})
    assert {key: params(engine).get(key) for key in KNOBS} == dict.fromkeys(KNOBS) | {"temperature": 0.7}
    with refused(400, "invalid_request", "logit_bias"):
        await harness.post(logit_bias={"5": 1})

    harness = (await kind.open(api, {"sampling": {"temperature": 0.7, "min_p": 0.1}, "harness_sampling": True})).say(
        "Hi"
    )
    await harness.post(**KNOBS, logit_bias={"5": 1})
    assert params(engine).items() >= (KNOBS | {"min_p": 0.1, "logit_bias": {"5": 1}}).items()
    with refused(400, "invalid_request", "top_p"):
        await harness.post(top_p=99)


async def test_choices_under_one_seed_differ(api, engine):
    await (await Chat.open(api, {"harness_sampling": True})).say("Hi").post(n=3, seed=2**63 - 1)
    assert len({each.request["sampling_params"]["seed"] for each in engine.completed}) == 3


@pytest.mark.parametrize(("asked", "used"), [(3, 3), (10**6, 6)])
async def test_max_tokens_is_the_smaller_one(api, engine, kind, asked, used):
    harness = (await kind.open(api, {"sampling": {"max_tokens": 6, "min_tokens": 5}})).say("Hi")
    await harness.post(**{kind.max_tokens_field: asked})
    assert (params(engine)["max_tokens"], params(engine)["min_tokens"]) == (used, min(used, 5))


@pytest.mark.parametrize(("kind", "field"), [(Chat, "stop"), (Messages, "stop_sequences")])
async def test_stops_are_joined(api, engine, kind, field, stream):
    harness = await kind.open(api, {"sampling": {"stop": "END"}}, stream=stream)
    engine.script("one STOP two", "three END four")
    first = await harness.say("Hi").ask(**{field: ["STOP"]})
    second = await harness.say("And?").ask(**{field: ["STOP"]})
    assert (first.text, second.text, params(engine)["stop"]) == ("one ", "three ", ["END", "STOP"])
    if kind is Messages:
        assert (first.raw.stop_reason, first.raw.stop_sequence) == ("stop_sequence", "STOP")
        assert (second.raw.stop_reason, second.raw.stop_sequence) == ("end_turn", None)
    (sample,) = await harness.samples()
    assert_exact(sample, engine.completed[-1], engine)


async def test_tool_choice(api, engine, kind):
    harness = (await kind.open(api, {"sampling": {"bad_words": ["never"]}}, tools=[WEATHER, CLOCK])).say("Hi")
    for choice, allowed in [(kind.choice("required"), ["weather", "clock"]), (kind.choice("", "clock"), ["clock"])]:
        await harness.ask(**choice, keep=False)
        grammar = params(engine)["structured_outputs"]["structural_tag"]
        assert [name for name in ("weather", "clock") if name in grammar] == allowed

    engine.script(WEATHER_CALL)
    assert (await harness.ask(**kind.choice("none"), keep=False)).calls == []
    assert params(engine)["bad_words"][-2:] == ["never", "<tool_call>"]
    assert "structured_outputs" not in params(engine)
    assert '"weather"' in prompt(engine)
    assert [turn["fork"] for turn in await harness.turns()] == [None] * 3

    with refused(400, "invalid_request", "tool_choice"):
        await harness.post(**kind.choice("", "missing"))
    with refused(400, "invalid_request", "tool_choice"):
        await harness.post(**kind.choice("required"), tools=[])


@pytest.mark.parametrize("kind", [Chat, Responses])
async def test_allowed_tools(api, engine, kind):
    def allowed(mode):
        if kind is Chat:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [CLOCK]}}
        return {"type": "allowed_tools", "mode": mode, "tools": [{"type": "function", "name": "clock"}]}

    harness = (await kind.open(api, tools=[WEATHER, CLOCK])).say("Hi")
    await harness.ask(tool_choice=allowed("required"), keep=False)
    assert "weather" not in params(engine)["structured_outputs"]["structural_tag"]
    with refused(400, "invalid_request", "tool_choice"):
        await harness.post(tool_choice=allowed("auto"))


async def test_without_parallel_calls_a_reply_ends_with_its_first(api, engine, kind, stream):
    harness = (await kind.open(api, tools=[WEATHER], stream=stream)).say("Hi")
    engine.script(f"{WEATHER_CALL}\n{call_text('weather', city='Bern')}")
    reply = await harness.ask(**harness.one_call("auto"))
    assert (reply.finish, [call[2] for call in reply.calls]) == ("tool_calls", [{"city": "Oslo"}])
    harness.result(reply.calls[0][0], "Dry.")
    await harness.ask(**harness.one_call("required"))
    assert '"star"' not in params(engine)["structured_outputs"]["structural_tag"]
    assert f"{WEATHER_CALL}<|im_end|>\n<|im_start|>user\n<tool_response>" in prompt(engine)
    assert len(await harness.samples()) == 1


async def test_a_json_schema_binds_the_answer_but_leaves_calls_open(api, engine, kind):
    harness = (await kind.open(api)).say("Hi")
    await harness.ask(**kind.schema(SCHEMA), keep=False)
    assert params(engine)["structured_outputs"] == {"json": SCHEMA}
    assert not any((await harness.samples())[0]["mask"])
    harness.tools = [WEATHER]
    await harness.ask(**kind.schema(SCHEMA))
    grammar = params(engine)["structured_outputs"]["structural_tag"]
    assert "weather" in grammar and json.dumps(SCHEMA, separators=(",", ":")) in grammar


async def test_a_request_without_tools_gets_the_rollouts(api, engine, kind):
    harness = (await kind.open(api, {"tools": [WEATHER]})).say("Hi")
    await harness.ask()
    assert '"weather"' in prompt(engine)
    harness.tools = [WEATHER]
    await harness.say("And?").ask()
    harness.tools = [CLOCK]
    await harness.say("And?").ask()
    assert '"weather"' not in prompt(engine)
    assert [turn["fork"] and turn["fork"]["reason"] for turn in await harness.turns()] == [None, None, "tools_changed"]


@pytest.mark.parametrize(
    ("kind", "fields", "printed"),
    [
        (Chat, {"reasoning_effort": "low"}, "[|low]"),
        (Chat, {"reasoning_effort": "none"}, "[False|none]"),
        (Chat, {"chat_template_kwargs": {"enable_thinking": False}}, "[False|]"),
        (Messages, {"thinking": {"type": "disabled"}}, "[False|]"),
        (Messages, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "[True|low]"),
        (Responses, {"reasoning": {"effort": "low", "summary": "auto"}}, "[|low]"),
    ],
)
async def test_thinking_reaches_a_template_that_reads_it(start, engine, tmp_path, kind, fields, printed):
    template = tmp_path / "template.jinja"
    template.write_text("[{{ enable_thinking }}|{{ reasoning_effort }}]" + load_renderer(QWEN).chat_template)
    api = await start(chat_template=template)
    await (await kind.open(api)).say("Hi").post(**fields)
    assert prompt(engine).startswith(printed)
    own = {"enable_thinking": "own", "reasoning_effort": "own"}
    await (await kind.open(api, {"template_kwargs": own})).say("Hi").post(**fields)
    assert prompt(engine).startswith("[own|own]")


async def test_an_effort_that_the_template_refuses_is_named_as_it_was_sent(start, tmp_path, kind):
    template = tmp_path / "template.jinja"
    refusal = "{% if reasoning_effort == 'max' %}{{ raise_exception('Too much.') }}{% endif %}"
    template.write_text(refusal + load_renderer(QWEN).chat_template)
    param = {Chat: "reasoning_effort", Messages: "output_config.effort", Responses: "reasoning.effort"}[kind]
    field, _, key = param.partition(".")
    with refused(400, "invalid_request", param, "Too much"):
        await (
            (await kind.open(await start(chat_template=template)))
            .say("Hi")
            .post(**{field: {key: "max"} if key else "max"})
        )


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Chat, {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto", "prompt_cache_key": "k"}),
        (Chat, {"modalities": ["text"], "top_logprobs": 0, "functions": [], "logit_bias": {}, "stop": ""}),
        (Chat, dict.fromkeys(["tools", "tool_choice", "n", "stream", "stop", "audio", "never_heard_of"])),
        (Chat, {"response_format": {"type": "text"}, "reasoning_effort": "high", "tools": [], "tool_choice": "none"}),
        (Messages, {"metadata": {"user_id": "u"}, "cache_control": {"type": "ephemeral"}, "mcp_servers": []}),
        (Messages, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}),
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 1024}, "system": []}),
        (
            Messages,
            {"messages": [{"role": "user", "content": "Hi"}, {"role": "system", "output_config": {"effort": "low"}}]},
        ),
        (Responses, {"store": False, "include": ["reasoning.encrypted_content"], "client_metadata": {"a": "b"}}),
        (Responses, {"text": {"verbosity": "low"}, "truncation": "auto", "background": False, "input": "Hi"}),
    ],
)
async def test_fields_that_change_nothing(api, engine, kind, fields):
    harness = (await kind.open(api)).say("Hi")
    await harness.post()
    await harness.post(**fields)
    plain, dressed = (each.request for each in engine.completed)
    assert (dressed["token_ids"], dressed["sampling_params"]) == (plain["token_ids"], plain["sampling_params"])
    assert [turn["fork"] for turn in await harness.turns()] == [None, None]


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        (Chat, {"best_of": 2}, "best_of"),
        (Chat, {"top_logprobs": 2}, "top_logprobs"),
        (Chat, {"modalities": ["text", "image"]}, "modalities"),
        (Chat, {"functions": [{"name": "f"}]}, "functions"),
        (Chat, {"n": 129}, "n"),
        (Chat, {"max_tokens": 0}, "max_tokens"),
        (Chat, {"messages": []}, "messages"),
        (Chat, {"messages": "Hi"}, "messages"),
        (Chat, {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        (Chat, {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0]"),
        (Chat, {"tools": [WEATHER, WEATHER]}, "tools[1]"),
        (Chat, {"response_format": {"type": "json_schema"}}, "response_format.schema"),
        (Chat, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (Messages, {"container": "c"}, "container"),
        (Messages, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        (Messages, {"system": [{"type": "image"}]}, "system[0].text"),
        (Responses, {"background": True}, "background"),
        (Responses, {"conversation": "c"}, "conversation"),
        (Responses, {"include": ["message.output_text.logprobs"]}, "include"),
        (Responses, {"input": [{"type": "function_call", "arguments": "{}"}]}, "input[0].name"),
    ],
)
async def test_fields_that_are_refused_by_name(api, engine, kind, fields, param):
    with refused(400, "invalid_request", param):
        await (await kind.open(api)).say("Hi").post(**fields)
    assert engine.exchanges == []


PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
LINKED = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1:9/a.png"}}


@pytest.mark.parametrize(
    ("kind", "part", "code", "place"),
    [
        (Chat, {"type": "file", "file": {"file_id": "f"}}, "unsupported_content", ""),
        (Chat, Chat.image(b"not a picture"), "invalid_media", ""),
        (Messages, PDF, "unsupported_content", ""),
        (Messages, LINKED, "invalid_media", ""),
        (Messages, {"type": "tool_result", "tool_use_id": "a", "content": [PDF]}, "unsupported_content", ".content[0]"),
        (Messages, {"type": "search_result", "source": "s", "content": []}, "unsupported_content", ""),
        (Responses, {"type": "input_file", "file_id": "f"}, "unsupported_content", ""),
        (Responses, {"type": "input_image", "file_id": "f"}, "invalid_request", ".image_url"),
    ],
)
async def test_parts_that_are_refused_at_their_place_in_the_whole_history(api, kind, part, code, place):
    harness = await kind.open(api)
    for _ in range(3):
        await harness.say("Hi").ask()
    harness.history.append({"role": "user", "content": [kind.text("See:"), part]})
    with refused(400, code, f"{kind.history_field}[6].content[1]{place}"):
        await harness.post()


@pytest.mark.parametrize(("kind", "type"), [(Messages, "web_search_20250305"), (Responses, "web_search")])
async def test_hosted_tools_are_refused(api, kind, type):
    with refused(400, "unsupported_content", "tools[0]", type):
        await (await kind.open(api)).say("Hi").post(tools=[{"type": type, "name": "web_search"}])


@pytest.mark.parametrize("failure", [{"is_error": True}, {"status": "failed"}])
async def test_anthropic_blocks_that_become_text(api, engine, failure):
    harness = (await Messages.open(api, tools=[WEATHER])).say("Hi")
    engine.script(f"{WEATHER_CALL}\n{WEATHER_CALL}")
    first, second = (call[0] for call in (await harness.ask()).calls)
    blocks = [
        {"type": "tool_result", "tool_use_id": first} | failure,
        {"type": "tool_result", "tool_use_id": second, "content": [{"type": "tool_reference", "tool_name": "weather"}]},
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "Rain."}},
    ]
    harness.history.append({"role": "user", "content": blocks})
    await harness.ask()
    for text in ("<tool_response>\nError\n", "The tool weather is available.", "user\nNotes\n\nRain.<|im_end|>"):
        assert text in prompt(engine)


async def test_omitted_thinking_stays_in_the_sample(api, engine, stream):
    harness = await Messages.open(api, stream=stream)
    engine.script("<think>\nSecret.\n</think>\n\nHello.")
    reply = await harness.say("Hi").ask(thinking={"type": "adaptive", "display": "omitted"})
    assert (reply.reasoning, reply.text, reply.raw.content[0].signature) == ("", "Hello.", reply.id)
    await harness.say("And?").ask()
    assert "Secret." in prompt(engine)


async def test_a_thread_keeps_the_system_prompt_and_tools_of_its_own_branch(api, engine):
    harness = (await Messages.open(api, system="Be brief.")).say("Hi")
    engine.script(*[WEATHER_CALL] * 6)
    ids = []
    for harness.tools in ([WEATHER], [CLOCK]):
        ids.append((await harness.post(thread={"type": "create"}))["id"])

    def going_on(turn_id, **fields):
        thread = {"type": "continue", "previous_message_id": turn_id}
        return harness.post(**{"thread": thread, "system": None, "tools": None} | fields)

    for turn_id in ids:
        assert (await going_on(turn_id))["stop_reason"] == "tool_use"
    assert [(turn["parent"], turn["fork"]) for turn in (await harness.turns())[2:]] == [(id, None) for id in ids]
    await going_on(ids[1], chat_template_kwargs={"a": 1})
    assert (await harness.turns())[-1]["fork"]["reason"] == "template_kwargs_changed"
    assert prompt(engine).count("Be brief.") == 1 and '"clock"' in prompt(engine)
    with refused(404, "turn_not_found", "thread.previous_message_id"):
        await going_on("msg_1")
    with refused(400, "invalid_request", "system"):
        await going_on(ids[0], system="Other.")
