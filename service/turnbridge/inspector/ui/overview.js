// A step at a glance: the counts and plots above the list. Each figure is a link to the rollouts that it counts.

import { clip, count, fact, h, hideTip, percent, rounded, select, showTip, sum } from "./dom.js";
import { spellName } from "./filters.js";
import { MAX_SLICES } from "./fleet.js";
import { here, listLink, settingLink } from "./place.js";

const MOST_BARS = 24;
const MOST_LABELS = 8;

const SHARES = { failed: "failed", cut: "cut", forked: "forked", bad_call: "bad call" };
const TONES = { failed: "bad", cut: "warn", forked: "fork", bad_call: "bad" };

/** What can be plotted of a tally. `of` gives NaN where there is nothing to take the mean of. */
const METRICS = {
  reward: { name: "reward", of: (tally) => (tally.reward ?? NaN) / tally.rewarded, format: rounded },
  tokens: { name: "tokens", of: (tally) => tally.tokens / tally.count, format: rounded },
  sampled: { name: "sampled", of: (tally) => tally.sampled / tally.count, format: rounded },
};
for (const [field, name] of Object.entries(SHARES)) {
  METRICS[field] = { name, of: (tally) => tally[field] / tally.count, format: percent };
}

const spelled = (metric, tally) => (Number.isFinite(metric.of(tally)) ? metric.format(metric.of(tally)) : "–");

/** What the listed rollouts can be sliced by, and the best of it: `step`, or else what still varies. */
export function slicings(rollouts, params) {
  const keys = new Set(rollouts.flatMap((rollout) => Object.keys(rollout.metadata).map((key) => `metadata.${key}`)));
  const options = [...(rollouts.some((rollout) => rollout.group) ? ["group"] : []), ...keys];
  const preferred = [...(keys.has("metadata.step") ? ["metadata.step"] : []), ...options];
  const by = params.get("by") ?? preferred.find((name) => !params.has(name)) ?? preferred[0];
  return { by, options: by ? [...new Set([...options, by])] : [] };
}

export function overviewPanel(overview, { by, options }) {
  const { params } = here();
  const setting = (name, label, choices, chosen) =>
    select(label, choices, chosen, (value) => location.replace(settingLink(name, value)));
  const length = params.get("length") === "sampled" ? "sampled" : "tokens";
  const metric = Object.hasOwn(METRICS, params.get("plot")) ? params.get("plot") : "reward";
  const metrics = Object.entries(METRICS).map(([value, { name }]) => [value, name]);
  const keys = options.map((name) => [name, clip(spellName(name), 24)]);
  const lengths = [
    ["tokens", "total tokens"],
    ["sampled", "sampled tokens"],
  ];
  return h(
    "div.glance",
    figures(overview.total),
    h(
      "div.plots",
      plot(
        "by",
        [
          setting("plot", "Plot", metrics, metric),
          by && ["by", setting("by", "By", keys, by)],
          limitNote(overview.slices),
        ],
        dots(overview.slices, METRICS[metric], by),
      ),
      plot("reward", "reward", histogram(overview.reward, "reward")),
      plot("length", setting("length", "Length", lengths, length), histogram(overview[length], length)),
      plot("versions", ["weight versions", limitNote(overview.versions)], versionBars(overview.versions)),
    ),
  );
}

const limitNote = (slices) => slices.length >= MAX_SLICES && h("span.name", `highest ${count(MAX_SLICES)}`);

function figures(total) {
  const figure = (spec, attributes, value, ...name) => h(spec, attributes, h("b", value), " ", h("span.name", name));
  const share = (name, number, tone, filter) => {
    const attributes = { href: number > 0 && listLink(filter), title: `${count(number)} of ${count(total.count)}` };
    return figure(`a.figure.${number ? tone : "none"}`, attributes, percent(number / total.count), name);
  };
  return h(
    "div.figures",
    figure("span.figure", {}, count(total.count), total.count === 1 ? "rollout" : "rollouts"),
    ["reward", "tokens", "sampled"].map((name) =>
      figure("span.figure", {}, spelled(METRICS[name], total), `mean ${name}`),
    ),
    Object.entries(SHARES).map(([field, name]) => share(name, total[field], TONES[field], { [field]: true })),
    share("open", total.count - total.finished, "good", { finished: false }),
  );
}

/** `drawn` has the `columns`, the `labels` under them, and the values at the `top` and the `bottom`. */
function plot(name, title, drawn) {
  const body = drawn && [
    h("div.scale", h("span", drawn.top), h("span", drawn.bottom)),
    h("div.columns", { onmouseleave: hideTip }, drawn.line, drawn.columns),
    h(
      drawn.labels.length === drawn.columns.length ? "div.labels.each" : "div.labels",
      drawn.labels.map((label) => h("span", label)),
    ),
  ];
  return h("section.plot", { "data-plot": name }, h("h3", title), body ?? h("p.empty", "Nothing to plot."));
}

/** A link over the plot's whole height, so that the smallest bar can be clicked. */
function column(kind, height, title, filter, size, facts = []) {
  const explain = () =>
    showTip(
      element,
      h("b", clip(title, 200)),
      fact("rollouts", count(size)),
      facts.map((pair) => fact(...pair)),
    );
  const label = `${title}: ${count(size, "rollout")}`;
  const attributes = {
    href: listLink(filter),
    "aria-label": label,
    onmouseenter: explain,
    onfocus: explain,
    onblur: hideTip,
  };
  const element = h(`a.${kind}`, attributes, h("i"));
  element.style.setProperty("--height", `${100 * height}%`);
  return element;
}

const factsOf = (tally) => Object.values(METRICS).map((metric) => [metric.name, spelled(metric, tally)]);

function labelsOf(slices) {
  const labelled = slices.length <= MOST_LABELS ? slices : [slices[0], slices.at(-1)];
  return labelled.map(({ value }) => clip(value, 24));
}

/** The service's bins are at most a fortieth of the range, and a power of ten wide, so each lies within one bar. */
function histogram(bins, name) {
  if (!bins.length) return null;
  const [low, high] = [Math.min(...bins.map((bin) => bin.low)), Math.max(...bins.map((bin) => bin.high))];
  const least = Math.max(
    high / MOST_BARS - low / MOST_BARS,
    Math.max(-low, high) * 1e-5,
    name === "reward" ? 1e-299 : 1,
  );
  const width = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
  const index = (value) => Math.floor(value / width + 1e-9);
  const bars = Map.groupBy(bins, (bin) => index(bin.low) - index(low));
  const size = (bar) => sum(bar.map((bin) => bin.count));
  const most = Math.max(...[...bars.values()].map(size));
  const columns = Array.from({ length: index(high) - index(low) + 1 }, (_, at) => {
    const bar = bars.get(at);
    if (!bar) return h("span.bar");
    const [from, to] = [Math.min(...bar.map((bin) => bin.low)), Math.max(...bar.map((bin) => bin.high))];
    const title = `${name} ${rounded(from)}${from === to ? "" : ` to ${rounded(to)}`}`;
    const filter = { [`min_${name}`]: from, [`max_${name}`]: to };
    return column("bar", size(bar) / most, title, filter, size(bar));
  });
  return { columns, labels: [...new Set([low, high])].map(rounded), top: count(most), bottom: "0" };
}

function versionBars(versions) {
  if (!versions.length) return null;
  const most = Math.max(...versions.map((version) => version.count));
  const bar = (version) =>
    column(
      "bar",
      version.count / most,
      `weights ${version.value}`,
      { weight_version: version.value },
      version.count,
      factsOf(version),
    );
  return { columns: versions.map(bar), labels: labelsOf(versions), top: count(most), bottom: "0" };
}

/** Numbers such as steps stay in order, on a line. Names such as groups are ranked, with the lowest on the left. */
function dots(all, metric, by) {
  const slices = all.filter((slice) => Number.isFinite(metric.of(slice)));
  if (!slices.length) return null;
  const isSeries = slices.every(({ value }) => value && Number.isFinite(Number(value)));
  if (!isSeries) slices.sort((one, other) => metric.of(one) - metric.of(other));
  const values = slices.map(metric.of);
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const heights = values.map((value) => (high > low ? (value - low) / (high - low) : 0.5));
  const dot = (slice, at) =>
    column(
      "point",
      heights[at],
      `${spellName(by)}=${slice.value}`,
      { [by]: slice.value, by: null },
      slice.count,
      factsOf(slice),
    );
  const scale = { top: metric.format(high), bottom: metric.format(low) };
  return { columns: slices.map(dot), line: isSeries && line(heights), labels: labelsOf(slices), ...scale };
}

function line(heights) {
  const [svg, path] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  svg.setAttribute("viewBox", `0 0 ${heights.length} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  path.setAttribute("points", heights.map((height, at) => `${at + 0.5},${1 - height}`).join(" "));
  svg.append(path);
  return svg;
}
