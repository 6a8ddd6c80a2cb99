"""A grammar that forces a tool call in the model's own syntax, as an xgrammar structural tag."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from turnbridge.errors import InvalidRequest
from turnbridge.render.profile import CallSyntax
from turnbridge.render.replies import ReplyFormat
from turnbridge.wire.sampling import StructuredOutputs

Format = dict[str, Any]


def call_grammar(
    syntax: CallSyntax | None,
    replies: ReplyFormat,
    added: dict[str, int],
    tools: list[dict[str, Any]],
    names: Sequence[str],
    parallel: bool,
    in_reasoning: bool,
) -> StructuredOutputs:
    if syntax is None:
        raise InvalidRequest(
            "This model's profile has no call_syntax, so a tool call cannot be forced: see docs/models.md.",
            "tool_choice",
        )
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    if not names or not schemas.keys() >= set(names):
        raise InvalidRequest("tool_choice must name one of the request's tools.", "tool_choice")

    def literal(text: str) -> list[Format]:
        """Markup is forced by id: the parser would take the same characters in ordinary tokens for text."""
        pieces = re.split(f"({replies.markup.pattern})", text)
        return [
            {"type": "token", "token": added[piece]} if at % 2 else {"type": "const_string", "value": piece}
            for at, piece in enumerate(pieces)
            if piece
        ]

    def call(name: str) -> Format:
        schema = schemas[name] or {"type": "object", "properties": {}}
        arguments = {"type": "json_schema", "json_schema": schema, "style": syntax.arguments}
        return _sequence(*literal(syntax.begin.replace("{name}", name)), arguments, *literal(syntax.end))

    one = {"type": "or", "elements": [call(name) for name in names]}
    steps = [*literal(syntax.before), one]
    if parallel and syntax.between is not None:
        steps.append({"type": "star", "content": _sequence(*literal(syntax.between), one)})
    steps += literal(syntax.after)
    tag = {"type": "structural_tag", "format": _sequence(*steps)}
    return StructuredOutputs(structural_tag=msgspec.json.encode(tag).decode())


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}
