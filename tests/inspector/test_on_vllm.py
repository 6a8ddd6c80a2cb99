"""The Inspector in Chromium, on rollouts that real vLLM sampled."""

import math
import re

import numpy as np
from playwright.async_api import expect

from tests.engine.test_pausing import unnamed_afterwards, with_updates  # noqa: F401
from tests.inspector.browser import address, card, joined
from tests.support.media import image, image_part, user, video, video_part
from tests.support.service import QWEN, load_renderer, service


async def test_images_and_a_weight_update_inside_a_reply(vl_engine, tmp_path, page):
    async with service(vl_engine.url, tmp_path) as api:
        rollout = await api.create(top_logprobs=4, sampling={"seed": 1})
        first = await api.turn(rollout, None, [user(image_part(image("red", (96, 64))), "What is it?")], max_tokens=4)
        words = load_renderer(QWEN).encode(" red green blue on and the")
        messages = [user("And this?", image_part(image("blue", (64, 128))))]
        work = api.turn(rollout, first, messages, max_tokens=300, allowed_token_ids=words)
        turn = await with_updates(vl_engine, "abort", work, every=60)
        spans = turn["weight_versions"]
        assert len(spans) > 1

        await page.goto(f"{api.url}/ui")
        await expect(page.locator(".figures")).to_contain_text("100% cut")
        await page.get_by_role("link", name=f"weights {spans[-1]['version']}: 1 rollout").click()
        await page.locator("td .id").click()
        await page.get_by_role("link", name="weights", exact=True).click()
        for each, size in ((first, "96×64"), (turn, "64×128")):
            (item,) = each["media"]
            await expect(card(page, each).locator("figcaption")).to_contain_text(
                f"image {size}{item['length']} tokens at {item['offset']}–"
            )
        await expect(page.locator(".legend .t")).to_have_text([span["version"] for span in spans])
        await page.locator(".row").last.click()
        sampled = card(page, turn).locator(".tokens .sampled")
        await expect(sampled).to_have_count(300)
        assert await joined(sampled) == turn["message"]["content"]
        hues = await sampled.evaluate_all("tokens => tokens.map(token => +token.className.match(/hue(.)/)[1])")
        assert hues == [n % 6 for n, span in enumerate(spans) for _ in range(span["start"], span["end"])]

        at = int(np.argmin(turn["logprobs"]))
        await card(page, turn).locator(".unlikely button").first.click()
        await page.locator(".found").hover()
        version = next(span["version"] for span in spans if span["end"] > turn["start"] + at)
        best = turn["top_logprobs"]["logprobs"][turn["start"] + at - turn["usage"]["prompt_tokens"]]
        await expect(page.get_by_role("tooltip")).to_contain_text(f"logprob {turn['logprobs'][at]:.4f}")
        await expect(page.get_by_role("tooltip")).to_contain_text(f"weights {version}")
        await expect(page.locator("#tip .top .fact")).to_contain_text([f"{math.exp(each):#.2g}" for each in best])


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
