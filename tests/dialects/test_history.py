"""No respelling of a history forks, any real edit does, and what a harness resends is not read again."""

import asyncio
import gc
import glob
import io
import json
import random
import tracemalloc
from pathlib import Path

import pytest

import turnbridge
from tests.dialects.harnesses import HARNESSES, SDK_ERRORS, Chat, Responses, call_text
from tests.dialects.spellings import Said, Speller, tool
from tests.support.media import image, noise_image
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact
from tests.support.service import eventually, service
from turnbridge import intake
from turnbridge.history import reader

TEXTS = ("Yes.", 'Naïve 🏔 "quotes" \\ and\nlines', '],{"messages": [', "")
ARGUMENTS = ('{"what": "é/\\n", "limit": 1}', '{"limit": 2.5, "deep": {"b": 1.0, "a": [null, true]}}', "{}")


def random_reply(rng, texts=TEXTS):
    calls = tuple(rng.choices(ARGUMENTS, k=rng.choice([0, 1, 1, 2])))
    text = rng.choice(texts)
    return Said("assistant", (text,) if text else (), rng.choice(["", "Hm, 3 < 4."]), calls)


def random_tail(rng, reply):
    def parts():
        return rng.choice([("Go.",), (TEXTS[1],), ("See ", noise_image(rng.randrange(3), (8, 8)), TEXTS[2])])

    results = [Said("tool", parts(), answers=index) for index in range(len(reply.calls))]
    return [*results, Said("user", parts())] if not results or rng.random() < 0.3 else results


class Episode:
    def __init__(self, api, engine, rollout, speller):
        self.api, self.engine, self.rollout, self.speller = api, engine, rollout, speller

    async def take(self, history, reply, function=None):
        """The native turn that this history gives."""
        thought = f"<think>\n{reply.reasoning}\n</think>\n\n" if reply.reasoning else ""
        calls = [call_text("find", **json.loads(call)) for call in reply.calls]
        self.engine.script(thought + "\n".join([*reply.parts, *calls]))
        body = self.speller.body(history, function or tool())
        path = f"/rollouts/{self.rollout}/v1/{self.speller.kind.path}"
        answer = await self.api.call("POST", path, data=body[:-1] + b',"include_turn":true}')
        return (answer["choices"][0] if self.speller.kind is Chat else answer)["turn"]

    async def grow(self, rng, num_turns):
        """A history that ends in a tail, and each turn's id by the index of its reply."""
        history, turns = [Said("system", ("Be brief.",)), Said("user", ("Start: ", image()))], {}
        for _ in range(num_turns):
            turn = await self.take(history, reply := random_reply(rng))
            assert turn["fork"] is None
            turns[len(history)] = turn["id"]
            history += [reply, *random_tail(rng, reply)]
            if rng.random() < 0.6:
                self.speller.change()
        return history, turns


@pytest.mark.parametrize("seed", range(4))
async def test_no_respelling_forks(api, engine, seed):
    rng = random.Random(seed)
    for _ in range(5):
        episode = Episode(api, engine, await api.create(), Speller(rng, HARNESSES, drops_reasoning=True))
        _, turns = await episode.grow(rng, 10)
        (sample,) = await api.samples(episode.rollout)
        assert sample["turns"] == list(turns.values())
        assert_exact(sample, engine.completed[-1], engine)


def edits(said):
    """Each way to change one message, with the reason that the fork should give."""
    reason = {"system": "system_changed", "assistant": "reply_changed"}.get(said.role, "message_changed")
    yield said._replace(parts=(f"Not {''.join(said.parts[:1])}", *said.parts[1:])), reason
    if said.role != "assistant":
        yield said._replace(parts=(said.parts[0] + " ", *said.parts[1:])), reason
    if len(said.parts) > 1:
        yield said._replace(parts=(said.parts[0], image("blue"), *said.parts[2:])), "media_changed"
        yield said._replace(parts=(said.parts[0], *said.parts[2:])), "media_changed"
        yield said._replace(parts=(said.parts[1], said.parts[0], *said.parts[2:])), "message_changed"
    if said.role == "assistant":
        yield said._replace(reasoning="Other."), "reasoning_changed"
        yield said._replace(calls=(*said.calls, "{}")), "tool_call_changed"
    if said.calls:
        for arguments in ('{"what": "é/\\n", "limit": "1"}', '{"what": "é/\\n", "limit": true}', '{"what": null}'):
            yield said._replace(calls=(arguments, *said.calls[1:])), "tool_call_changed"
    if said.answers:
        yield said._replace(answers=0), "message_changed"


async def test_any_real_edit_forks_at_the_last_turn_that_matches(api, engine, kind):
    rng = random.Random(kind.path)
    for changed in ["system", "message", "media", "reply", "reasoning", "tool_call"] * 5:
        episode = Episode(api, engine, await api.create(), Speller(rng, [kind], drops_reasoning=False))
        history, turns = await episode.grow(rng, 3)
        reason, sent = f"{changed}_changed", history[: max(turns) + 1]
        at, edit = rng.choice(
            [(at, edit) for at, said in enumerate(sent) for edit, why in edits(said) if why == reason]
        )
        history[at] = edit
        forked = await episode.take(history, reply := random_reply(rng))

        kept = [turn for index, turn in turns.items() if index < at]
        assert forked["parent"] == (kept[-1] if kept else None)
        assert forked["fork"] == {"reason": reason, "message": at, "turn": list(turns.values())[len(kept)]}
        assert sum(forked["mask"]) == len(engine.completed[-1].completion)
        after = await episode.take([*history, reply, *random_tail(rng, reply)], reply)
        assert (after["parent"], after["fork"]) == (forked["id"], None)
        assert_exact((await api.samples(episode.rollout))[-1], engine.completed[-1], engine)
    assert await api.metric('forks_total{reason="system_changed"}') == 5


@pytest.mark.parametrize("seed", [0, 4, 9])
async def test_the_parent_is_the_newest_of_the_deepest_turns_in_any_tree(api, engine, kind, seed):
    rng = random.Random(seed)
    episode = Episode(api, engine, await api.create(), Speller(rng, [kind], drops_reasoning=False))
    replies = [random_reply(rng) for _ in range(2)]  # so few that many turns have a twin
    stored, history = [], [Said("user", ("Start.",))]
    for _ in range(150):
        turn = await episode.take(history, reply := rng.choice(replies))
        continued = [(len(seen), at) for at, (seen, _) in enumerate(stored) if seen == history[:-1][: len(seen)]]
        assert turn["parent"] == (stored[max(continued)[1]][1] if continued else None)
        stored.append(([*history, reply], turn["id"]))

        seen, step = (stored[-1] if rng.random() < 0.6 else rng.choice(stored))[0], rng.random()
        history = seen[:-1] if step < 0.25 else [*seen, *random_tail(random.Random(step < 0.35), seen[-1])]
        if step > 0.9:
            at = rng.randrange(len(history))
            history[at] = next(edits(history[at]))[0]
        if rng.random() < 0.1:
            episode.speller.change()


async def test_other_tools_summaries_subagents_and_written_replies_fork(api, engine, kind):
    rng = random.Random(0)
    episode = Episode(api, engine, await api.create(), Speller(rng, [kind], drops_reasoning=False))
    history, turns = await episode.grow(rng, 3)
    written, go = Said("assistant", ("Written by the harness.",)), Said("user", ("Go.",))
    for changed, function, parent, reason, message in [
        ([*history, written, go], None, turns[max(turns)], "reply_inserted", len(history)),
        ([history[0], Said("user", ("A summary.",))], None, None, "media_changed", 1),
        ([Said("system", ("You are a subagent.",)), go], None, None, "system_changed", 0),
        (history, tool("Finds more."), None, "tools_changed", 0),
    ]:
        turn = await episode.take(changed, written, function)
        assert (turn["parent"], turn["fork"]["reason"], turn["fork"]["message"]) == (parent, reason, message)
        assert sum(turn["mask"]) == len(engine.completed[-1].completion)
    assert (await episode.take(history, written))["parent"] == turns[max(turns)]


@pytest.mark.parametrize(("filled", "forks"), [({"all": False, "n": 2.0}, False), ({"all": 0}, True), ({"n": 3}, True)])
async def test_a_default_that_the_harness_fills_in_is_the_same_call(api, engine, kind, filled, forks):
    rng, function = random.Random(0), tool()
    function["parameters"]["properties"] |= {"all": {"default": False}, "n": {"default": 2}, "m": {"default": 1}}
    episode = Episode(api, engine, await api.create(), Speller(rng, [kind], drops_reasoning=False))
    history, reply = [Said("user", ("Go.",))], Said("assistant", calls=('{"what": "a", "m": 1}',))
    await episode.take(history, reply, function)
    history += [reply._replace(calls=(json.dumps({"what": "a", "m": 1} | filled),)), Said("tool", ("Done.",))]
    assert bool((await episode.take(history, reply, function))["fork"]) == forks


@pytest.mark.parametrize("seed", range(3))
async def test_a_warm_cache_and_a_cold_one_give_the_same_turns(engine, tmp_path, kind, seed):
    """Any walk over a tree, with edits, written replies, later system messages and histories that end in a reply."""

    async def walk(name, **settings):
        rng, results = random.Random(seed), []
        async with service(engine.url, tmp_path / name, **settings) as api:
            episode = Episode(api, engine, await api.create(), Speller(rng, [kind], drops_reasoning=True))
            replies, seen, numbers = [random_reply(rng) for _ in range(3)], [], {None: None}
            history = [Said("user", ("Start.",))]
            for number in range(40):
                turn = await episode.take(history, reply := rng.choice(replies))
                numbers[turn["id"]], fork = number, turn["fork"] or {"turn": None}
                others = [numbers[other] for other in turn["other_parents"]]
                results.append(
                    (numbers[turn["parent"]], others, fork | {"turn": numbers[fork["turn"]]}, turn["token_ids"])
                )
                seen.append([*history, reply])
                history, step = list(seen[-1] if rng.random() < 0.7 else rng.choice(seen)), rng.random()
                history += random_tail(rng, history[-1])
                if step < 0.2:
                    history.append(Said("assistant", ("Written.",)))
                    history += [Said("user", ("Go.",))] if kind.path == "messages" or step < 0.07 else []
                elif step < 0.3:
                    at = rng.randrange(len(history))
                    history[at] = next(edits(history[at]))[0]
                elif step < 0.4:
                    episode.speller.change()
        return results

    warm = await walk("warm")
    assert warm == await walk("cold", cache_bytes=1)
    assert sum(parent is not None for parent, *_ in warm) > 10


@pytest.mark.parametrize("keeps_ids", [True, False])
@pytest.mark.parametrize("settings", [{}, {"cache_bytes": 1}], ids=["warm", "cold"])
async def test_an_input_that_ended_in_an_assistant_item_goes_on(start, engine, settings, keeps_ids):
    harness = (await Responses.open(await start(**settings), tools=[WEATHER])).say("Hi")
    harness.history.append({"role": "assistant", "content": "Let me see."})
    engine.script(f"<think>\nHm.\n</think>\n\nAsking.\n{WEATHER_CALL}")
    first = await harness.ask()
    for item in [] if keeps_ids else harness.history:
        item.pop("id", None)
    harness.result(first.calls[0][0], "Rain")
    await harness.ask()
    await harness.say("And?").ask()
    assert [len(sample["turns"]) for sample in await harness.samples()] == [3]


@pytest.mark.parametrize("text", [WEATHER_CALL, "Yes."])
async def test_the_older_of_two_twins_is_continued_when_the_history_names_it(api, engine, kind, text):
    harness = (await kind.open(api, tools=[WEATHER])).say("Hi")
    engine.script(*(f"<think>\n{thought}\n</think>\n\n{text}" for thought in ("One.", "Two.")))
    older = await harness.ask(extra_body={"include_reasoning": False})
    newer = await harness.ask(keep=False, **{kind.history_field: harness.history[:1]})
    harness.result(older.calls[0][0], "Rain") if older.calls else harness.say("And?")
    await harness.ask()
    last, is_named = (await harness.turns())[-1], bool(older.calls) or kind is not Chat
    assert (last["parent"], last["other_parents"]) == ((older.id, []) if is_named else (newer.id, [older.id]))


@pytest.mark.parametrize("limit", [{"max_media": 2}, {"max_json_values": 60}])
async def test_a_limit_counts_the_cached_part_of_a_history(start, limit):
    harness = await Chat.open(await start(**limit))
    with pytest.raises(SDK_ERRORS, match=f"413 - A (request|body) may hold .*{next(iter(limit))}"):
        for number in range(8):
            await harness.say(noise_image(number, (8, 8))).ask()


@pytest.fixture
def num_read(monkeypatch):
    """How many messages each request has had translated."""
    counts, transcribe = [], reader.transcribe

    def counting(lines, **options):
        counts.append(len(lines))
        return transcribe(lines, **options)

    monkeypatch.setattr(reader, "transcribe", counting)
    return counts


@pytest.mark.parametrize("keep", [1, 3, 5])
async def test_dropping_old_screenshots_reads_each_once_and_changes_no_sample(
    engine, tmp_path, kind, keep, num_read, monkeypatch
):
    read_inline, decoded = intake.read_inline, []
    monkeypatch.setattr(
        intake, "read_inline", lambda *args, **kwargs: decoded.append(1) or read_inline(*args, **kwargs)
    )

    async def play(name, **settings):
        async with service(engine.url, tmp_path / name, **settings) as api:
            harness, shown = await kind.open(api, system="Be brief."), []
            for step in range(16):
                shown.append(harness.say(f"Step {step}", noise_image(step, (8, 8))).history[-1])
                if step >= keep:
                    shown[step - keep]["content"] = f"Step {step - keep}"
                if step == 12:
                    decoded.clear()
                    engine.clear_media_cache()
                engine.script(f"Reply {step}")
                await harness.ask()
            samples = await api.samples(harness.rollout, messages="true")
            return [(sample["token_ids"], sample["media"], sample["messages"]) for sample in samples]

    warm = await play("warm")
    assert (num_read[-4:], len(decoded)) == ([2 * keep + 2] * 4, 4)
    assert warm == await play("cold", cache_bytes=1)


@pytest.mark.parametrize("markers", [0, 2])
async def test_only_the_end_of_a_long_history_is_read(api, engine, kind, num_read, markers):
    harness = (await kind.open(api, system="Be brief.", tools=[WEATHER])).say("Hi")
    engine.script(*[WEATHER_CALL] * 20)
    for step in range(20):
        results = harness.history[::2]
        for index, item in enumerate(results):
            item.pop("cache_control", None)
            item |= {"cache_control": {"type": "ephemeral"}} if index >= len(results) - markers else {}
        harness.result((await harness.ask()).calls[0][0], noise_image(step, (8, 8)))
    assert num_read[4:] == [6 if markers else 2] * 16
    assert len(await harness.samples()) == 1


@pytest.mark.parametrize("is_known", [False, True])
async def test_a_waiting_turn_holds_none_of_its_body(api, engine, kind, is_known):
    harness = await kind.open(api, system="Be brief.", tools=[WEATHER])
    await harness.say(noise_image(0, (900, 900))).ask()
    body = json.dumps(harness.say("And?").body(), indent=1).encode()
    if is_known:
        await api.call("POST", harness.url, data=io.BytesIO(body))

    def num_held():
        traces = (
            tracemalloc.take_snapshot()
            .filter_traces([tracemalloc.Filter(True, f"{glob.escape(str(Path(turnbridge.__file__).parent))}/*")])
            .traces
        )
        return sum(trace.size for trace in traces)

    engine.hold()
    gc.disable()  # a cycle would hold the body until some later collection
    tracemalloc.start()
    try:
        request = asyncio.create_task(api.call("POST", harness.url, data=io.BytesIO(body)))
        await engine.until_held()
        await eventually(lambda: num_held() < len(body) / 10)  # a worker thread lets go a moment after its result
    finally:
        tracemalloc.stop()
        gc.enable()
    engine.release()
    await request


async def test_the_same_bytes_elsewhere_in_a_body_are_not_its_history(api, engine):
    harness = await Chat.open(api)
    for _ in range(3):
        await harness.say("Hi").ask()
    known, other = harness.say("And?").history, [{"role": "user", "content": "Other."}]
    for body in (
        {"metadata": {"messages": known}, "messages": other},
        {"metadata": {"messages": other}, "messages": known},
    ):
        for _ in range(2):
            await api.call("POST", harness.url, data=json.dumps(body))
            await api.call(
                "POST",
                harness.url,
                data=json.dumps({"messages": body["metadata"]["messages"]})[:-1] + "," + json.dumps(body)[1:],
            )
    turns = await harness.turns()
    assert [turn["parent"] for turn in turns[3:]] == [None] * 4 + [turns[2]["id"]] * 4
