// The two sides of a fork, word by word. The service has already left out whatever cannot cause a fork.

import { count, h } from "./dom.js";
import { figure } from "./media.js";
import { folded } from "./messages.js";

const MEDIA = ["image", "audio", "video"];
// Scripts without spaces are compared character by character.
const WORD = /[\p{sc=Latin}\p{sc=Cyrillic}\p{sc=Greek}\p{N}\p{M}]{1,40}|[^]/gu;
const MAX_STEPS = 2_000_000;
const CONTEXT_WORDS = 24; // spaces count
const CONTEXT_LINES = 2;

/** A side as one list, in which each section's start and each media file count as a word. */
const wordsOf = (sections) =>
  sections.flatMap(({ kind, text }) =>
    kind === "role" || MEDIA.includes(kind) ? { kind, text } : [{ kind, text: "" }, ...(text.match(WORD) ?? [])],
  );

const keyOf = (word) => (typeof word === "string" ? word : `${word.kind}:${word.text}`);

/**
 * The runs that two lists share, as [start in a, start in b, length], by the O(NP) algorithm of Wu, Manber, Myers and
 * Miller. It gives up on lists with little in common, and then finds only their common start and end.
 */
export function sharedRuns(a, b) {
  if (a.length > b.length) return sharedRuns(b, a).map(([inB, inA, length]) => [inA, inB, length]);
  const delta = b.length - a.length;
  const furthest = new Array(a.length + b.length + 3); // by diagonal: how far into b a path gets, and its runs
  const on = (diagonal) => furthest[diagonal + a.length + 1] ?? { end: -1 };
  let steps = 0;
  const advance = (diagonal) => {
    const [below, above] = [on(diagonal - 1), on(diagonal + 1)];
    const [start, { runs }] = below.end + 1 > above.end ? [below.end + 1, below] : [above.end, above];
    let end = start;
    while (end < b.length && a[end - diagonal] === b[end]) end++;
    steps += 1 + (end - start) / 16;
    const run = [start - diagonal, start, end - start];
    furthest[diagonal + a.length + 1] = { end, runs: end > start ? { run, earlier: runs } : runs };
  };
  for (let deleted = 0; on(delta).end < b.length; deleted++) {
    if (steps > MAX_STEPS) return sharedEnds(a, b);
    for (let diagonal = -deleted; diagonal < delta; diagonal++) advance(diagonal);
    for (let diagonal = delta + deleted; diagonal >= delta; diagonal--) advance(diagonal);
  }
  const found = [];
  for (let { runs } = on(delta); runs; runs = runs.earlier) found.push(runs.run);
  return found.reverse();
}

function sharedEnds(a, b) {
  let [head, tail] = [0, 0];
  while (head < a.length && a[head] === b[head]) head++;
  while (tail < a.length - head && a.at(-1 - tail) === b.at(-1 - tail)) tail++;
  return [
    [0, 0, head],
    [a.length - tail, b.length - tail, tail],
  ].filter(([, , length]) => length);
}

/** The stored side and the sent side, as elements. */
export function comparedSides({ stored_sections: stored, sent_sections: sent }, context) {
  const sides = [wordsOf(stored), wordsOf(sent)];
  const all = sharedRuns(...sides.map((words) => words.map(keyOf)));
  // A lone space between two changed words is no likeness worth showing.
  const runs = all.filter(([at, , length], n) => length > 1 || sides[0][at] !== " " || n === all.length - 1);
  return sides.map((words, side) => {
    if (!words.length) return h("p.name", "No message here.");
    const pieces = [];
    let ends = [0, 0];
    for (const [inStored, inSent, length] of [...runs, [sides[0].length, sides[1].length, 0]]) {
      const [from, isChanged] = [side ? inSent : inStored, inStored > ends[0] || inSent > ends[1]];
      if (isChanged) pieces.push(h("mark", draw(words.slice(ends[side], from), context, true)));
      ends = [inStored + length, inSent + length];
      const isLast = ends.every((end, at) => end === sides[at].length);
      pieces.push(equal(words.slice(from, from + length), isLast, context));
    }
    return h("div.text", pieces);
  });
}

/** Only a little is left around each mark, so that the marks are in sight. */
function equal(words, isLast, context) {
  const reach = (near) => {
    let lines = 0;
    const at = near.findIndex((word) => (word === "\n" || typeof word !== "string") && ++lines > CONTEXT_LINES);
    return at < 0 ? near.length : at;
  };
  const from = reach(words.slice(0, CONTEXT_WORDS));
  const to = words.length - (isLast ? 0 : reach(words.slice(-CONTEXT_WORDS).reverse()));
  if (to - from < 4) return draw(words, context);
  const hidden = words.slice(from, to);
  const size = hidden.filter((word) => typeof word === "string").join("").length;
  const files = hidden.filter((word) => MEDIA.includes(word.kind)).length;
  const label = `${count(size)} equal characters${files ? ` and ${count(files, "file")}` : ""}`;
  return [
    draw(words.slice(0, from), context),
    folded(label, () => draw(hidden, context)),
    draw(words.slice(to), context),
  ];
}

function draw(words, context, isMarked) {
  const drawn = [];
  for (const word of words) {
    if (typeof word !== "string") drawn.push(start(word, context, isMarked));
    else if (isMarked && word === "\n") drawn.push(h("span.newline", word));
    else if (typeof drawn.at(-1) === "string") drawn[drawn.length - 1] += word;
    else drawn.push(word);
  }
  return drawn;
}

function start({ kind, text }, context, isMarked) {
  if (MEDIA.includes(kind)) return figure({ modality: kind, hash: text }, context);
  if (kind === "role") return h("span.role", text);
  const label = kind === "text" ? isMarked && "text part" : kind !== "setup" && kind;
  return [h("div"), label && h("span.label", label)];
}
