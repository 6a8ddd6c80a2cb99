"""A chat template, and messages in the form that it takes."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import jinja2
import msgspec
from msgspec import Struct
from transformers.utils.chat_template_utils import _compile_jinja_template

from turnbridge.chat import Call, Message, Role, Setup
from turnbridge.errors import InvalidRequest
from turnbridge.render.vocab import BREAK, random_marker

MessageDict = dict[str, Any]
"""A message as a template reads it."""

SHORT_ID_LENGTH = 9

REPLY = random_marker()
"""Stands for the parent turn's reply."""
LABEL = random_marker()
"""Starts the labels that are put on both sides of a message's text to find it in the output."""
LITERAL = random_marker()
"""Stands on both sides of each control token in a template's own source."""
FIRST, SECOND, THIRD = (f"{LABEL}{n}" for n in range(3))
"""Texts to look for in the output of a trial render."""


def sample_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": "What to find."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def sample_call(query: str, id: str = "call_0", name: str = "search") -> Call:
    return Call(id, name, f'{{"query": "{query}"}}')


# The pieces of the short conversations that test a template, and that stand in for a history.
TOOL = sample_tool("search")
USER = Message("user", ("Hello.",))
ANSWER = Message("assistant", ("Hi.",))
CALLING = Message("assistant", calls=(sample_call("it"),))
RESULT = Message("tool", ("Found.",), call_id="call_0")


class TemplateFailure(Exception):
    """The template raised, on purpose or not."""


@lru_cache(maxsize=256)
def _compiled(source: str) -> jinja2.Template:
    """In a copy of transformers' sandbox, with its filters and functions. Reading attributes is most of a render.

    The two shortcuts give what the sandbox would. transformers' own `render` also copies its input into plain JSON
    types, which ours has already.
    """
    sandbox = _compile_jinja_template("").environment.overlay()
    read_attribute, is_safe, of_dict = sandbox.getattr, sandbox.is_safe_attribute, frozenset(dir(dict))
    verdicts: dict[tuple[type, str], bool] = {}

    def read_key_first(value: Any, name: str) -> Any:
        if type(value) is not dict or name in of_dict:
            return read_attribute(value, name)
        return value[name] if name in value else sandbox.undefined(obj=value, name=name)

    def is_safe_for_type(value: Any, name: str, attribute: Any) -> bool:
        if (key := (type(value), name)) not in verdicts:
            verdicts[key] = is_safe(value, name, attribute)
        return verdicts[key]

    sandbox.getattr, sandbox.is_safe_attribute = read_key_first, is_safe_for_type
    template: jinja2.Template = sandbox.from_string(source)
    template.globals = dict(template.globals)  # each render copies them, which is slow for a `ChainMap`
    return template


class Template(Struct, frozen=True):
    source: str
    named_tokens: dict[str, str]
    apply: Callable[..., Any] | None = None
    """The `apply_chat_template` of a tokenizer that has its own. Kimi's prepares the tools for the template."""

    def render(self, entries: list[MessageDict], setup: Setup, *, generation_prompt: bool = True) -> str:
        variables: dict[str, Any] = self.named_tokens | setup.template_kwargs
        # Some templates read reasoning as `thinking`. Newer versions of transformers add that name themselves.
        entries = [{"thinking": e["reasoning_content"]} | e if "reasoning_content" in e else e for e in entries]
        variables |= {"tools": list(setup.tools) or None, "add_generation_prompt": generation_prompt}
        try:
            if self.apply:
                return str(self.apply(entries, tokenize=False, chat_template=self.source, **variables))
            return _compiled(self.source).render({"messages": entries, "documents": None} | variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateFailure(str(error).replace(BREAK, "").replace(LITERAL, "")[:500]) from error

    def try_render(self, entries: list[MessageDict], setup: Setup, *, generation_prompt: bool = True) -> str:
        """The text, or nothing if the template raises."""
        try:
            return self.render(entries, setup, generation_prompt=generation_prompt)
        except TemplateFailure:
            return ""


class Unanswered:
    """A message's calls that have no result yet."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = dict(enumerate(calls))
        self._places: dict[str | None, list[int]] = defaultdict(list)  # last first, and under None those of all
        for at, call in reversed(self._calls.items()):
            self._places[call.id].append(at)
            self._places[None].append(at)

    def take(self, id: str | None) -> Call | None:
        """The first with this id. A result with no id answers the first of all."""
        places = self._places[id or None]
        while places:
            if call := self._calls.pop(places.pop(), None):
                return call
        return None


class MessageFormat(Struct, frozen=True):
    """How one template wants its messages."""

    string_roles: frozenset[Role] = frozenset()
    list_roles: frozenset[Role] = frozenset()
    """The roles whose content may be a string, and those whose content may be a list of parts."""
    object_arguments: bool = True
    text_arguments: bool = False
    short_ids: bool = False

    def new_call_id(self, seed: str) -> str:
        digest = hashlib.sha256(seed.encode()).hexdigest()
        return digest[:SHORT_ID_LENGTH] if self.short_ids else f"call_{digest[:24]}"

    def entries(self, messages: Iterable[Message], open_calls: Sequence[Call] = ()) -> list[MessageDict]:
        """`open_calls` are those of the reply that the messages follow."""
        entries, unanswered = [], Unanswered(open_calls)
        for message in messages:
            entry: MessageDict = {"role": message.role, "content": self._content(message)}
            if message.name:
                entry["name"] = message.name
            if message.reasoning:
                entry["reasoning_content"] = message.reasoning
            if message.calls:
                entry["tool_calls"] = [self._call(call, message.origin) for call in message.calls]
                unanswered = Unanswered(message.calls)
            if message.role == "tool":
                entry = self._answered(message, unanswered) | entry
            entries.append(entry)
        return entries

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        parts = message.parts or ("",)
        texts = [part for part in parts if isinstance(part, str)]
        fits_string = len(texts) == len(parts) and (len(parts) == 1 or message.role not in self.list_roles)
        if fits_string and message.role in self.string_roles:
            return "\n".join(texts)  # as vLLM joins them
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": part.modality} for part in parts]

    def _answered(self, result: Message, unanswered: Unanswered) -> MessageDict:
        if (call := unanswered.take(result.call_id)) is None:
            return {"tool_call_id": self._id(result.call_id or "")}
        return {"tool_call_id": self._id(call.id), "name": call.name}

    def _id(self, id: str) -> str:
        fits = not self.short_ids or (len(id) == SHORT_ID_LENGTH and id.isalnum())
        return id if fits else self.new_call_id(id)

    def _call(self, call: Call, origin: str) -> MessageDict:
        function = {"name": call.name, "arguments": self._arguments(call, origin)}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _arguments(self, call: Call, origin: str) -> str | dict[str, Any]:
        text = call.arguments if call.arguments.strip() else "{}"
        if not self.object_arguments:
            return text
        try:
            return msgspec.json.decode(text, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            if self.text_arguments:
                return text
            raise InvalidRequest(
                f"The arguments of the call to {call.name!r} must be a JSON object for this chat template: {error}",
                origin or None,
            ) from error
