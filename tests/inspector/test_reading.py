"""Keeping one's place in a rollout, and finding what went wrong in it, in Chromium."""

import asyncio
import math
import random
import re
import signal

import pytest
from playwright.async_api import expect

from tests.inspector.browser import address, card
from tests.support.media import image, image_part, user
from tests.support.service import QWEN, eventually, load_renderer, served_process


async def chain(api, rollout, count, parent=None, name="Step"):
    turns = [parent]
    for n in range(count):
        turns.append(await api.turn(rollout, turns[-1], f"{name} {n}\n" + "Output\n" * (n % 5 * 6)))
    return turns[1:]


async def is_at(page, turn, number):
    await expect(page.locator(".row[aria-current] b")).to_have_text(f"#{number}")
    await expect(page).to_have_url(re.compile(f"turn={turn['id']}"))
    await expect(card(page, turn).locator("h2")).to_be_in_viewport()


async def test_the_tree_and_the_link_follow_the_reader(api, page):
    rollout = await api.create()
    turns = await chain(api, rollout, 30)
    await page.goto(address(api, rollout))
    await expect(card(page, turns[0])).to_be_visible()
    await page.keyboard.press("PageDown")
    await expect(page.locator(".row[aria-current] b")).not_to_have_text("#1")

    await page.reload()  # ends the smooth scroll
    for turn in turns[4:15]:
        await page.locator(".slot").nth(turns.index(turn)).evaluate("slot => slot.scrollIntoView()")
        await expect(card(page, turn)).to_be_visible()
    await is_at(page, turns[14], 15)
    for name in ("messages", "logprob", "weights"):
        await page.get_by_role("link", name=name, exact=True).click()
        await expect(page.locator(".branch")).to_have_attribute("data-view", name)
        await is_at(page, turns[14], 15)
    async with page.expect_response(re.compile(f"{turns[13]['id']}/view")):
        await page.get_by_text("Refresh").click()
    await expect(card(page, turns[13])).to_be_attached()
    await is_at(page, turns[14], 15)
    await page.locator(".row", has_text="#16").click()
    await is_at(page, turns[15], 16)
    await page.go_back()
    await is_at(page, turns[14], 15)


async def test_a_side_branch_is_read_from_its_root(api, page):
    rollout = await api.create()
    trunk = await chain(api, rollout, 2)
    side = await api.turn(rollout, trunk[1], "Aside")
    await chain(api, rollout, 2, trunk[1], "Main")
    cards = page.locator(".turn h2")

    await page.goto(address(api, rollout, trunk[1]))
    await expect(cards).to_have_text(["#1", "#2", "#4", "#5"])
    await page.locator(".fact", has_text="other branches").get_by_text("#3").click()
    await is_at(page, side, 3)
    await expect(cards).to_have_text(["#1", "#2", "#3"])
    await page.locator(".branch").evaluate("pane => pane.scrollTop = 0")
    await is_at(page, trunk[0], 1)
    await page.reload()
    await expect(cards).to_have_text(["#1", "#2", "#3"])


async def test_an_agent_that_prunes_screenshots_opens_on_its_last_branch(api, page):
    rollout, history = await api.create(), [user("Book a flight.")]
    path = f"/rollouts/{rollout}/v1/chat/completions"
    for step in range(6):
        history.append(user(f"Screen {step}", image_part(image((step, 0, 0)))))
        if step > 3:
            history[2 * (step - 4) + 1] = user(f"Screen {step - 4}")
        history.append((await api.call("POST", path, {"model": "m", "messages": history}))["choices"][0]["message"])
    await api.call("POST", path, {"model": "small", "messages": [user("Name this chat.")]})

    await page.goto(address(api, rollout))
    await expect(page.locator(".row[aria-current] b")).to_have_text("#6")
    await expect(page.locator(".row", has_text="Name this chat.").locator(".label")).to_have_text("label small")


async def test_rewards_and_abandoned_and_undelivered_turns_are_shown_as_the_export_has_them(api, engine, page):
    rollout = await api.create()
    thrown = await api.turn(rollout, None, "Go")
    kept = await api.turn(rollout, None, [user("Go"), user("That was malformed.")])
    engine.hold()
    leaving = asyncio.create_task(api.turn(rollout, kept, "On", headers={"Idempotency-Key": "k"}))
    await engine.until_held(1)
    leaving.cancel()

    async def has_left():
        return await api.metric("requests_in_flight") == 0

    async def is_stored():
        return len((await api.tree(rollout))["turns"]) == 3

    await eventually(has_left)
    engine.release()
    await eventually(is_stored)
    unseen = (await api.tree(rollout))["turns"][2]
    await api.finish(rollout, turn_rewards={thrown["id"]: -0.5, kept["id"]: 0})
    assert [sample["turns"] for sample in await api.samples(rollout)] == [[thrown["id"]], [kept["id"]]]

    await page.goto(address(api, rollout))
    await expect(card(page, kept).locator("header .badge")).to_have_text(["reward 0"])
    await expect(card(page, kept).locator(".trained")).to_have_count(kept["usage"]["completion_tokens"])
    await expect(card(page, unseen).locator("header .badge")).to_have_text(["undelivered"])
    await expect(card(page, unseen).locator(".sampled")).to_have_count(unseen["usage"]["completion_tokens"])
    await expect(card(page, unseen).locator(".trained")).to_have_count(0)
    await page.get_by_role("button", name="abandoned ×1").click()
    await expect(card(page, thrown).locator("header .badge")).to_have_text(["reward -0.5", "abandoned"])


async def test_the_least_likely_tokens_are_named_and_found_after_a_very_long_line(start, engine, page):
    engine.options.routing = None
    api = await start()
    rollout, chance = await api.create(top_logprobs=3), random.Random(0)
    first = await api.turn(rollout, None, "Hi")
    engine.script(" ".join(chance.choices(["red", "green", "blue", "and", "the\n"], k=1500)))
    turn = await api.turn(rollout, first, "".join(chance.choices(["a", " ", "W", "字"], k=20_000)))
    ranked = sorted(range(len(turn["logprobs"])), key=turn["logprobs"].__getitem__)

    await page.goto(address(api, rollout, turn))
    await page.get_by_text("Jump to reply").click()
    reply_at = turn["usage"]["prompt_tokens"] - turn["start"]
    await expect(card(page, turn).locator(f".t[data-at='{reply_at}']")).to_be_in_viewport()
    buttons = card(page, turn).locator(".unlikely button")
    await expect(buttons).to_have_count(3)
    for rank, at in enumerate(ranked[:3]):
        await expect(buttons.nth(rank)).to_contain_text(f"{math.exp(turn['logprobs'][at]):#.2g}")
        await buttons.nth(rank).click()
        await expect(page.locator(".found")).to_have_attribute("data-at", str(at))
        await expect(page.locator(".found")).to_be_in_viewport()
    await page.reload()
    await expect(page.locator(".found")).to_be_in_viewport()
    await page.locator(".found").hover()
    rivals = [load_renderer(QWEN).decode([id]) for id in turn["top_logprobs"]["ids"][at - reply_at]]
    await expect(page.locator("#tip .top .fact")).to_contain_text([text.replace("\n", "\\n") for text in rivals])

    worst = min((first, turn), key=lambda each: min(each["logprobs"]))
    await page.get_by_role("button", name="least p").click()
    at = worst["logprobs"].index(min(worst["logprobs"]))
    await expect(card(page, worst).locator(f".found[data-at='{at}']")).to_be_in_viewport()


@pytest.mark.parametrize("route", ["rollouts?", "overview?", "/outline", "/view", "/media/"])
async def test_a_failed_load_is_tried_again(api, page, route):
    await api.turn(await api.create(), None, [user(image_part(image()))])
    failures = math.inf

    async def fail(request):
        nonlocal failures
        failures -= 1
        await (request.abort() if failures >= 0 else request.continue_())

    async def recover_at(name):
        nonlocal failures
        if route == name:
            await expect(page.get_by_role("alert")).to_have_text("The service cannot be reached.")
            failures = 1  # which passes with no help
            await page.get_by_text("Try again").click()

    await page.route(lambda url: route in url, fail)
    await page.goto(f"{api.url}/ui")
    for name in ("rollouts?", "overview?"):
        await recover_at(name)
    await expect(page.locator(".figure").first).to_have_text("1 rollout")
    await page.locator("td .id").click()
    for name in ("/outline", "/view", "/media/"):
        await recover_at(name)
    await expect(page.locator("figcaption")).to_contain_text("64×64")


async def test_a_frozen_service_is_named_and_a_changed_key_is_asked_for(engine, tmp_path, page):
    async with served_process(tmp_path, engine.url, "--api-key", "old", key="old") as (process, api):
        rollout = await api.create()
        turns = await chain(api, rollout, 20)
        await page.clock.install()
        await page.goto(address(api, rollout))
        await page.get_by_label("Operator's key").fill("old")
        await page.keyboard.press("Enter")
        await expect(card(page, turns[0])).to_be_visible()

        process.popen.send_signal(signal.SIGSTOP)
        try:
            await page.get_by_text("Refresh").click()
            await expect(page.get_by_role("status")).to_have_text("The service is not answering. Still waiting…")
            await page.clock.fast_forward("00:30")
            await expect(page.get_by_role("alert")).to_have_text("The service did not answer in 30 seconds.")
        finally:
            process.popen.send_signal(signal.SIGCONT)
        await page.get_by_text("Try again").click()
        await expect(card(page, turns[0])).to_be_visible()
        await expect(page.locator(".slot[aria-busy=true]")).to_have_count(0)
        await expect(page.get_by_role("status")).to_be_hidden()

    flags = ("--api-key", "new", "--port", api.url.rpartition(":")[2])
    async with served_process(tmp_path, engine.url, *flags):
        await page.goto(address(api, rollout, turns[19]))  # only its turns are fetched
        await expect(page.get_by_role("alert")).to_have_text("The service refused that key.")
        await page.get_by_label("Operator's key").fill("new")
        await page.keyboard.press("Enter")
        await is_at(page, turns[19], 20)
