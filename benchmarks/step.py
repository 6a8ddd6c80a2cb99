"""What a training step costs beside its turns: collecting groups, bulk export and bulk delete.

Run it with `python -m benchmarks.step`. docs/step.md has its table.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.processes import Meter, new_session, require
from tests.support.fake_engine import fake_engine_process
from tests.support.service import QWEN, service_process
from turnbridge.client import AsyncClient

ENGINE = ("--reply-tokens", 150, "--routing", "4x2x8", "--no-record")
NUM_ROLLOUTS = 10_000
PROMPT = "word " * 850


def row(name, text):
    print(f"| {name} | {text} |", flush=True)


async def fill(client, count, step):
    async def work(numbers):
        for number in numbers:
            rollout = await client.create(group=f"{step}/{number // 8}", group_size=8, metadata={"step": step})
            await rollout.turn(PROMPT)
            await rollout.finish(1)

    numbers = iter(range(count))
    await asyncio.gather(*(work(numbers) for _ in range(16)))


async def collect(client):
    await fill(client, 256, 0)
    began, stream = time.perf_counter(), client.groups()
    groups = [await anext(stream) for _ in range(32)]
    await stream.aclose()
    require("deleted", await client.delete(groups), 256)
    row("Collect and delete 256 rollouts", f"{time.perf_counter() - began:.2f} s")


async def export_over_http(url, meter, encoding):
    meter.take_peak_resident()
    cpu = meter.own_cpu()
    before, began, size = meter.take_peak_resident(), time.perf_counter(), 0
    async with (
        new_session() as http,
        http.get(f"{url}/samples", headers={"Accept": f"application/{encoding}"}) as reply,
    ):
        first = time.perf_counter() - began
        async for piece in reply.content.iter_any():
            size += len(piece)
    grown = (meter.take_peak_resident() - before) / 1e6
    took = (
        f"{time.perf_counter() - began:.1f} s, the first byte after {first:.1f} s, {meter.own_cpu() - cpu:.1f} s of CPU"
    )
    row(f"`GET /samples` as {encoding}", f"{size / 1e6:.0f} MB in {took}. The service grows by {grown:.0f} MB.")


def export_to_file(url, path):
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "turnbridge", "export", path, "--url", url]) as process:
        meter, peak = psutil.Process(process.pid), 0
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            peak = max(peak, meter.memory_info().rss)
            time.sleep(0.02)
        cpu = sum(meter.cpu_times()[:2])
    require("the export's status", process.returncode, 0)
    took = f"{path.stat().st_size / 1e6:.0f} MB in {time.perf_counter() - began:.1f} s, {cpu:.1f} s of its CPU"
    row(f"`turnbridge export {path.name}`", f"{took}. The command peaks at {peak / 1e6:.0f} MB.")


async def time_turns(client, meter, name, work):
    cpu = meter.own_cpu()
    rollout, times = await client.create(), []
    began, task = time.perf_counter(), asyncio.ensure_future(work)
    while not task.done():
        sent = time.perf_counter()
        await rollout.turn("Hello", None)
        times.append((time.perf_counter() - sent) * 1000)
    median, p99 = statistics.median(times), statistics.quantiles(times, n=100, method="inclusive")[-1]
    spread = f"median {median:.1f} ms, p99 {p99:.0f} ms, longest {max(times):.0f} ms"
    row(name, f"{spread}, over {time.perf_counter() - began:.1f} s and {meter.own_cpu() - cpu:.1f} s of CPU")
    return task.result()


async def measure(url, meter, folder):
    async with AsyncClient(url) as client:
        await collect(client)
        await fill(client, NUM_ROLLOUTS, 1)
        for encoding in ("msgpack", "json"):
            await export_over_http(url, meter, encoding)
        for name in ("step.jsonl", "step.parquet"):
            await asyncio.to_thread(export_to_file, url, folder / name)
        await time_turns(client, meter, "A turn, with nothing else running", asyncio.sleep(5))
        deleted = await time_turns(client, meter, "A turn, while all are deleted", client.delete(metadata={"step": 1}))
        require("deleted", deleted, NUM_ROLLOUTS)


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        fake_engine_process(QWEN, *ENGINE) as (engine_url, _),
        # A small cache, so that rollouts are read from the disk and memory freed by it cannot hide any growth.
        service_process(Path(folder), QWEN, "--engine-url", engine_url, "--cache-bytes", 2**22) as service,
    ):
        print("| work | cost |\n|---|---|")
        asyncio.run(measure(service.url, Meter(service.popen.pid), Path(folder)))


if __name__ == "__main__":
    main()
