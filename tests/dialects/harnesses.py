"""The smallest agent loop in each dialect, on the official SDKs with their strict validation of replies."""

import asyncio
import base64
import json
from typing import NamedTuple

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.media import data_url, image_part, text_part

SDK_ERRORS = (openai.APIStatusError, anthropic.APIStatusError)


def call_text(name, **arguments):
    """A call as the test model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Reply(NamedTuple):
    id: str
    reasoning: str
    text: str
    calls: list  # of (id, name, arguments)
    finish: str  # in chat's words
    usage: tuple
    raw: object


class Harness:
    """A part is a text or the bytes of a PNG, and tools are given in chat's form."""

    sdk, url_key, history_field, max_tokens_field = openai.OpenAI, "base_url", "messages", "max_tokens"

    def __init__(self, api, created, *, system=None, tools=(), stream=False):
        self.api, self.rollout = api, created["id"]
        self.system, self.tools, self.stream = system, list(tools), stream
        self.history = []
        self.client = self.sdk(
            base_url=created[self.url_key], api_key=created["api_key"], max_retries=0, _strict_response_validation=True
        )

    @classmethod
    async def open(cls, api, options=None, **settings):
        return cls(api, await api.call("POST", "/rollouts", options or {}), **settings)

    def say(self, *parts):
        self.history.append({"role": "user", "content": self.content(parts)})
        return self

    def content(self, parts):
        if len(parts) == 1 and isinstance(parts[0], str):
            return parts[0]
        return [self.text(part) if isinstance(part, str) else self.image(part) for part in parts]

    text = staticmethod(text_part)

    async def ask(self, *, keep=True, **fields):
        reply, items = await asyncio.to_thread(self.create, self.body() | fields)
        self.history += items if keep else []
        return reply

    async def post(self, headers=None, **fields):
        """Without the SDK. An error raises `Refused`."""
        return await self.api.call("POST", self.url, self.body() | fields, headers=headers)

    @property
    def url(self):
        return f"/rollouts/{self.rollout}/v1/{self.path}"

    async def turns(self):
        return (await self.api.tree(self.rollout))["turns"]

    async def samples(self):
        return await self.api.samples(self.rollout)


class Chat(Harness):
    path = "chat/completions"
    image = staticmethod(image_part)

    def body(self):
        system = [{"role": "system", "content": self.system}] if self.system else []
        return {"model": "m", "messages": system + self.history} | ({"tools": self.tools} if self.tools else {})

    def result(self, call_id, *parts):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": self.content(parts)})

    @staticmethod
    def choice(mode, name=None):
        return {"tool_choice": {"type": "function", "function": {"name": name}} if name else mode}

    @staticmethod
    def one_call(mode):
        return {"tool_choice": mode, "parallel_tool_calls": False}

    @staticmethod
    def schema(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}

    def create(self, body):
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in self.client.chat.completions.create(
                **body, stream=True, stream_options={"include_usage": True}
            ):
                state.handle_chunk(chunk)
            raw = state.current_completion_snapshot
        else:
            raw = self.client.chat.completions.create(**body)
        message, finish = raw.choices[0].message, raw.choices[0].finish_reason
        calls = [
            (call.id, call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()
        ]
        reasoning, usage = (
            getattr(message, "reasoning_content", ""),
            (raw.usage.prompt_tokens, raw.usage.completion_tokens),
        )
        return Reply(raw.id, reasoning, message.content or "", calls, finish, usage, raw), [message.model_dump()]


class Messages(Harness):
    sdk, url_key, path = anthropic.Anthropic, "anthropic_base_url", "messages"

    @staticmethod
    def image(data):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
        return {"type": "image", "source": source}

    def body(self):
        functions = [tool["function"] for tool in self.tools]
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
        ]
        head = {key: value for key, value in (("system", self.system), ("tools", tools)) if value}
        return {"model": "m", "max_tokens": 1000, "messages": self.history} | head

    def result(self, call_id, *parts):
        if self.history[-1]["role"] != "user":
            self.history.append({"role": "user", "content": []})
        self.history[-1]["content"].append(
            {"type": "tool_result", "tool_use_id": call_id, "content": self.content(parts)}
        )

    @staticmethod
    def choice(mode, name=None):
        return {"tool_choice": {"type": "tool", "name": name} if name else {"type": mode.replace("required", "any")}}

    def one_call(self, mode):
        return {"tool_choice": self.choice(mode)["tool_choice"] | {"disable_parallel_tool_use": True}}

    @staticmethod
    def schema(schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def create(self, body):
        if self.stream:
            with self.client.messages.stream(**body) as events:
                raw = events.get_final_message()
        else:
            raw = self.client.messages.create(**body)
        reasoning = "".join(block.thinking for block in raw.content if block.type == "thinking")
        text = "".join(block.text for block in raw.content if block.type == "text")
        calls = [(block.id, block.name, block.input) for block in raw.content if block.type == "tool_use"]
        finish = {"max_tokens": "length", "tool_use": "tool_calls"}.get(raw.stop_reason, "stop")
        reply = Reply(raw.id, reasoning, text, calls, finish, (raw.usage.input_tokens, raw.usage.output_tokens), raw)
        return reply, [{"role": "assistant", "content": [block.model_dump(warnings=False) for block in raw.content]}]


class Responses(Harness):
    path, history_field, max_tokens_field = "responses", "input", "max_output_tokens"
    one_call = staticmethod(Chat.one_call)

    @staticmethod
    def text(text):
        return {"type": "input_text", "text": text}

    @staticmethod
    def image(data):
        return {"type": "input_image", "detail": "auto", "image_url": data_url(data, "image/png")}

    def body(self):
        tools = [{"type": "function", "strict": False} | tool["function"] for tool in self.tools]
        head = {key: value for key, value in (("instructions", self.system), ("tools", tools)) if value}
        return {"model": "m", "input": self.history} | head

    def result(self, call_id, *parts):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": self.content(parts)})

    @staticmethod
    def choice(mode, name=None):
        return {"tool_choice": {"type": "function", "name": name} if name else mode}

    @staticmethod
    def schema(schema):
        return {"text": {"format": {"type": "json_schema", "name": "answer", "schema": schema}}}

    def create(self, body):
        if self.stream:
            with self.client.responses.stream(**body) as stream:
                events = list(stream)
            raw = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == raw.output_text
            done = [event.item.id for event in events if event.type == "response.output_item.done"]
            assert done == [item.id for item in raw.output]
        else:
            raw = self.client.responses.create(**body)
        reasoning = "".join(part.text for item in raw.output if item.type == "reasoning" for part in item.content)
        calls = [(i.call_id, i.name, json.loads(i.arguments)) for i in raw.output if i.type == "function_call"]
        finish = "length" if raw.status == "incomplete" else "tool_calls" if calls else "stop"
        usage = (raw.usage.input_tokens, raw.usage.output_tokens)
        reply = Reply(raw.id, reasoning, raw.output_text, calls, finish, usage, raw)
        return reply, [item.model_dump(warnings=False) for item in raw.output]


HARNESSES = (Chat, Messages, Responses)
