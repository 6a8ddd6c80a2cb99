"""Starting the servers, and reading their CPU time and memory from outside. Linux only."""

import ctypes
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil

from tests.support.paths import ROOT


class Invalid(Exception):
    """A run did not do the whole job, so its figures mean nothing."""


def require(what, got, expected):
    if got != expected:
        raise Invalid(f"{what}: expected {expected}, got {got}")


def raise_file_limit():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def new_session():
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)  # vLLM closes an idle connection after 5 s
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=600))


@contextmanager
def child(command, variables=None):
    """Runs a server that prints its URL once it listens. Yields the URL and the process id."""
    env = os.environ | {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"} | (variables or {})
    with subprocess.Popen([*map(str, command)], cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (url := process.stdout.readline().strip()):
                raise Invalid(f"{command} did not start")
            yield url, process.pid
        finally:
            process.kill()


@contextmanager
def timing(script, *args):
    """Runs a script that times requests. Yields a list, which has each one's start and seconds once the block ends."""
    times = []
    with tempfile.TemporaryFile() as file, subprocess.Popen([sys.executable, script, *args], stdout=file) as run:
        try:
            yield times
            require(f"the exit status of {script}", run.poll(), None)
        finally:
            run.kill()
        file.seek(0)
        times += [[*map(float, line.split())] for line in file if line.endswith(b"\n")]


class Meter:
    """A process with all of its threads and descendants."""

    def __init__(self, pid):
        self.pid = pid
        self._process = psutil.Process(pid)
        clock = ctypes.c_int()
        require("clock_getcpuclockid", ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)), 0)
        self.clock = clock.value

    def own_cpu(self):
        """Seconds of user and system time in all threads. Unlike the tick counts in /proc, it can time one turn."""
        return time.clock_gettime(self.clock)

    def cpu(self):
        times = self._process.cpu_times()
        living = sum(sum(process.cpu_times()[:4]) for process in self._process.children(recursive=True))
        return self.own_cpu() + times.children_user + times.children_system + living

    async def cpu_of(self, work):
        """The seconds of CPU spent while `work` is awaited, in the process itself."""
        before = self.own_cpu()
        await work
        return self.own_cpu() - before

    def take_peak_resident(self):
        """The most resident bytes since the last call."""
        folder = Path(f"/proc/{self.pid}")
        peak = int(re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())[1]) * 1024
        (folder / "clear_refs").write_text("5")
        return peak

    def resident(self):
        return sum(process.memory_info().rss for process in [self._process, *self._process.children(recursive=True)])
