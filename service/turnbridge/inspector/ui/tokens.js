// A turn's tokens. They stand as plain text in blocks, and only blocks near the screen get an element for each token.

import { clip, count, fact, h, hideTip, probability, showTip, visible } from "./dom.js";
import { figure } from "./media.js";

export const VIEWS = ["mask", "content", "logprob", "weights", "messages"];

const BLOCK_TOKENS = 512; // a block ends at the first line break after this many, or at four times as many
const HEAT_STEPS = [0.9, 0.5, 0.1, 0.01];
const NUM_HUES = 6;
const MOST_RUNS = 3;
const NUM_LEAST_LIKELY = 3;
const RULED_OUT = -9999; // the logprob of a token that sampling had ruled out

const heat = (logprob) => HEAT_STEPS.filter((step) => Math.exp(logprob) < step).length;
export const hue = (versions, version) => `hue${versions.indexOf(version) % NUM_HUES}`;

export function legend(view, versions) {
  const bounds = [...HEAT_STEPS.map((step) => `p ≥ ${step}`), `p < ${HEAT_STEPS.at(-1)}`];
  const entries = {
    mask: [
      ["sampled.trained", "in the loss"],
      ["sampled", "sampled, not in the loss"],
      ["content", "prompt"],
    ],
    content: [
      ["content", "content"],
      ["plain", "template"],
    ],
    logprob: bounds.map((text, step) => [`sampled.heat${step}`, text]),
    weights: versions.map((version) => [`sampled.${hue(versions, version)}`, clip(version, 24)]),
    messages: [],
  };
  return h(
    "div.legend",
    { "data-view": view },
    entries[view].map(([classes, text]) => h(`span.t.${classes}`, text)),
  );
}

/** The `element`, and `tokenAt`, which gives the element of the text token at a position, however far off it is. */
export function tokenSheet(view, context) {
  const { turn, pieces } = view;
  const element = h("div.tokens", { onmouseover: (event) => explain(event.target, view), onmouseleave: hideTip });
  const blocks = [];
  let at = 0;
  const textUntil = (end) => {
    while (at < end) {
      const [start, latest] = [at, Math.min(at + 4 * BLOCK_TOKENS, end)];
      at = Math.min(at + BLOCK_TOKENS, end);
      while (at < latest && !pieces[at - 1].endsWith("\n")) at++;
      blocks.push(block(view, start, at, context));
      element.append(blocks.at(-1).element);
    }
  };
  for (const item of turn.media) {
    textUntil(item.offset - turn.start);
    element.append(placedMedia(view, item, context));
    at = Math.max(at, item.offset - turn.start + item.length);
  }
  textUntil(pieces.length);
  const tokenAt = (position) => {
    const index = position - turn.start;
    const holder = blocks.find(({ start, end }) => start <= index && index < end);
    holder?.keepColoured();
    return holder?.element.children[index - holder.start];
  };
  return { element, tokenAt };
}

function block(view, start, end, context) {
  const text = view.pieces.slice(start, end).join("");
  const element = h("div.block", text);
  element.style.containIntrinsicHeight = `auto ${Math.ceil(text.length / 130) + text.split("\n").length - 1}lh`;
  let [isColoured, isKept] = [false, false];
  const colour = (isWanted) => {
    if (isWanted === isColoured) return;
    isColoured = isWanted;
    if (!isWanted) element.textContent = visible(text);
    else element.replaceChildren(...Array.from({ length: end - start }, (_, n) => token(view, start + n, context)));
  };
  const keepColoured = () => {
    colour((isKept = true));
    element.style.contentVisibility = "visible";
  };
  context.near.watch(element, (isNear) => colour(isNear || isKept));
  return { element, start, end, keepColoured };
}

/** A button for each of the reply's least likely tokens. `onPick` gets the token's position. */
export function leastLikely(view, onPick) {
  const { turn, logprobs, pieces } = view;
  const sampled = Array.from(
    { length: turn.usage.completion_tokens },
    (_, n) => turn.usage.prompt_tokens - turn.start + n,
  );
  const least = sampled.sort((one, other) => logprobs[one] - logprobs[other]).slice(0, NUM_LEAST_LIKELY);
  return least.map((at) =>
    h(
      `button.heat${heat(logprobs[at])}`,
      {
        "data-at": at,
        onclick: () => onPick(turn.start + at),
        onmouseenter: (event) => explain(event.target, view),
        onmouseleave: hideTip,
      },
      h("code", clip(pieces[at].replaceAll("\n", "↵").replace(/^ | $/g, "␣") || "·", 12)),
      ` ${probability(logprobs[at])}`,
    ),
  );
}

const isSampled = ({ turn }, at) => turn.start + at >= turn.usage.prompt_tokens;
const versionAt = ({ turn }, at) =>
  turn.weight_versions.find(({ start, end }) => start <= turn.start + at && turn.start + at < end)?.version;

function token(view, at, { versions }) {
  const classes = ["span.t", view.is_content[at] ? "content" : "plain"];
  if (view.mask[at]) classes.push("trained");
  if (isSampled(view, at)) {
    classes.push("sampled", `heat${heat(view.logprobs[at])}`, hue(versions, versionAt(view, at)));
  }
  if (/^\n+$/.test(view.pieces[at])) classes.push("break");
  return h(classes.join("."), { "data-at": at }, view.pieces[at]);
}

function placedMedia(view, item, context) {
  const start = item.offset - view.turn.start;
  const runs = [];
  for (let at = start; at < start + item.length; at++) {
    if (at > start && view.token_ids[at] === view.token_ids[at - 1]) runs.at(-1).length++;
    else runs.push({ at, length: 1 });
  }
  const spell = ({ at, length }) => [token(view, at, context), length > 1 && h("span.name", ` ×${count(length)} `)];
  const embedded = view.mm_token_type_ids.slice(start, start + item.length).filter(Boolean).length;
  const tokens = h("span.runs", runs.slice(0, MOST_RUNS).map(spell));
  const spellAll = () => tokens.replaceChildren(h("span", runs.map(spell)));
  if (runs.length > MOST_RUNS) tokens.append(h("button", { onclick: spellAll }, "Show all"));
  return figure(
    item,
    context,
    h("span", `${count(item.length, "token")} at ${count(item.offset)}–${count(item.offset + item.length - 1)}`),
    embedded < item.length && h("span", `${count(embedded)} of them take embeddings`),
    tokens,
  );
}

function explain(target, view) {
  if (!target.dataset.at) return hideTip();
  const at = Number(target.dataset.at);
  const [piece, logprob, version] = [view.pieces[at], view.logprobs[at], versionAt(view, at)];
  showTip(
    target,
    h("b", piece ? JSON.stringify(piece) : "no text of its own"),
    fact("id", String(view.token_ids[at])),
    fact("position", String(view.turn.start + at)),
    fact("mask", String(view.mask[at])),
    fact("is_content", String(view.is_content[at])),
    isSampled(view, at) && [
      fact("logprob", logprob.toFixed(4)),
      fact("probability", Math.exp(logprob).toPrecision(3)),
      version !== undefined && fact("weights", version),
      view.top_logprobs && alternatives(view, at),
    ],
  );
}

function alternatives({ turn, token_ids, top_logprobs: top, top_pieces }, at) {
  const row = turn.start + at - turn.usage.prompt_tokens;
  const entry = (id, rank) => {
    const logprob = top.logprobs[row][rank];
    const text = h("span", JSON.stringify(top_pieces[id]));
    return logprob > RULED_OUT && h(id === token_ids[at] ? "b.fact" : "span.fact", text, " ", probability(logprob));
  };
  return h("div.top", h("span.name", "most likely"), top.ids[row].map(entry));
}
