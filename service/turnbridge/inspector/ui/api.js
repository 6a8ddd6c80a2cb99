// Reading from the service. Paths are relative, so that a proxy may put a prefix before them.

const KEY = "turnbridge-key";

/** It lasts as long as the tab, and travels in a header only. */
export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class KeyNeeded extends Error {}

async function get(path, signal) {
  // A header takes bytes. Authorization is left free for a proxy's own login.
  const headers = key.get() ? { "x-api-key": String.fromCharCode(...new TextEncoder().encode(key.get())) } : {};
  const response = await fetch(path, { headers, signal, cache: "no-store" }).catch((cause) => {
    throw new Error("The service cannot be reached.", { cause });
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  if (error?.code === "unauthorized" && !error.param) throw new KeyNeeded(error.message);
  throw new Error(error?.message ?? `The service answered with status ${response.status}.`);
}

// JavaScript would round a 64-bit id in metadata, and show 1.0 as 1, which no filter would match.
const keepSpelling = (_, value, context) =>
  typeof value === "number" && context && context.source !== String(value) ? JSON.rawJSON(context.source) : value;
const exact = async (response) => JSON.parse(await response.text(), keepSpelling);
const under = (...segments) => `rollouts/${segments.map(encodeURIComponent).join("/")}`;

export const readPage = (query, signal) => get(`rollouts?${query}`, signal).then(exact);
export const readOutline = (id, signal) => get(under(id, "outline"), signal).then(exact);
export const readTurn = async (id, turn, signal) => (await get(under(id, "turns", turn, "view"), signal)).json();
export const readMedia = async (id, hash, signal) => (await get(under(id, "media", hash), signal)).blob();
