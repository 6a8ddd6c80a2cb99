// What makes a turn or a rollout worth a look.

import { badge, clip, count, rounded, words } from "./dom.js";

/** `why` is falsy for a turn without the flag. */
export const FLAGS = [
  { name: "fork", kind: "fork", why: (turn) => turn.fork && words(turn.fork) },
  { name: "bad call", kind: "bad", why: (turn) => turn.num_call_errors && "A tool call is malformed or unknown." },
  { name: "cut", kind: "warn", why: (turn) => turn.finish_reason === "length" && "The reply reached its token limit." },
  { name: "undelivered", kind: "warn", why: (turn) => !turn.delivered && "No caller has had this reply." },
  { name: "abandoned", kind: "warn", why: (turn) => turn.abandoned && "The harness threw it away and asked again." },
];

export const turnFlags = (turn) => FLAGS.map(({ name, kind, why }) => why(turn) && badge(kind, name, why(turn)));
export const labelBadge = ({ label }) => label && badge("label", `label ${clip(label, 24)}`, label);
export const rewardBadge = ({ reward }) =>
  reward !== null && badge("hue0", `reward ${rounded(reward)}`, `This turn's own reward: ${reward}`);

export const stateFlags = (rollout) => [
  !rollout.finished && badge("good", "open"),
  rollout.failed && badge("bad", "failed", "Bulk exports leave it out."),
];

export function rolloutFlags(rollout) {
  const counted = (kind, name, number) => number && badge(kind, number > 1 ? `${name} ×${count(number)}` : name);
  return [
    stateFlags(rollout),
    counted("warn", "cut", rollout.num_cut),
    counted("fork", "fork", rollout.num_forks),
    counted("bad", "bad call", rollout.num_bad_calls),
  ];
}
