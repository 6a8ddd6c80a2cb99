"""Headless Chromium, from PATH."""

import shutil
from contextlib import asynccontextmanager

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.paths import tool

PATIENCE_MS = 60_000  # for a loaded machine
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@asynccontextmanager
async def chromium(**options):
    """Yields a page. A script error or a breach of the page's policy fails the caller."""
    program = shutil.which("chromium-browser") or tool("chromium")
    expect.set_options(timeout=PATIENCE_MS)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=QUIET)
        page = await browser.new_page(**{"viewport": {"width": 1280, "height": 800}, "locale": "en-US"} | options)
        page.set_default_timeout(PATIENCE_MS)
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
        await browser.close()
    assert not faults


@pytest.fixture
async def page():
    async with chromium() as page:
        yield page


def address(api, rollout, turn=None, view=None):
    return (
        f"{api.url}/ui#rollout={rollout}" + (f"&turn={turn['id']}" if turn else "") + (f"&view={view}" if view else "")
    )


def card(page, turn):
    return page.locator(f"[data-turn='{turn['id']}']")


async def narrow(page, text):
    await page.get_by_label("Filter").fill(text)
    await page.keyboard.press("Enter")


async def joined(locator):
    return "".join(await locator.all_text_contents())
