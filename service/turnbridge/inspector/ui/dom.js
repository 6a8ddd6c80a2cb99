// Building the page. Strings only ever become text nodes and attribute values.

export function h(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
      else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
    }
  }
  for (const child of children.flat(Infinity)) {
    if (child) element.append(typeof child === "string" ? visible(child) : child);
  }
  return element;
}

// Characters that would hide, or reorder the text around them.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]/g;

export const visible = (text) =>
  text.replace(HIDDEN, (found) => `⟨U+${found.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}⟩`);

const numbers = new Intl.NumberFormat("en");
const percents = new Intl.NumberFormat("en", { style: "percent", maximumFractionDigits: 1 });
const times = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const count = (number, noun) => numbers.format(number) + (noun ? ` ${noun}${number === 1 ? "" : "s"}` : "");
export const show = (value) => (typeof value === "string" ? value : JSON.stringify(value));
export const time = (seconds) => times.format(seconds * 1000);
export const words = (code) => code.replaceAll("_", " ");
export const clip = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
export const badge = (kind, text, title) => h(`span.badge.${kind}`, { title }, text);
export const fact = (name, ...value) => h("span.fact", h("span.name", name), " ", value);
export const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : percents.format(share));
export const rounded = (number) =>
  Math.abs(number) >= 1000 ? count(Math.round(number)) : String(+number.toPrecision(3));
export const probability = (logprob) =>
  logprob < -7 ? Math.exp(logprob).toExponential(0) : Math.exp(logprob).toPrecision(2);
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export const problem = (error, retry) =>
  h("p.problem", h("span", { role: "alert" }, error.message), retry && h("button", { onclick: retry }, "Try again"));

/** Fills `element` with what `make` resolves to, or else with its error and a button that tries again. */
export async function fill(element, make, signal) {
  element.ariaBusy = "true";
  const made = await make().catch((error) => problem(error, () => fill(element, make, signal)));
  if (signal.aborted) return;
  element.replaceChildren(made);
  element.ariaBusy = "false";
}

/** `options` are pairs of a value and its text. */
export const select = (label, options, chosen, choose) =>
  h(
    "select",
    { "aria-label": label, onchange: (event) => choose(event.target.value) },
    options.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );

export const hideTip = () => (document.getElementById("tip").hidden = true);

export function showTip(target, ...content) {
  const tip = document.getElementById("tip");
  tip.replaceChildren(h("div", content));
  tip.hidden = false;
  const [box] = target.getClientRects();
  const fitsBelow = box.bottom + tip.offsetHeight + 12 < innerHeight;
  tip.style.left = `${Math.max(Math.min(box.left, innerWidth - tip.offsetWidth - 8), 0)}px`;
  tip.style.top = `${fitsBelow ? box.bottom + 6 : Math.max(box.top - tip.offsetHeight - 6, 0)}px`;
}

/** Calls back with true when an element comes near the visible part of `root`, and with false when it leaves. */
export class Nearness {
  #callbacks = new WeakMap();
  #observer;

  constructor(root, signal) {
    const changed = (entries) => entries.forEach((entry) => this.#callbacks.get(entry.target)(entry.isIntersecting));
    this.#observer = new IntersectionObserver(changed, { root, rootMargin: "600px" });
    signal.addEventListener("abort", () => this.#observer.disconnect());
  }

  watch(element, callback) {
    this.#callbacks.set(element, callback);
    this.#observer.observe(element);
    return element;
  }

  once(element, callback) {
    let isDone = false;
    return this.watch(element, (isNear) => {
      if (!isNear || isDone) return;
      isDone = true;
      this.#observer.unobserve(element);
      callback();
    });
  }
}
