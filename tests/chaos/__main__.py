"""python -m tests.chaos [--seed N] [--rounds N] [--soak TURNS]"""

import argparse
import tempfile
from pathlib import Path

import uvloop
from rich import print

from tests.chaos.runs import chaos, soak

parser = argparse.ArgumentParser(description="Run rollouts under every kind of fault, and verify all of them.")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--rounds", type=int, default=10)
parser.add_argument("--soak", type=int, metavar="TURNS", help="run this many turns with no faults, and watch memory")
options = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    if options.soak:
        for turns, size in uvloop.run(soak(Path(folder), options.seed, options.soak)).items():
            print(f"{turns:>8} turns  {size / 2**20:.1f} MiB")
    else:
        print(uvloop.run(chaos(Path(folder), options.seed, options.rounds, num_turns=8)))
