"""The comparison as a picture: CPU a turn by workload, and along a rollout."""

from matplotlib.figure import Figure

_STYLES = {
    "peer": ("verifiers + renderers", "#8a8f98"),
    "native": ("turnbridge, native", "#1259c3"),
    "chat": ("turnbridge, chat", "#e08a1e"),
    "messages": ("messages", "#b5482a"),
    "responses": ("responses", "#2c8c6b"),
}
_ALONG = {"long": "long: tool results", "screens": "screens: a screenshot each turn"}


def plot(runs, path):
    along = [name for name in _ALONG if name in runs]
    figure = Figure(figsize=(4.6 + 3.4 * len(along), 4.4), layout="constrained")
    panels = figure.subplots(1, 1 + len(along), width_ratios=[1.35] + [1] * len(along), squeeze=False)[0]
    _bars(panels[0], runs)
    for axes, name in zip(panels[1:], along, strict=True):
        for side, run in runs[name].items():
            turns = range(1, len(run.cpu_by_turn) + 1)
            axes.plot(turns, [cpu * 1000 for cpu in run.cpu_by_turn], color=_STYLES[side][1], linewidth=1.4)
        axes.set(title=_ALONG[name], xlabel="turn", ylabel="CPU, ms", ylim=(0, None), xlim=(0, None))
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.title.set_fontsize(11)
    figure.legend(loc="outside lower center", ncols=len(_STYLES), frameon=False)
    figure.savefig(path, dpi=130)


def _bars(axes, runs):
    unlabelled = dict(_STYLES)
    for row, by_side in enumerate(runs.values()):
        for index, (side, run) in enumerate(by_side.items()):
            place, cpu = row + (index - (len(by_side) - 1) / 2) * 0.22, run.load.cpu * 1000
            label = unlabelled.pop(side, [None])[0]
            bar = axes.barh(place, cpu, height=0.2, color=_STYLES[side][1], label=label)
            axes.bar_label(bar, [f"{cpu:.1f}"], padding=3, fontsize=8)
    axes.set_yticks(range(len(runs)), list(runs))
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.set(title="CPU a turn", xlabel="ms")
