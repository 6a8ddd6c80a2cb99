"""What is on disk, and what survives."""

import asyncio
import errno
import hashlib
import json
import shutil
import sqlite3
import sys
from contextlib import closing
from unittest.mock import Mock

import aiohttp
import pytest

from tests.support.fake_engine import FakeEngine
from tests.support.media import image, image_part, noise_image, user
from tests.support.served import assert_exact, refused
from tests.support.service import QWEN, load_renderer, served_process, service
from tests.support.small_disk import small_disk, stored_files
from turnbridge.errors import StartupError
from turnbridge.store.index import Index

# Runs the service, and kills it without warning just before or after the named method of the index.
CRASH = """
import os, sys
from turnbridge.cli import app
from turnbridge.store.index import Index
method, when = sys.argv.pop(1).split(":")
real = getattr(Index, method)
setattr(Index, method, lambda *args: (when == "after" and real(*args), os.kill(os.getpid(), 9)))
app()
"""


def picture(seed):
    return [user(image_part(noise_image(seed)))]


async def test_a_rollout_goes_on_after_kill_9(engine, tmp_path):
    async with served_process(tmp_path, engine.url) as (process, api):
        made = await api.call("POST", "/rollouts", {"sampling": {"top_k": 9}})
        first = await api.turn(made["id"], None, picture(1))
        second = await api.turn(made["id"], first, picture(2), max_tokens=2)
        process.popen.kill()
    engine.clear_media_cache()
    async with service(engine.url, tmp_path / "data") as api:
        third = await api.turn(made["id"], second, picture(3))
        (sample,) = await api.samples(made["id"])
        assert (await api.tree(made["id"]))["api_key"] == made["api_key"]
    assert_exact(sample, engine.completed[-1], engine)
    assert sample["token_ids"] == first["token_ids"] + second["token_ids"] + third["token_ids"]
    assert (third["token_ids"][0], third["sampling"]["top_k"]) == (151645, 9)


@pytest.mark.parametrize("moment", ["add_turn:before", "add_turn:after", "delete:before", "delete:after"])
async def test_a_crash_between_the_files_and_the_index_leaves_all_or_nothing(engine, tmp_path, moment):
    async with service(engine.url, tmp_path / "data") as api:
        rollout = await api.create()
        first = await api.turn(rollout, None, picture(1))
    async with served_process(tmp_path, engine.url, command=[sys.executable, "-c", CRASH, moment]) as (_, api):
        with pytest.raises(aiohttp.ClientError):
            await (api.turn(rollout, first, picture(2)) if "turn" in moment else api.delete(rollout))
    async with service(engine.url, tmp_path / "data") as api:
        if moment != "delete:after":
            turns = (await api.tree(rollout))["turns"]
            assert len(turns) == len(stored_files(tmp_path / "data")) - 1 == 1 + (moment == "add_turn:after")
            await api.turn(rollout, turns[-1], "More")
            assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)
            await api.delete(rollout)
        assert (stored_files(tmp_path / "data"), await api.metric("stored_bytes")) == ([], 0)


async def test_a_file_is_stored_once_and_freed_with_its_last_rollout(api, tmp_path):
    rollouts = [await api.create() for _ in range(3)]
    await asyncio.gather(*(api.turn(rollout, None, [user(*[image_part(image())] * 2)]) for rollout in rollouts))
    for rollout in rollouts:
        assert [path.name for path in (tmp_path / "data/media").iterdir()] == [hashlib.sha256(image()).hexdigest()]
        assert (await api.samples(rollout))[0]["media"][0]["url"] == image_part(image())["image_url"]["url"]
        await api.delete(rollout)
    assert (stored_files(tmp_path / "data"), await api.metric("stored_bytes")) == ([], 0)


async def test_large_turns_and_deletes_at_once_keep_a_shared_file_whole(api, tmp_path):
    large = [user(image_part(noise_image(0, (1000, 1000))))]

    async def live_and_die():
        for _ in range(3):
            rollout = await api.create()
            await api.turn(rollout, None, large)
            assert (await api.samples(rollout))[0]["media"][0]["url"] == large[0]["content"][0]["image_url"]["url"]
            await api.delete(rollout)

    await asyncio.gather(*(live_and_die() for _ in range(3)))
    assert stored_files(tmp_path / "data") == []


async def test_memory_is_only_a_cache(start, engine):
    api = await start(cache_bytes=1, fsync=True)
    rollout, turn = await api.create(), None
    for seed in range(4):
        turn = await api.turn(rollout, turn, picture(seed))
    assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)
    assert await api.metric("cache_bytes") == 0


async def test_a_folder_in_use_or_of_a_later_format_is_refused(engine, tmp_path):
    async def is_refused(cause, **settings):
        with pytest.raises(StartupError, match=cause):
            async with service(engine.url, tmp_path / "data", **settings):
                pass

    async with service(engine.url, tmp_path / "data"):
        await is_refused("in use")
    with closing(sqlite3.connect(tmp_path / "data/index.sqlite3")) as db:
        db.execute("PRAGMA user_version = 99")
    await is_refused("format version 99")


@pytest.mark.parametrize("changed", ["tokenizer", "template", "architecture"])
async def test_under_another_model_a_rollout_is_exported_and_not_continued(engine, tmp_path, changed):
    async with service(engine.url, tmp_path / "data") as api:
        rollout = await api.create()
        first = await api.turn(rollout, None, picture(1))
        samples = await api.samples(rollout, messages="true")
    assert (first["model"], samples[0]["models"]) == (QWEN, [QWEN])

    other = shutil.copytree(QWEN, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    if changed == "template":
        (other / "chat_template.jinja").write_text(load_renderer(QWEN).chat_template.replace("# Tools", "# Functions"))
    elif changed == "architecture":
        config = json.loads((other / "config.json").read_text())
        config["text_config"]["num_hidden_layers"] += 1
        (other / "config.json").write_text(json.dumps(config))
    else:
        other = "HuggingFaceTB/SmolVLM-256M-Instruct"
    async with FakeEngine(other) as fake, service(fake.url, tmp_path / "data", other) as api:
        assert await api.samples(rollout, messages="true") == samples
        with refused(409, "model_changed", match=changed):
            await api.turn(rollout, first, "More")
        with refused(409, "model_changed"):
            await api.call("POST", f"/rollouts/{rollout}/audit")
        view = await api.call("GET", f"/rollouts/{rollout}/turns/{first['id']}/view")
        assert view["pieces"][0] == ("[151644]" if changed == "tokenizer" else "<|im_start|>")
        await api.turn(await api.create(), None, "Hi")
    async with service(engine.url, tmp_path / "data") as api:
        await api.turn(rollout, first, "More")


async def test_a_low_disk_refuses_rollouts_first_then_turns_and_a_full_one_loses_nothing(engine, tmp_path):
    with small_disk(tmp_path / "data", "16m") as disk:
        async with served_process(tmp_path, engine.url, "--min-free-bytes", "1MiB", command=disk.command) as (_, api):
            rollout, doomed = await api.create(), await api.create()
            await api.turn(doomed, None, picture(9))
            disk.fill(leave=2**20 + 2**19)
            with refused(507, "storage_full", match="new rollouts"):
                await api.create()
            first = await api.turn(rollout, None, picture(1))

            before = stored_files(disk.view)
            for number, room in enumerate((0, 4096, 16384, 20480)):  # the disk fills while the engine samples
                engine.hold()
                running = asyncio.create_task(api.turn(rollout, first, picture(2 + number)))
                await engine.until_held(1)
                disk.fill(leave=room)
                engine.release()
                with refused(507, "storage_full"):
                    await running
                assert stored_files(disk.view) == before
                disk.empty()

            disk.fill()
            with refused(507, "storage_full", match="turns need"):
                await api.turn(rollout, first, "More")
            assert (await api.samples(rollout))[0]["token_ids"] == first["token_ids"]
            await api.delete(doomed)
            disk.empty()
            await api.turn(rollout, first, picture(2))
            assert_exact((await api.samples(rollout))[0], engine.completed[-1], engine)


async def test_a_delete_that_fails_leaves_no_link_behind(api, tmp_path, monkeypatch):
    rollout = await api.create()
    await api.turn(rollout, None, picture(1))
    with monkeypatch.context() as patch, refused(507, "storage_full"):
        patch.setattr(Index, "delete", Mock(side_effect=OSError(errno.ENOSPC, "full")))
        await api.delete(rollout)
    await api.delete(rollout)
    assert stored_files(tmp_path / "data") == []
