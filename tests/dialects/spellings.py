"""One history, written as each dialect's request in the many ways that harnesses write it."""

import base64
import json
import random
from typing import NamedTuple

from tests.dialects.harnesses import Chat, Messages, Responses


class Said(NamedTuple):
    """A message by its meaning alone. A part is a text or a PNG, and a call is the JSON of its arguments."""

    role: str
    parts: tuple = ()
    reasoning: str = ""
    calls: tuple = ()
    answers: int = 0  # which of the last reply's calls


def tool(description="Finds a thing."):
    properties = {"what": {"type": "string"}, "limit": {"type": "number"}, "deep": {"type": "object"}}
    return {"name": "find", "description": description, "parameters": {"type": "object", "properties": properties}}


class Speller:
    """Spells each message the same way every time, as a harness does, until `change` is called."""

    def __init__(self, rng, kinds, *, drops_reasoning):
        self.rng, self.kinds, self.drops_reasoning = rng, kinds, drops_reasoning
        self.kind, self.seeds = rng.choice(kinds), {}

    def change(self):
        if self.rng.random() < 0.2:
            self.kind, self.seeds = self.rng.choice(self.kinds), {}
        elif self.seeds:
            del self.seeds[self.rng.choice(list(self.seeds)[-4:])]

    def _rng(self, key):
        return random.Random(self.seeds.setdefault(key, self.rng.random()))

    def body(self, history, function):
        rng, items, head, ids = self._rng("body"), [], {}, []
        for index, said in enumerate(history):
            way = _WAYS[self.kind](self._rng(index), self.drops_reasoning)
            if said.role == "system":
                way.system(_billed(said.parts[0], way.rng, self.rng), items, head)
            elif said.role == "assistant":
                ids = [f"id{way.rng.randrange(10**9)}" for _ in said.calls]
                items += way.reply(said, ids)
            else:
                items.append(way.result(said, ids[said.answers]) if said.role == "tool" else way.user(said))
        if rng.random() < 0.3:  # a marker that moves along with the end of the history
            items[-1]["cache_control"] = {"type": "ephemeral"}
        fields = head | {self.kind.history_field: items, "tools": [way.tool(_shuffled(function, rng))], "model": "m"}
        style = rng.choice([{}, {"separators": (",", ":")}, {"indent": 1}])
        fields = dict(sorted(fields.items(), reverse=rng.random() < 0.5))
        return json.dumps(fields, ensure_ascii=rng.random() < 0.5, **style).encode()


def _billed(text, rng, fresh):
    return f"x-anthropic-billing-header: cch={fresh.randrange(10**6)};\n{text}" if rng.random() < 0.4 else text


def _shuffled(value, rng, number=lambda value: value):
    if isinstance(value, dict):
        return {key: _shuffled(value[key], rng, number) for key in rng.sample(list(value), len(value))}
    return number(value) if type(value) in (int, float) else value


class _Chat:
    text_type = reply_type = "text"

    def __init__(self, rng, drops_reasoning):
        self.rng, self.drops_reasoning = rng, drops_reasoning

    def base64(self, data):
        encode = self.rng.choice([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])
        return encode(data).decode().rstrip(self.rng.choice(["", "="]))

    def url(self, data):
        return f"data:image/{self.rng.choice(['png', 'jpeg'])};base64,{self.base64(data)}"

    def image(self, data):
        return {"type": "image_url", "image_url": {"url": self.url(data)} | self.nulls("detail")}

    def nulls(self, *keys):
        return dict.fromkeys(key for key in keys if self.rng.random() < 0.5)

    def content(self, parts, text_type=None):
        if all(isinstance(part, str) for part in parts) and len(parts) < 2 and self.rng.random() < 0.5:
            return "".join(parts)
        text = {"type": text_type or self.text_type} | self.nulls("citations", "annotations")
        return [text | {"text": part} if isinstance(part, str) else self.image(part) for part in parts]

    def arguments(self, call):
        def number(value):
            return self.rng.choice([int, float])(value) if value == int(value) else value

        return _shuffled(json.loads(call), self.rng, number)

    def argument_text(self, call):
        return json.dumps(self.arguments(call), ensure_ascii=self.rng.random() < 0.5, indent=self.rng.choice([None, 2]))

    def words(self, said):
        """The reasoning that goes in a field of its own, and the reply's content."""
        text = self.rng.choice([str, str.strip, "\n{} ".format])("".join(said.parts))
        place = self.rng.choice(["field", "inline", "dropped" if self.drops_reasoning else "field"])
        if said.reasoning and place == "inline":
            text = f"<think>\n{said.reasoning}\n</think>\n\n{text}"
        return said.reasoning if place == "field" else "", self.content([text] if text else [], self.reply_type)

    def tool(self, function):
        return {"type": "function", "function": function | self.nulls("strict")} | self.nulls("cache_control")

    def system(self, text, items, head):
        items.append({"role": self.rng.choice(["system", "developer"]), "content": self.content([text])})

    def user(self, said):
        return {"role": "user", "content": self.content(said.parts)} | self.nulls("name")

    def result(self, said, call_id):
        return {"role": "tool", "tool_call_id": call_id, "content": self.content(said.parts)}

    def reply(self, said, ids):
        reasoning, content = self.words(said)
        calls = [
            {"id": id, "type": "function", "function": {"name": "find", "arguments": self.argument_text(call)}}
            for id, call in zip(ids, said.calls, strict=True)
        ]
        fields = {
            "content": content,
            "tool_calls": calls,
            self.rng.choice(["reasoning", "reasoning_content"]): reasoning,
        }
        message = self.nulls("content", "tool_calls", "refusal", "audio", "function_call", "annotations")
        return [message | {"role": "assistant"} | {k: v for k, v in fields.items() if v or self.rng.random() < 0.5}]


class _Messages(_Chat):
    def image(self, data):
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": self.base64(data)}}

    def tool(self, function):
        return {"input_schema" if key == "parameters" else key: value for key, value in function.items()}

    def system(self, text, items, head):
        head["system"] = self.rng.choice([text, [{"type": "text", "text": line} for line in text.split("\n")]])

    def result(self, said, call_id):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": self.content(said.parts)}
        return {"role": "user", "content": [block | self.nulls("is_error")]}

    def reply(self, said, ids):
        reasoning, content = self.words(said)
        blocks = [{"type": "thinking", "thinking": reasoning, "signature": ""}] if reasoning else []
        blocks += [{"type": "text", "text": content}] if isinstance(content, str) else content
        for id, call in zip(ids, said.calls, strict=True):
            blocks.append({"type": "tool_use", "id": id, "name": "find", "input": self.arguments(call)})
        groups = [[block] for block in blocks] if blocks and self.rng.random() < 0.3 else [blocks]
        return [{"role": "assistant", "content": group} for group in groups]


class _Responses(_Chat):
    text_type, reply_type = "input_text", "output_text"

    def image(self, data):
        return {"type": "input_image", "image_url": self.url(data)} | self.nulls("file_id")

    def tool(self, function):
        return {"type": "function"} | function | self.nulls("strict")

    def system(self, text, items, head):
        if self.rng.random() < 0.5:
            head["instructions"] = text
        else:
            super().system(text, items, head)

    def result(self, said, call_id):
        return {"type": "function_call_output", "call_id": call_id, "output": self.content(said.parts)}

    def reply(self, said, ids):
        reasoning, content = self.words(said)
        thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]}
        items = [thought] if reasoning else []
        if content or not ids:
            items.append({"role": "assistant", "content": content} | self.nulls("type", "status", "phase"))
        for id, call in zip(ids, said.calls, strict=True):
            items.append(
                {"type": "function_call", "call_id": id, "name": "find", "arguments": self.argument_text(call)}
            )
        return items


_WAYS = {Chat: _Chat, Messages: _Messages, Responses: _Responses}
