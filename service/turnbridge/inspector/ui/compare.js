// Rollouts side by side: a column for each one's main branch, and a row for each turn. A shared prompt is shown once.

import { readOutline, readTurn } from "./api.js";
import { clip, count, fact, fill, h, Nearness, probability, problem, rounded, sum } from "./dom.js";
import { rewardBadge, rolloutFlags, turnFlags } from "./flags.js";
import { MediaShelf } from "./media.js";
import { messageBox } from "./messages.js";
import { link } from "./place.js";
import { layOut, pathTo } from "./tree.js";

const PROMPT_CHARS = 400;
const REPLY_CHARS = 2000;

export function comparison(page, kept, signal) {
  const grid = h("div.grid", h("p.empty", "Loading…"));
  let rows = [];
  const onscroll = () => {
    const top = grid.querySelector(".heads")?.getBoundingClientRect().bottom;
    kept.corner = { left: element.scrollLeft, row: rows.findIndex((row) => row.getBoundingClientRect().bottom > top) };
  };
  const element = h("div.comparison", { tabindex: 0, onscroll }, grid);
  element.style.setProperty("--columns", page.rollouts.length);
  const near = new Nearness(element, signal);
  const make = async () => {
    const columns = await Promise.all(page.rollouts.map((rollout) => readColumn(rollout, near, signal)));
    const depth = Math.max(...columns.map(({ path }) => path.length));
    rows = Array.from({ length: depth }, (_, at) => {
      const row = h("div.slot", h("p.empty", "Loading…"));
      return near.once(row, () => fill(row, () => readRow(columns, at, signal), signal));
    });
    return h(
      "div",
      h(
        "div.cells.heads",
        columns.map((column) => head(column, groupMean(page))),
      ),
      rows,
    );
  };
  fill(grid, make, signal).then(() => {
    rows[kept.corner?.row]?.scrollIntoView();
    element.scrollLeft = kept.corner?.left ?? 0;
  });
  return element;
}

/** A rollout that cannot be read, perhaps because the trainer has just deleted it, does not hold up the others. */
async function readColumn(rollout, near, signal) {
  const context = { near, shelf: new MediaShelf(rollout.id, signal) };
  try {
    const { mainLeaf } = layOut((await readOutline(rollout.id, signal)).turns);
    return { rollout, context, path: pathTo(mainLeaf) };
  } catch (error) {
    return { rollout, context, path: [], error };
  }
}

/** NaN unless the page is all of one group. */
function groupMean({ rollouts, next }) {
  const rewards = rollouts.flatMap((rollout) => rollout.reward ?? []);
  const isGroup = !next && rollouts.every(({ group }) => group && group === rollouts[0].group);
  return isGroup && rewards.length > 1 ? sum(rewards) / rewards.length : NaN;
}

function head({ rollout, error }, mean) {
  const { id, reward } = rollout;
  const lead = reward === null ? NaN : Number((reward - mean).toFixed(9));
  const title = `Against the mean of these rollouts, ${rounded(mean)}`;
  return h(
    "header",
    h(
      "div",
      fact("reward", h("b", reward === null ? "–" : rounded(reward))),
      lead && h(`span.badge.${lead > 0 ? "good" : "bad"}`, { title }, `${lead > 0 ? "+" : ""}${rounded(lead)}`),
      rolloutFlags(rollout),
    ),
    h(
      "div",
      fact("turns", count(rollout.num_turns)),
      fact("tokens", count(rollout.num_tokens)),
      fact("sampled", count(rollout.num_sampled)),
    ),
    h("a.id", { href: link({ rollout: id }) }, id),
    error && problem(error),
  );
}

async function readRow(columns, at, signal) {
  const read = async (column) => {
    const node = column.path[at];
    return node && { ...column, node, view: await readTurn(column.rollout.id, node.turn.id, signal) };
  };
  const cells = await Promise.all(columns.map(read));
  const present = cells.filter(Boolean);
  const withoutIds = (key, value) => (key === "id" || key === "tool_call_id" ? undefined : value);
  const spelled = present.map(({ view }) => view.turn.messages.map((message) => JSON.stringify(message, withoutIds)));
  const differs = spelled[0].findIndex((message, n) => spelled.some((other) => other[n] !== message));
  const numShared = present.length < 2 ? 0 : differs < 0 ? spelled[0].length : differs;
  const prompts = ({ view, context }, from, to) =>
    view.turn.messages.slice(from, to).map((message) => messageBox(message, context, PROMPT_CHARS));
  return h(
    "div.round",
    numShared && h("div.shared", prompts(present[0], 0, numShared)),
    h(
      "div.cells",
      cells.map((cell) => (cell ? h("div.cell", prompts(cell, numShared), reply(cell)) : h("div"))),
    ),
  );
}

function reply({ rollout, node, view, context }) {
  const { turn } = node;
  const place = { rollout: rollout.id, turn: turn.id };
  const unlikely = link({ ...place, view: "logprob", token: turn.least_likely });
  return h(
    "div.answer",
    messageBox(view.turn.message, context, REPLY_CHARS),
    view.turn.tool_call_errors.map(({ detail }) => h("p.problem", clip(detail, 200))),
    h(
      "footer",
      h("a", { href: link(place) }, `#${node.number}`),
      fact("sampled", count(view.turn.usage.completion_tokens)),
      fact("least p", h("a", { href: unlikely }, probability(turn.least_logprob))),
      rewardBadge(turn),
      turnFlags(turn),
    ),
  );
}
