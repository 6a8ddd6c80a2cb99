// Reading from the service. Paths are relative, so that a proxy may put a prefix before them.

const KEY = "turnbridge-key";
const RETRY_PAUSES_MS = [400, 1200];
const SLOW_MS = 4000;
const TIMEOUT_MS = 30_000;

/** It lasts as long as the tab, and travels in a header only. */
export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

/** Fires "unauthorized" when any request needs another key, and "slow" or "quick" as requests hang and end. */
export const connection = new EventTarget();
const slow = new Set();

async function get(path, signal, read) {
  for (const pause of RETRY_PAUSES_MS) {
    try {
      return await getOnce(path, signal, read);
    } catch (error) {
      if (!error.mayPass || signal.aborted) throw error;
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
  }
  return getOnce(path, signal, read);
}

async function getOnce(path, signal, read) {
  // A header takes bytes. Authorization is left free for a proxy's own login.
  const headers = key.get() ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key.get())) } : {};
  const timeout = new AbortController();
  const giveUp = setTimeout(() => timeout.abort(), TIMEOUT_MS);
  const warn = setTimeout(() => slow.add(timeout) && connection.dispatchEvent(new Event("slow")), SLOW_MS);
  let response;
  try {
    response = await fetch(path, { headers, signal: AbortSignal.any([signal, timeout.signal]), cache: "no-store" });
    clearTimeout(giveUp); // a large file may take longer than that to arrive
    if (response.ok) return await read(response);
  } catch (cause) {
    if (timeout.signal.aborted) throw new Error(`The service did not answer in ${TIMEOUT_MS / 1000} seconds.`);
    throw Object.assign(new Error("The service cannot be reached.", { cause }), { mayPass: true });
  } finally {
    [giveUp, warn].forEach(clearTimeout);
    if (slow.delete(timeout) && !slow.size) connection.dispatchEvent(new Event("quick"));
  }
  const { status } = response;
  const error = (await response.json().catch(() => null))?.error;
  if (error?.code === "unauthorized" && !error.param && !signal.aborted) {
    connection.dispatchEvent(new Event("unauthorized"));
  }
  const message = error?.message ?? `The service answered with status ${status}.`;
  throw Object.assign(new Error(message), { status, mayPass: [429, 502, 503, 504].includes(status) });
}

const keepSpelling = (_, value, context) =>
  typeof value === "number" && context && context.source !== String(value) ? JSON.rawJSON(context.source) : value;

/** The JSON twice: plain, and with numbers as they were written. JavaScript would round a 64-bit id in metadata. */
async function plainAndExact(response) {
  const text = await response.text();
  return [JSON.parse(text), JSON.parse(text, keepSpelling)];
}

const json = (response) => response.json();
const under = (...segments) => `rollouts/${segments.map(encodeURIComponent).join("/")}`;
const on = (replica) => (replica ? `replicas/${encodeURIComponent(replica)}/` : "");

export async function readPage(replica, query, signal) {
  const [page, exact] = await get(`${on(replica)}rollouts?${query}`, signal, plainAndExact);
  page.rollouts.forEach((rollout, at) => (rollout.metadata = exact.rollouts[at].metadata));
  return page;
}

export async function readOutline(id, signal) {
  const [outline, exact] = await get(under(id, "outline"), signal, plainAndExact);
  return { ...outline, options: exact.options, rollout: { ...outline.rollout, metadata: exact.rollout.metadata } };
}

export const readReplicas = (signal) => get("replicas", signal, json);
export const readOverview = (replica, query, signal) => get(`${on(replica)}overview?${query}`, signal, json);
export const readTurn = (id, turn, signal) => get(under(id, "turns", turn, "view"), signal, json);
export const readMedia = (id, hash, signal) => get(under(id, "media", hash), signal, (response) => response.blob());
