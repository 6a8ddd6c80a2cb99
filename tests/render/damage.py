"""Well-formed replies in every shipped call format, and the same replies with tags dropped or doubled."""

import json
import re
from functools import cache

from tests.render import conformance
from tests.render.chats import ROOM, WITH_TOOLS, assistant, call, parse, user, whole_text
from turnbridge.chat import Setup

# One template for each profile that reads calls.
TEMPLATES = {
    "hermes": "qwen3_v2",
    "qwen-xml": "qwen3_8",
    "glm-calls": "glm5",
    "gpt-oss": "gptoss",
    "gemma4": "gemma4_v10",
    "llama3": "llama3_2",
    "mistral-json": "mistral_nemo",
    "mistral": "mistral_large_4",
    "deepseek-v3": "deepseekv3_v2",
    "deepseek-v3.1": "deepseekv3_v5",
    "deepseek-v4": "deepseekv4_1_flash",
    "granite": "granite 3.1",
    "lfm2": "lfm2_2_5",
    "inkling": "inkling",
    "muse": "muse_spark",
    "minicpm5": "minicpm5",
    "llama4-calls": "Llama 4 (transformers' template)",
    "kimi": "Kimi K2 (stand-in template)",
}
TAG = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")
CALLS = [("lookup", {"code": "alpha", "limit": 3, "exact": True}), ("weather", {"city": "Oslo"})]


def calls(reply):
    return [(each.name, json.loads(each.arguments)) for each in reply.calls]


def is_reported(reply):
    return any(error.kind == "malformed" for error in reply.call_errors)


class Written:
    """A reply with calls, as a profile's template prints it. `pieces` alternates between text and tags."""

    def __init__(self, profile, wanted=CALLS):
        subject = conformance.Subject(TEMPLATES[profile])
        self.renderer = renderer = subject.renderer
        self.calls = wanted[: renderer.abilities.max_calls or None]
        setup = Setup(subject.tools, conformance.KWARGS[2])
        made = [call(number, name, **arguments) for number, (name, arguments) in enumerate(self.calls)]
        prompt = whole_text(subject.tokenizer, setup, [user("Go")], ["Go"])
        messages = [user("Go"), subject.as_sampled(assistant(reasoning="Hm.", calls=made))]
        whole = whole_text(subject.tokenizer, setup, messages, ["Go"], generation_prompt=False)
        # DeepSeek's prompt opens reasoning that its history leaves out.
        text = whole.removeprefix(prompt).removeprefix(prompt.removesuffix("<think>"))
        if profile == "granite":  # its template prints no calls
            text = "<|tool_call|>" + json.dumps([{"name": name, "arguments": each} for name, each in self.calls])
        stops = renderer.pieces(renderer.stop_token_ids)
        self.stop = min(stops, key=lambda stop: (text + stops[0] + stop).index(stop))
        self.pieces = TAG.split(text.partition(self.stop)[0])
        self.tags = range(1, len(self.pieces), 2)
        self.tail = renderer.render(setup, [user("Go")], None, max_tokens=ROOM)

    def text(self, counts):
        """`counts` says how often the tag at each index is written, if not once."""
        return "".join(piece * counts.get(at, 1) for at, piece in enumerate(self.pieces))

    def single_faults(self):
        return [self.text({at: count}) for at in self.tags for count in (0, 2)]

    def read(self, text):
        """Parse `text`, whole and token by token."""
        ids = self.renderer.encode(text + self.stop)
        reply = parse(self.renderer, ids, WITH_TOOLS, self.tail)
        assert reply == parse(self.renderer, ids, WITH_TOOLS, self.tail, sizes=[1] * len(ids))
        return reply


written = cache(Written)
