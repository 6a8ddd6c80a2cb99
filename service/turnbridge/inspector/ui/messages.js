// Messages as the caller wrote them, alone or beside the one that they differ from.

import { count, h } from "./dom.js";
import { figure } from "./media.js";

const CONTEXT_CHARS = 160;

/** A message as labelled texts and media files, in order. */
function sections(message) {
  if (typeof message === "string") return [{ label: "setup", text: message }];
  const { content, reasoning_content: reasoning, tool_calls: calls } = message;
  const parts = typeof content === "string" ? [{ type: "text", text: content }] : (content ?? []);
  return [
    ...(reasoning ? [{ label: "reasoning", text: reasoning }] : []),
    ...parts.map(({ type, text, [type]: file }) =>
      type === "text"
        ? { label: "", text }
        : { label: "media", modality: type.replace("_url", ""), hash: file.url.replace("sha256:", "") },
    ),
    ...(calls ?? []).map(({ id, function: call }) => ({ label: "call", id, text: `${call.name}(${call.arguments})` })),
  ];
}

function draw(message, context, body) {
  const about = [message.name, message.tool_call_id && `answers ${message.tool_call_id}`].filter(Boolean).join(" · ");
  return h(
    "div.message",
    h("div.role", message.role, about && h("span.name", ` ${about}`)),
    sections(message).map((section, at, all) => {
      const { label, id, hash } = section;
      const inside = body(section, all.slice(0, at).filter((other) => other.label === label).length);
      if (hash) return figure(section, context, inside);
      return h("div.text", { "data-kind": label }, label && h("span.label", id ? `${label} ${id}` : label), inside);
    }),
  );
}

export const messageBox = (message, context) => draw(message, context, (section) => section.text);

/** `message` with what sets it apart from `other` marked. Each section is held against the same one of its kind. */
export function comparedBox(message, other, context) {
  if (message === null) return h("p.name", "No message here.");
  const others = other === null ? [] : sections(other);
  return draw(message, context, (section, nth) => {
    const match = others.filter(({ label }) => label === section.label)[nth];
    if (section.hash) return match?.hash !== section.hash && h("mark", "differs");
    return marked(section.text, match?.text ?? "");
  });
}

function marked(text, other) {
  const most = Math.min(text.length, other.length);
  let [head, tail] = [0, 0];
  while (head < most && text[head] === other[head]) head++;
  while (tail < most - head && text.at(-1 - tail) === other.at(-1 - tail)) tail++;
  // Whole words read better, and no character is cut in two.
  const isWord = (char) => /[\p{L}\p{N}\p{Cs}]/u.test(char ?? "");
  if (text !== other) {
    while (head && isWord(text[head - 1]) && (isWord(text[head]) || isWord(other[head]))) head--;
    while (tail && isWord(text.at(-tail)) && (isWord(text.at(-tail - 1)) || isWord(other.at(-tail - 1)))) tail--;
  }
  const end = text.length - tail;
  const [from, to] = [Math.max(head - CONTEXT_CHARS, 0), Math.min(end + CONTEXT_CHARS, text.length)];
  return [
    folded(text.slice(0, from)),
    text.slice(from, head),
    text !== other && h("mark", text.slice(head, end)),
    text.slice(end, to),
    folded(text.slice(to)),
  ];
}

function folded(text) {
  if (text.length < CONTEXT_CHARS) return text;
  const onclick = (event) => event.target.replaceWith(h("span", text));
  return h("button", { onclick }, `${count(text.length)} equal characters`);
}
