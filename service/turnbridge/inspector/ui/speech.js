// A spoken reply: its player, and how the talker sampled it.

import { fact, h, show } from "./dom.js";
import { figure } from "./media.js";

export function speechPanel({ hash, voice, finish_reason: finish, sampling: { seed, ...sampling } }, context) {
  // The seed is left out: JavaScript would round it, and it does not reproduce the speech.
  const facts = Object.entries({ voice, finish, ...sampling }).map(([name, value]) => [fact(name, show(value)), " "]);
  return h("section.speech", figure({ modality: "audio", hash }, context, h("span", "The reply, spoken: ", facts)));
}
