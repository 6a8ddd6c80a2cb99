"""A disk that turns read-only under a running service."""

import asyncio
import subprocess

from tests.support.served import refused
from tests.support.service import eventually, served_process
from tests.support.small_disk import small_disk


async def test_a_read_only_disk_fails_readiness_wastes_no_generation_and_recovers(engine, tmp_path):
    with small_disk(tmp_path / "data", 2**25) as disk:

        def run(script):
            """A disk with open files cannot be remounted, so a read-only view is laid over the rollouts' folder."""
            enter = disk.command[: disk.command.index("--wd")]
            subprocess.run([*enter, "sh", "-c", script, tmp_path / "data/rollouts"], check=True)

        async with served_process(tmp_path, engine.url, "--min-free-bytes", 0, command=disk.command) as (_, api):
            rollout = await api.create()
            first = await api.turn(rollout, None, "Hi")
            engine.hold()
            under_way = asyncio.create_task(api.turn(rollout, first, "Caught"))
            await engine.until_held(1)
            run('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"')
            engine.release()
            with refused(507, "storage_full", match="read-only"):
                await under_way

            async def is_unready():
                return not await api.is_ready()

            await eventually(is_unready)
            num_calls = len(engine.exchanges)
            for attempt in (api.turn(rollout, first, "More"), api.create(), api.call("GET", "/readyz")):
                with refused(507, "storage_full", match="Read-only"):
                    await attempt
            assert len(engine.exchanges) == num_calls
            assert len(await api.samples(rollout)) == 1

            run('umount "$0"')
            assert await api.is_ready()
            await api.turn(rollout, first, "More")
            assert (await api.tree(rollout))["num_turns"] == 2
