"""Headless Firefox over WebDriver BiDi. Playwright drives only its own patched build, or a newer one than Debian's."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager

import aiohttp

from tests.deploy.fleet import running
from tests.support.paths import tool

PATIENCE = 120  # seconds, for a loaded machine
PAGE_DOWN, ENTER = "\ue00f", "\ue007"  # WebDriver's codes
# Firefox's own requests go to a proxy at a port of the test's service, which refuses them. Loopback is never proxied.
PREFERENCES = {
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.failover_direct": False,
    "network.proxy.allow_bypass": False,
    "network.trr.mode": 5,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.usage.uploadEnabled": False,
}


class Firefox:
    def __init__(self, socket):
        self.faults = []
        self._socket, self._context, self._last_id = socket, None, 0

    async def start(self):
        await self.call("session.new", capabilities={})
        await self.call("session.subscribe", events=["log.entryAdded"])
        self._context = (await self.call("browsingContext.create", type="tab"))["context"]
        await self.call("browsingContext.setViewport", context=self._context, viewport={"width": 1280, "height": 800})

    async def call(self, method, **params):
        self._last_id += 1
        await self._socket.send_json({"id": self._last_id, "method": method, "params": params})
        while (message := await self._socket.receive_json(timeout=PATIENCE)).get("id") != self._last_id:
            if message["params"].get("level") == "error":
                self.faults.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    async def goto(self, url):
        await self.call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    async def evaluate(self, expression):
        """`all(selector)` gives a list of elements."""
        script = f"(all => JSON.stringify({expression}))(selector => [...document.querySelectorAll(selector)])"
        reply = await self.call(
            "script.evaluate", expression=script, target={"context": self._context}, awaitPromise=False
        )
        assert reply["type"] == "success", reply
        return json.loads(reply["result"].get("value", "null"))

    async def expect(self, expression, wanted=True):
        deadline = asyncio.get_running_loop().time() + PATIENCE
        while (seen := await self.evaluate(expression)) != wanted:
            assert asyncio.get_running_loop().time() < deadline, (expression, seen, wanted, self.faults)
            await asyncio.sleep(0.1)

    async def expect_texts(self, selector, texts):
        await self.expect(f"all({selector!r}).map(element => element.textContent)", texts)

    async def expect_in_sight(self, selector):
        """Nothing covers the middle of the first element."""
        on_top = "document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2)"
        await self.expect(
            f"all({selector!r}).slice(0, 1).some(e => (box => e.contains({on_top}))(e.getClientRects()[0]))"
        )

    async def click(self, selector):
        await self.expect_in_sight(selector)
        box = await self.evaluate(f"all({selector!r})[0].getClientRects()[0]")
        move = {"type": "pointerMove", "x": int(box["x"] + box["width"] / 2), "y": int(box["y"] + box["height"] / 2)}
        await self._act("pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}])

    async def type(self, text):
        await self._act("key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")])

    async def _act(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        await self.call("input.performActions", context=self._context, actions=[source])


@asynccontextmanager
async def firefox(profile, service_port):
    """A script error fails the caller."""
    profile.mkdir()
    preferences = PREFERENCES | {f"network.proxy.{kind}_port": service_port for kind in ("http", "ssl")}
    (profile / "user.js").write_text("".join(f"user_pref({json.dumps(pair)[1:-1]});\n" for pair in preferences.items()))
    program = shutil.which("firefox") or tool("firefox-esr")
    announced = profile / "WebDriverBiDiServer.json"
    with running(program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"):
        async with asyncio.timeout(PATIENCE):
            while not (announced.exists() and announced.read_text().endswith("}")):
                await asyncio.sleep(0.1)
        url = "ws://{ws_host}:{ws_port}/session".format(**json.loads(announced.read_text()))
        async with aiohttp.ClientSession() as http, http.ws_connect(url, max_msg_size=0) as socket:
            browser = Firefox(socket)
            await browser.start()
            yield browser
    assert not browser.faults
