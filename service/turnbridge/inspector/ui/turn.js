// One turn's card.

import { badge, clip, count, fact, h, show, time, words } from "./dom.js";
import { comparedBox, messageBox } from "./messages.js";
import { hue, tokenSheet } from "./tokens.js";
import { flags } from "./tree.js";

const LONG = 1000; // text tokens in a prompt that may push its reply off the screen

export function turnCard(node, view, context) {
  const { turn } = view;
  const messages = () => [...turn.messages, turn.message].map((message) => messageBox(message, context));
  const isLong = turn.usage.prompt_tokens - turn.start - turn.media.reduce((sum, item) => sum + item.length, 0) > LONG;
  const toReply = () => card.querySelector(".reply, .messages > :last-child").scrollIntoView({ block: "start" });
  const card = h(
    "article.turn",
    { "data-turn": turn.id },
    heading(node, turn, context, isLong && h("button", { onclick: toReply }, "Jump to reply")),
    turn.fork && forkPanel(view, context),
    turn.tool_call_errors.map(({ kind, detail }) => h("p.problem", h("b", `Tool call: ${words(kind)}. `), detail)),
    context.isMessages ? h("div.messages", messages()) : tokenSheet(view, context),
    footing(view, context),
  );
  return card;
}

function turnLink(node, { linkOf, open }) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault(); // the view may have changed since the link was made
    open(node);
  };
  return h("a", { href: linkOf(node), onclick }, `#${node.number}`);
}

function heading(node, turn, context, button) {
  const { usage } = turn;
  const cached = usage.prompt_tokens_details?.cached_tokens;
  const stop = turn.stop_reason === null ? "" : ` (${clip(JSON.stringify(turn.stop_reason), 40)})`;
  return h(
    "header",
    h("h2", turnLink(node, context)),
    node.parent ? fact("after", turnLink(node.parent, context)) : badge("plain", "root"),
    flags(node.turn),
    fact("history", count(turn.start)),
    fact("new prompt", count(usage.prompt_tokens - turn.start)),
    fact("sampled", count(usage.completion_tokens)),
    cached !== undefined && fact("cached", count(cached)),
    fact("finish", turn.finish_reason + stop),
    button,
    h("span.end.id", { title: time(turn.created_at) }, turn.id),
  );
}

function forkPanel({ turn: { fork }, difference: { stored, sent } }, context) {
  const rival = context.nodes.get(fork.turn);
  return h(
    "section.difference",
    h("h3", `Fork: ${words(fork.reason)}`, typeof sent !== "string" && h("span.name", ` at message ${fork.message}`)),
    h("div.stored", h("h4", "Stored", rival && [" in ", turnLink(rival, context)]), comparedBox(stored, sent, context)),
    h("div.sent", h("h4", "Sent"), comparedBox(sent, stored, context)),
  );
}

function footing({ turn, seed, logprobs, logprobs_mode }, { versions }) {
  const mean = logprobs.reduce((sum, logprob) => sum + logprob, 0) / turn.usage.completion_tokens;
  const sampling = Object.entries({ ...turn.sampling, ...(seed !== null && { seed }) });
  const version = ({ version, start, end }) => [
    h(`span.badge.version.${hue(versions, version)}`, version),
    ` ${count(start)}–${count(end - 1)} `,
  ];
  return h(
    "footer",
    turn.weight_versions.length > 0 && fact("weights", turn.weight_versions.map(version)),
    fact(logprobs_mode === "raw_logprobs" ? "mean raw logprob" : "mean logprob", mean.toFixed(3)),
    sampling.map(([name, value]) => fact(name, h("span", { title: clip(show(value), 2000) }, clip(show(value), 60)))),
  );
}
