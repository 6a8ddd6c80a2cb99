"""Run the service with a real child, and look at processes through /proc."""

import asyncio
import contextlib
from pathlib import Path

from tests.support.paths import ENGINE_COMMAND
from tests.support.service import service_process


def _state_and_parent(pid):
    with contextlib.suppress(OSError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent)
    return "Z", None


def children(pid):
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    return [child for child in pids if _state_and_parent(child)[1] == pid]


def descendants(pid):
    return [found for child in children(pid) for found in (child, *descendants(child))]


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_text().split("\0")


async def until_gone(*pids):
    async with asyncio.timeout(60):
        while any(_state_and_parent(pid)[0] != "Z" for pid in pids):
            await asyncio.sleep(0.05)


def launching(folder, model, *flags):
    return service_process(folder, model, "--engine-command", ENGINE_COMMAND, *flags, wait_for=None, process_group=0)


def vllm_of(process):
    (pid,) = (pid for pid in children(process.popen.pid) if "serve" in command_line(pid))
    return pid
