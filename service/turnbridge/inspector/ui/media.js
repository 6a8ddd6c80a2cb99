// Media files. An element's own request could not carry the key, so each is fetched and shown from a blob.

import { readMedia } from "./api.js";
import { h, problem } from "./dom.js";

export class MediaShelf {
  #urls = new Map();
  #rollout;
  #signal;

  constructor(rollout, signal) {
    this.#rollout = rollout;
    this.#signal = signal;
    signal.addEventListener("abort", () => this.#urls.forEach((url) => url.then(URL.revokeObjectURL, () => {})));
  }

  url(hash) {
    if (!this.#urls.has(hash)) {
      const url = readMedia(this.#rollout, hash, this.#signal).then(URL.createObjectURL);
      url.catch(() => this.#urls.delete(hash));
      this.#urls.set(hash, url);
    }
    return this.#urls.get(hash);
  }
}

export function figure({ modality, hash }, { shelf, near }, ...notes) {
  const size = h("span.name");
  const fail = (error, retry) => holder.replaceChildren(problem(error, retry));
  const load = () => {
    holder.replaceChildren(player);
    shelf.url(hash).then((url) => (player.src = url), (error) => fail(error, load));
  };
  const events = {
    onload: () => (size.textContent = ` ${player.naturalWidth}×${player.naturalHeight}`),
    onloadedmetadata: () => Number.isFinite(player.duration) && (size.textContent = ` ${player.duration.toFixed(1)} s`),
    onerror: () => fail({ message: `This browser cannot decode the ${modality}.` }),
  };
  const player =
    modality === "image"
      ? h("img", { ...events, alt: "An image of the prompt", onclick: () => element.classList.toggle("large") })
      : h(modality === "audio" ? "audio" : "video", { ...events, controls: true });
  const digest = h("span.name", { title: `sha256:${hash}` }, `sha256:${hash.slice(0, 12)}`);
  const holder = h("div.player", player);
  const element = h("figure", holder, h("figcaption", h("span", h("b", modality), size), notes, digest));
  return near.once(element, load);
}
