// The pane that shows one branch from its root. Each turn has a slot, which is filled when it comes near the screen.

import { readTurn } from "./api.js";
import { count, fill, h, Nearness } from "./dom.js";
import { turnCard } from "./turn.js";

const READING_LINE = 48; // pixels below the pane's top: the turn there is the one being read

export class BranchPane {
  #sheet = h("div");
  #slots = new Map();
  #stop = null;
  #pin = null;

  /** `onRead` is called with the turn that the reader has scrolled to. */
  constructor(onRead, signal) {
    const onscroll = () => {
      if (this.#holdsPin()) return;
      const line = this.element.getBoundingClientRect().top + READING_LINE;
      for (const [node, { element }] of this.#slots)
        if (element.getBoundingClientRect().bottom > line) return onRead(node);
    };
    this.element = h("div.branch", { tabindex: 0, onscroll }, this.#sheet);
    const resized = new ResizeObserver(() => this.#holdsPin() && this.#align());
    resized.observe(this.#sheet);
    signal.addEventListener("abort", () => resized.disconnect());
  }

  show(path, context) {
    this.say();
    const signal = AbortSignal.any([context.signal, this.#stop.signal]);
    const near = new Nearness(this.element, signal);
    for (const [at, node] of path.entries()) {
      const slot = { element: h("div.slot", h("p.empty", `Loading #${node.number}…`)) };
      const make = async () => {
        const view = await readTurn(context.id, node.turn.id, signal);
        const showReply = () => this.#pinTo(slot, slot.card.reply());
        slot.card = turnCard(node, path[at + 1], view, { ...context, near, signal, showReply });
        const end = !path[at + 1] && h("p.empty", `The branch ends here, at ${count(node.turn.end, "token")}.`);
        return h("div", slot.card.element, end);
      };
      slot.load = () => (slot.loaded ??= fill(slot.element, make, signal));
      this.#slots.set(node, slot);
      this.#sheet.append(near.once(slot.element, slot.load));
    }
  }

  /** Shows these elements in place of a branch. */
  say(...elements) {
    this.#stop?.abort();
    [this.#stop, this.#slots, this.#pin] = [new AbortController(), new Map(), null];
    this.#sheet.replaceChildren(...elements);
  }

  /** Scrolls to a turn of the branch, and to the token at this position if there is one. */
  async goTo(node, position) {
    const slot = this.#slots.get(node);
    const pin = this.#pinTo(slot);
    this.element.querySelector(".found")?.classList.remove("found");
    await slot.load();
    if (position !== null && pin === this.#pin) this.#pinTo(slot, slot.card?.find(Number(position)));
  }

  /** Heights above a target are guesses until they are laid out. So it is held in place until the reader scrolls. */
  #pinTo(slot, inner) {
    this.#pin = { slot, inner };
    this.element.classList.add("pinned");
    this.#align();
    return this.#pin;
  }

  #align() {
    const { slot, inner } = this.#pin;
    const top = (element) => element.getBoundingClientRect().top - this.element.getBoundingClientRect().top;
    const lead = inner?.isConnected ? top(inner) - this.element.clientHeight / 2 : -Infinity;
    this.element.scrollTop += Math.max(top(slot.element), lead);
    this.#pin.scrollTop = this.element.scrollTop;
  }

  /** The pin is let go once the pane has moved, unless it was the browser that moved it because the end came up. */
  #holdsPin() {
    const { scrollTop, scrollHeight, clientHeight } = this.element;
    const expected = Math.min(this.#pin?.scrollTop, scrollHeight - clientHeight);
    if (Math.abs(scrollTop - expected) <= 1) return true;
    this.#pin = null;
    this.element.classList.remove("pinned");
    return false;
  }
}
