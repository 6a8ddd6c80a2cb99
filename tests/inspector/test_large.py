"""On large rollouts the page builds and fetches only what is near the screen."""

import random

from playwright.async_api import expect

from tests.inspector.browser import address, card, joined
from tests.support.service import QWEN, load_renderer

ELEMENTS = "document.querySelectorAll('*').length"
TO_END = "pane => pane.scrollTop = pane.scrollHeight"


async def test_a_turn_of_128k_tokens_is_whole_and_few_of_them_are_elements(start, engine, page):
    engine.options.max_model_len, engine.options.routing = 2**18, None
    api = await start()
    rollout = await api.create()
    engine.script("The very end.")
    turn = await api.turn(rollout, None, "".join(f"Line {n} of the log.\n" for n in range(13_000)))
    assert len(turn["token_ids"]) > 2**17

    await page.goto(address(api, rollout))
    await expect(page.locator(".tokens .t").first).to_be_visible()
    assert await joined(page.locator(".block")) == load_renderer(QWEN).decode(turn["token_ids"])
    assert await page.evaluate(ELEMENTS) < 8000
    await page.get_by_text("Jump to reply").click()
    await expect(page.locator(".tokens .trained")).to_have_text(["The", "very", "end", ".", "<|im_end|>"])
    await expect(page.locator(".tokens .trained").first).to_be_in_viewport()
    await expect(page.locator(".block").first.locator(".t")).to_have_count(0)
    assert await page.evaluate(ELEMENTS) < 8000


async def test_a_long_branch_is_drawn_and_fetched_as_it_comes_into_view(api, page):
    rollout, turns, views = await api.create(), [None], []
    for n in range(200):
        turns.append(await api.turn(rollout, turns[-1], f"Step {n}"))
    page.on("request", lambda request: request.url.endswith("/view") and views.append(request.url))

    await page.goto(address(api, rollout, turns[100]))
    await expect(page.locator(".row[aria-current]")).to_be_in_viewport()
    await expect(card(page, turns[103])).to_be_visible()
    assert await page.locator(".row").count() < 40 and len(views) < 15
    for turn in turns[104:120]:
        await card(page, turn).scroll_into_view_if_needed()
    await page.locator(".tree").evaluate(TO_END)
    await page.locator(".row", has_text="#200").click()
    await expect(page.get_by_text("The branch ends here")).to_be_visible()


async def test_any_tree_of_thousands_of_turns_takes_few_lanes_and_no_lines_cross(api, page):
    await page.goto(f"{api.url}/ui")
    lay_out = """async turns => (await import('./ui/tree.js')).layOut(turns).rows.map(n => [n.turn.id, n.lane])"""
    for seed, reach in enumerate((1, 2, 10, 4096)):
        pick = random.Random(seed).randrange
        parents = [None, *(pick(max(n - reach, 0), n) for n in range(1, 4096))]
        rows = await page.evaluate(lay_out, [{"id": n, "parent": parent} for n, parent in enumerate(parents)])

        assert sorted(n for n, _ in rows) == list(range(4096))
        assert max(lane for _, lane in rows) <= (12 if reach > 1 else 0)
        ends = []  # the last turn in each lane that is still drawn
        for n, lane in rows:
            assert parents[n] in (ends[max(lane - 1, 0) : lane + 1] or [None])
            ends[lane:] = [n]
