"""The fork panel marks every cause of a fork, and nothing else."""

import json
import random

from playwright.async_api import expect

from tests.inspector.browser import address, joined
from tests.support.media import image, image_part, text_part, user
from tests.support.served import WEATHER

PADDING = "and so on " * 100
LOG = "".join(f"Line {n} of the log.\n" for n in range(600))


def assistant(content, *cities, **fields):
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for n, arguments in enumerate(cities)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls or None} | fields


def result(call, content):
    return {"role": "tool", "tool_call_id": call, "content": content}


OSLO, ROME = (json.dumps({"city": city, "days": 1}) for city in ("Oslo", "Rome"))
RENAMED = assistant("Wait.", '{"days":1.0,"city":"Oslo"}')
RENAMED["tool_calls"][0]["id"] = "other"

# The stored messages and the sent ones, and what each side marks.
CASES = {
    "two small edits": (
        [user(f"{PADDING}Tuesday {PADDING}one {PADDING}")],
        [user(f"{PADDING}Thursday {PADDING}two {PADDING}")],
        ["Tuesday", "one"],
        ["Thursday", "two"],
    ),
    "after many lines": ([user("\n" * 150 + LOG + "yes")], [user("\n" * 150 + LOG + "no")], ["yes"], ["no"]),
    "a trailing newline": ([user("Hi")], [user("Hi\n")], [""], ["\n"]),
    "a name": ([user("Hi") | {"name": "alpha"}], [user("Hi") | {"name": "beta"}], ["alpha"], ["beta"]),
    "parts": (
        [user("One two")],
        [user(text_part("One "), text_part("two"))],
        [""],
        ["text part"],
    ),
    "a shortened result": ([user(f"Start {LOG}end A")], [user("Start end B")], [LOG, "A"], ["", "B"]),
    "beside what makes no fork": (
        [user("Hi"), assistant("Hold on.", OSLO, reasoning_content="Hmm."), result("call_0", "Rain")],
        [user("Hi"), RENAMED | {"content": " Hold up.\n", "name": "bot"}, result("other", "Rain")],
        ["on"],
        ["up"],
    ),
    "an argument": (
        [user("Hi"), assistant("Wait.", ROME), result("call_0", "Rain")],
        [user("Hi"), RENAMED, result("other", "Rain")],
        ["Rome"],
        ["Oslo"],
    ),
    "reasoning": (
        [user("Hi"), assistant("Yes.", reasoning_content="So it is."), user("On")],
        [user("Hi"), assistant("Yes.", reasoning_content="So it was."), user("On")],
        ["is"],
        ["was"],
    ),
    "the call that a result answers": (
        [user("Hi"), assistant("", OSLO, ROME), result("call_0", "Rain")],
        [user("Hi"), assistant("", OSLO, ROME), result("call_1", "Rain")],
        ["0"],
        ["1"],
    ),
}


async def forked(api, page, stored, sent):
    rollout = await api.create()
    for messages in (stored, sent):
        body = {"model": "m", "messages": messages, "tools": [WEATHER]}
        await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", body)
    first, second = (await api.tree(rollout))["turns"]
    await page.goto(address(api, rollout, second))
    await expect(page.locator(f"[data-turn='{second['id']}'] .difference")).to_be_visible()
    return first


async def test_exactly_the_causes_are_marked_and_the_first_is_in_sight(api, page):
    for name, (stored, sent, *marks) in CASES.items():
        await forked(api, page, stored, sent)
        assert [await page.locator(f".{side} mark").all_text_contents() for side in ("stored", "sent")] == marks, name
        await expect(page.locator(".sent mark").first).to_be_in_viewport()


async def test_a_changed_file_is_marked_and_equal_text_unfolds(api, page):
    same = image_part(image("green"))
    stored, sent = ([user(same, PADDING, image_part(image(colour)))] for colour in ("red", "blue"))
    first = await forked(api, page, stored, sent)
    await expect(page.locator(".difference h3")).to_have_text("Fork: media changed at message 0")
    await expect(page.locator(".sent figure")).to_have_count(2)
    await expect(page.locator(".sent mark figure")).to_have_count(1)
    await page.locator(".sent button").click()
    assert PADDING in await joined(page.locator(".sent .text"))
    await page.locator(".stored h4 a").click()
    await expect(page.locator(f"[data-turn='{first['id']}']")).to_be_visible()


async def test_a_media_window_marks_the_file_that_it_dropped(api, page):
    rollout = await api.create(media_window={"keep": 1, "max": 1})
    turn = await api.turn(rollout, None, "Hi")
    for colour in ("red", "blue"):
        turn = await api.turn(rollout, turn, [user("Look", image_part(image(colour)))])
    await page.goto(address(api, rollout, turn))
    await expect(page.locator(".stored mark")).to_contain_text(["image 64×64"])
    await expect(page.locator(".sent .text")).to_have_text("userLook")


def longest_shared(a, b):
    row = [0] * (len(b) + 1)
    for one in a:
        above, row = row, [0]
        for at, other in enumerate(b):
            row.append(above[at] + 1 if one == other else max(above[at + 1], row[-1]))
    return row[-1]


async def test_shared_runs_are_a_longest_common_subsequence(api, page):
    await page.goto(f"{api.url}/ui")
    shared_runs = """async pairs => {
        const { sharedRuns } = await import('./ui/difference.js');
        return pairs.map(([a, b]) => sharedRuns([...a], [...b]));
    }"""
    chance = random.Random(0)
    pairs = [["".join(chance.choices("abc", k=chance.randint(0, 14))) for _ in range(2)] for _ in range(500)]
    for (a, b), runs in zip(pairs, await page.evaluate(shared_runs, pairs), strict=True):
        ends = (0, 0)
        for in_a, in_b, length in runs:
            assert in_a >= ends[0] and in_b >= ends[1] and a[in_a : in_a + length] == b[in_b : in_b + length]
            ends = (in_a + length, in_b + length)
        assert sum(length for *_, length in runs) == longest_shared(a, b)
    unlike = [["<" + letter * 200_000 + ">" for letter in "ab"]]
    assert await page.evaluate(shared_runs, unlike) == [[[0, 0, 1], [200_001, 200_001, 1]]]
