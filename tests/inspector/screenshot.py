"""Makes docs/inspector.png: `python -m tests.inspector.screenshot`. The fake engine plays a scripted episode."""

import asyncio
import io
import json
import random
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from playwright.async_api import expect

from tests.inspector.browser import address, chromium
from tests.support.fake_engine import FakeEngine, Mutate
from tests.support.media import image_part, text_part, user
from tests.support.paths import ROOT
from tests.support.service import QWEN, service

RAIN = {"Apr": 41, "May": 58, "Jun": 72, "Jul": 96, "Aug": 103, "Sep": 84, "Oct": 67}
BOX = {"type": "array", "items": {"type": "integer"}}
ZOOM = {"type": "function", "function": {"name": "zoom", "parameters": {"type": "object", "properties": {"box": BOX}}}}


def chart(box=(0, 0, 896, 448)):
    picture = Image.new("RGB", (896, 448), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(26)
    draw.text((32, 20), "Rainfall (mm)", "#1b2130", font)
    for at, (month, value) in enumerate(RAIN.items()):
        left, top = 48 + 118 * at, 390 - 3 * value
        draw.rounded_rectangle((left, top, left + 88, 390), 8, "#4f7be8")
        draw.text((left + 44, top - 8), str(value), "#1b2130", font, "mb")
        draw.text((left + 44, 402), month, "#646d80", font, "mt")
    file = io.BytesIO()
    picture.crop(box).save(file, "png")
    return image_part(file.getvalue())


def zoom(thought, box):
    return f"{thought}\n<tool_call>\n{json.dumps({'name': 'zoom', 'arguments': {'box': box}})}\n</tool_call>"


async def play(api, engine):
    metadata = {"env": "chart-qa", "step": 412, "task": 1873}
    rollout = await api.create(tools=[ZOOM], group="chart-1873", metadata=metadata)
    chance = random.Random(3)

    def mostly_sure(reply):
        for entry in reply["choices"][0]["logprobs"]["content"]:
            is_open = api.bridge.renderer.decode([entry["token_id"]]).strip().isalnum()
            entry["logprob"] = -(chance.expovariate(1) ** 2) / (2 if is_open else 200)

    async def say(history, message, reply):
        engine.script(reply)
        engine.fail(Mutate(mostly_sure))
        body = {"model": "m", "messages": [*history, message]}
        answer = await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", body)
        return [*body["messages"], answer["choices"][0]["message"]]

    def result(history, *content):
        return {"role": "tool", "tool_call_id": history[-1]["tool_calls"][0]["id"], "content": content}

    engine.set_weight_version("412")
    opening = await say([], user("Answer questions about the charts that I send."), "Ready. Send the first chart.")
    history = await say(opening, user(chart(), "Which month was the driest?"), "April, with 41 mm.")
    history = await say(history, user("And the second driest?"), "May, with 58 mm.")

    box = [390, 40, 754, 220]
    question = user(chart(), "Which month was the wettest?")
    history = await say(opening, question, zoom("July and August look close, so I will read their labels.", box))
    engine.set_weight_version("413")
    history = await say(history, result(history, text_part("Zoomed:"), chart(box)), "August, with 103 mm to July's 96.")
    await say(history, user("By how much?"), '<tool_call>\n{"name": "subtract", "arguments": {}}\n</tool_call>')
    history = await say(history, user("By how much?"), "By 7 mm.")
    await say(history, user("Give the final answer."), "August")
    await api.finish(rollout, reward=1.0)
    return rollout


async def main(target):
    with tempfile.TemporaryDirectory() as folder:
        async with (
            FakeEngine(QWEN, media_tokens=392) as engine,
            service(engine.url, Path(folder)) as api,
            chromium(viewport={"width": 1360, "height": 1000}, device_scale_factor=1.5) as page,
        ):
            rollout = await play(api, engine)
            await page.goto(address(api, rollout, (await api.tree(rollout))["turns"][3], "logprob"))
            await expect(page.locator("figcaption").last).to_contain_text("364×180")
            await page.locator(".tokens .sampled", has_text="}}").hover()
            await page.screenshot(path=target)


if __name__ == "__main__":
    asyncio.run(main(ROOT / "docs/inspector.png"))
