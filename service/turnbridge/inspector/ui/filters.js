// Filters as people write them, such as `step=12 reward<0.5 cut`. Each chip is spelled so that it can be typed.

import { clip, h, problem, show } from "./dom.js";
import { filtersOf, link, listLink } from "./place.js";

const FLAGS = ["finished", "failed", "cut", "forked", "bad_call"];
const MEASURES = ["reward", "tokens", "sampled"];
const BOUNDS = MEASURES.flatMap((name) => [`min_${name}`, `max_${name}`]);
const OWN_NAMES = [...FLAGS, ...MEASURES, ...BOUNDS, "group", "id", "weight_version", "min_version"];
const MOST_CHIPS = 8;

const QUOTED = String.raw`"(?:[^"\\]|\\.)*"`;
const NAME = String.raw`(?:metadata\.)?${QUOTED}|[^\s=<>,&"]+`;
const NEXT = String.raw`[\s,&]+(?:(?:${NAME})\s*[=<>]|(?:${FLAGS.join("|")})(?:[\s,&]|$))`;
// A value without quotes runs up to the next filter, so it may hold spaces.
const TERM = new RegExp(String.raw`[\s,&]*(${NAME})(?:\s*([<>]=?|==?)\s*(${QUOTED}|.*?)(?=${NEXT}|[\s,]*$))?`, "gsy");

/** The service's parameters for what was typed. It throws an error that says what is wrong. */
export function parseFilters(text) {
  const terms = [...text.matchAll(TERM)];
  const rest = text.slice(terms.reduce((length, [whole]) => length + whole.length, 0));
  if (/[^\s,&]/.test(rest)) throw new Error(`${clip(rest.trim(), 40)} is no filter. Write NAME=VALUE.`);
  return Object.assign({}, ...terms.map(([, name, operator, value]) => parameters(name, operator, unquoted(value))));
}

function unquoted(text) {
  try {
    return text?.startsWith('"') ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}

function parameters(name, operator, value) {
  if (!operator && FLAGS.includes(name)) return { [name]: "true" };
  if (!operator) throw new Error(`${clip(name, 40)} is no filter and no rollout's id. Write NAME=VALUE.`);
  if (MEASURES.includes(name)) return bounds(name, operator, value);
  if (!operator.startsWith("=")) throw new Error(`${clip(name, 40)} takes only =. Bounds are for ${MEASURES.join(", ")}.`);
  if (BOUNDS.includes(name)) return bounds(name.slice(4), name.startsWith("min") ? ">=" : "<=", value);
  if (FLAGS.includes(name) && !/^(true|false)$/i.test(value)) throw new Error(`${name} is true or false.`);
  if (OWN_NAMES.includes(name)) return { [name]: FLAGS.includes(name) ? value.toLowerCase() : value };
  return { [`metadata.${unquoted(name.replace(/^metadata\./, ""))}`]: value };
}

/** The service's bounds are inclusive, so a strict one moves to the next possible value. */
function bounds(name, operator, text) {
  const isWhole = name !== "reward";
  let number = text ? Number(isWhole ? text.replaceAll(",", "") : text) : NaN;
  if (!(isWhole ? Number.isSafeInteger(number) && number >= 0 : Number.isFinite(number))) {
    throw new Error(`${name} takes a ${isWhole ? "whole " : ""}number.`);
  }
  const step = { ">": 1, "<": -1 }[operator];
  if (step) number = isWhole ? number + step : nextFloat(number, step);
  const sides = { ">": ["min"], "<": ["max"], "=": ["min", "max"] }[operator[0]];
  return Object.fromEntries(sides.map((side) => [`${side}_${name}`, String(number)]));
}

function nextFloat(number, direction) {
  if (number === 0) return direction * Number.MIN_VALUE;
  const floats = Float64Array.of(number);
  new BigInt64Array(floats.buffer)[0] += BigInt(direction * Math.sign(number));
  return floats[0];
}

/** A parameter's name as it is typed. */
export function spellName(name) {
  if (!name.startsWith("metadata.")) return name;
  const key = name.slice("metadata.".length);
  if (!/^[^\s=<>,&"]+$/.test(key)) return JSON.stringify(key);
  return OWN_NAMES.includes(key) || key.startsWith("metadata.") ? name : key;
}

const NEEDS_QUOTES = new RegExp(String.raw`^$|^[\s"=]|[\s,&]$|[\s,&](metadata\.)?"|${NEXT}`);
const spellValue = (value) => (NEEDS_QUOTES.test(value) ? JSON.stringify(value) : value);

/** Each filter as a `text`, with the `names` of its parameters. */
export function spellFilters(filters) {
  const given = Object.fromEntries(filters);
  return filters.flatMap(([name, value]) => {
    if (!BOUNDS.includes(name)) return { names: [name], text: `${spellName(name)}=${spellValue(value)}` };
    const [measure, isLower] = [name.slice(4), name.startsWith("min")];
    const both = [`min_${measure}`, `max_${measure}`];
    if (given[both[0]] === given[both[1]]) return isLower ? { names: both, text: `${measure}=${value}` } : [];
    const strict = String(nextFloat(Number(value), isLower ? -1 : 1));
    const limit = strict.length < value.length - 4 ? strict : `=${value}`;
    return { names: [name], text: `${measure}${isLower ? ">" : "<"}${limit}` };
  });
}

/** `linkOf` makes a link from a filter's parameters. */
export function metadataChips(metadata, linkOf = link) {
  const chips = Object.entries(metadata).map(([key, value]) => {
    const [name, text] = [`metadata.${key}`, show(value)];
    const attributes = { href: linkOf({ [name]: text }), title: clip(text, 1000) };
    return h("a.chip", attributes, h("span.name", `${clip(spellName(name), 40)}=`), clip(spellValue(text), 40));
  });
  const hidden = chips.splice(MOST_CHIPS);
  const onclick = (event) => event.target.replaceWith(...hidden);
  return [chips, hidden.length && h("button.chip", { onclick, title: "Show all metadata" }, `+${hidden.length}`)];
}

/** The box stays in the page as the list changes, and so keeps the focus. `update` redraws the chips beside it. */
export function filterBar(...others) {
  const placeholder = "step=12 reward<0.5 cut, or a rollout's id";
  const input = h("input", { placeholder, "aria-label": "Filter", spellcheck: "false", autocomplete: "off" });
  const [chips, mistake] = [h("span.chips"), h("div.mistake")];
  const onsubmit = (event) => {
    event.preventDefault();
    const text = input.value.trim();
    try {
      location.hash = /^[A-Za-z0-9-]+_[0-9a-f]{8,}$/.test(text)
        ? link({ rollout: text })
        : listLink(parseFilters(text));
      input.value = "";
    } catch (error) {
      mistake.replaceChildren(problem(error));
    }
  };
  const chip = ({ names, text }) => {
    const href = listLink(Object.fromEntries(names.map((name) => [name, null])));
    return h("a.chip.active", { href, title: "Remove this filter" }, clip(text, 80));
  };
  const update = (params) => {
    chips.replaceChildren(...spellFilters(filtersOf(params)).map(chip));
    mistake.replaceChildren();
  };
  const oninput = () => mistake.replaceChildren();
  return { element: h("form.filters", { onsubmit, oninput }, input, chips, others, mistake), input, update };
}
