// The tree of turns. Only the rows in view exist.

import { badge, count, h, words } from "./dom.js";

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
  for (const stack = [start]; stack.length; ) {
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
  return { nodes, rows, first: start.next };
}

/** What makes a turn worth a look. `why` is falsy for a turn without the flag. */
export const FLAGS = [
  { name: "fork", kind: "fork", why: (turn) => turn.fork && words(turn.fork) },
  { name: "bad call", kind: "bad", why: (turn) => turn.num_call_errors && "A tool call is malformed or unknown." },
  { name: "cut", kind: "warn", why: (turn) => turn.finish_reason === "length" && "The reply reached its token limit." },
  { name: "undelivered", kind: "warn", why: (turn) => !turn.delivered && "Nobody saw it, so exports leave it out." },
];

export const flags = (turn) => FLAGS.map(({ name, kind, why }) => why(turn) && badge(kind, name, why(turn)));

export class TreePane {
  #rows;
  #linkOf;
  #sheet = h("div.sheet");
  #drawn = new Map();
  #branch = new Set();
  #selected = null;

  constructor(rows, linkOf, signal) {
    this.#rows = rows;
    this.#linkOf = linkOf;
    this.#sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
    this.element = h("nav.tree", { "aria-label": "Turns", onscroll: () => this.#draw() }, this.#sheet);
    addEventListener("resize", () => this.#draw(), { signal });
  }

  select(node) {
    this.#selected = node;
    this.#branch = new Set();
    for (let above = node; above; above = above.parent) this.#branch.add(above);
    for (let below = node; below; below = below.next) this.#branch.add(below);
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
      if (!this.#drawn.has(node)) this.#drawn.set(node, this.#sheet.insertBefore(row(node), following));
      following = this.#drawn.get(node);
      following.href = this.#linkOf(node);
      following.ariaCurrent = node === this.#selected ? "true" : null;
      following.classList.toggle("on-branch", this.#branch.has(node));
    }
  }
}

function row(node) {
  const { turn } = node;
  const element = h(
    "a.row",
    h("span.lanes", h(node.isAside ? "i.elbow" : "i.up"), node.next && h("i.down"), h("i.dot")),
    h(
      "span.lines",
      h(
        "span.head",
        h("b", `#${node.number}`),
        flags(turn),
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
