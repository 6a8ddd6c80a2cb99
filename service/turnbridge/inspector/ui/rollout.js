// One rollout: its tree, and the branch that goes on from the chosen turn.

import { readOutline, readTurn } from "./api.js";
import { count, fact, h, Nearness, problem, show, time } from "./dom.js";
import { metadataChips, state } from "./list.js";
import { MediaShelf } from "./media.js";
import { here, link } from "./place.js";
import { legend, VIEWS } from "./tokens.js";
import { FLAGS, layOut, TreePane } from "./tree.js";
import { turnCard } from "./turn.js";

export async function rolloutPage(id, signal) {
  const outline = await readOutline(id, signal);
  const { nodes, rows, first } = layOut(outline.turns);
  if (!first) return { element: h("section.rollout", heading(outline, rows), h("p.empty", "No turns yet.")) };

  const view = () => (VIEWS.includes(here().view) ? here().view : VIEWS[0]);
  const selected = () => (here().turn ? nodes.get(here().turn) : first);
  const linkOf = (node, to = here().view) => link({ rollout: id, turn: node?.turn.id, view: to });
  const open = (node) => (location.hash = linkOf(node));
  const tree = new TreePane(rows, linkOf, signal);
  const [toolbar, branch] = [h("div.toolbar"), h("div.branch", { tabindex: 0 })];
  const shelf = new MediaShelf(id, signal);
  let shown = null;

  function go() {
    const node = selected();
    tree.select(node);
    const tab = (name) => h("a", { href: linkOf(node, name), "aria-current": name === view() && "true" }, name);
    toolbar.replaceChildren(h("nav.views", { "aria-label": "View" }, VIEWS.map(tab)), legend(view(), outline.versions));
    branch.dataset.view = view();
    const isMessages = view() === "messages";
    if (shown && shown.node === node && shown.isMessages === isMessages) return; // the style sheet does the rest
    shown?.stop.abort();
    shown = { node, isMessages, stop: new AbortController() };
    const until = AbortSignal.any([signal, shown.stop.signal]);
    const near = new Nearness(branch, until);
    const context = { id, nodes, linkOf, open, shelf, near, isMessages, versions: outline.versions, signal: until };
    branch.replaceChildren();
    if (node) extend(branch, node, context);
    else branch.append(problem({ message: `This rollout has no turn ${here().turn}.` }));
  }

  addEventListener("keydown", (event) => shortcut(event, selected() ?? first, rows, linkOf), { signal });
  const panes = h("div.panes", tree.element, h("div.reader", toolbar, branch));
  return { element: h("section.rollout", heading(outline, rows, finders(rows, selected, open)), panes), go };
}

/** Adds a turn's card, and the next one's when the reader nears its end. */
async function extend(branch, node, context) {
  const waiting = branch.appendChild(h("p.empty", "Loading…"));
  try {
    const view = await readTurn(context.id, node.turn.id, context.signal);
    context.signal.throwIfAborted();
    waiting.replaceWith(turnCard(node, view, context));
    const end = branch.appendChild(h("div"));
    if (node.next) context.near.once(end, () => extend(branch, node.next, context));
    else end.append(h("p.empty", `The branch ends here, at ${count(node.turn.end, "token")}.`));
  } catch (error) {
    waiting.replaceWith(problem(error));
  }
}

function shortcut(event, node, rows, linkOf) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const target = { j: rows[node.row + 1], k: rows[node.row - 1], p: node.parent }[event.key];
  const view = VIEWS[event.key - 1];
  if (target || view) location.replace(linkOf(target ?? node, view));
}

/** For each flag that occurs, a button that goes to the next turn with it. */
function finders(rows, selected, open) {
  return FLAGS.map(({ name, kind, why }) => {
    const found = rows.filter((node) => why(node.turn));
    const onclick = () => open(found.find((node) => node.row > selected()?.row) ?? found[0]);
    const attributes = { onclick, title: "Go to the next one" };
    return found.length && h(`button.badge.${kind}`, attributes, `${name} ×${count(found.length)}`);
  });
}

function heading({ rollout, options }, rows, buttons) {
  const branches = rows.filter((node) => !node.next).length;
  const all = JSON.stringify({ ...options, metadata: rollout.metadata }, null, 2);
  return h(
    "header.about",
    state(rollout),
    rollout.reward !== null && fact("reward", show(rollout.reward)),
    fact("turns", count(rollout.num_turns)),
    fact("branches", count(branches)),
    buttons,
    rollout.group && fact("group", h("a", { href: link({ group: rollout.group }) }, rollout.group)),
    options.adapter && fact("adapter", options.adapter),
    fact("created", time(rollout.created_at)),
    h("span.chips", metadataChips(rollout.metadata)),
    h("button", { popovertarget: "options" }, "Options"),
    h("pre", { id: "options", popover: true }, all),
  );
}
