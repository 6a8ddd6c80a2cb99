"""One walk through the Inspector in Firefox, over everything that leans on the browser: layout, scrolling and JSON."""

import pytest
from yarl import URL

from tests.inspector.browser import address
from tests.inspector.firefox import ENTER, PAGE_DOWN, firefox
from tests.inspector.rollouts import insert, training_run
from tests.support.media import image, image_part, user

pytestmark = pytest.mark.extra


async def test_from_a_step_to_a_token(start, engine, tmp_path):
    engine.options.routing = None
    api = await start(api_key="key")
    insert(tmp_path / "data", training_run(120, per_step=40))
    rollouts = [await api.create(group="pair", metadata={"step": 3, "task": 2**63 - 1}) for _ in range(2)]
    for reward, rollout in enumerate(rollouts):
        turns = [await api.turn(rollout, None, [user(image_part(image()), "What is it?")])]
        for n in range(20):
            turns.append(await api.turn(rollout, turns[-1], "a long line " * 3000 if n == 10 else f"Step {n}"))
        await api.finish(rollout, reward=reward)

    async with firefox(tmp_path / "profile", URL(api.url).port) as page:
        await page.goto(f"{api.url}/ui")
        await page.click(".key input")
        await page.type(f"key{ENTER}")
        await page.expect_texts(".figure:first-child", ["122 rollouts"])
        await page.click("[data-plot=by] a:nth-of-type(2)")
        await page.expect_texts(".figure:first-child", ["40 rollouts"])
        await page.type(f"/step=3 reward<=1{ENTER}")
        await page.expect_texts("td.chips", ["task=9223372036854775807"] * 2)

        await page.click(".beside")
        await page.expect_texts(".heads .id", rollouts[::-1])
        await page.expect("all('.shared img').map(image => image.naturalWidth)", [64])
        await page.click(".heads .id")
        await page.expect_texts("[aria-current].row b", ["#1"])
        await page.expect_in_sight(".tokens .trained")
        await page.type(PAGE_DOWN)
        await page.expect("/turn=/.test(location.hash)")

        long = f"[data-turn='{turns[11]['id']}']"
        await page.goto(address(api, rollouts[1], turns[11]))
        await page.click(f"{long} > header > button")
        await page.expect_in_sight(f"{long} .trained")
        await page.goto(address(api, rollouts[1], turns[18]))
        await page.click(f"[data-turn='{turns[18]['id']}'] .unlikely button")
        await page.expect_in_sight(".found")
        least = min(turns[18]["logprobs"])
        await page.expect("all('.found')[0].dataset.at", str(turns[18]["logprobs"].index(least)))
