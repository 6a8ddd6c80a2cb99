"""Render the text that follows a reply, at a cost that does not grow with the history.

A short conversation stands in for the history. It ends in a marked reply, and the tail is what follows the mark.
"""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

import msgspec
from msgspec import Struct, structs

from turnbridge.chat import Attachment, Message, Modality, Setup
from turnbridge.render.prompt.abilities import Abilities
from turnbridge.render.prompt.escape import Escaper, EscapingTemplate
from turnbridge.render.prompt.template import (
    ANSWER,
    CALLING,
    FIRST,
    LABEL,
    REPLY,
    RESULT,
    TOOL,
    USER,
    MessageDict,
    Template,
    TemplateFailure,
    sample_call,
    sample_tool,
)
from turnbridge.render.types import Carry, Previous
from turnbridge.render.vocab import spelling_pattern

SWITCH = re.compile(r"""["']([^"'\s]+)["'] +(?:not +)?in """)
"""A string that a template looks for."""


class Dependencies(Struct, frozen=True):
    """Which facts about the history change a tail's text, under one set of `template_kwargs`."""

    tool_list: bool
    tool_presence: bool
    media_count: bool
    earlier_results: bool


class Context(Struct, frozen=True):
    """What a tail is rendered with: the stand-in history, which is empty at a root, and an escaped setup."""

    entries: list[MessageDict]
    setup: Setup
    previous: Previous | None


class StandInHistory:
    def __init__(
        self, template: Template, abilities: Abilities, closes: Collection[str], escaper: Escaper, reasoning_close: str
    ) -> None:
        self._template = template
        self._abilities = abilities
        self._format = abilities.format
        self._escaper = escaper
        self._escaping = EscapingTemplate(template, escaper, self._format.entries([USER, ANSWER, USER]))
        self.reasoning_close = reasoning_close
        self._close = spelling_pattern(closes)
        self._dependencies = lru_cache(maxsize=64)(self._probe_dependencies)
        after = self._after([USER], ANSWER, [USER], Setup())
        close = self._close.search(after)
        self._plain_close = after[: close.end()] if close else ""
        self.switches = self._probe_switches()

    def context(self, setup: Setup, messages: Sequence[Message], previous: Previous | None) -> Context:
        kwargs = self._escaper.value(setup.template_kwargs)
        if previous is None:
            return Context([], Setup(self._escaper.value(setup.tools), kwargs), None)
        needs, carry = self._dependencies(msgspec.json.encode(kwargs)), previous.carry
        # Several templates print the tools again with a later system message, or let them change an assistant's.
        if needs.tool_list or any(message.role in ("system", "assistant") for message in messages):
            tools = self._escaper.value(setup.tools)
        else:
            tools = [TOOL] if needs.tool_presence and setup.tools else []

        history = [Message("system", (" ".join(carry.switches),))] if carry.switches else []
        counted = needs.media_count and any(True for message in messages for _ in message.attachments)
        history.append(_user_with(carry.media) if counted else USER)
        if needs.earlier_results and carry.has_results:
            history += [CALLING, RESULT]
        entries = self._format.entries([*history, self._stand_in(previous.reply)])
        entries[-1] = self._escaper.value(entries[-1])
        return Context(entries, Setup(tools, kwargs), previous)

    def text(self, context: Context, entries: list[MessageDict]) -> str:
        """The tail's text. It starts with whatever closes the parent's reply and was not sampled."""
        text = self._escaping.render(context.entries + entries, context.setup)
        if context.previous is None:
            return text
        _, found, after = text.rpartition(REPLY)
        if not found:
            raise TemplateFailure("it leaves out the reply that these messages follow")
        stopped = context.previous.carry.stop_token is not None
        closing = self.reasoning_close if context.previous.carry.open_reasoning else ""
        if not self._marks_calls(context.previous.reply):
            if entries[0]["role"] == "assistant" and not after.startswith(self._plain_close):
                raise TemplateFailure("it does not close a reply that another assistant message follows")
            return after.removeprefix(self._plain_close) if stopped else closing + after
        close = self._close.search(after)
        if close is None or LABEL in after[: close.start()]:
            raise TemplateFailure("it does not close the tool call that these messages follow")
        return closing + after[close.end() if stopped else close.start() :]

    def carry(self, messages: Sequence[Message], previous: Previous | None, shows_reasoning: bool) -> Carry:
        before = previous.carry if previous else Carry()
        media = dict(before.media)
        for message in messages:
            for attachment in message.attachments:
                media[attachment.modality] = media.get(attachment.modality, 0) + 1
        switches = before.switches
        if previous is None and messages[0].role == "system":
            switches = tuple(switch for switch in self.switches if switch in messages[0].text)
        return Carry(
            media=media,
            switches=switches,
            has_results=before.has_results or any(message.role == "tool" for message in messages),
            has_reasoning=before.has_reasoning or shows_reasoning or bool(previous and previous.reply.reasoning),
        )

    def drops_reasoning(self, setup: Setup, messages: Sequence[Message], previous: Previous) -> bool:
        history = [USER]
        if previous.carry.has_reasoning:
            in_loop = previous.carry.has_results and self._abilities.max_calls != 0
            history += [structs.replace(CALLING if in_loop else ANSWER, reasoning=FIRST), RESULT if in_loop else USER]
        history.append(structs.replace(self._stand_in(previous.reply), reasoning=previous.reply.reasoning and FIRST))
        expected = sum(bool(message.reasoning) for message in history)
        if not expected:
            return False
        brief = Setup([TOOL] if setup.tools else [], setup.template_kwargs)
        text = self._template.try_render(self._format.entries([*history, *messages]), brief)
        return bool(text) and text.count(FIRST) < expected

    def agrees(self, history: list[Message], tail: list[Message], setup: Setup) -> bool:
        """Whether the bridged tail is how the whole conversation ends, from the last reply's close on."""
        *earlier, reply = history
        previous = Previous(reply, self.carry(earlier, None, False))
        whole = self._template.try_render(self._format.entries(history + tail), setup)
        try:
            text = self.text(self.context(setup, tail, previous), self._format.entries(tail, reply.calls))
        except TemplateFailure:
            return False
        return whole.endswith(text) and self._close.search(text) is not None

    def _marks_calls(self, reply: Message) -> bool:
        return bool(reply.calls) and self._abilities.max_calls != 0

    def _stand_in(self, reply: Message) -> Message:
        """A reply that holds the mark. Its calls keep their names and ids, which templates use to print results."""
        calls = tuple(sample_call(REPLY, each.id, each.name) for each in reply.calls)
        if self._marks_calls(reply):
            return Message("assistant", calls=calls[: self._abilities.max_calls])
        return Message("assistant", (REPLY,))

    def _after(self, history: list[Message], reply: Message, tail: list[Message], setup: Setup) -> str:
        entries = self._format.entries([*history, self._stand_in(reply), *tail])
        return self._template.try_render(entries, setup).rpartition(REPLY)[2]

    def _probe_dependencies(self, kwargs: bytes) -> Dependencies:
        def tails(history: list[Message], *names: str) -> list[str]:
            setup = Setup([sample_tool(name) for name in names], msgspec.json.decode(kwargs))
            user = _user_with(one_of_each)
            return [self._after(history, ANSWER, [user], setup), self._after(history, CALLING, [RESULT], setup)]

        one_of_each = {modality: 1 for role, modality in self._abilities.media if role == "user"}
        bare, with_tool = tails([USER]), tails([USER], "search")
        return Dependencies(
            tool_list=with_tool != tails([USER], "other", "another"),
            tool_presence=with_tool != bare,
            media_count=tails([_user_with(one_of_each)]) != bare,
            earlier_results="tool" in self._abilities.roles and tails([USER, CALLING, RESULT])[1] != bare[1],
        )

    def _probe_switches(self) -> tuple[str, ...]:
        """The words that change later turns when the system prompt holds them."""

        def after(word: str, setup: Setup) -> str:
            return self._after([Message("system", (word,)), USER], ANSWER, [USER], setup).replace(word, "")

        setups = [Setup(), Setup(template_kwargs={"enable_thinking": False})]
        words = dict.fromkeys(word for word in SWITCH.findall(self._template.source) if not word.isidentifier())
        return tuple(word for word in words if any(after(word, each) != after(FIRST, each) for each in setups))


def _user_with(media: dict[Modality, int]) -> Message:
    attachments = [Attachment(modality, "") for modality, count in media.items() for _ in range(count)]
    return Message("user", (*attachments, *USER.parts))
