import argparse
from pathlib import Path

import uvloop

from benchmarks import compare, profiles
from benchmarks.workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="scripts/bench")
parser.add_argument("parts", nargs="*")
parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--side", nargs="+", choices=compare.SIDES, default=compare.SIDES)
parser.add_argument("--rollouts", type=int)
parser.add_argument("--profile", type=Path)
args = parser.parse_args()
chosen = {
    name: WORKLOADS[name].but(num_rollouts=args.rollouts or WORKLOADS[name].num_rollouts) for name in args.workload
}
if args.profile:
    args.profile.mkdir(parents=True, exist_ok=True)
runs = uvloop.run(compare.compare(chosen, args.side, profile_folder=args.profile))
tables = [*compare.tables(runs)]
if args.profile:
    tables += [
        t for name in runs for side in runs[name] for t in profiles.summarise(args.profile / f"{name}-{side}.folded")
    ]
for table in tables:
    print(f"\n{table.title}\n\n{table.markdown()}")
