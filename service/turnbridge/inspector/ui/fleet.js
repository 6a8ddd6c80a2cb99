// Lists and overviews of every replica, as one. A service with no proxy before it is a fleet of one, named "".

import { readOverview, readPage, readReplicas } from "./api.js";
import { filtersOf } from "./place.js";

export const MAX_SLICES = 1000; // as in the service
const GRACE_MS = 10_000; // how long the replicas that have answered wait for one more
let isAlone = false;

async function replicas(signal) {
  try {
    if (!isAlone) return (await readReplicas(signal)).replicas;
  } catch (error) {
    if (error.status !== 404) throw error;
    isAlone = true;
  }
  return [{ name: "" }];
}

/** The `answers` of the replicas that gave one, and the names of those `missing`. It fails only if all do. */
async function askEach(read, signal) {
  const all = await replicas(signal);
  const asked = all.filter(({ state }) => state !== "down");
  const late = new AbortController();
  let timer;
  const ask = async ({ name }) => {
    const answer = await read(name, AbortSignal.any([signal, late.signal]));
    clearTimeout(timer);
    timer = setTimeout(() => late.abort(), GRACE_MS);
    return { ...answer, name };
  };
  const results = await Promise.allSettled(asked.map(ask));
  signal.throwIfAborted();
  const answers = results.flatMap((result) => result.value ?? []);
  if (!answers.length) throw results[0]?.reason ?? new Error("No replica is up.");
  return { answers, missing: all.map(({ name }) => name).filter((name) => !answers.some((one) => one.name === name)) };
}

export const duration = (rollout) => (rollout.finished_at ?? rollout.updated_at) - rollout.created_at;

const SORT_VALUES = {
  oldest: (rollout) => rollout.created_at,
  newest: (rollout) => -rollout.created_at,
  finished: (rollout) => rollout.finish_order,
  reward: (rollout) => rollout.reward,
  tokens: (rollout) => rollout.num_tokens,
  sampled: (rollout) => rollout.num_sampled,
  duration,
};

function sortKey(rollout, order) {
  const [name, descends] = order.split("_");
  const value = SORT_VALUES[name](rollout);
  return value === null ? Infinity : descends ? -value : value;
}

/** One page of `rollouts`. `next` has the URL parameters of the page after it: a cursor for each replica. */
export async function fleetPage(params, limit, signal) {
  const order = params.get("order") ?? "newest";
  const cursorName = (replica) => (replica ? `after.${replica}` : "after");
  const read = (replica, until) => {
    const query = new URLSearchParams([...filtersOf(params), ["order", order], ["limit", limit], ["cursors", true]]);
    if (params.has(cursorName(replica))) query.set("after", params.get(cursorName(replica)));
    return readPage(replica, query, until);
  };
  const { answers, missing } = await askEach(read, signal);
  const next = Object.fromEntries([...params].filter(([name]) => name.startsWith("after.")));
  const waiting = () => answers.filter((answer) => answer.rollouts.length);
  const head = (answer) => sortKey(answer.rollouts[0], order);
  const rollouts = [];
  while (rollouts.length < limit && waiting().length) {
    const first = waiting().reduce((best, answer) => (head(answer) < head(best) ? answer : best));
    rollouts.push(first.rollouts.shift());
    next[cursorName(first.name)] = first.cursors.shift();
  }
  const hasMore = rollouts.length === limit && (waiting().length || answers.some((answer) => answer.next));
  return { rollouts, next: hasMore ? next : null, missing };
}

export async function fleetOverview(query, signal) {
  const { answers, missing } = await askEach((replica, until) => readOverview(replica, query, until), signal);
  const all = (field) => answers.flatMap((answer) => answer[field]);
  return {
    total: all("total").reduce(added),
    reward: all("reward"),
    tokens: all("tokens"),
    sampled: all("sampled"),
    versions: joined(all("versions")),
    slices: joined(all("slices")),
    missing,
  };
}

const added = (one, other) =>
  Object.fromEntries(Object.entries(one).map(([name, own]) => [name, name === "value" ? own : own + other[name]]));

/** In the service's order and under its limit. A value that one replica cut off would be counted only in part. */
function joined(slices) {
  const number = ({ value }) => parseFloat(value) || 0;
  return [...Map.groupBy(slices, (slice) => slice.value).values()]
    .map((same) => same.reduce(added))
    .sort((one, other) => number(one) - number(other) || (one.value < other.value ? -1 : 1))
    .slice(-MAX_SLICES);
}
