"""Plot the lines of train.py. usage: plot.py LINES.jsonl PICTURE.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from task import COLOURS


def plot(lines_path, picture_path):
    lines = [json.loads(line) for line in Path(lines_path).read_text().splitlines()]
    steps, reward, mean_gap, max_gap = (
        [line[key] for line in lines] for key in ("step", "reward", "mean_gap", "max_gap")
    )
    figure = Figure((9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(steps, reward, label="mean of the step's rollouts")
    left.axhline(1 / len(COLOURS), color="grey", linestyle=":", label="chance")
    left.set(title="Reward", xlabel="step", ylim=(0, 1.03))
    right.semilogy(steps, max_gap, label="largest")
    right.semilogy(steps, mean_gap, label="mean")
    right.set(title="Logprob gap, trainer to sampler", xlabel="step", ylabel="nats")
    right.set_ylim(top=max(1, *max_gap))
    for axes in (left, right):
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture_path, dpi=120)


if __name__ == "__main__":
    plot(*sys.argv[1:])
