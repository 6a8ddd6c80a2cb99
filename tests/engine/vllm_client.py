"""A plain client of vLLM's own routes, which shares no code with the service's."""

import base64
import io
import json
import secrets

import aiohttp
import numpy as np

from tests.support import media

GENERATE = "/inference/v1/generate"

IM_END, END_OF_TEXT = 151645, 151643
VISION_START, VISION_END, IMAGE_PAD, VIDEO_PAD, AUDIO_PAD = 151652, 151653, 151655, 151656, 151675
IMAGE = [VISION_START, IMAGE_PAD, VISION_END]
VIDEO = [VISION_START, VIDEO_PAD, VISION_END]
AUDIO = [151669, AUDIO_PAD, 151670]
TEXT = [872, 198, 9707, 1879]


def forcing(token_ids):
    """Sampling parameters under which any model gives these tokens."""
    return {"structured_outputs": {"grammar": "root ::= " + " ".join(f"Token({token})" for token in token_ids)}}


def part(modality, data=None, uuid=None):
    fields = {"type": f"{modality}_url", "url": data and media.data_url(data, f"{modality}/any"), "uuid": uuid}
    return {name: value for name, value in fields.items() if value}


def new_uuid():
    return secrets.token_hex(8)


class Reply:
    """A whole reply, or a stream's events. `code` is an error's status, even if it came inside a 200."""

    def __init__(self, status, text):
        self.status, self.text = status, text
        if text.startswith("data: "):
            *events, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
            assert done == "[DONE]"
            self.events = [json.loads(event) for event in events]
        else:
            self.events = [json.loads(text)]
        self.body, self.error = self.events[0], self.events[-1].get("error")
        self.choices = [choice for event in self.events for choice in event.get("choices", [])]

    def __repr__(self):
        return f"<{self.status} {self.text[:600]}>"

    def refused(self, code, message):
        return bool(self.error) and self.error["code"] == code and message in self.error["message"]

    @property
    def prompt(self):
        return self.body["prompt_token_ids"]

    @property
    def token_ids(self):
        return [token for choice in self.choices for token in choice["token_ids"]]

    @property
    def logprobs(self):
        return [entry["logprob"] for choice in self.choices for entry in (choice["logprobs"] or {}).get("content", [])]

    @property
    def ending(self):
        return self.choices[-1]["finish_reason"], self.choices[-1]["stop_reason"]

    @property
    def rows(self):
        return np.load(io.BytesIO(base64.b64decode(self.choices[-1]["routed_experts"])))

    def covered(self, modality):
        """The tokens of each of a modality's ranges."""
        ranges = self.body["mm_placeholders"][modality]
        return [self.prompt[place["offset"] : place["offset"] + place["length"]] for place in ranges]


class Vllm:
    def __init__(self, url, api_key=None):
        self.url = url
        self.session = aiohttp.ClientSession(
            url,
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            connector=aiohttp.TCPConnector(force_close=True),  # after a 500, vLLM closes the connection unannounced
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await self.session.close()

    async def get(self, path):
        async with self.session.get(path, raise_for_status=True) as response:
            return await response.text()

    async def post(self, path, body=None):
        async with self.session.post(path, json=body) as response:
            return Reply(response.status, await response.text())

    @staticmethod
    def request(token_ids, *parts, stream=False, model=None, **params):
        params = {"max_tokens": 2, "logprobs": 0, "ignore_eos": "structured_outputs" not in params} | params
        body = {"token_ids": token_ids, "return_token_ids": True, "stream": stream, "sampling_params": params}
        return body | ({"content_parts": parts} if parts else {}) | ({"model": model} if model else {})

    async def generate(self, token_ids, *parts, **options):
        return await self.post(GENERATE, self.request(token_ids, *parts, **options))

    async def begin(self, token_ids, **params):
        """Start a stream and wait for its first token. Returns a function that reads the rest, and the response."""
        response = await self.session.post(GENERATE, json=self.request(token_ids, stream=True, **params))
        first = await response.content.readuntil(b"\n\n")

        async def finish():
            return Reply(response.status, (first + await response.content.read()).decode())

        return finish, response

    async def metric(self, name):
        lines = (await self.get("/metrics")).splitlines()
        (line,) = (line for line in lines if line.startswith(name + "{") and 'engine="0"' in line)
        return float(line.split()[-1])

    async def chat_prompt(self, messages, **fields):
        """The expanded prompt that vLLM's own chat route builds."""
        body = {"messages": messages, "max_tokens": 1, "top_k": 5, "return_token_ids": True, **fields}
        reply = await self.post("/v1/chat/completions", body)
        assert reply.status == 200, reply
        return reply.prompt
