"""Short ways to write conversations, and `apply_chat_template` as the oracle for them."""

import json
from itertools import product

from turnbridge.chat import Attachment, Call, Message, Setup
from turnbridge.render.types import Previous

ROOM = 1_000_000
IMAGE, VIDEO, AUDIO = (Attachment(modality, "hash") for modality in ("image", "video", "audio"))


def tool(name, **properties):
    described = {key: schema | {"description": f"The {key}."} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": f"Runs {name}.", "parameters": parameters}}


TOOLS = [
    tool(
        "lookup",
        code={"type": "string"},
        exact={"type": "boolean"},
        limit={"type": "integer"},
        tags={"type": "array", "items": {"type": "string"}},
    ),
    tool("weather", city={"type": "string"}),
]
WITH_TOOLS = Setup(TOOLS)


def system(*parts):
    return Message("system", parts)


def user(*parts):
    return Message("user", parts)


def assistant(*parts, reasoning=None, calls=()):
    return Message("assistant", parts, reasoning, tuple(calls))


def call(number, name="lookup", **arguments):
    return Call(f"call{number:05}", name, json.dumps(arguments, ensure_ascii=False))


def result(answered, *parts):
    return Message("tool", parts, call_id=answered.id)


def parse(renderer, ids, setup=WITH_TOOLS, tail=None, stops=(), stop_reason=None, cut=False, sizes=None):
    """The reply, having checked that the deltas add up to it. `sizes` splits the ids into that many at a time."""
    tail = tail or renderer.render(Setup(), [user("Hi")], None, max_tokens=ROOM)
    parser = renderer.parser(setup, tail, stops)
    deltas, rest = [], list(ids)
    for size in sizes or []:
        deltas.append(parser.feed(rest[:size]))
        del rest[:size]
    if sizes is None:
        parser.add(rest)
    else:
        deltas.append(parser.feed(rest))
    reply, last = parser.finish(stop_reason, cut)
    assert "".join(delta.content for delta in [*deltas, last]) == reply.content
    assert "".join(delta.reasoning_content for delta in [*deltas, last]) == (reply.reasoning or "")
    return reply


def after(renderer, setup, tail, reply, cut=False):
    """The turn that `tail` and `reply` make, as the next tail's parent."""
    ids = renderer.encode("</think>" * tail.in_reasoning + "...") + ([] if cut else renderer.stop_token_ids[:1])
    return Previous(reply, parse(renderer, ids, setup, tail, cut=cut).carry)


def whole_text(tokenizer, setup, messages, must_show=(), generation_prompt=True):
    """The whole conversation in the first form that the template takes and prints `must_show` in, or None."""
    for content_form, text_arguments in product(("natural", "joined", "lists"), (False, True)):
        try:
            text = tokenizer.apply_chat_template(
                openai_form(messages, content_form, text_arguments),
                tools=setup.tools or None,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                **setup.template_kwargs,
            )
        except Exception:
            continue
        printed_a_list = "'type': 'text'" in text or '"type": "text"' in text
        if not printed_a_list and all(each in text for each in must_show):
            return text
    return None


def openai_form(messages, content_form="natural", text_arguments=False):
    names = {each.id: each.name for message in messages for each in message.calls}
    entries = []
    for message in messages:
        parts = message.parts or ("",)
        content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": p.modality} for p in parts]
        if not any(message.attachments) and {"natural": len(parts) == 1, "joined": True}.get(content_form):
            content = "\n".join(parts)
        entry = {"role": message.role, "content": content, "reasoning_content": message.reasoning}
        entry["thinking"] = message.reasoning  # its name in some templates, which older transformers do not add
        if message.role == "tool":
            entry |= {"tool_call_id": message.call_id, "name": names.get(message.call_id)}
        if message.calls:
            entry["tool_calls"] = [_openai_call(each, text_arguments) for each in message.calls]
        entries.append({key: value for key, value in entry.items() if value is not None})
    return entries


def _openai_call(each, text_arguments):
    arguments = each.arguments if text_arguments else json.loads(each.arguments)
    return {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": arguments}}
