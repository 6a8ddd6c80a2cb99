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
_STAGES = {
    "HTTP, with socket writes": r"\(aiohttp/(?!web_(app|middlewares))|api/http\.py|engine/sockets\.py",
    "decode the request, media": r"turnbridge/(intake|media)\.py",
    "dialect, history matching": r"turnbridge/(dialects|history)/",
    "tokenise": r"render/(vocab|encoder)\.py",
    "parse the reply": r"render/reply/",
    "template": r"turnbridge/render/",
    "decode the engine's answer": r"engine/answers\.py",
    "plan, check, flatten": r"turnbridge/(rollout/|turn/(plan|checks|completion))",
    "encode JSON": r"turnbridge/wire/",
    "write files": r"store/files\.py",
    "SQLite": r"store/index\.py",
    "logs, metrics": r"\((logging|prometheus_client)/",
    "glue": r"turnbridge/(api|turn|engine|store)/",
}
_REST = "event loop, socket reads"


@contextmanager
def profiled(pid, path):
    """Writes folded stacks, which flame graph tools and speedscope read."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    command = [program, "record", f"--pid={pid}", "--rate=250", "--format=raw", f"--output={path}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as spy:
        if not spy.stdout.readline():
            raise Invalid("py-spy could not attach")
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)
            spy.communicate()


def _stacks(path):
    for stack, count in re.findall(r"^(.*\)) (\d+)$", path.read_text(errors="replace"), re.MULTILINE):
        yield stack.split(";"), int(count)


def by_stage(paths):
    """A column for each profile. A sample counts for the innermost frame that belongs to a stage."""
    columns = []
    for path in paths:
        counts = collections.Counter()
        for frames, count in _stacks(path):
            stages = (name for frame in frames[::-1] for name, files in _STAGES.items() if re.search(files, frame))
            counts[next(stages, _REST)] += count
        columns.append([f"{counts[name] / counts.total():.0%}" for name in (*_STAGES, _REST)])
    rows = list(map(list, zip([*_STAGES, _REST], *columns, strict=True)))
    return Table("stages", "Share of the time", ["stage", *(path.stem for path in paths)], rows)


def summarise(path):
    inside, own, total = collections.Counter(), collections.Counter(), 0
    for frames, count in _stacks(path):
        total += count
        own[frames[-1]] += count
        inside.update(dict.fromkeys((re.sub(r":\d+\)$", ")", frame) for frame in frames), count))
    for kind, counts in [("function, with what it calls", inside), ("line, with the native code that it calls", own)]:
        rows = [[f"{n / total:.1%}", frame] for frame, n in counts.most_common(60) if n >= total * _LEAST_SHARE]
        yield Table("profile", f"{path}: {total} samples", ["share", kind], rows)
