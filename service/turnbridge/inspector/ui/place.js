// Where the reader is. It all stands in the URL's fragment, so that every view has a link.

export function here() {
  const params = new URLSearchParams(location.hash.replace(/^#\/?/, ""));
  return { rollout: params.get("rollout"), turn: params.get("turn"), view: params.get("view"), params };
}

export function link(params) {
  const given = Array.isArray(params) ? params : Object.entries(params);
  return `#${new URLSearchParams(given.filter(([, value]) => value != null))}`;
}

export const metadataLink = (name, text) => link({ [`metadata.${name}`]: text });
