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


async def test_the_list_pages_and_filters(api, page):
    await page.goto(f"{api.url}/ui")
    await expect(page.get_by_text("No rollouts yet")).to_be_visible()
    ids = [await api.create(group=f"g{n % 2}", metadata={"step": n // 10}) for n in range(55)]
    await api.finish(ids[54], reward=0.0, metadata={"task": 2**63 - 1, "rate": 1.0, "query": "a=b&c #d"})
    shown = page.locator("td .id")

    await page.get_by_text("Refresh").click()
    await expect(shown).to_have_text(ids[:4:-1])
    await expect(page.locator("tbody td").nth(3)).to_have_text("0.0")
    await page.get_by_text("Next page").click()
    await expect(shown).to_have_text(ids[4::-1])
    await page.get_by_label("Filter").fill("step = 2")
    await page.keyboard.press("Enter")
    await expect(shown).to_have_text(ids[29:19:-1])
    await page.get_by_text("g0").first.click()
    await page.reload()
    await expect(shown).to_have_text(ids[28:19:-2])
    await page.get_by_label("State").select_option("Finished")
    await expect(page.get_by_text("No rollout matches.")).to_be_visible()

    for chip in ("task=9223372036854775807", "rate=1.0", "query=a=b&c #d"):
        await page.locator("#home").click()
        await expect(shown).to_have_count(50)
        await page.get_by_text(chip).click()
        await expect(shown).to_have_text([ids[54]])
    await page.get_by_label("Filter").fill(f" {ids[3]} ")
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("No turns yet.")).to_be_visible()


async def test_tokens_are_coloured_by_what_the_trainer_gets(api, engine, page):
    rollout = await api.create()
    engine.script("It is a parrot 🦜, and a rather loud one at that.")
    turn = await api.turn(rollout, None, "Which bird is 🦜?", seed=2**63 - 1)
    forced = await api.turn(rollout, turn, "Sure?", structured_outputs={"choice": ["yes"]})
    await page.goto(address(api, rollout))
    tokens = card(page, turn).locator(".t")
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
    await expect(cards).to_have_text(["#3"])
    assert page.url == address(api, rollout, short)
    await page.keyboard.press("j")
    await expect(cards).to_have_text(["#2", "#4"])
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
    await expect(page.get_by_role("alert")).to_contain_text("There is no rollout")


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
        await expect(page.locator(".tokens")).to_have_text(in_order)
        num_text = len(turn["token_ids"]) - sum(item["length"] for item in turn["media"])
        await expect(page.locator(".block .t")).to_have_count(num_text)
        await page.keyboard.press("5")
        await expect(page.locator(".messages")).to_have_text(in_order)


async def test_a_real_video_shows_the_tokens_between_its_frames(vl_engine, tmp_path, page):
    async with service(vl_engine.url, tmp_path) as api:
        rollout = await api.create()
        turn = await api.turn(rollout, None, [user(video_part(video(frames=8)), image_part(image()))], max_tokens=8)
        clip, still = turn["media"]
        span = slice(clip["offset"], clip["offset"] + clip["length"])
        await page.goto(address(api, rollout, view="logprob"))

        embedded = turn["mm_token_type_ids"][span].count(2)
        captions = page.locator("figcaption")
        await expect(captions).to_contain_text([f"{embedded} of them take embeddings", f"{still['length']} tokens"])
        await page.get_by_text("Show all").click()
        await expect(captions.first).to_contain_text(re.compile(r"video 4.0 s.*( seconds>.*<\|video_pad\|>.*){2}"))
        await expect(page.locator(".tokens .sampled")).to_have_count(turn["usage"]["completion_tokens"])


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


async def test_a_fork_marks_what_differed(api, page):
    rollout, padding = await api.create(), "and so on " * 100
    for colour, day in (("red", "Tuesday"), ("blue", "Thursday")):
        messages = [user(f"{padding}Today is {day}. {padding}", image_part(image(colour)))]
        await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", {"model": "m", "messages": messages})
    first, second = (await api.tree(rollout))["turns"]

    await page.goto(address(api, rollout, second))
    await expect(page.locator(".difference h3")).to_have_text("Fork: media changed at message 0")
    await expect(page.locator(".stored mark")).to_have_text(["Tuesday", "differs"])
    await expect(page.locator(".sent mark")).to_have_text(["Thursday", "differs"])
    for _ in range(2):
        await page.locator(".sent button").first.click()
    assert await joined(page.locator(".sent .text")) == f"{padding}Today is Thursday. {padding}"
    await page.locator(".stored h4 a").click()
    await expect(card(page, first)).to_be_visible()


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
