"""What passes through HAProxy, and what it answers itself."""

import asyncio
import re
import shutil
from contextlib import contextmanager

import openai
import pytest
from yarl import URL

from tests.deploy.fleet import DEPLOY, KEY, answers, front_door, replica_of
from tests.support.fake_engine import Hold, Mutate
from tests.support.media import image_part, noise_image, user
from tests.support.served import assert_exact, refused
from tests.support.service import Api, Refused, service
from turnbridge.client import AsyncClient


@contextmanager
def unavailable():
    with refused(503, "engine_unavailable", None) as caught:
        yield
    assert (caught.value.headers["Retry-After"], caught.value.headers["x-should-retry"]) == ("1", "true")


async def test_a_replica_that_is_down_gives_503_and_goes_on_when_it_returns(fleet, engine):
    rollout = await fleet.api.create()
    first = await fleet.api.turn(rollout, None, "Hello")
    await fleet.stop(replica_of(rollout))
    with unavailable():
        await fleet.api.turn(rollout, first, "Before the checks notice")
    await fleet.until(replica_of(rollout), "down")
    with unavailable():
        await fleet.api.samples(rollout)

    await fleet.start(replica_of(rollout), engine)
    await fleet.api.turn(rollout, first, "Again")
    (sample,) = await fleet.api.samples(rollout)
    assert_exact(sample, engine.completed[-1], engine)


async def test_samples_are_fetched_while_no_engine_is_up(fleet, engine):
    rollout = await fleet.api.create()
    await fleet.api.turn(rollout, None, "Hello")
    assert await fleet.api.is_ready()
    await engine.stop()
    for name in ("r0", "r1", "r2"):
        await fleet.until(name, "not_ready")

    assert not await fleet.api.is_ready()
    with unavailable():
        await fleet.api.create()
    assert len(await fleet.api.samples(rollout)) == 1
    await fleet.api.delete(rollout)


async def test_only_a_rollouts_own_replica_says_that_it_does_not_exist(fleet):
    for name in ("r7", "unlisted", "r"):
        with unavailable():
            await fleet.api.tree(f"{name}_00ff")
    with unavailable():
        await fleet.api.call("GET", "/replicas/unlisted/rollouts")
    for rollout in ("r0_00ff", "not-an-id"):
        with refused(404, "rollout_not_found"):
            await fleet.api.tree(rollout)


async def test_another_replica_at_the_address_does_not_answer_for_it(fleet, engine, tmp_path):
    rollout = (await fleet.api.call("POST", "/replicas/r0/rollouts"))["id"]
    await fleet.stop("r0")
    await fleet.stop("r1")
    async with service(engine.url, tmp_path / "r1", replica="r1", host=fleet.host, port=fleet.port_of("r0")):
        with unavailable():
            await fleet.api.tree(rollout)


async def test_each_replica_is_whole_under_its_prefix(fleet):
    made = {await fleet.api.create(group=f"g {index % 3}") for index in range(9)}
    listed = set()
    for name in await fleet.states():
        page = await fleet.api.call("GET", f"/replicas/{name}/rollouts")
        first = await fleet.api.call("GET", f"/replicas/{name}/rollouts", params={"limit": 1})
        assert first["rollouts"] == page["rollouts"][:1]
        rollout = first["rollouts"][0]["id"]
        assert (await fleet.api.call("GET", f"/replicas/{name}/rollouts/{rollout}"))["id"] == rollout
        assert (await fleet.api.call("GET", f"/replicas/{name}/rollouts/{rollout}/samples"))["samples"] == []
        listed |= {each["id"] for each in page["rollouts"]}
    assert listed == made

    for path in ("/rollouts", "/metrics"):
        with refused(400, "invalid_request", match="/replicas/NAME/"):
            await fleet.api.call("GET", path)


async def test_the_client_lists_every_replica(fleet):
    made = {await fleet.api.create() for _ in range(7)}
    async with AsyncClient(fleet.api.url, KEY) as client:
        assert {each.id async for each in client.rollouts(page_size=2)} == made


async def test_the_inspector_stays_under_its_replicas_prefix(fleet):
    async with fleet.api.http.get("/replicas/r1/ui/") as page:
        assert page.url.path == "/replicas/r1/ui"
        links = re.findall(r'(?:src|href)="([^"#]+)"', await page.text())
    assert links
    for path in (page.url.join(URL(link)).path for link in links):
        assert path.startswith("/replicas/r1/") and await answers(fleet.api, path)


@pytest.mark.parametrize("prefix", ["", "/replicas/r1"])
async def test_base_url_is_the_front_doors(fleet, prefix):
    made = await fleet.api.call("POST", f"{prefix}/rollouts")
    assert made["base_url"] == f"{fleet.api.url}/rollouts/{made['id']}/v1"
    behind_tls = {"Host": "rl.example.com", "X-Forwarded-Proto": "https"}
    made = await fleet.api.call("POST", f"{prefix}/rollouts", headers=behind_tls)
    assert made["anthropic_base_url"] == f"https://rl.example.com/rollouts/{made['id']}"


async def test_a_harness_needs_only_its_base_url_and_key(fleet):
    made = await fleet.api.call("POST", "/rollouts")
    async with openai.AsyncOpenAI(base_url=made["base_url"], api_key=made["api_key"]) as client:
        await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hello"}])
    assert len(await fleet.api.samples(made["id"])) == 1
    async with Api(fleet.api.url, made["api_key"]) as sandbox:
        with refused(401, "unauthorized"):
            await sandbox.call("GET", f"/replicas/{replica_of(made['id'])}/rollouts")


async def test_a_stream_is_not_buffered_and_a_caller_that_leaves_cancels_its_turn(fleet, engine):
    rollout = await fleet.api.create()
    engine.fail(Hold(after=3))
    events = fleet.api.events(rollout, None, "Streamed")
    assert (await anext(events))[1]["token_ids"]
    await events.aclose()
    await engine.until_idle()

    engine.hold()
    whole = asyncio.create_task(fleet.api.turn(rollout, None, [user(image_part(noise_image(0, (900, 900))))]))
    await engine.until_held(1)
    whole.cancel()
    await engine.until_idle()
    assert [exchange.client_left for exchange in engine.exchanges] == [True, True]


async def test_a_reply_may_take_longer_than_the_timeouts_for_a_silent_caller(engine, tmp_path):
    config = shutil.copytree(DEPLOY / "haproxy", tmp_path / "haproxy") / "haproxy.cfg"
    shortened, count = re.subn(r"(timeout (?:client|http-\S+)) \w+", r"\1 2s", config.read_text())
    assert count == 3
    config.write_text(shortened)
    async with front_door(tmp_path, (config, config.with_name("node.cfg"))) as fleet:
        await fleet.start("r0", engine)
        engine.options.request_delay = 3
        await fleet.api.turn(await fleet.api.create(), None, "Hello")


async def test_large_bodies_pass_both_ways_and_too_large_a_one_is_still_a_413(fleet, engine):
    rollout, parts = await fleet.api.create(), [image_part(noise_image(seed, (1200, 1200))) for seed in range(4)]
    await fleet.api.turn(rollout, None, [user(*parts)])
    (sample,) = await fleet.api.samples(rollout)
    assert [item["url"] for item in sample["media"]] == [part["image_url"]["url"] for part in parts]

    await fleet.start("r3", engine, max_body_bytes="1MiB")
    strict = (await fleet.api.call("POST", "/replicas/r3/rollouts"))["id"]
    with refused(413, "too_large"):
        await fleet.api.turn(strict, None, [user(*parts)])


async def test_a_replicas_own_502_is_passed_on(fleet, engine):
    engine.fail(Mutate(lambda reply: reply["prompt_token_ids"].reverse()))
    with pytest.raises(Refused) as caught:
        await fleet.api.turn(await fleet.api.create(), None, "Hello")
    assert caught.value.status == 502
