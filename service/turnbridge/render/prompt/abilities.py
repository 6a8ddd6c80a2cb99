"""Find out what a template can do by trying it, and refuse tools and template arguments that it cannot take."""

from collections.abc import Collection
from itertools import product
from typing import Annotated, Any, Literal, get_args

import msgspec
import regex
from msgspec import Meta, Struct, structs

from turnbridge.chat import Attachment, Message, Modality, Role, Setup
from turnbridge.errors import InvalidRequest, StartupError, UnsupportedContent
from turnbridge.render.prompt.template import (
    ANSWER,
    CALLING,
    FIRST,
    REPLY,
    RESULT,
    SECOND,
    THIRD,
    USER,
    MessageDict,
    MessageFormat,
    Template,
    TemplateFailure,
    sample_call,
    sample_tool,
)
from turnbridge.render.vocab import spelling_pattern

ROLES: tuple[Role, ...] = get_args(Role)
RESERVED_KWARGS = frozenset(
    {
        *("messages", "tools", "add_generation_prompt", "bos_token", "eos_token"),
        *("chat_template", "conversations", "continue_final_message", "return_assistant_tokens_mask", "tokenize"),
        *("raise_exception", "strftime_now", "namespace", "dict", "range", "self"),
    }
)


class Abilities(Struct, frozen=True):
    format: MessageFormat
    roles: frozenset[Role]
    verbatim_roles: frozenset[Role]
    """The roles whose text keeps the whitespace at its ends."""
    media: frozenset[tuple[Role, Modality]]
    prints_tools: bool
    max_calls: int | None
    """How many calls one assistant message may hold. None is any number."""
    sorts_results: bool
    """Whether the template itself puts tool results in the order of their calls."""
    prints_call_ids: bool
    """Whether a call and its result both show the call's id."""


def probe(template: Template, media_tokens: dict[Modality, str]) -> Abilities:
    format = _probe_format(template)
    roles = format.string_roles | format.list_roles

    def text_of(*messages: Message) -> str:
        return template.try_render(format.entries(messages), Setup())

    def shown(role: Role, *parts: str | Attachment) -> str:
        return text_of(*_conversation(Message(role, parts, call_id="call_0")))

    two_calls = Message("assistant", calls=(sample_call(FIRST), sample_call(SECOND, "call_1")))
    one_call = text_of(USER, Message("assistant", calls=(sample_call(FIRST),)), *([RESULT] if "tool" in roles else []))
    both = text_of(USER, two_calls, Message("tool", (THIRD,), call_id="call_1"), Message("tool", (REPLY,)))
    return Abilities(
        format=format,
        roles=roles,
        verbatim_roles=frozenset(role for role in roles if f"   {FIRST}   " in shown(role, f"   {FIRST}   ")),
        media=frozenset(
            (role, modality)
            for role, (modality, token) in product(format.list_roles, media_tokens.items())
            if shown(role, Attachment(modality, ""), "And?").count(token) == 1
        ),
        prints_tools=FIRST in template.try_render(format.entries([USER]), Setup([sample_tool(f"f{FIRST}")])),
        max_calls=None if SECOND in both else int(FIRST in one_call),
        sorts_results=0 <= both.find(REPLY) < both.find(THIRD),
        prints_call_ids=both.count(format.entries([two_calls])[0]["tool_calls"][1]["id"]) > 1,
    )


def find_turn_end(template: Template, format: MessageFormat, added: Collection[str], known: Collection[str]) -> str:
    """The token that ends a reply: the first of `known` that follows one, or else the last token that closes it."""
    reply = Message("assistant", (REPLY,))
    followed = template.try_render(format.entries([USER, reply, Message("user", (FIRST,))]), Setup())
    last = template.try_render(format.entries([USER, reply]), Setup(), generation_prompt=False)
    pattern = spelling_pattern([token for token in added if token.strip()])
    between: list[str] = pattern.findall(followed.partition(REPLY)[2].partition(FIRST)[0])
    closing = [token for token in between if token in last.partition(REPLY)[2]]
    if last == template.try_render(format.entries([USER, reply]), Setup()):
        del closing[1:]  # the rest is a generation prompt that the template always prints
    candidates = [token for token in between if token in known] or closing[-1:] or between
    if not candidates:
        raise StartupError("The chat template puts no added token after a reply, so nothing can end a turn.")
    return candidates[0]


def find_reasoning_close(template: Template, format: MessageFormat, tag: str, pattern: regex.Pattern[str]) -> str:
    """What the template prints between a reply's reasoning and its answer, or `tag` if it prints no reasoning."""
    entries = format.entries([USER, Message("assistant", (REPLY,), reasoning=FIRST)])
    thinking = Setup(template_kwargs={"enable_thinking": True, "thinking": True})
    between, found, _ = (
        template.try_render(entries, thinking, generation_prompt=False).partition(FIRST)[2].partition(REPLY)
    )
    return between if found and pattern.search(between) else tag


def _conversation(message: Message) -> list[Message]:
    """The shortest conversation in which a message of this role is in its usual place."""
    return {
        "system": [message, USER],
        "user": [message],
        "assistant": [USER, message, USER],
        "tool": [USER, CALLING, message],
    }[message.role]


def _probe_format(template: Template) -> MessageFormat:
    format = MessageFormat()
    for role in ("user", "assistant", "system"):
        format = _with_role(template, format, role)
        if role != "system" and role not in format.string_roles | format.list_roles:
            raise StartupError(f"The chat template cannot render {role} messages: {_failure(template)}")
    return _with_role(template, _with_calls(template, format), "tool")


def _with_role(template: Template, format: MessageFormat, role: Role) -> MessageFormat:
    def shown(content: str | list[MessageDict]) -> str:
        messages = _conversation(subject := Message(role, call_id="call_0"))
        entries = format.entries(messages)
        entries[messages.index(subject)]["content"] = content
        return template.try_render(entries, Setup())

    # A template that prints a list as it stands shows the key that it should have ignored.
    listed = shown([{"type": "text", "text": FIRST, "unread": THIRD}, {"type": "text", "text": SECOND}])
    takes_string = FIRST in shown(FIRST)
    if FIRST in listed and THIRD not in listed and (SECOND in listed or not takes_string):
        format = structs.replace(format, list_roles=format.list_roles | {role})
    if takes_string:
        format = structs.replace(format, string_roles=format.string_roles | {role})
    return format


def _with_calls(template: Template, format: MessageFormat) -> MessageFormat:
    calling = Message("assistant", calls=(sample_call(FIRST),))

    def shown(candidate: MessageFormat) -> str:
        return template.try_render(candidate.entries([USER, calling]), Setup(), generation_prompt=False)

    for short_ids in (False, True):
        as_object = structs.replace(format, short_ids=short_ids)
        takes_object = FIRST in shown(as_object)
        takes_text = calling.calls[0].arguments in shown(structs.replace(as_object, object_arguments=False))
        if takes_object or takes_text:
            return structs.replace(as_object, object_arguments=takes_object, text_arguments=takes_text)
    return format


def _failure(template: Template) -> str:
    try:
        template.render(MessageFormat(string_roles=frozenset(ROLES)).entries([USER, ANSWER, USER]), Setup())
    except TemplateFailure as failure:
        return str(failure)
    return "their text is not in its output."


class Parameters(Struct):
    properties: dict[str, dict[str, Any] | bool] | None = None
    required: list[str] | None = None


class Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    parameters: Parameters | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


def check_setup(setup: Setup, template: Template, abilities: Abilities, parses_calls: bool) -> None:
    for key in setup.template_kwargs:
        if key in RESERVED_KWARGS or key in template.named_tokens:
            raise InvalidRequest(f"template_kwargs cannot set {key!r}: the renderer does.", "template_kwargs")
    _check_tools(setup.tools)
    if setup.tools and not abilities.prints_tools:
        raise UnsupportedContent(
            "The model's chat template does not print tools, so the model would never see them. "
            "Start the service with --chat-template FILE to use one that does.",
            "tools",
        )
    if setup.tools and not parses_calls:
        raise UnsupportedContent(
            "There is no parser for this model's tool calls. Start the service with --profile FILE, where FILE has a "
            "response_template with a tool_calls field: see docs/models.md.",
            "tools",
        )

    def attempt(tools: list[dict[str, Any]], param: str) -> None:
        try:
            template.render(abilities.format.entries([USER]), Setup(tools, setup.template_kwargs))
        except TemplateFailure as failure:
            for index, tool in enumerate(tools if len(tools) > 1 else []):
                attempt([tool], f"tools[{index}]")
            raise InvalidRequest(f"The model's chat template refuses {param}: {failure}", param) from failure

    if setup.template_kwargs:
        attempt([], "template_kwargs")
    if setup.tools:
        attempt(setup.tools, "tools" if len(setup.tools) > 1 else "tools[0]")


def _check_tools(tools: list[dict[str, Any]]) -> None:
    names = set()
    for index, tool in enumerate(tools):
        try:
            name = msgspec.convert(tool, Tool).function.name
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"This is not a function tool in OpenAI's form: {error}", f"tools[{index}]") from error
        if name in names:
            raise InvalidRequest(f"Two tools are named {name!r}.", f"tools[{index}]")
        names.add(name)
