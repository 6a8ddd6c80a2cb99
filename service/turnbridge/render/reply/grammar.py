"""Grammars that force a tool call or a JSON answer in the model's own syntax, as xgrammar structural tags."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from turnbridge.errors import InvalidRequest
from turnbridge.render.profile import CallSyntax
from turnbridge.render.reply.syntax import ReplySyntax
from turnbridge.render.vocab import is_markup, spelling_pattern
from turnbridge.wire.sampling import StructuredOutputs

Format = dict[str, Any]

MAX_WHITESPACE = 8
"""Without a bound, a model that is forced off its course can pad a call until `max_tokens`."""


class CallGrammar:
    def __init__(self, syntax: CallSyntax | None, replies: ReplySyntax, added: dict[str, int], template: str) -> None:
        self._syntax = syntax
        self._added = added
        self._markup = re.compile(f"({spelling_pattern([token for token in added if is_markup(token)]).pattern})")
        self.reasoning_tags = (syntax and syntax.reasoning) or replies.reasoning_tags
        # Many models have the tags in their tokenizer and were never trained to use them.
        self._may_reason = self.reasoning_tags is not None and self.reasoning_tags[1] in template

    @property
    def closer(self) -> str | None:
        """The token that ends one call of several, if a reply is well formed when it stops there."""
        syntax = self._syntax
        if syntax is None or syntax.between is None or syntax.after:
            return None
        *_, token, rest = ["", *self._markup.split(syntax.end)]
        return token if token and not rest else None

    def force(
        self, tools: list[dict[str, Any]], names: Sequence[str], *, parallel: bool, in_reasoning: bool
    ) -> StructuredOutputs:
        return _tag(*self._thought(in_reasoning), self._calls(tools, names, parallel))

    def answer(
        self,
        tools: list[dict[str, Any]],
        schema: dict[str, Any],
        names: Sequence[str],
        *,
        parallel: bool,
        in_reasoning: bool,
    ) -> StructuredOutputs:
        steps = self._thought(in_reasoning)
        if not steps and not names:
            return StructuredOutputs(json=schema)
        answer = _sequence(*self._literal(self._syntax.answer if self._syntax else ""), _json(schema, "json"))
        return _tag(*steps, _any_of(answer, self._calls(tools, names, parallel)) if names else answer)

    def _calls(self, tools: list[dict[str, Any]], names: Sequence[str], parallel: bool) -> Format:
        syntax = self._syntax
        if syntax is None:
            raise InvalidRequest(
                "A grammar cannot hold this model's tool calls: its profile has no call_syntax. See docs/models.md.",
                "tool_choice",
            )
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        if not names or not schemas.keys() >= set(names):
            raise InvalidRequest("tool_choice must name one of the request's tools.", "tool_choice")
        call = _any_of(*(self._call(syntax, name, schemas[name]) for name in names))
        steps = [*self._literal(syntax.before), call]
        if parallel and syntax.between is not None:
            steps.append({"type": "star", "content": _sequence(*self._literal(syntax.between), call)})
        return _sequence(*steps, *self._literal(syntax.after))

    def _call(self, syntax: CallSyntax, name: str, parameters: dict[str, Any] | None) -> Format:
        schema = {"type": "object"} | (parameters or {"properties": {}, "additionalProperties": False})
        arguments = _json(schema, syntax.arguments)
        return _sequence(*self._literal(syntax.begin, name), arguments, *self._literal(syntax.end, name))

    def _thought(self, in_reasoning: bool) -> list[Format]:
        if self.reasoning_tags is None and in_reasoning:
            raise InvalidRequest(
                "A grammar cannot close this model's reasoning: its profile lacks call_syntax.reasoning."
            )
        if self.reasoning_tags is None or not (in_reasoning or self._may_reason):
            return []
        open, close = (self._literal(tag) for tag in self.reasoning_tags)
        if "token" in close[0]:
            anything = {"type": "any_tokens", "exclude_tokens": [close[0]["token"]]}
        else:
            anything = {"type": "any_text", "excludes": [self.reasoning_tags[1]]}
        rest = [anything, *close, {"type": "regex", "pattern": r"\n{0,2}"}]
        return rest if in_reasoning else [{"type": "optional", "content": _sequence(*open, *rest)}]

    def _literal(self, text: str, name: str = "") -> list[Format]:
        """Markup is forced by id: the parser would take the same characters in ordinary tokens for text."""
        return [
            {"type": "token", "token": self._added[piece]}
            if at % 2
            else {"type": "const_string", "value": piece.replace("{name}", name)}
            for at, piece in enumerate(self._markup.split(text))
            if piece
        ]


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": list(elements)}


def _any_of(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)}


def _json(schema: dict[str, Any], style: str) -> Format:
    return {"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": MAX_WHITESPACE}


def _tag(*steps: Format) -> StructuredOutputs:
    tag = {"type": "structural_tag", "format": _sequence(*steps)}
    return StructuredOutputs(structural_tag=msgspec.json.encode(tag).decode())
