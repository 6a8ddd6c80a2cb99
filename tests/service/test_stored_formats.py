"""A data folder of each format version opens whole, and its rollouts go on.

The folders in `stored/` never change. For a new format version, add one with
`python -m tests.service.test_stored_formats`.
"""

import asyncio
import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.fake_engine import FakeEngine, Routing
from tests.support.media import image, image_part, user
from tests.support.served import WEATHER, WEATHER_CALL, assert_exact, refused
from tests.support.service import QWEN, Api, service, service_process
from tests.support.small_disk import stored_files
from turnbridge.store.schema import FORMAT_VERSION

STORED = Path(__file__).with_name("stored")
KEY = {"Idempotency-Key": "first"}
# Runs the service, and kills it when a migration has done all but its last statement.
CRASH = """
import os, sqlite3
from turnbridge.cli import app
connect = sqlite3.connect
def traced(*args):
    db = connect(*args)
    db.set_trace_callback(lambda sql: "user_version =" in sql and os.kill(os.getpid(), 9))
    return db
sqlite3.connect = traced
app()
"""
CRASHING = [sys.executable, "-c", CRASH]


def holds(now, then):
    """A later release may add fields."""
    if isinstance(then, dict):
        return all(holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
async def test_a_stored_folder_exports_replays_matches_and_goes_on(engine, tmp_path, version):
    engine.options.sampling_masks = True
    shutil.copytree(STORED / str(version), tmp_path / "data")
    then = json.loads((STORED / f"{version}.json").read_text())
    rollout, history = then["rollout"], then["samples"][0]["messages"]
    async with service(engine.url, tmp_path / "data") as api:
        assert holds(await api.samples(rollout, messages="true"), then["samples"])
        assert holds(await api.tree(then["finished"]["id"]), then["finished"])
        assert holds(await api.turn(rollout, None, history[:1], headers=KEY), then["first"])

        await api.call("POST", f"/rollouts/{rollout}/v1/chat/completions", {"messages": [*history, user("More")]})
        sample = (await api.samples(rollout))[-1]
        assert sample["turns"][:-1] == then["samples"][0]["turns"]
        assert_exact(sample, engine.completed[-1], engine)
        await api.delete(rollout)
        await api.delete(then["finished"]["id"])
    assert stored_files(tmp_path / "data") == []


async def test_a_folder_of_format_1_exports_under_another_model(engine, tmp_path):
    shutil.copytree(STORED / "1", tmp_path / "data")
    then = json.loads((STORED / "1.json").read_text())
    async with service(engine.url, tmp_path / "data", "HuggingFaceTB/SmolVLM-256M-Instruct", ready=False) as api:
        samples = await api.samples(then["rollout"], messages="true")
    assert holds(samples, [sample | {"mm_token_type_id_map": {"151655": 1}} for sample in then["samples"]])


@pytest.mark.parametrize("operator_key", [None, "operator"])
async def test_a_folder_of_format_1_gains_totals_and_a_finish_order_and_keeps_its_keys(engine, tmp_path, operator_key):
    shutil.copytree(STORED / "1", tmp_path / "data")
    then = json.loads((STORED / "1.json").read_text())
    old = then["finished"]
    async with service(engine.url, tmp_path / "data", api_key=operator_key) as api, Api(api.url, old["api_key"]) as box:
        tree = await api.tree(then["rollout"])
        assert tree["num_tokens"] == sum(turn["usage"]["total_tokens"] - turn["start"] for turn in tree["turns"])
        assert tree["num_sampled"] == sum(turn["usage"]["completion_tokens"] for turn in tree["turns"])
        assert (tree["num_cut"], tree["finished_at"]) == (1, None)
        assert tree["bytes"] == (tmp_path / "data/rollouts" / tree["id"]).stat().st_size + len(image())

        cut = {"parent": tree["turns"][-1]["id"], "messages": [], "continue_final_message": True}
        with refused(400, "invalid_request", "parent", "format 1"):
            await api.call("POST", f"/rollouts/{tree['id']}/turns", cut)

        await api.finish(tree["id"])
        first, second = (await api.call("GET", "/rollouts?order=finished"))["rollouts"]
        assert (first["id"], first["finished_at"], second["id"]) == (old["id"], old["updated_at"], tree["id"])
        for base in ("/v1", f"/rollouts/{old['id']}/v1"):
            assert await box.call("GET", f"{base}/rollout") == {"id": old["id"]}


async def test_damage_does_not_stop_a_migration(engine, tmp_path):
    shutil.copytree(STORED / "1", tmp_path / "data")
    then = json.loads((STORED / "1.json").read_text())
    (tmp_path / "data/rollouts" / then["rollout"]).write_bytes(b"\0" * 100)
    async with service(engine.url, tmp_path / "data") as api:
        export = await api.call("GET", "/samples")
    assert [sample["rollout"] for sample in export["samples"]] == [then["finished"]["id"]]
    assert export["damaged_rollouts"] == [then["rollout"]]


async def test_a_crash_in_a_migration_leaves_the_old_format_whole(engine, tmp_path):
    shutil.copytree(STORED / "1", tmp_path / "data")
    with service_process(tmp_path, QWEN, "--engine-url", engine.url, command=CRASHING, wait_for=None) as process:
        assert process.popen.wait(60) == -9
    with closing(sqlite3.connect(tmp_path / "data/index.sqlite3")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
    then = json.loads((STORED / "1.json").read_text())
    async with service(engine.url, tmp_path / "data") as api:
        assert holds(await api.samples(then["rollout"], messages="true"), then["samples"])


async def write_folder():
    folder = STORED / str(FORMAT_VERSION)
    folder.mkdir(parents=True)
    async with (
        FakeEngine(QWEN, served_model_name="tiny", routing=Routing(3, 2, 8), sampling_masks=True) as engine,
        service(engine.url, folder) as api,
    ):
        rollout = await api.create(tools=[WEATHER], sampling={"top_k": 5, "seed": 1}, metadata={"task": 7}, group="g")
        engine.script(WEATHER_CALL, "It is wet.", "It rains all day.")
        first = await api.turn(rollout, None, [user("Where?", image_part(image()))], headers=KEY)
        result = {"role": "tool", "tool_call_id": first["message"]["tool_calls"][0]["id"], "content": "Rain"}
        await api.turn(rollout, first, [result])
        await api.turn(rollout, first, [result], max_tokens=2, temperature=0.5)
        window = {"keep": 1, "max": 1}
        finished = await api.create(sampling={"top_k": 5}, top_logprobs=2, media_window=window, group="h", group_size=1)
        seen = await api.turn(finished, None, [user(image_part(image()))])
        cut = await api.turn(finished, seen, [user(image_part(image()))], max_tokens=2)
        more = {"parent": cut["id"], "messages": [], "continue_final_message": True, "label": "main"}
        await api.call("POST", f"/rollouts/{finished}/turns", more)
        await api.finish(finished, reward=0.5, turn_rewards={cut["id"]: 1})
        tree = {key: value for key, value in (await api.tree(finished)).items() if not key.endswith("base_url")}
        samples = await api.samples(rollout, messages="true")
    (folder / "lock").unlink()
    then = {"rollout": rollout, "first": first, "samples": samples, "finished": tree}
    (STORED / f"{FORMAT_VERSION}.json").write_text(json.dumps(then, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    asyncio.run(write_folder())
