"""One rollout's client in each dialect. Each takes tails in OpenAI's chat form and keeps the history as agents do."""

import time

import msgspec

from benchmarks.processes import Invalid


class Harness:
    """`turn` gives the seconds from sending a request to having its whole reply."""

    def __init__(self, server, rollout, tools, stream=False):
        self.server, self.rollout, self.tools, self.stream = server, rollout, tools, stream
        self.call_id = None
        self.num_prompt_tokens = self.num_sampled = 0
        self.history = []
        self.options = {}  # more keys for each request

    async def turn(self, tail):
        url, body = self._request(tail)
        data = msgspec.json.encode(
            {key: value for key, value in (body | self.options).items() if value or key == "parent"}
        )
        started = time.perf_counter()
        received = await self.server.send("POST", url, data, {"Authorization": f"Bearer {self.rollout.api_key}"})
        seconds = time.perf_counter() - started
        self.num_prompt_tokens, num_sampled = self._read(
            self._join(_events(received)) if self.stream else _decode(received)
        )
        self.num_sampled += num_sampled
        return seconds

    def _url(self, path):
        return self.rollout.base_url + path


_decode = msgspec.json.decode


def _events(body):
    events = [_decode(line[6:]) for line in body.split(b"\n") if line.startswith(b"data: {")]
    if events[-1].get("error"):
        raise Invalid(f"a stream failed: {events[-1]}")
    return events


class Native(Harness):
    parent = None

    def _request(self, tail):
        return f"/rollouts/{self.rollout.id}/turns", {"parent": self.parent, "messages": tail, "stream": self.stream}

    def _join(self, events):
        return events[-1]

    def _read(self, turn):
        self.parent = turn["id"]
        self.call_id = turn["message"]["tool_calls"][0]["id"] if self.tools else None
        return turn["usage"]["prompt_tokens"], turn["usage"]["completion_tokens"]


class Chat(Harness):
    def _request(self, tail):
        self.history += tail
        body = {"model": "policy", "messages": self.history, "tools": self.tools, "stream": self.stream}
        return self._url("/chat/completions"), body | {"stream_options": self.stream and {"include_usage": True}}

    def _join(self, events):
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        message = {"role": "assistant", "content": "".join(delta.get("content") or "" for delta in deltas)}
        if calls := [call for delta in deltas for call in delta.get("tool_calls") or []]:
            arguments = "".join(call["function"].get("arguments") or "" for call in calls)
            function = {"name": calls[0]["function"]["name"], "arguments": arguments}
            message["tool_calls"] = [{"id": calls[0]["id"], "type": "function", "function": function}]
        return {"choices": [{"message": message}], "usage": events[-1]["usage"]}

    def _read(self, completion):
        self.history.append(message := completion["choices"][0]["message"])
        self.call_id = message["tool_calls"][0]["id"] if self.tools else None
        return completion["usage"]["prompt_tokens"], completion["usage"]["completion_tokens"]

    def drop_images(self, keep):
        """Puts a note in place of each image but the last `keep`."""
        contents = [message["content"] for message in self.history if isinstance(message["content"], list)]
        for content in contents[: max(len(contents) - keep, 0)]:
            content[0] = {"type": "text", "text": "[screenshot omitted]"}


class Messages(Harness):
    """Anthropic's dialect, for text."""

    system = None

    def _request(self, tail):
        for message in tail:
            content = message["content"]
            if message["role"] == "system":
                self.system = content
                continue
            if message["role"] == "tool":
                content = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}]
            self.history.append({"role": "user", "content": content})
        functions = [tool["function"] for tool in self.tools or []]
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
        ]
        body = {"model": "policy", "max_tokens": 4096, "system": self.system, "messages": self.history}
        return self._url("/messages"), body | {"tools": tools, "stream": self.stream}

    def _join(self, events):
        blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
        for index, block in enumerate(blocks):
            deltas = [event["delta"] for event in events if "delta" in event and event.get("index") == index]
            if block["type"] == "text":
                block["text"] += "".join(delta["text"] for delta in deltas)
            else:
                block["input"] = _decode("".join(delta["partial_json"] for delta in deltas))
        return {"content": blocks, "usage": events[0]["message"]["usage"] | events[-2]["usage"]}

    def _read(self, message):
        self.history.append({"role": "assistant", "content": message["content"]})
        self.call_id = message["content"][-1]["id"] if self.tools else None
        return message["usage"]["input_tokens"], message["usage"]["output_tokens"]


class Responses(Harness):
    """OpenAI's Responses dialect, for text, with the whole history in each request."""

    def _request(self, tail):
        self.history += [
            {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            if message["role"] == "tool"
            else message
            for message in tail
        ]
        tools = [{"type": "function", **tool["function"]} for tool in self.tools or []]
        return self._url("/responses"), {
            "model": "policy",
            "input": self.history,
            "tools": tools,
            "stream": self.stream,
        }

    def _join(self, events):
        return events[-1]["response"]

    def _read(self, response):
        self.history += response["output"]
        self.call_id = response["output"][-1]["call_id"] if self.tools else None
        return response["usage"]["input_tokens"], response["usage"]["output_tokens"]


DIALECTS = {"native": Native, "chat": Chat, "messages": Messages, "responses": Responses}
