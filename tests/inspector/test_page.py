"""The Inspector in Chromium, as a person uses it."""

import asyncio
import math
import re

import numpy as np
from aiohttp import web
from playwright.async_api import expect

from tests.inspector.browser import address, card, joined
from tests.support.fake_engine import FakeEngine, Hold
from tests.support.media import audio, audio_part, image, image_part, user, video, video_part
from tests.support.served import WEATHER, WEATHER_CALL
from tests.support.service import OMNI, QWEN, load_renderer, service

COLOURS = "tokens => tokens.map(token => getComputedStyle(token).backgroundColor)"


def text_of(turn, where=None):
    return load_renderer(QWEN).decode(np.array(turn["token_ids"])[turn[where] if where else ...].tolist())


async def test_tokens_are_coloured_by_what_the_trainer_gets(api, engine, page):
    rollout = await api.create()
    engine.script("It is a parrot 🦜, and a rather loud one at that.")
    turn = await api.turn(rollout, None, "Which bird is 🦜?", seed=2**63 - 1)
    forced = await api.turn(rollout, turn, "Sure?", structured_outputs={"choice": ["yes"]})
    await page.goto(address(api, rollout))
    tokens = card(page, turn).locator(".tokens .t")
    await expect(tokens).to_have_count(len(turn["token_ids"]))
    assert await joined(tokens) == text_of(turn)
    await expect(card(page, turn).locator("footer")).to_contain_text("seed 9223372036854775807")

    for view, field in (("mask", "mask"), ("content", "is_content"), ("weights", "sampled"), ("logprob", "sampled")):
        await page.get_by_role("link", name=view, exact=True).click()
        await expect(page.locator(".branch")).to_have_attribute("data-view", view)
        colours, flags = np.array(await tokens.evaluate_all(COLOURS)), np.array(turn[field])
        assert not set(colours[flags]) & set(colours[~flags]), view
    steps = [sum(math.exp(logprob) < step for step in (0.9, 0.5, 0.1, 0.01)) for logprob in turn["logprobs"]]
    pairs = set(zip(np.array(steps)[flags], colours[flags], strict=True))
    assert len(pairs) == len(dict(pairs)) == len(set(colours[flags])) > 1

    await expect(card(page, forced).locator(".sampled")).to_have_count(forced["usage"]["completion_tokens"])
    await expect(card(page, forced).locator(".trained")).to_have_count(0)
    await card(page, forced).locator(".t").last.hover()
    for line in (
        f"id {forced['token_ids'][-1]}",
        f"position {forced['usage']['total_tokens'] - 1}",
        f"logprob {forced['logprobs'][-1]:.4f}",
        "mask false",
        "weights default",
    ):
        await expect(page.get_by_role("tooltip")).to_contain_text(line)


async def test_the_tree_leads_through_branches_by_link_and_key(api, page):
    rollout = await api.create()
    root = await api.turn(rollout, None, "root")
    long = await api.turn(rollout, root, "long")
    short = await api.turn(rollout, root, "short", max_tokens=2)
    leaf = await api.turn(rollout, long, "leaf")
    rows, cards = page.locator(".row"), page.locator(".turn h2")

    await page.goto(address(api, rollout))
    await expect(rows).to_have_text([re.compile(text) for text in ("root", "cut.*short", "long", "leaf")])
    assert await rows.evaluate_all("rows => rows.map(row => row.style.getPropertyValue('--lane'))") == [*"0100"]
    await expect(cards).to_have_text(["#1", "#2", "#4"])
    await page.get_by_role("button", name="cut ×1").click()
    await expect(cards).to_have_text(["#1", "#3"])
    assert page.url == address(api, rollout, short)
    await page.keyboard.press("j")
    await expect(cards).to_have_text(["#1", "#2", "#4"])
    await page.keyboard.press("5")
    await expect(card(page, leaf).locator(".role")).to_have_text(["user", "assistant"])
    await page.reload()
    await expect(card(page, long).locator(".text")).to_have_text(["long", long["message"]["content"]])
    await page.go_back()
    await expect(cards).to_have_text(["#1", "#2", "#4"])

    await page.goto(address(api, rollout, {"id": "none"}))
    await expect(page.get_by_role("alert")).to_have_text("This rollout has no turn none.")
    await api.delete(rollout)
    await rows.first.click()
    await expect(page.get_by_role("alert").first).to_contain_text("There is no rollout")


async def test_media_stands_in_place_with_its_expanded_length(tmp_path, page):
    async with FakeEngine(OMNI) as engine, service(engine.url, tmp_path, OMNI, api_key="key") as api:
        rollout = await api.create()
        clip = video_part(video(format="webm"), "webm")
        parts = ["ALPHA", image_part(image(size=(96, 64))), "BETA", audio_part(audio()), "GAMMA", clip, "DELTA"]
        turn = await api.turn(rollout, await api.turn(rollout, None, "Hi"), [user(*parts)])
        await page.goto(address(api, rollout, turn))
        await page.get_by_label("Operator's key").fill("key")
        await page.keyboard.press("Enter")

        captions = page.locator("figcaption")
        await expect(captions).to_contain_text(["image 96×64", "audio 0.5 s", "video 2.0 s"])
        await expect(captions).to_contain_text(
            [f"{item['length']} tokens at {item['offset']}–" for item in turn["media"]]
        )
        in_order = re.compile("ALPHA.*image 96.*BETA.*audio 0.5.*GAMMA.*video 2.0.*DELTA", re.DOTALL)
        await expect(card(page, turn).locator(".tokens")).to_have_text(in_order)
        num_text = len(turn["token_ids"]) - sum(item["length"] for item in turn["media"])
        await expect(card(page, turn).locator(".block .t")).to_have_count(num_text)
        await page.keyboard.press("5")
        await expect(card(page, turn).locator(".messages")).to_have_text(in_order)


async def test_a_weight_update_and_a_bad_call_are_shown(api, engine, page):
    rollout = await api.create(tools=[WEATHER])
    engine.script(WEATHER_CALL.replace("weather", "whether"))
    engine.set_weight_version("41")
    engine.fail(Hold(after=3))
    async with asyncio.TaskGroup() as group:
        task = group.create_task(api.turn(rollout, None, "Weather?"))
        await engine.until_held(1)
        await engine.pause("abort")
        engine.set_weight_version("42")
        engine.release()
        engine.resume()
    turn = task.result()

    await page.goto(address(api, rollout, view="weights"))
    await expect(page.locator(".legend .t")).to_have_text(["41", "42"])
    for hue, span in enumerate(turn["weight_versions"]):
        await expect(page.locator(f".tokens .hue{hue}")).to_have_count(span["end"] - span["start"])
        await expect(page.locator(".turn footer")).to_contain_text(
            f"{span['version']} {span['start']}–{span['end'] - 1}"
        )
    await expect(page.locator(".row")).to_contain_text("bad call")
    await expect(page.locator(".turn .problem")).to_contain_text(turn["tool_call_errors"][0]["detail"])


async def test_it_works_under_a_prefix_and_keeps_the_key_out_of_urls(start, page, aiohttp_server):
    key = "clé-秘密"
    api = await start(api_key=key)
    await api.turn(await api.create(), None, [user(image_part(image()))])

    async def forward(request):
        headers = {"Authorization": "", "x-api-key": request.headers.get("x-api-key", "")}
        path = request.raw_path.removeprefix("/replicas/r0")
        async with api.http.get(path, headers=headers, allow_redirects=False) as reply:
            return web.Response(status=reply.status, headers=reply.headers, body=await reply.read())

    app = web.Application()
    app.router.add_get("/replicas/r0/{rest:.*}", forward)
    base, urls = str((await aiohttp_server(app)).make_url("/replicas/r0/")), []
    page.on("request", lambda request: urls.append(request.url))

    await page.goto(f"{base}ui/")
    await page.get_by_label("Operator's key").fill("wrong")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_have_text("The service refused that key.")
    await page.get_by_label("Operator's key").fill(key)
    await page.keyboard.press("Enter")
    await page.locator("td .id").click()
    await page.reload()
    await expect(page.locator("figcaption")).to_contain_text("image 64×64")
    assert all(url.startswith((base, "blob:")) for url in urls)
    assert not [url for url in [*urls, page.url] if "wrong" in url or "cl%C3%A9" in url]
    assert await page.evaluate("localStorage.length + document.cookie.length") == 0

    await page.get_by_text("Forget key").click()
    await expect(page.get_by_label("Operator's key")).to_be_visible()
    assert await page.evaluate("sessionStorage.length") == 0
