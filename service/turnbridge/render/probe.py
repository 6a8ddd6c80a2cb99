"""Find out what a template can do by trying it."""

from collections.abc import Collection
from itertools import product
from typing import Any, get_args

from msgspec import Struct, structs

from turnbridge.chat import Attachment, Call, Message, Modality, Role, Setup
from turnbridge.errors import StartupError
from turnbridge.render.markers import BODY, REPLY
from turnbridge.render.shield import spelling_pattern
from turnbridge.render.template import Entry, Form, Template, TemplateFailure

ROLES: tuple[Role, ...] = get_args(Role)
FIRST, SECOND, THIRD = (f"{BODY}{n}" for n in range(3))
USER = Message("user", ("Hello.",))
ANSWER = Message("assistant", ("Hi.",))


def tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": "What to find."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def call(value: str, id: str = "call_0") -> Call:
    return Call(id, "search", f'{{"query": "{value}"}}')


CALLING = Message("assistant", calls=(call("it"),))
RESULT = Message("tool", ("Found.",), call_id="call_0")


class Abilities(Struct, frozen=True):
    form: Form
    roles: frozenset[Role]
    verbatim_roles: frozenset[Role]
    """Those whose outer whitespace is kept."""
    media: frozenset[tuple[Role, Modality]]
    prints_tools: bool
    max_calls: int | None
    """In one assistant message. None is any number."""
    sorts_results: bool
    """Whether tool results are put in the order of their calls."""
    prints_call_ids: bool
    """Whether a call and its result both show the call's id."""


def probe(template: Template, media_tokens: dict[Modality, str]) -> Abilities:
    form = _probe_form(template)
    roles = form.string_roles | form.list_roles

    def text_of(*messages: Message) -> str:
        return template.attempt(form.entries(messages), Setup())

    def shown(role: Role, *parts: str | Attachment) -> str:
        return text_of(*_conversation(Message(role, parts, call_id="call_0")))

    two_calls = Message("assistant", calls=(call(FIRST), call(SECOND, "call_1")))
    one_call = text_of(USER, Message("assistant", calls=(call(FIRST),)), *([RESULT] if "tool" in roles else []))
    both = text_of(USER, two_calls, Message("tool", (THIRD,), call_id="call_1"), Message("tool", (REPLY,)))
    return Abilities(
        form=form,
        roles=roles,
        verbatim_roles=frozenset(role for role in roles if f"   {FIRST}   " in shown(role, f"   {FIRST}   ")),
        media=frozenset(
            (role, modality)
            for role, (modality, token) in product(form.list_roles, media_tokens.items())
            if shown(role, Attachment(modality, ""), "And?").count(token) == 1
        ),
        prints_tools=FIRST in template.attempt(form.entries([USER]), Setup([tool(f"f{FIRST}")])),
        max_calls=None if SECOND in both else int(FIRST in one_call),
        sorts_results=0 <= both.find(REPLY) < both.find(THIRD),
        prints_call_ids=both.count(form.entries([two_calls])[0]["tool_calls"][1]["id"]) > 1,
    )


def find_turn_end(template: Template, form: Form, added: Collection[str], known: Collection[str]) -> str:
    """The token that ends a reply: the first of `known` that follows one, or else the last token that closes it."""
    reply = Message("assistant", (REPLY,))
    followed = template.attempt(form.entries([USER, reply, Message("user", (FIRST,))]), Setup())
    last = template.attempt(form.entries([USER, reply]), Setup(), generation_prompt=False)
    pattern = spelling_pattern([token for token in added if token.strip()])
    between: list[str] = pattern.findall(followed.partition(REPLY)[2].partition(FIRST)[0])
    closing = [token for token in between if token in last.partition(REPLY)[2]]
    if last == template.attempt(form.entries([USER, reply]), Setup()):
        del closing[1:]  # the rest is a generation prompt that the template always prints
    candidates = [token for token in between if token in known] or closing[-1:] or between
    if not candidates:
        raise StartupError("The chat template puts no added token after a reply, so nothing can end a turn.")
    return candidates[0]


def _conversation(message: Message) -> list[Message]:
    """The shortest conversation in which a message of this role is in its usual place."""
    return {
        "system": [message, USER],
        "user": [message],
        "assistant": [USER, message, USER],
        "tool": [USER, CALLING, message],
    }[message.role]


def _probe_form(template: Template) -> Form:
    form = Form()
    for role in ("user", "assistant", "system"):
        form = _with_role(template, form, role)
        if role != "system" and role not in form.string_roles | form.list_roles:
            raise StartupError(f"The chat template cannot render {role} messages: {_failure(template)}")
    return _with_role(template, _with_calls(template, form), "tool")


def _with_role(template: Template, form: Form, role: Role) -> Form:
    def shown(content: str | list[Entry]) -> str:
        messages = _conversation(subject := Message(role, call_id="call_0"))
        entries = form.entries(messages)
        entries[messages.index(subject)]["content"] = content
        return template.attempt(entries, Setup())

    # A template that prints a list as it stands shows the key that it should have ignored.
    listed = shown([{"type": "text", "text": FIRST, "unread": THIRD}, {"type": "text", "text": SECOND}])
    takes_string = FIRST in shown(FIRST)
    if FIRST in listed and THIRD not in listed and (SECOND in listed or not takes_string):
        form = structs.replace(form, list_roles=form.list_roles | {role})
    if takes_string:
        form = structs.replace(form, string_roles=form.string_roles | {role})
    return form


def _with_calls(template: Template, form: Form) -> Form:
    calling = Message("assistant", calls=(call(FIRST),))

    def shown(candidate: Form) -> str:
        return template.attempt(candidate.entries([USER, calling]), Setup(), generation_prompt=False)

    for short_ids in (False, True):
        as_object = structs.replace(form, short_ids=short_ids)
        takes_object = FIRST in shown(as_object)
        takes_text = calling.calls[0].arguments in shown(structs.replace(as_object, object_arguments=False))
        if takes_object or takes_text:
            return structs.replace(as_object, object_arguments=takes_object, text_arguments=takes_text)
    return form


def _failure(template: Template) -> str:
    try:
        template.render(Form(string_roles=frozenset(ROLES)).entries([USER, ANSWER, USER]), Setup())
    except TemplateFailure as failure:
        return str(failure)
    return "their text is not in its output."
