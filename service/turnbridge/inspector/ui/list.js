// The rollouts that match the filters: their overview, and one page of them as a table or side by side.

import { comparison } from "./compare.js";
import { clip, count, fill, h, problem, rounded, time } from "./dom.js";
import { filterBar, metadataChips } from "./filters.js";
import { rolloutFlags } from "./flags.js";
import { duration, fleetOverview, fleetPage } from "./fleet.js";
import { overviewPanel, slicings } from "./overview.js";
import { filtersOf, here, link, listLink, memory } from "./place.js";

const PAGE_SIZE = 50;
const COLUMNS_SIDE_BY_SIDE = 16;

const days = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  hourCycle: "h23",
});

export function listPage(signal) {
  const [views, notice, glance, results] = [
    h("nav.views", { "aria-label": "View" }),
    h("div"),
    h("div.overview"),
    h("div.results"),
  ];
  const bar = filterBar(views);
  const onscroll = () => shown && (shown.scroll = element.scrollTop);
  const element = h("section.list", { tabindex: -1, onscroll }, bar.element, notice, glance, results);
  let shown = null; // the memory of the history entry that is on the screen
  let loading = null;

  async function go() {
    loading?.abort();
    const until = AbortSignal.any([signal, (loading = new AbortController()).signal]);
    const [{ params, view }, kept, before] = [here(), memory(), shown];
    const isSideBySide = view === "side-by-side";
    const limit = Number(params.get("limit") ?? (isSideBySide ? COLUMNS_SIDE_BY_SIDE : PAGE_SIZE));
    const tab = (text, to) =>
      h("a", { href: listLink({ view: to }), "aria-current": Boolean(to) === isSideBySide && "true" }, text);
    views.replaceChildren(tab("List", null), tab("Side by side", "side-by-side"));
    bar.update(params);
    results.ariaBusy = glance.ariaBusy = "true";

    let failure;
    try {
      kept.page ??= await fleetPage(params, limit, until);
    } catch (error) {
      failure = error;
    }
    if (until.aborted) return;
    const { page } = kept;
    shown = kept;
    element.classList.toggle("side-by-side", isSideBySide);
    glance.hidden = isSideBySide || !page?.rollouts.length;
    showMissing(page?.missing ?? []);
    results.ariaBusy = "false";
    if (failure) results.replaceChildren(problem(failure, go));
    else if (!page.rollouts.length) results.replaceChildren(nothing(params));
    else
      results.replaceChildren(
        isSideBySide ? comparison(page, kept, until) : table(page.rollouts, kept),
        pager(page, params, limit),
      );
    element.scrollTop = kept.scroll ?? 0;
    if (!element.contains(document.activeElement)) {
      (results.querySelector(".comparison, .opened .id") ?? element).focus({ preventScroll: true });
    }
    if (glance.hidden) return;

    const focused = glance.contains(document.activeElement) && document.activeElement.ariaLabel;
    await fill(glance, () => overview(kept, before, params, until), until);
    [...glance.querySelectorAll("select")].find((each) => each.ariaLabel === focused)?.focus();
  }

  /** Another page or order of the same rollouts has the same overview, which is not fetched again. */
  async function overview(kept, before, params, until) {
    const slicing = slicings(kept.page.rollouts, params);
    const query = String(new URLSearchParams([...filtersOf(params), ...(slicing.by ? [["by", slicing.by]] : [])]));
    kept.overview ??=
      before?.overview?.query === query ? before.overview : { ...(await fleetOverview(query, until)), query };
    showMissing([...new Set([...kept.page.missing, ...kept.overview.missing])]);
    return overviewPanel(kept.overview, slicing);
  }

  function showMissing(names) {
    const message = `No answer from ${names.join(", ")}. The rollouts there are left out.`;
    notice.replaceChildren(names.length ? problem({ message }) : "");
  }

  const toFilter = (event) => {
    if (event.key !== "/" || event.target === bar.input) return;
    event.preventDefault();
    bar.input.focus();
  };
  addEventListener("keydown", toFilter, { signal });
  return { element, go };
}

function nothing(params) {
  if (!params.size) return h("p.empty", "No rollouts yet. POST /rollouts makes one.");
  return h("p.empty", "No rollout matches.", filtersOf(params).length && " Click a filter to remove it.");
}

function pager({ rollouts, next }, params, limit) {
  const number = Number(params.get("page")) || 1;
  const first = (number - 1) * limit + 1;
  return h(
    "nav.pages",
    (next || number > 1) && h("span.name", `${count(first)}–${count(first + rollouts.length - 1)}`),
    [...params.keys()].some((name) => name.startsWith("after")) && h("a.button", { href: listLink() }, "First page"),
    next && h("a.button", { href: listLink({ ...next, page: number + 1 }) }, "Next page"),
  );
}

function table(rollouts, kept) {
  const order = here().params.get("order") ?? "newest";
  const sorter = (spec, text, ascending, descending, first) => {
    const sort = (order === ascending && "ascending") || (order === descending && "descending");
    const to = sort ? (order === ascending ? descending : ascending) : first;
    return h(spec, { "aria-sort": sort }, h("a", { href: listLink({ order: to === "newest" ? null : to }) }, text));
  };
  const longest = (text, name) => sorter("th.number", text, name, `${name}_desc`, `${name}_desc`);
  const heads = [
    h("th", "Rollout"),
    sorter("th.number", "Reward", "reward", "reward_desc", "reward"),
    h("th.number", "Turns"),
    longest("Tokens", "tokens"),
    longest("Sampled", "sampled"),
    longest("Duration", "duration"),
    ["Weights", "Flags", "Group", "Metadata"].map((text) => h("th", text)),
    sorter("th", "Created", "oldest", "newest", "newest"),
  ];
  return h(
    "table",
    h("thead", h("tr", heads)),
    h(
      "tbody",
      rollouts.map((rollout) => row(rollout, kept)),
    ),
  );
}

function row(rollout, kept) {
  const { id, reward, group, weight_versions: versions } = rollout;
  const onclick = () => (kept.opened = id);
  const { params } = here();
  const unfiltered = Object.entries(rollout.metadata).filter(([key]) => !params.has(`metadata.${key}`));
  const ends = versions.length > 1 ? [versions[0], versions.at(-1)] : versions;
  return h(
    kept.opened === id ? "tr.opened" : "tr",
    h("td", h("a.id", { href: link({ rollout: id }), title: id, onclick }, id)),
    h("td.number", { title: reward }, reward !== null && h("b", rounded(reward))),
    [rollout.num_turns, rollout.num_tokens, rollout.num_sampled].map((number) => h("td.number", count(number))),
    h("td.number", spellSeconds(duration(rollout))),
    h("td", { title: clip(versions.join(", "), 1000) }, ends.map((version) => clip(version, 12)).join("→")),
    h("td.flags", rolloutFlags(rollout)),
    h("td", group && [h("a.chip", { href: listLink({ group }), title: group }, clip(group, 24)), groupButton(group)]),
    h("td.chips", metadataChips(Object.fromEntries(unfiltered), listLink)),
    h("td.name", { title: time(rollout.created_at) }, days.format(rollout.created_at * 1000)),
  );
}

/** It keeps the filters on metadata, since a group's name can come again in another step. */
function groupButton(group) {
  const kept = filtersOf(here().params).filter(([name]) => name.startsWith("metadata."));
  const href = link([...kept, ["group", group], ["order", "reward_desc"], ["view", "side-by-side"]]);
  return h("a.beside", { href, title: "Read this group side by side", "aria-label": "Read this group side by side" });
}

function spellSeconds(seconds) {
  const [size, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `${(seconds / size).toFixed(1)} ${unit}`;
}
