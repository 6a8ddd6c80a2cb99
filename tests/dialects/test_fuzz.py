"""No request, however broken, gets a 500 or leaves a broken rollout."""

import json
import random

import pytest

from tests.dialects.harnesses import Chat, Messages, Responses
from tests.dialects.test_loops import run_script
from tests.dialects.test_responses import NAMESPACES
from tests.support.served import WEATHER

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "default": "b"}}}
SHARED = {"temperature": 1, "seed": 1, "logit_bias": {"1": 1}, "chat_template_kwargs": {"a": 1}, "include_turn": True}
FIELDS = {
    Chat: {"n": 2, "stop": ["x"], "logprobs": True, "top_logprobs": 0, "stream_options": {}, "stop_token_ids": [5]},
    Messages: {
        "stop_sequences": ["x"],
        "thinking": {"type": "adaptive"},
        "system": [{"type": "text", "text": "x-anthropic-billing-header: a"}, {"type": "text", "text": "Be brief."}],
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    },
    Responses: {"reasoning": {"effort": "low"}, "include": [], "previous_response_id": None, "tools": NAMESPACES},
}
WORDS = (
    *("", " ", "\0", "\ud800", "<|im_end|>", "<think>", "data:,", "x-anthropic-billing-header:", "[" * 2000, "1e999"),
    *("system", "developer", "user", "assistant", "tool", "text", "image", "document", "thinking", "tool_use", "none"),
    *("tool_result", "tool_reference", "message", "reasoning", "item_reference", "function_call", "additional_tools"),
    *("custom_tool_call", "function_call_output", "namespace", "custom", "allowed_tools", "required", "json_object"),
)
JUNK = (None, True, False, 0, -1, 2**31, 2**64, 1.5, 1e308, [], {}, [[]], [None], [{}], {"type": None}, *WORDS)
BYTES = (b"", b",", b"]", b"[" * 5000, b'"', b"\xff", b"\\", b"1e999", b"9" * 5000, b'"messages":[', b'"input":[')


def slots(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from slots(value[key])


def mutated(body, rng):
    body = json.loads(json.dumps(body))
    for _ in range(rng.choice([1, 1, 2, 3])):
        places = list(slots(body))
        (holder, key), (other, other_key), step = rng.choice(places), rng.choice(places), rng.random()
        value = json.loads(json.dumps(other[other_key] if step < 0.4 else rng.choice(JUNK)))
        if step < 0.15:
            del holder[key]
        else:
            holder[other_key if step < 0.25 and type(other) is type(holder) is dict else key] = value
    data = json.dumps(body).encode()
    at = rng.randrange(len(data))
    return data[:at] + rng.choice(BYTES) + data[at + rng.randrange(2) :] if rng.random() < 0.15 else data


@pytest.mark.parametrize("seed", range(2))
async def test_mutated_requests_are_served_or_refused(api, engine, kind, seed):
    rng, statuses = random.Random(seed), set()
    harness = await kind.open(api, {"harness_sampling": True}, system="Be brief.", tools=[WEATHER])
    await run_script(harness, engine)
    extras = [SHARED, FIELDS[kind], kind.schema(SCHEMA), kind.choice("", "weather"), {"stream": True}]
    for _ in range(400):
        body = harness.body()
        for fields in rng.sample(extras, rng.randrange(3)):
            body |= fields
        count = rng.choice(["", "", {Chat: "", Messages: "/count_tokens", Responses: "/input_tokens"}[kind]])
        async with api.http.post(harness.url + count, data=(data := mutated(body, rng))) as response:
            text = await response.text()
        assert response.status in (200, 400, 404, 413) and "internal_error" not in text, (text, data)
        assert response.ok or json.loads(text)["error"]["message"]
        statuses.add(response.status)
    assert statuses >= {200, 400}
    assert len(await harness.turns()) > 50
    await harness.ask()
