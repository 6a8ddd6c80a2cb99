// One rollout: its tree, and the branch through the chosen turn. The link follows the reader.

import { readOutline } from "./api.js";
import { BranchPane } from "./branch.js";
import { clip, count, fact, h, probability, problem, rounded, time } from "./dom.js";
import { metadataChips } from "./filters.js";
import { FLAGS, stateFlags } from "./flags.js";
import { MediaShelf } from "./media.js";
import { here, link } from "./place.js";
import { legend, VIEWS } from "./tokens.js";
import { layOut, pathTo, TreePane } from "./tree.js";

export async function rolloutPage(id, signal) {
  const outline = await readOutline(id, signal);
  const { nodes, rows, mainLeaf } = layOut(outline.turns);
  if (!mainLeaf) return { element: h("section.rollout", heading(outline, rows), h("p.empty", "No turns yet.")) };

  const [first] = pathTo(mainLeaf);
  const view = () => (VIEWS.includes(here().view) ? here().view : VIEWS[0]);
  const selected = () => (here().turn ? nodes.get(here().turn) : first);
  let shown = { path: new Set() };

  /** A turn on the branch being read keeps that branch. Any other brings the one that it leads to. */
  function linkOf(node, to = here().view, token = null) {
    const leaf = shown.path.has(node) && shown.leaf !== node.leaf ? shown.leaf.turn.id : null;
    return link({ rollout: id, turn: node?.turn.id, leaf, view: to, token });
  }

  function open(node, token = null) {
    const hash = linkOf(node, token === null ? here().view : "logprob", token);
    shown.node = null; // so that it scrolls even if the link stays the same
    if (hash === location.hash) go();
    else location.hash = hash;
  }

  function onRead(node) {
    if (node === shown.node) return;
    Object.assign(shown, { node, token: null });
    history.replaceState(history.state, "", linkOf(node));
    drawPlace();
  }

  const [tree, branch, toolbar] = [
    new TreePane(rows, linkOf, signal),
    new BranchPane(onRead, signal),
    h("div.toolbar"),
  ];
  const context = { id, nodes, linkOf, open, shelf: new MediaShelf(id, signal), versions: outline.versions, signal };

  function drawPlace() {
    tree.select(shown.node, shown.path);
    const tab = (name) =>
      h("a", { href: linkOf(shown.node, name, shown.token), "aria-current": name === view() && "true" }, name);
    toolbar.replaceChildren(h("nav.views", { "aria-label": "View" }, VIEWS.map(tab)), legend(view(), outline.versions));
  }

  function go() {
    const [before, node, { token }, isMessages] = [shown, selected(), here(), view() === "messages"];
    const asked = nodes.get(here().leaf);
    const leaf = pathTo(asked).includes(node) ? asked.leaf : node?.leaf;
    shown = { node, leaf, token, isMessages, path: new Set(pathTo(leaf)) };
    branch.element.dataset.view = view(); // between the views of tokens, the style sheet does the rest
    drawPlace();
    if (!node) return branch.say(problem({ message: `This rollout has no turn ${here().turn}.` }));
    const isNew = leaf !== before.leaf || isMessages !== before.isMessages;
    if (isNew) branch.show([...shown.path], { ...context, isMessages });
    if (isNew || node !== before.node || token !== before.token) branch.goTo(node, token);
    branch.element.focus({ preventScroll: true }); // for PageDown and the arrow keys
  }

  addEventListener("keydown", (event) => shortcut(event, selected() ?? first, rows, linkOf), { signal });
  const panes = h("div.panes", tree.element, h("div.reader", toolbar, branch.element));
  return { element: h("section.rollout", heading(outline, rows, finders(rows, selected, open)), panes), go };
}

function shortcut(event, node, rows, linkOf) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const target = { j: rows[node.row + 1], k: rows[node.row - 1], p: node.parent }[event.key];
  const view = VIEWS[event.key - 1];
  if (target || view) location.replace(target ? linkOf(target) : linkOf(node, view, here().token));
}

/** For each flag that occurs, a button that goes to the next turn with it. The last goes to the least likely token. */
function finders(rows, selected, open) {
  const flagged = FLAGS.map(({ name, kind, why }) => {
    const found = rows.filter((node) => why(node.turn));
    const onclick = () => open(found.find((node) => node.row > selected()?.row) ?? found[0]);
    const attributes = { onclick, title: "Go to the next one" };
    return found.length && h(`button.badge.${kind}`, attributes, `${name} ×${count(found.length)}`);
  });
  const worst = rows.reduce((least, node) => (node.turn.least_logprob < least.turn.least_logprob ? node : least));
  const attributes = {
    onclick: () => open(worst, worst.turn.least_likely),
    title: "Go to the rollout's least likely token",
  };
  return [flagged, h("button.badge", attributes, `least p ${probability(worst.turn.least_logprob)}`)];
}

function heading({ rollout, options }, rows, buttons) {
  const { group, reward } = rollout;
  const all = JSON.stringify({ ...options, metadata: rollout.metadata }, null, 2);
  return h(
    "header.about",
    reward !== null && fact("reward", h("b", { title: reward }, rounded(reward))),
    fact("turns", count(rollout.num_turns)),
    fact("branches", count(rows.filter((node) => !node.next).length)),
    fact("tokens", count(rollout.num_tokens)),
    fact("sampled", count(rollout.num_sampled)),
    h("span.flags", stateFlags(rollout), buttons),
    group &&
      fact(
        "group",
        h(
          "a",
          { href: link({ group, order: "reward_desc", view: "side-by-side" }), title: "Read this group side by side" },
          clip(group, 200),
        ),
      ),
    options.adapter && fact("adapter", options.adapter),
    h("span.chips", metadataChips(rollout.metadata)),
    h("button", { popovertarget: "options" }, "Options"),
    h("pre", { id: "options", popover: true }, `Created ${time(rollout.created_at)}\n\n${all}`),
  );
}
