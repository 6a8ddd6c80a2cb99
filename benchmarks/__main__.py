"""Runs the benchmarks and prints their tables. docs/performance.md gives the method."""

import argparse
import os
import platform
import re
import shutil
import sys
import time
from pathlib import Path

import psutil
import uvloop

from benchmarks import arena, bounds, bursts, compare, inputs, profiles, serving
from benchmarks.features import features
from benchmarks.flat import flat
from benchmarks.inspector import inspector
from benchmarks.node import node
from benchmarks.paths import paths, store
from benchmarks.plot import plot
from benchmarks.processes import Invalid, raise_file_limit
from benchmarks.report import DOCS, fill, page_with
from benchmarks.waiting import waiting
from benchmarks.window import window
from benchmarks.workloads import WORKLOADS
from tests.support.paths import ROOT

PLOT = "performance.png"
SCENARIOS = bursts.SCENARIOS | bounds.SCENARIOS
PROFILED = {
    "tools": ["native"],
    "long": ["chat"],
    "screens": ["native", "chat"],
    "single": ["native"],
    "last-three": ["chat"],
    "streamed": ["chat"],
}


def _compare(args, peer=compare.VERIFIERS):
    workloads = {name: WORKLOADS[name] for name in args.workload if name in peer.workloads}
    if args.rollouts:
        workloads = {name: workload.but(num_rollouts=args.rollouts) for name, workload in workloads.items()}
    options = {"peer": peer, "num_runs": args.runs, "profile_folder": args.profile, "say": _say}
    if not (runs := uvloop.run(compare.compare(workloads, args.side, **options))):
        raise Invalid(f"none of these workloads and sides can be played against {peer.name}")
    if peer is compare.VERIFIERS:
        plot(compare.medians(runs), args.output / PLOT)
        _say(f"the plot is {args.output / PLOT}")
        if args.write_docs:
            shutil.copy(args.output / PLOT, DOCS / PLOT)
    yield from compare.tables(runs, peer)
    for name, by_side in runs.items() if args.profile else ():
        for side in by_side:
            yield from profiles.summarise(args.profile / f"{name}-{side}.folded")


def _stages(args):
    for name, sides in PROFILED.items():
        workload = WORKLOADS[name].but(num_rollouts=4 * WORKLOADS[name].num_rollouts)
        uvloop.run(compare.compare({name: workload}, sides, profile_folder=args.output, say=lambda _: None))
    yield profiles.by_stage([args.output / f"{name}-{side}.folded" for name in PROFILED for side in PROFILED[name]])


def _bounds(args):
    return uvloop.run(bounds.bounds([SCENARIOS[name] for name in args.scenario], int(args.memory_cap * 2**30), _say))


def _latency(part, args):
    options = {"concurrencies": args.at_once, "num_pairs": args.pairs}
    return uvloop.run(part(**{name: value for name, value in options.items() if value}))


PARTS = {
    "compare": _compare,
    "gateway": lambda args: _compare(args, compare.AGENTCORE),
    "stages": _stages,
    "flat": lambda _: uvloop.run(flat()),
    "waiting": lambda _: uvloop.run(waiting()),
    "bounds": _bounds,
    "inspector": lambda _: uvloop.run(inspector()),
    "paths": lambda _: uvloop.run(paths()),
    "features": lambda args: uvloop.run(features(args.feature, args.profile, _say)),
    "store": lambda _: uvloop.run(store()),
    "node": lambda args: uvloop.run(node(args.runs, args.profile)),
    "serving": lambda args: _latency(serving.serving, args),
    "smolvlm": lambda args: _latency(serving.smolvlm, args),
    "speech": lambda args: _latency(serving.speech, args),
    "window": lambda _: uvloop.run(window()),
}


def _say(text):
    print(text, file=sys.stderr, flush=True)


def _hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    name = model[1] if model else platform.machine()
    text = f"Measured on {cores} cores ({name}) with {memory:.0f} GiB, Linux and Python {platform.python_version()}."
    if (busy := psutil.cpu_percent(1)) > 20:
        text += f" **Other work kept the machine {busy:.0f}% busy, which inflates every figure.**"
    return text


def _arguments():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
    parser.add_argument("--output", type=Path, default=ROOT / "build/benchmarks", help="the folder for the results")
    parser.add_argument("--write-docs", action="store_true", help="rewrite the figures in docs/performance*.md")
    parser.add_argument(
        "--runs", type=int, default=1, metavar="N", help="for compare, gateway and node: medians of N runs"
    )
    group = parser.add_argument_group("for compare and gateway; --profile is also for features and node")
    group.add_argument("--text", default="code", help=f"{', '.join(inputs.TEXTS)}, or a file or folder of UTF-8")
    group.add_argument("--pictures", default="noise", help=f"{', '.join(inputs.PICTURES)}, or a folder of PNG and JPEG")
    group.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    group.add_argument("--side", nargs="+", choices=compare.SIDES, default=list(compare.SIDES))
    group.add_argument("--rollouts", type=int, help="play this many rollouts of each workload")
    group.add_argument("--profile", type=Path, metavar="FOLDER", help="attach py-spy, and put its stacks here")
    group.add_argument("--feature", default="", metavar="REGEX", help="for features: only those that match")
    loads = parser.add_argument_group("for bounds")
    loads.add_argument("--scenario", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    loads.add_argument("--memory-cap", type=float, default=arena.MEMORY_CAP / 2**30, metavar="GIB")
    latency = parser.add_argument_group("for serving, smolvlm and speech")
    latency.add_argument("--at-once", nargs="+", type=int, choices=serving.CONCURRENCIES)
    latency.add_argument("--pairs", type=int, choices=serving.STUDENT_T, help="the pairs of blocks in each row")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    options = [*group._group_actions, *loads._group_actions, *latency._group_actions]
    if args.write_docs and any(getattr(args, one.dest) != one.default for one in options):
        parser.error("--write-docs takes whole parts on their defaults, without a profiler")
    return args


def main():
    args, failures = _arguments(), []
    args.output.mkdir(parents=True, exist_ok=True)
    if args.profile:
        args.profile.mkdir(parents=True, exist_ok=True)
    raise_file_limit()
    for variable, value, names in [
        (inputs.TEXT_VARIABLE, args.text, inputs.TEXTS),
        (inputs.PICTURES_VARIABLE, args.pictures, inputs.PICTURES),
    ]:
        os.environ[variable] = value if value in names else str(Path(value).resolve())
    print(hardware := _hardware())
    for part in args.parts or PARTS:
        started = time.monotonic()
        try:
            tables = list(PARTS[part](args))
        except Invalid as error:
            failures.append(f"{part} is invalid: {error}")
            _say(failures[-1])
            continue
        text = "".join(f"\n## {part}: {table.title}\n\n{table.markdown()}\n" for table in tables)
        print(text, flush=True)
        (args.output / f"{part}.md").write_text(text)
        for table in tables if args.write_docs else ():
            page = page_with(table.name)
            page.write_text(fill(fill(page.read_text(), "hardware", hardware), table.name, table.markdown()))
        _say(f"{part} took {time.monotonic() - started:.0f} s")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
