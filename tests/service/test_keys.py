"""Who may call what."""

import re

import openai
import pytest

from tests.support.served import refused
from tests.support.service import Api
from turnbridge.api.server import ROUTES


async def status(api, method, path, **headers):
    async with Api(api.url) as anonymous, anonymous.http.request(method, path, headers=headers) as response:
        return response.status


async def test_each_key_opens_exactly_its_routes(start):
    api = await start(api_key="operator")
    other = await api.call("POST", "/rollouts")
    for route in ROUTES:
        mine = await api.call("POST", "/rollouts")
        path = re.sub(r"{.*?}", "x", route.path.replace("{id}", mine["id"]))
        is_open = route.access in ("probe", "public")
        is_dialect = route.path.startswith("/rollouts/{id}/v1/")
        assert not (is_open and "rollouts" in route.path)
        is_fixed = route.path.startswith("/v1/")  # there, any rollout's key opens that rollout
        keys = {"": is_open, other["api_key"]: is_open or is_fixed, mine["api_key"]: is_open or is_fixed or is_dialect}
        for key, opens in keys.items():
            for headers in ({"Authorization": f"Bearer {key}"}, {"x-api-key": key}):
                assert (await status(api, route.method, path, **headers) != 401) == opens, route.path
        assert (await status(api, route.method, path, **{"x-api-key": "operator"}) == 401) == is_fixed
    for path in ("/healthz", "/readyz", "/metrics"):
        assert await status(api, "GET", path) == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "rebound.example:8400"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "127.0.0.1.rebound.example"},
    ],
)
async def test_with_no_key_a_foreign_page_can_neither_drive_nor_read(api, headers):
    for method, path in (("POST", "/rollouts"), ("GET", "/rollouts"), ("GET", "/metrics")):
        with refused(401, "unauthorized"):
            await api.call(method, path, headers=headers)


async def test_with_no_key_our_own_pages_and_names_work(start):
    api = await start(public_url="https://bridge.example")
    await api.call("POST", "/rollouts", headers={"Origin": api.url, "Authorization": "Bearer anything"})
    for host in ("localhost:8400", "[::1]:8400", "gpu-node-3", "bridge.rl.svc.cluster.local", "bridge.example"):
        await api.call("GET", "/rollouts", headers={"Host": host})


@pytest.mark.parametrize("operator_key", [None, "operator"])
async def test_at_the_fixed_url_the_key_names_the_rollout(start, operator_key):
    api = await start(api_key=operator_key)
    mine, other = [await api.call("POST", "/rollouts") for _ in range(2)]
    async with openai.AsyncOpenAI(base_url=f"{api.url}/v1", api_key=mine["api_key"], max_retries=0) as sdk:
        reply = await sdk.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])
        assert [turn["id"] for turn in (await api.tree(mine["id"]))["turns"]] == [reply.id]
        await api.delete(mine["id"])
        with pytest.raises(openai.NotFoundError):
            await sdk.models.list()

    swapped = mine["api_key"].replace(mine["id"], other["id"])
    two = {"x-api-key": other["api_key"], "Authorization": f"Bearer {mine['api_key']}"}
    for headers in ({}, {"x-api-key": swapped}, {"x-api-key": other["id"]}, two):
        assert await status(api, "GET", "/v1/models", **headers) == 401
    assert await status(api, "GET", "/v1/models", **two | {"Authorization": "Bearer unused"}) == 200
