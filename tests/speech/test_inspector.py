"""A spoken turn in the Inspector, in Chromium."""

from playwright.async_api import expect

from tests.inspector.browser import address, card, page  # noqa: F401
from tests.speech.helpers import frames


async def test_a_spoken_reply_plays(api, page):  # noqa: F811
    rollout = await api.create(speech={"voice": "aiden", "sampling": frames(25)})
    turn = await api.turn(rollout, None, "Hi")
    await page.goto(address(api, rollout, turn))
    panel = card(page, turn).locator(".speech")
    await expect(panel).to_contain_text("audio 2.0 s")
    await expect(panel).to_contain_text("voice aiden finish length")
    player = panel.locator("audio")
    await panel.locator("figcaption").click()  # a browser plays sound only after a click
    await player.evaluate("player => player.play()")
    await expect(player).to_have_js_property("ended", True)
