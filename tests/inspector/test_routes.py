"""The routes behind the Inspector's page."""

import hashlib

import pytest

from tests.support.media import image, image_part, user
from tests.support.paths import TEMPLATES
from tests.support.served import WEATHER, WEATHER_CALL, refused
from tests.support.service import QWEN, load_renderer

SYSTEM = {"role": "system", "content": "Be brief."}
HISTORY = [
    SYSTEM,
    user("One"),
    {"role": "assistant", "content": "1"},
    user("Two"),
    {"role": "assistant", "content": "2"},
]


def view(api, rollout, turn_id):
    return api.call("GET", f"/rollouts/{rollout}/turns/{turn_id}/view")


def sides(seen):
    return seen["difference"]["stored"], seen["difference"]["sent"]


async def chat(api, rollout, messages, **options):
    await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", {"model": "m", "messages": messages} | options)
    return await view(api, rollout, (await api.tree(rollout))["turns"][-1]["id"])


async def test_a_view_has_the_turns_arrays_and_the_text_of_each_token(api):
    rollout = await api.create()
    first = await api.turn(rollout, None, "Hi")
    turn = await api.turn(rollout, first, [user("Ünï 🦜 ", image_part(image()), "?")], seed=2**63 - 1)
    seen = await view(api, rollout, turn["id"])

    for field in ("token_ids", "mask", "is_content", "logprobs", "mm_token_type_ids"):
        assert seen[field] == turn[field]
    assert len(seen["pieces"]) == len(turn["token_ids"])
    assert "".join(seen["pieces"]) == load_renderer(QWEN).decode(turn["token_ids"])
    assert seen["turn"] == (await api.tree(rollout))["turns"][1]
    assert (seen["seed"], seen["difference"]) == ("9223372036854775807", None)
    with refused(404, "turn_not_found"):
        await view(api, rollout, "none")


async def test_an_outline_does_not_grow_with_the_messages(api, engine):
    rollout = await api.create(tools=[WEATHER])
    engine.script(WEATHER_CALL, "<tool_call>\nnonsense\n</tool_call>")
    first = await api.turn(rollout, None, [user("word " * 5000, image_part(image()))])
    engine.set_weight_version("7")
    second = await api.turn(rollout, first, "Again")
    outline = await api.call("GET", f"/rollouts/{rollout}/outline")

    one, two = outline["turns"]
    assert (one["prompt"], one["reply"], one["modalities"]) == ("word " * 16, "weather()", ["image"])
    assert (two["parent"], two["end"], two["num_call_errors"]) == (first["id"], second["usage"]["total_tokens"], 1)
    assert outline["versions"] == ["default", "7"]


async def test_a_media_file_is_read_through_a_rollout_that_holds_it(api):
    data, rollout, other = image(format="jpeg"), await api.create(), await api.create()
    await api.turn(rollout, None, [user(image_part(data, "svg+xml"))])
    name = hashlib.sha256(data).hexdigest()

    async with api.http.get(f"/rollouts/{rollout}/media/{name}") as response:
        assert (await response.read(), response.content_type) == (data, "image/jpeg")
        assert response.headers["X-Content-Type-Options"] == "nosniff"
    for path in (f"{other}/media/{name}", f"{rollout}/media/..%2Frollouts%2F{rollout}", f"{rollout}/media/%C3%A9"):
        with refused(404, "media_not_found"):
            await api.call("GET", f"/rollouts/{path}")


@pytest.mark.parametrize("name", ["none.js", "..%2Fsettings.py", "..%2Fui%2Fapp.js", "%00.js"])
async def test_only_the_pages_files_are_served(api, name):
    with refused(404, "route_not_found"):
        await api.call("GET", f"/ui/{name}")


@pytest.mark.parametrize(
    ("at", "sent", "reason"),
    [
        (0, {"role": "system", "content": "Be kind."}, "system_changed"),
        (1, {"role": "user", "content": "Uno"}, "message_changed"),
        (2, {"role": "assistant", "content": "I"}, "reply_changed"),
        (3, {"role": "user", "content": "Dos"}, "message_changed"),
        (4, {"role": "assistant", "content": "II"}, "reply_changed"),
    ],
)
async def test_a_fork_shows_the_message_that_differed_at_any_depth(api, engine, at, sent, reason):
    rollout = await api.create()
    engine.script("1", "2")
    await chat(api, rollout, HISTORY[:2])
    await chat(api, rollout, HISTORY[:4])
    seen = await chat(api, rollout, [*HISTORY[:at], sent, *HISTORY[at + 1 :], user("Three")])

    assert (seen["turn"]["fork"]["reason"], seen["turn"]["fork"]["message"]) == (reason, at)
    assert seen["difference"]["sent"] == sent
    assert seen["difference"]["stored"]["content"] == ["Be brief.", "One", "1", "Two", "2"][at]


async def test_a_fork_may_lack_a_side_or_be_about_the_tools(api, engine):
    rollout = await api.create()
    engine.script("1")
    await chat(api, rollout, HISTORY[:2])
    inserted = await chat(api, rollout, [*HISTORY, user("Three")])
    assert sides(inserted) == (None, HISTORY[4])

    shorter = await chat(api, rollout, [SYSTEM])
    assert sides(shorter) == ({"role": "user", "content": "One"}, None)

    tools = (await chat(api, rollout, HISTORY[:2], tools=[WEATHER]))["difference"]
    assert tools["stored"] == "{}" and '"name": "weather"' in tools["sent"]


async def test_reasoning_that_the_template_dropped_is_on_the_stored_side_only(start, engine):
    api = await start(chat_template=TEMPLATES / "qwen3.jinja")
    rollout, turn = await api.create(earlier_reasoning="template"), None
    engine.script("Hello.", "<think>\nHmm\n</think>\n\nRain.")
    for text in ("Hi", "Weather?", "Sure?"):
        turn = await api.turn(rollout, turn, text)

    sent = {"role": "assistant", "content": "Rain."}
    seen = await view(api, rollout, turn["id"])
    assert sides(seen) == (sent | {"reasoning_content": "Hmm"}, sent)
    kinds = [[section["kind"] for section in seen["difference"][f"{side}_sections"]] for side in ("stored", "sent")]
    assert kinds == [["role", "reasoning", "text"], ["role", "text"]]
