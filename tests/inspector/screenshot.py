"""Makes the pictures of docs/inspector.md: `python -m tests.inspector.screenshot [DATA_FOLDER]`.

SmolVLM on real vLLM answers questions about drawn shapes. Nothing is trained: each step only renames the weights.
A data folder that already has the rollouts is shown as it is.
"""

import asyncio
import io
import random
import sys
import tempfile
from pathlib import Path

from msgspec import structs
from PIL import Image, ImageDraw
from playwright.async_api import expect

from tests.engine.rollouts import served
from tests.inspector.browser import address, chromium
from tests.support.media import image_part, user
from tests.support.paths import ROOT
from tests.support.real_engine import ENGINES, free_port, started

NUM_STEPS, GROUP_SIZE = 5, 6
COLOURS = {"red": "#dc2f3a", "blue": "#2f62dc", "green": "#1f9d4d", "yellow": "#f2c418"}
SHAPES = ("circle", "square", "triangle")


def task(seed):
    """A picture, and questions with the word that each answer must have."""
    chance = random.Random(seed)
    colours, shapes = chance.sample(list(COLOURS), 3), chance.sample(SHAPES, 3)
    picture = Image.new("RGB", (512, 256), "white")
    draw = ImageDraw.Draw(picture)
    for at, (colour, shape) in enumerate(zip(colours, shapes, strict=True)):
        left, top = 28 + 164 * at, chance.randint(24, 104)
        box = (left, top, left + 128, top + 128)
        if shape == "triangle":
            draw.polygon([(left + 64, top), box[2:], (left, top + 128)], COLOURS[colour])
        else:
            (draw.ellipse if shape == "circle" else draw.rectangle)(box, COLOURS[colour])
    file = io.BytesIO()
    picture.save(file, "png")
    return image_part(file.getvalue()), [
        ("Describe the picture in one sentence.", colours[0]),
        (f"What colour is the {shapes[1]}?", colours[1]),
        (f"Which shape is {colours[2]}?", shapes[2]),
    ]


async def play(api, step):
    """A wrong answer is asked for once more, from the same history, and so becomes an abandoned branch."""
    picture, questions = task(step)
    sampling = {"max_tokens": 40, "temperature": 1.0, "seed": step}
    metadata = {"env": "shapes", "step": step}
    rollout = await api.create(group=f"picture-{step}", metadata=metadata, sampling=sampling, top_logprobs=5)
    parent, rewards = None, {}
    for question, answer in questions:
        messages = [user(question) if parent else user(picture, question)]
        for reward in (1.0, 0.5):
            turn = await api.turn(rollout, parent, messages)
            rewards[turn["id"]] = reward * (answer in turn["message"]["content"].lower())
            if rewards[turn["id"]] or not parent:
                break
            messages.append(user("Look closely."))
        parent = turn
    await api.finish(rollout, reward=sum(rewards.values()) / len(questions), turn_rewards=rewards)


async def take_pictures(api):
    rollouts = (await api.call("GET", "/rollouts?order=reward_desc&cut=false"))["rollouts"]
    chosen = next(rollout for rollout in rollouts if rollout["num_turns"] > 3 and rollout["num_sampled"] > 30)
    async with chromium(device_scale_factor=1.5) as page:
        await page.goto(f"{api.url}/ui#order=reward")
        await expect(page.locator(".plot")).to_have_count(4)
        await page.screenshot(path=ROOT / "docs/inspector-step.png")

        await page.goto(address(api, chosen["id"], view="logprob"))
        await expect(page.locator("figcaption")).to_contain_text("512×256")
        await page.locator(".unlikely button").first.click()
        await page.locator(".found").hover()
        await page.screenshot(path=ROOT / "docs/inspector.png")


async def main(engine, folder):
    async with served(engine, folder) as api:
        if not (await api.call("GET", "/rollouts"))["rollouts"]:
            for step in range(1, NUM_STEPS + 1):
                engine.post("/update_weight_version", {"new_version": str(step)})
                await asyncio.gather(*(play(api, step) for _ in range(GROUP_SIZE)))
        await take_pictures(api)


if __name__ == "__main__":
    engine = ENGINES["smolvlm_engine"]
    engine = structs.replace(engine, flags=(*engine.flags, "--dtype=float32"))  # most CPUs are slow in bfloat16
    with started(engine, free_port()) as smolvlm, tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(smolvlm, Path(sys.argv[1] if sys.argv[1:] else temporary)))
