// Where the reader is. It all stands in the URL's fragment, so that every view has a link.

const MAX_MEMORIES = 50;
const memories = new Map();

export function here() {
  const params = new URLSearchParams(location.hash.replace(/^#\/?/, ""));
  const named = ["rollout", "turn", "leaf", "token", "view"].map((name) => [name, params.get(name)]);
  return { ...Object.fromEntries(named), params };
}

export function link(params) {
  const given = Array.isArray(params) ? params : Object.entries(params);
  return `#${new URLSearchParams(given.filter(([, value]) => value != null))}`;
}

/** An object that belongs to this entry of the browser's history, so that Back finds a page as it was left. */
export function memory() {
  if (!history.state) history.replaceState(Math.random(), "");
  if (!memories.has(history.state)) memories.set(history.state, {});
  if (memories.size > MAX_MEMORIES) memories.delete(memories.keys().next().value);
  return memories.get(history.state);
}

// The place in a list is its filters, which are the service's own, its page, and how it is shown.
const isPaging = (name) => name === "page" || name === "after" || name.startsWith("after.");
const SETTINGS = ["order", "limit", "view", "by", "plot", "length"];

export const filtersOf = (params) => [...params].filter(([name]) => !isPaging(name) && !SETTINGS.includes(name));

/** The first page of the present list, with these parameters set. Null takes one away. */
export function listLink(changes = {}) {
  const kept = [...here().params].filter(([name]) => !isPaging(name) && !Object.hasOwn(changes, name));
  return link([...kept, ...Object.entries(changes)]);
}

/** The same page of the present list, shown in another way. */
export const settingLink = (name, value) =>
  link([...[...here().params].filter(([other]) => other !== name), [name, value]]);
