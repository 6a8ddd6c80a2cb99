"""The Python client's own CPU time, with the service and a fake engine in other processes.

Run it with `python -m benchmarks.client`. docs/client.md has its table.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.processes import raise_file_limit
from tests.support import media
from tests.support.fake_engine import fake_engine_process
from tests.support.service import QWEN, service_process
from turnbridge.client import AsyncClient, Client, user

ENGINE = ("--reply-tokens", 150, "--routing", "48x8x128", "--media-tokens", 880, "--max-model-len", 2**18)
NUM_TASKS = 4000


def row(name, call, repeats=9):
    times = []
    for _ in range(repeats):
        began = time.process_time()
        call()
        times.append(time.process_time() - began)
    print(f"| {name} | {statistics.median(times) * 1000:.2f} |", flush=True)


def measure(client):
    files = [media.noise_image(seed, (1024, 1024), "jpeg") for seed in range(10)]
    short, long = client.create(), client.create()
    short.turn("Hello")
    for file in files:
        long.turn(user(file, "word " * 12_000))
    (sample,) = long.samples()
    large = f"{len(sample.token_ids):,} tokens and 10 images"
    root, end, picture = short.last_turn, long.last_turn, sample.images()[0]
    row("`turn`, a line of text", lambda: short.turn("Go on", root), 99)
    row(f"the same after {large}", lambda: long.turn("Go on", end), 25)
    row(f"`turn`, a JPEG of {len(files[0]) / 1e6:.1f} MB as bytes", lambda: short.turn(user(files[0]), root))
    row("`turn`, its 1024 x 1024 pixels as a PIL image", lambda: short.turn(user(picture), root))
    row("`samples`, one short turn", lambda: short.samples(root), 99)
    row(f"`samples`, {large}, {len(sample.routed_experts.data) / 1e6:.0f} MB of routing", lambda: long.samples(end))
    row("`to_prime_rl` of that sample", sample.to_prime_rl)
    row("`to_verl` of that sample, which decodes the images", sample.to_verl)


async def many_tasks(url):
    async with AsyncClient(url) as client:
        rollouts = await asyncio.gather(*(client.create() for _ in range(NUM_TASKS)))
        began = time.process_time()
        await asyncio.gather(*(rollout.turn("Hello") for rollout in rollouts))
        each = (time.process_time() - began) / NUM_TASKS
    print(f"| `AsyncClient`, each of {NUM_TASKS:,} turns at once | {each * 1000:.2f} |")


def main():
    raise_file_limit()
    with (
        tempfile.TemporaryDirectory() as folder,
        fake_engine_process(QWEN, *ENGINE, "--no-record") as (engine_url, _),
        service_process(Path(folder), QWEN, "--engine-url", engine_url) as service,
        Client(service.url) as client,
    ):
        print("| call | CPU ms |\n|---|---|")
        measure(client)
        asyncio.run(many_tasks(service.url))


if __name__ == "__main__":
    main()
