"""The fields that vLLM adds to the vendors' APIs, and whatever else shapes a reply."""

import json

import pytest

from tests.dialects.harnesses import SDK_ERRORS, Chat, Messages, Responses, call_text
from tests.support.fake_engine import Abort
from tests.support.media import image
from tests.support.served import WEATHER, WEATHER_CALL, refused
from tests.support.service import QWEN, load_renderer

THINKING = "<think>\nHm.\n</think>\n\nYes."
HARMLESS = {
    **{"session_id": "s", "request_id": "r", "priority": 3, "skip_special_tokens": False, "watermarking": False},
    **{"min_tokens": 0, "ignore_eos": False, "bad_words": [], "thinking_token_budget": -1, "vllm_xargs": {}},
}
HARMLESS_IN_CHAT = {
    **{"use_beam_search": False, "length_penalty": 1.0, "echo": False, "add_special_tokens": False},
    **{"truncate_prompt_tokens": -1, "truncation_side": "left", "routed_experts_prompt_start": 0, "stream_interval": 4},
}


async def test_harmless_fields_change_nothing(api, engine, kind):
    harness = (await kind.open(api)).say("Hi")
    await harness.post()
    await harness.post(**HARMLESS | (HARMLESS_IN_CHAT if kind is Chat else {}))
    assert engine.completed[0].request == engine.completed[1].request


@pytest.mark.parametrize(
    "fields",
    [
        *({"use_beam_search": True}, {"echo": True}, {"truncate_prompt_tokens": 5}, {"add_special_tokens": True}),
        *({"chat_template": "x"}, {"prompt_logprobs": 0}, {"logprob_token_ids": [1]}, {"watermarking": True}),
        *({"mm_processor_kwargs": {"max_pixels": 9}}, {"vllm_xargs": {"a": 1}}),
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_a_field_that_would_change_the_result_is_refused_by_name(api, fields):
    with refused(400, "invalid_request", next(iter(fields))):
        await (await Chat.open(api)).say("Hi").post(**fields)


@pytest.mark.parametrize(
    ("field", "value"),
    [("min_tokens", 2), ("ignore_eos", True), ("allowed_token_ids", [5]), ("thinking_token_budget", 0)],
)
async def test_a_field_that_shapes_sampling_needs_the_trainers_leave(api, engine, kind, field, value):
    with refused(400, "invalid_request", field, "harness_sampling"):
        await (await kind.open(api)).say("Hi").post(**{field: value})
    harness = await kind.open(api, {"harness_sampling": True, "sampling": {"max_tokens": 4}})
    await harness.say("Hi").post(**{field: value})
    assert engine.completed[-1].params[field] == value


async def test_a_requests_cache_salt_is_joined_with_the_rollouts(api, engine, kind):
    for own, asked in [("a", "x"), ("a", "x"), ("b", "x"), ("a", "y"), ("a", None)]:
        await (await kind.open(api, {"cache_salt": own})).say("Hi").post(cache_salt=asked)
    salts = [exchange.request["cache_salt"] for exchange in engine.completed]
    assert (salts[0], len(set(salts)), salts[-1]) == (salts[1], 4, "a")


async def chat_chunks(harness, stream, headers=None, **fields):
    if not stream:
        return [await harness.post(headers, **fields)]
    async with harness.api.http.post(
        harness.url, json=harness.body() | fields | {"stream": True}, headers=headers
    ) as r:
        return [json.loads(line[6:]) for line in (await r.text()).split("\n\n") if line.startswith("data: {")]


async def test_token_ids_text_and_versions_are_returned_as_vllm_does(api, engine, stream):
    harness = await Chat.open(api)
    await harness.say(image()).ask()
    harness.say("And?", image("blue"))
    flags = [
        "return_token_ids",
        "return_prompt_text",
        "return_weight_versions",
        "return_tokens_as_token_ids",
        "logprobs",
    ]
    for _ in ("sampled", "replayed"):
        chunks = await chat_chunks(harness, stream, {"Idempotency-Key": "k"}, **dict.fromkeys(flags, True))
        choices, seen = [chunk["choices"][0] for chunk in chunks], engine.completed[1]
        assert chunks[0]["prompt_token_ids"] == seen.prompt
        assert chunks[0]["prompt_text"] == load_renderer(QWEN).decode(seen.prompt)
        assert [token for choice in choices for token in choice.get("token_ids", [])] == seen.completion
        entries = [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
        assert [entry["token"] for entry in entries] == [f"token_id:{token}" for token in seen.completion]
        assert choices[-1]["weight_versions"] == [{"version": "default", "start": 0, "end": len(seen.completion)}]


async def test_reasoning_that_is_not_included_stays_in_the_sample(api, engine, kind, stream):
    harness = await kind.open(api, stream=stream)
    engine.script(THINKING)
    reply = await harness.say("Hi").ask(extra_body={"include_reasoning": False})
    assert (reply.reasoning, reply.text) == ("", "Yes.")
    await harness.say("And?").ask()
    assert THINKING in load_renderer(QWEN).decode(engine.completed[-1].prompt)


@pytest.mark.parametrize("kind", [Chat, Responses])
async def test_a_stop_string_that_is_included_comes_back_without_a_fork(api, engine, kind, stream):
    harness = await kind.open(api, stream=stream)
    engine.script("<search>cats</search>\nNever sampled.")
    reply = await harness.say("Hi").ask(extra_body={"stop": ["</search>"], "include_stop_str_in_output": True})
    assert reply.text == "<search>cats</search>"
    await harness.say("And?").ask()
    assert len(await harness.samples()) == 1


async def test_a_key_cannot_replay_a_reply_with_its_stop_string_left_in(api):
    path, key = f"/rollouts/{await api.create()}/v1/chat/completions", {"Idempotency-Key": "k"}
    body = {"messages": [{"role": "user", "content": "Hi"}], "stop": "x"}
    await api.call("POST", path, body, headers=key)
    with refused(409, "idempotency_conflict"):
        await api.call("POST", path, body | {"include_stop_str_in_output": True}, headers=key)


async def test_more_stop_strings_than_the_engine_takes_are_refused_with_its_limit(api, engine, kind):
    with refused(400, "invalid_request", "sampling.stop", "at most 4"):
        await api.create(sampling={"stop": list("abcde")})
    harness = (await kind.open(api, {"sampling": {"stop": list("ab")}})).say("Hi")
    with refused(400, "invalid_request", match="5 stop strings.*at most 4.*VLLM_MAX_STOP_STRINGS"):
        await harness.post(**{"stop_sequences" if kind is Messages else "stop": list("cde")})
    assert engine.exchanges == []


async def test_an_engine_with_a_higher_limit_gets_them_all(start, engine):
    engine.options.max_stop_strings = 8
    await (await Chat.open(await start())).say("Hi").post(stop=list("abcde"))
    assert engine.completed[0].params["stop"] == list("abcde")


@pytest.mark.parametrize("trains", [False, True])
async def test_a_reply_with_calls_banned_is_constrained_and_still_resumes(api, engine, kind, stream, trains):
    harness = await kind.open(api, {"train_constrained": trains}, tools=[WEATHER], stream=stream)
    engine.fail(Abort(after=3))
    await harness.say("Hi").ask(**kind.choice("none"))
    (turn,), (sample,) = await harness.turns(), await harness.samples()
    assert (turn["constrained"], turn["restarts"], len(engine.completed[1].completion)) == (True, 0, 5)
    assert sum(sample["mask"]) == trains * sum(sample["sampled"])


@pytest.mark.parametrize(("min_tokens", "constrained"), [(0, False), (2, True)])
async def test_a_harnesss_stop_token_is_a_ban_under_min_tokens(api, engine, kind, min_tokens, constrained):
    harness = await kind.open(api, {"sampling": {"min_tokens": min_tokens}}, tools=[WEATHER])
    engine.script(WEATHER_CALL)
    await harness.say("Hi").ask(**harness.one_call("auto"))
    assert any((await harness.samples())[0]["mask"]) != constrained


async def test_a_grammar_does_not_wait_for_the_engines_reasoning_parser(api, engine, kind):
    harness = (await kind.open(api, tools=[WEATHER])).say("Hi")
    for mode in ("auto", "required"):
        await harness.post(**kind.choice(mode))
    assert [exchange.request.get("reasoning_ended") for exchange in engine.completed] == [None, True]


@pytest.mark.parametrize("adapter", [None, "policy"])
async def test_a_reply_names_the_model_that_sampled_it(api, engine, kind, stream, adapter):
    engine.options.adapters = ["policy", "other"]
    harness = (await kind.open(api, {"adapter": adapter}, stream=stream)).say("Hi")
    for _ in ("sampled", "replayed"):
        reply = await harness.ask(keep=False, model="other", extra_headers={"Idempotency-Key": "k"})
        assert reply.raw.model == engine.completed[0].request["model"] == (adapter or QWEN)


async def test_a_spent_token_budget_reads_as_a_full_context(api, kind, stream):
    harness = await kind.open(api, {"max_context_tokens": 30}, stream=stream)
    words = "prompt is too long" if kind is Messages else "This model's maximum context length is 30 tokens"
    with pytest.raises(SDK_ERRORS, match=words) as caught:
        await harness.say("word " * 40).ask()
    assert caught.value.status_code == 400
    assert "context_length_exceeded" in caught.value.response.text


async def test_half_an_emoji_is_a_replacement_character_for_good(api, engine, kind):
    harness = await kind.open(api, tools=[WEATHER])
    engine.script(call_text("weather", city="Oslo"))
    harness.result((await harness.say("Hi").ask()).calls[0][0], "Cut: 🙂\ud83d, \ude42 and \\ud83d")
    for _ in range(3):
        reply = await harness.post()
        harness.history.append({"role": "assistant", "content": (await harness.turns())[-1]["message"]["content"]})
        harness.say("And?")
    (sample,) = await harness.samples()
    assert sample["turns"][-1] == reply["id"]
    assert "Cut: 🙂\ufffd, \ufffd and \\ud83d" in load_renderer(QWEN).decode(sample["token_ids"])
