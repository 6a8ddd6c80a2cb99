"""Whatever a user, a tool or the model writes is shown, and never run."""

import json
from urllib.parse import quote

from playwright.async_api import expect

from tests.inspector.browser import address, joined
from tests.support.served import WEATHER

HOSTILE = "\"'></pre><img src=x onerror=window.ran=1><script>window.ran=1</script><a href=javascript:ran=1>&amp;"
INJECTED = "main :is(img, script, a[href]:not([href^='#'])), #tip :is(img, script, a), #crumb *"


async def test_markup_in_every_field_is_shown_as_it_was_written(api, engine, page):
    tool = {"type": "function", "function": WEATHER["function"] | {"description": HOSTILE}}
    metadata = {HOSTILE: HOSTILE, "nested": [HOSTILE], "__proto__": {"onclick": HOSTILE}}
    rollout = await api.create(tools=[tool], group=HOSTILE, metadata=metadata)
    engine.set_weight_version(HOSTILE)
    calls = [json.dumps({"name": name, "arguments": {"city": HOSTILE}}) for name in ("weather", HOSTILE)]
    for text in ("plain", HOSTILE):
        engine.script(HOSTILE + "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in calls))
        body = {"model": "m", "messages": [{"role": "user", "name": HOSTILE, "content": text}], "stop": ["!" + HOSTILE]}
        await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", body)
    turn = (await api.tree(rollout))["turns"][1]
    urls = []
    page.on("request", lambda request: urls.append(request.url))

    async def shows(selector, text=HOSTILE):
        await expect(page.locator(selector).first).to_contain_text(text)
        assert await page.locator(INJECTED).count() == 0

    await page.goto(f"{api.url}/ui")
    for selector in ("td.chips", ".plot select >> nth=1", "[data-plot=versions]"):
        await shows(selector, "'></pre><img src=x")
    await page.locator("[data-plot=versions] a").hover()
    await shows("#tip")
    await page.locator("td.chips a").first.click()
    await shows(".chip.active", "'></pre><img src=x")
    await page.get_by_text("Side by side").click()
    await shows(".answer")
    await page.go_back()
    await page.locator("td .id").click()
    await shows("#options", json.dumps(HOSTILE))
    for selector in (".about > .fact a", ".sent mark", ".turn footer", ".tokens"):
        await shows(selector)
    await shows(".turn .problem", "<img src=x")
    await shows(".row .line >> nth=2", HOSTILE[:80])
    await page.locator(".tokens .sampled").first.hover()
    await shows("#tip")
    await page.goto(address(api, rollout, turn, "messages"))
    for selector in (".messages .role", ".messages .text", ".messages .text >> nth=1"):
        await shows(selector)
    await page.goto(address(api, rollout, {"id": quote(HOSTILE)}, quote(HOSTILE)))
    await shows("[role=alert]")
    await page.goto(address(api, quote(HOSTILE)))
    await shows("#crumb")
    await shows("[role=alert]", "There is no rollout")

    assert await page.evaluate("window.ran") is None
    assert all(url.startswith((f"{api.url}/ui", f"{api.url}/r", f"{api.url}/overview")) for url in urls)


async def test_characters_that_hide_or_reorder_text_are_spelled_out(api, page):
    rollout = await api.create()
    await api.turn(rollout, None, "a\u202eb\x1b[0m\r\nc")
    await page.goto(address(api, rollout))
    await expect(page.locator(".tokens .t").first).to_be_visible()
    assert "a⟨U+202E⟩b⟨U+001B⟩[0m⟨U+000D⟩\nc" in await joined(page.locator(".tokens .t"))


async def test_the_browser_would_refuse_markup_even_if_a_script_tried(api, page):
    await page.goto(f"{api.url}/ui")
    attempt = "() => { try { document.body.innerHTML = '<b>x</b>' } catch (error) { return error.name } }"
    assert await page.evaluate(attempt) == "TypeError"
