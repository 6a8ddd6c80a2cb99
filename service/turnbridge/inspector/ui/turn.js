// One turn's card.

import { comparedSides } from "./difference.js";
import { badge, clip, count, fact, h, show, sum, time, words } from "./dom.js";
import { labelBadge, rewardBadge, turnFlags } from "./flags.js";
import { messageBox } from "./messages.js";
import { speechPanel } from "./speech.js";
import { hue, leastLikely, tokenSheet } from "./tokens.js";

const LONG = 400; // text tokens in a prompt that may push its reply off the screen
const MOST_BRANCHES = 12;

/** `next` follows it on the branch. `reply` gives the element where the reply starts, and `find` marks a token. */
export function turnCard(node, next, view, context) {
  const { turn } = view;
  const messages = () => [...turn.messages, turn.message].map((message) => messageBox(message, context));
  const sheet = context.isMessages ? { element: h("div.messages", messages()) } : tokenSheet(view, context);
  const element = h(
    "article.turn",
    { "data-turn": turn.id },
    heading(node, view, context),
    turn.fork && forkPanel(view, context),
    turn.tool_call_errors.map(({ kind, detail }) => h("p.problem", h("b", `Tool call: ${words(kind)}. `), detail)),
    sheet.element,
    turn.speech && speechPanel(turn.speech, context),
    footing(
      view,
      context,
      node.children.filter((child) => child !== next),
    ),
  );
  const find = (position) => {
    const token = sheet.tokenAt?.(position);
    token?.classList.add("found");
    return token;
  };
  return { element, find, reply: () => sheet.tokenAt?.(turn.usage.prompt_tokens) ?? sheet.element.lastChild };
}

function turnLink(node, { linkOf, open }) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault(); // the view may have changed since the link was made
    open(node);
  };
  return h("a", { href: linkOf(node), onclick }, `#${node.number}`);
}

function heading(node, view, context) {
  const { turn } = view;
  const numNew = turn.usage.prompt_tokens - turn.start;
  const isLong = numNew - sum(turn.media.map((item) => item.length)) > LONG || turn.media.length > 2;
  return h(
    "header",
    h("h2", turnLink(node, context)),
    h("span.flags", labelBadge(node.turn), rewardBadge(node.turn), turnFlags(node.turn)),
    fact("history", count(turn.start)),
    fact("new prompt", count(numNew)),
    fact("sampled", count(turn.usage.completion_tokens)),
    isLong && h("button", { onclick: context.showReply }, "Jump to reply"),
    h(
      "span.end.unlikely",
      "least likely",
      leastLikely(view, (position) => context.open(node, position)),
    ),
  );
}

function forkPanel({ turn: { fork }, difference }, context) {
  const rival = context.nodes.get(fork.turn);
  const [stored, sent] = comparedSides(difference, context);
  return h(
    "section.difference",
    h(
      "h3",
      `Fork: ${words(fork.reason)}`,
      typeof difference.sent !== "string" && h("span.name", ` at message ${fork.message}`),
    ),
    h("div.stored", h("h4", "Stored", rival && [" in ", turnLink(rival, context)]), stored),
    h("div.sent", h("h4", "Sent"), sent),
  );
}

function footing({ turn, seed, logprobs, logprobs_mode }, context, branches) {
  const mean = sum(logprobs) / turn.usage.completion_tokens;
  const cached = turn.usage.prompt_tokens_details?.cached_tokens;
  const stop = turn.stop_reason === null ? "" : ` (${clip(JSON.stringify(turn.stop_reason), 40)})`;
  const sampling = Object.entries({ ...turn.sampling, ...(seed !== null && { seed }) });
  const version = ({ version, start, end }) => [
    badge(`version.${hue(context.versions, version)}`, version),
    ` ${count(start)}–${count(end - 1)} `,
  ];
  const links = branches.slice(0, MOST_BRANCHES).map((child) => [turnLink(child, context), " "]);
  return h(
    "footer",
    branches.length && fact("other branches", links, branches.length > MOST_BRANCHES && "…"),
    fact("finish", turn.finish_reason + stop),
    turn.weight_versions.length > 0 && fact("weights", turn.weight_versions.map(version)),
    fact(logprobs_mode === "raw_logprobs" ? "mean raw logprob" : "mean logprob", mean.toFixed(3)),
    cached !== undefined && fact("cached", count(cached)),
    sampling.map(([name, value]) => fact(name, h("span", { title: clip(show(value), 2000) }, clip(show(value), 60)))),
    h("span.end.id", { title: time(turn.created_at) }, turn.id),
  );
}
