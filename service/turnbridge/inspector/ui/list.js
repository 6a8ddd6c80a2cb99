// The list of rollouts. Its filters are the query of GET /rollouts.

import { readPage } from "./api.js";
import { badge, clip, count, h, show, time } from "./dom.js";
import { link, metadataLink } from "./place.js";

const PAGE_SIZE = 50;
const MOST_CHIPS = 8;

export async function listPage(params, signal) {
  const query = new URLSearchParams({ order: "newest", limit: PAGE_SIZE, ...Object.fromEntries(params) });
  const page = await readPage(query, signal);
  const filters = [...params].filter(([name]) => name !== "after");
  const narrowed = (name, value) => link([...filters.filter(([other]) => other !== name), [name, value]]);
  const heads = ["Rollout", "State", "Turns", "Reward", "Group", "Metadata", "Updated"];
  const rows = page.rollouts.map((rollout) => row(rollout, narrowed));
  const element = h(
    "section.list",
    filterBar(params, filters, narrowed),
    rows.length
      ? h("table", h("thead", h("tr", heads.map((head) => h("th", head)))), h("tbody", rows))
      : h("p.empty", params.size ? "No rollout matches." : "No rollouts yet. POST /rollouts makes one."),
    h(
      "nav.pages",
      params.has("after") && h("a.button", { href: link(filters) }, "First page"),
      page.next && h("a.button", { href: narrowed("after", page.next) }, "Next page"),
    ),
  );
  return { element };
}

function filterBar(params, filters, narrowed) {
  const input = h("input", { placeholder: "Metadata as key=value, or a rollout's id", "aria-label": "Filter" });
  const onsubmit = (event) => {
    event.preventDefault();
    const [name, value] = input.value.trim().split(/\s*=\s*(.*)/);
    if (name) location.hash = value === undefined ? link({ rollout: name }) : narrowed(`metadata.${name}`, value);
  };
  const select = (name, label, options) =>
    h(
      "select",
      { "aria-label": label, onchange: (event) => (location.hash = narrowed(name, event.target.value || null)) },
      options.map(([value, text]) => h("option", { value, selected: params.get(name) === value }, text)),
    );
  const active = filters.filter(([name]) => name === "group" || name.startsWith("metadata."));
  return h(
    "form.filters",
    { onsubmit },
    input,
    select("finished", "State", [["", "Any state"], ["false", "Open"], ["true", "Finished"]]),
    select("order", "Order", [["", "Newest first"], ["oldest", "Oldest first"]]),
    active.map(([name, value]) =>
      h("a.chip.active", { href: narrowed(name, null), title: "Remove this filter" }, `${name}=${clip(value, 40)} ×`),
    ),
  );
}

export const state = (rollout) => (rollout.finished ? badge("plain", "finished") : badge("good", "open"));

export function metadataChips(metadata, linkOf = metadataLink) {
  const entries = Object.entries(metadata);
  const chips = entries.slice(0, MOST_CHIPS).map(([name, value]) => {
    const text = show(value);
    const attributes = { href: linkOf(name, text), title: clip(text, 1000) };
    return h("a.chip", attributes, h("span.name", `${clip(name, 40)}=`), clip(text, 40));
  });
  return [chips, entries.length > MOST_CHIPS && h("span.name", `+${entries.length - MOST_CHIPS}`)];
}

function row(rollout, narrowed) {
  return h(
    "tr",
    h("td", h("a.id", { href: link({ rollout: rollout.id }) }, rollout.id)),
    h("td", state(rollout)),
    h("td", count(rollout.num_turns)),
    h("td", rollout.reward !== null && show(rollout.reward)),
    h("td", rollout.group && h("a.chip", { href: narrowed("group", rollout.group) }, clip(rollout.group, 40))),
    h("td.chips", metadataChips(rollout.metadata, (name, text) => narrowed(`metadata.${name}`, text))),
    h("td.name", time(rollout.updated_at)),
  );
}
