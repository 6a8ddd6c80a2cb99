"""The items of a Responses input. A reply is several of them: reasoning, a message, and one for each call."""

import re
from typing import Any, Literal

from msgspec import Struct

from turnbridge.api.dialects.fields import need, unusable
from turnbridge.chat import Attachment, Message
from turnbridge.errors import TurnNotFound
from turnbridge.media.intake import Intake
from turnbridge.rollout import free_text
from turnbridge.wire.messages import Function, Part, ToolCall

ItemKind = Literal["rs", "msg", "fc"]

_ITEM_ID = re.compile(r"(rs|msg|fc)_(\w{1,64})_([0-9]{1,6})")
_PART_TYPES = {
    "input_text": "text",
    "output_text": "text",
    "text": "text",
    "refusal": "refusal",
    "input_image": "image_url",
    "input_audio": "audio_url",
    "input_video": "video_url",
}


class Item(Struct, frozen=True):
    """`type` says which fields count."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[Part] | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or (self.type is None and self.role is None and self.id is not None)


def flat_name(namespace: str | None, name: str) -> str:
    """`functions` is the namespace of tools that have none."""
    return f"{namespace}__{name}" if namespace and namespace != "functions" else name


def item_id(kind: ItemKind, turn_id: str, number: int) -> str:
    """`number` counts the turn's items of this kind."""
    return f"{kind}_{turn_id}_{number}"


def split_item_id(id: str) -> tuple[str, str, int]:
    found = _ITEM_ID.fullmatch(id)
    return (found[1], found[2], int(found[3])) if found else ("", id, 0)


def referred_to(reply: Message, kind: str, number: int, origin: str) -> Message:
    """A stream can split text over several items. The first stands for all of it."""
    if kind == "rs":
        return Message("assistant", reasoning=None if number else reply.reasoning, origin=origin)
    if kind == "msg":
        return Message("assistant", () if number else reply.parts, origin=origin)
    if kind == "fc" and number < len(reply.calls):
        return Message("assistant", calls=(reply.calls[number],), origin=origin)
    raise TurnNotFound("The turn has no such item.", origin)


def read_item(item: Item, origin: str, intake: Intake) -> Message:
    match item.type:
        case "message" | None:
            role = need(item.role, origin, "role")
            content = item.content if role == "assistant" else need(item.content, origin, "content")
            parts = _parts(content, f"{origin}.content", intake)
            return Message("system" if role == "developer" else role, parts, origin=origin)
        case "reasoning":
            pieces = item.content or item.summary or ""
            text = pieces if isinstance(pieces, str) else "".join(piece.text or "" for piece in pieces)
            return Message("assistant", reasoning=text or None, origin=origin)
        case "function_call" | "custom_tool_call":
            arguments = item.arguments if item.type == "function_call" else {free_text.ARGUMENT: item.input or ""}
            function = Function(flat_name(item.namespace, need(item.name, origin, "name")), arguments)
            call = intake.call(ToolCall(id=item.call_id, function=function), origin)
            return Message("assistant", calls=(call,), origin=origin)
        case "function_call_output" | "custom_tool_call_output":
            parts = _parts(item.output, f"{origin}.output", intake)
            return Message("tool", parts, call_id=item.call_id or None, origin=origin)
    advice = "The types are message, reasoning, item_reference, additional_tools, and tool calls and their outputs."
    raise unusable("item", item.type, origin, advice)


def _parts(content: str | list[Part] | None, origin: str, intake: Intake) -> tuple[str | Attachment, ...]:
    if not isinstance(content, list):
        return (content,) if content else ()
    return tuple(_part(part, f"{origin}[{index}]", intake) for index, part in enumerate(content))


def _part(part: Part, origin: str, intake: Intake) -> str | Attachment:
    if part.type not in _PART_TYPES:
        raise unusable("part", part.type, origin, f"The types are {', '.join(_PART_TYPES)}.")
    field = part.type if part.type == "input_audio" and part.input_audio else _PART_TYPES[part.type]
    return intake.part(Part(field, **{field: need(getattr(part, field), origin, field)}), origin)
