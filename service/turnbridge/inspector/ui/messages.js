// Messages as the caller wrote them.

import { count, h } from "./dom.js";
import { figure } from "./media.js";

/** A text that is well over `mostChars` long has its middle folded away. */
export function messageBox(message, context, mostChars = Infinity) {
  const { content, reasoning_content: reasoning, tool_calls: calls } = message;
  const parts = typeof content === "string" ? [{ type: "text", text: content }] : (content ?? []);
  const about = [message.name, message.tool_call_id && `answers ${message.tool_call_id}`].filter(Boolean).join(" · ");
  const text = (kind, label, whole) =>
    h("div.text", { "data-kind": kind }, label && h("span.label", label), shortened(whole, mostChars));
  const part = ({ type, [type]: body }) =>
    type === "text"
      ? text("text", "", body)
      : figure({ modality: type.replace("_url", ""), hash: body.url.replace("sha256:", "") }, context);
  return h(
    "div.message",
    h("div.role", message.role, about && h("span.name", ` ${about}`)),
    reasoning && text("reasoning", "reasoning", reasoning),
    parts.map(part),
    calls?.map(({ id, function: call }) => text("call", `call ${id}`, `${call.name}(${call.arguments})`)),
  );
}

function shortened(text, most) {
  if (text.length < 1.5 * most) return text;
  const whole = (at) => (/[\udc00-\udfff]/.test(text[at]) ? at + 1 : at); // never between the halves of a character
  const [from, to] = [whole(most / 2), whole(text.length - most / 2)];
  return [
    text.slice(0, from),
    folded(`${count(to - from)} more characters`, () => text.slice(from, to)),
    text.slice(to),
  ];
}

export const folded = (label, unfold) =>
  h("button", { onclick: (event) => event.target.replaceWith(h("span", unfold())) }, label);
