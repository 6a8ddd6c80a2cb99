"""py-spy on a running server, summed by function."""

import collections
import re
import shutil
import signal
import subprocess
import sysconfig
from contextlib import contextmanager

from benchmarks.processes import Invalid
from benchmarks.report import Table

_LEAST_SHARE = 0.01


@contextmanager
def profiled(pid, path):
    """Writes folded stacks, which flame graph tools and speedscope read."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [program, "record", f"--pid={pid}", "--rate=500", "--format=raw", "--nonblocking", f"--output={path}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
        if not spy.stdout.readline():
            raise Invalid("py-spy could not attach")
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)
            spy.communicate()


def summarise(path):
    inside, own, total = collections.Counter(), collections.Counter(), 0
    for line in path.read_text().splitlines():
        stack, count = line.rsplit(" ", 1)
        frames = stack.split(";")
        total += int(count)
        own[frames[-1]] += int(count)
        inside.update(dict.fromkeys((re.sub(r":\d+\)$", ")", frame) for frame in frames), int(count)))
    for kind, counts in [("function, with what it calls", inside), ("line, with the native code that it calls", own)]:
        rows = [[f"{n / total:.1%}", frame] for frame, n in counts.most_common(60) if n >= total * _LEAST_SHARE]
        yield Table("profile", f"{path}: {total} samples", ["share", kind], rows)
