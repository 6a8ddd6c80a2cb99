// The tree of turns. Only the rows in view exist.

import { badge, count, h } from "./dom.js";
import { labelBadge, rewardBadge, turnFlags } from "./flags.js";

const ROW_HEIGHT = 68; // as in style.css
const SPARE_ROWS = 8;

/**
 * Orders the turns for drawing. A turn's largest subtree goes on in its lane, after the others, which each step one
 * lane aside. So a chain of any length takes one lane, and no tree takes more than the logarithm of its size.
 */
export function layOut(turns) {
  const start = { children: [], lane: 0 };
  const nodes = new Map();
  for (const [at, turn] of turns.entries()) {
    const node = { turn, number: at + 1, size: 1, children: [], parent: nodes.get(turn.parent) };
    (node.parent ?? start).children.push(node);
    nodes.set(turn.id, node);
  }
  for (const node of [...nodes.values()].reverse()) if (node.parent) node.parent.size += node.size;
  const rows = [];
  for (const stack = [start]; stack.length;) {
    const node = stack.pop();
    if (node !== start) node.row = rows.push(node) - 1;
    if (!node.children.length) continue;
    node.next = node.children.reduce((best, child) => (child.size >= best.size ? child : best));
    node.next.lane = node.lane;
    stack.push(node.next);
    for (const child of node.children.toReversed()) {
      if (child !== node.next) stack.push(Object.assign(child, { lane: node.lane + 1, isAside: true }));
    }
  }
  return { nodes, rows, mainLeaf: chooseLeaves([...nodes.values()], start) };
}

/**
 * Gives each turn the `leaf` that a reader goes on to, and returns that of the whole rollout. The way leads to
 * where the work ended: the newest turn that the harness used, and that is no side call with a rarer label.
 */
function chooseLeaves(nodes, start) {
  const byLabel = Map.groupBy(nodes, (node) => node.turn.label);
  const rank = ({ turn, number }) => [turn.delivered, !turn.abandoned, byLabel.get(turn.label).length, number];
  const beats = (one, other) => !other || one.map((value, at) => value - other[at]).find(Boolean) > 0;
  const bestBelow = new Map();
  for (const node of nodes.toReversed()) {
    node.leaf ??= node;
    const above = node.parent ?? start;
    const best = beats(rank(node), bestBelow.get(node)) ? rank(node) : bestBelow.get(node);
    if (!beats(best, bestBelow.get(above))) continue;
    bestBelow.set(above, best);
    above.leaf = node.leaf;
  }
  return start.leaf;
}

/** The turns from the root through this one. */
export function pathTo(node) {
  const path = [];
  for (; node; node = node.parent) path.push(node);
  return path.reverse();
}

export class TreePane {
  #rows;
  #linkOf;
  #hasSeveralLabels;
  #sheet = h("div.sheet");
  #drawn = new Map();
  #branch = new Set();
  #selected = null;

  constructor(rows, linkOf, signal) {
    this.#rows = rows;
    this.#linkOf = linkOf;
    this.#hasSeveralLabels = rows.some((node) => node.turn.label !== rows[0].turn.label);
    this.#sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
    this.element = h("nav.tree", { "aria-label": "Turns", onscroll: () => this.#draw() }, this.#sheet);
    addEventListener("resize", () => this.#draw(), { signal });
  }

  select(node, branch) {
    this.#selected = node;
    this.#branch = branch;
    const { scrollTop, clientHeight } = this.element;
    const top = (node?.row ?? 0) * ROW_HEIGHT;
    if (top < scrollTop || top + ROW_HEIGHT > scrollTop + clientHeight) this.element.scrollTop = top - clientHeight / 2;
    this.#draw();
  }

  /** Rows that stay in view keep their elements, and with them the keyboard's focus. */
  #draw() {
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    const shown = this.#rows.slice(first, Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + SPARE_ROWS);
    for (const [node, element] of this.#drawn) {
      if (shown.includes(node)) continue;
      element.remove();
      this.#drawn.delete(node);
    }
    let following = null;
    for (const node of shown.toReversed()) {
      if (!this.#drawn.has(node))
        this.#drawn.set(node, this.#sheet.insertBefore(row(node, this.#hasSeveralLabels), following));
      following = this.#drawn.get(node);
      following.href = this.#linkOf(node);
      following.ariaCurrent = node === this.#selected ? "true" : null;
      following.classList.toggle("on-branch", this.#branch.has(node));
    }
  }
}

function row(node, hasSeveralLabels) {
  const { turn } = node;
  const element = h(
    "a.row",
    h("span.lanes", h(node.isAside ? "i.elbow" : "i.up"), node.next && h("i.down"), h("i.dot")),
    h(
      "span.lines",
      h(
        "span.head",
        h("b", `#${node.number}`),
        turnFlags(turn),
        rewardBadge(turn),
        hasSeveralLabels && labelBadge(turn),
        turn.modalities.map((modality) => badge("media", modality)),
        h("span.end", { title: "Tokens from the root through this turn" }, count(turn.end)),
      ),
      h("span.line", h("span.name", `${turn.role} `), turn.prompt),
      h("span.line", h("span.name", "reply "), turn.reply),
    ),
  );
  element.style.top = `${node.row * ROW_HEIGHT}px`;
  element.style.setProperty("--lane", node.lane);
  return element;
}
