"""Replies of OpenAI's Chat Completions."""

import time
from collections.abc import Sequence
from typing import Any

from msgspec import Raw, to_builtins

from turnbridge.api.answer import event
from turnbridge.api.dialects.errors import openai_error
from turnbridge.api.dialects.openai import KEEPALIVE, token_logprobs
from turnbridge.errors import BridgeError
from turnbridge.render import Renderer
from turnbridge.wire.arrays import to_json
from turnbridge.wire.tokens import Turn, TurnDelta, Usage


class ChatReply:
    def __init__(self, model: str, speller: Renderer | None, *, include_usage: bool, include_turn: bool) -> None:
        """With a `speller` for the tokens, the reply has logprobs."""
        self._head: dict[str, Any] = {"id": "", "created": int(time.time()), "model": model}
        self._speller = speller
        self._include_usage = include_usage
        self._include_turn = include_turn

    def whole(self, turns: Sequence[Turn]) -> bytes:
        choices = []
        for index, turn in enumerate(turns):
            first = -turn.usage.completion_tokens
            logprobs = self._speller and self._logprobs(turn.token_ids[first:].tolist(), turn.logprobs[first:].tolist())
            choices.append({"index": index, "message": turn.message, "logprobs": logprobs} | self._ending(turn))
        whole = {"id": turns[0].id, "object": "chat.completion", "choices": choices, "usage": _usage(turns)}
        return to_json(self._head | whole)

    def begin(self, turn_ids: Sequence[str], num_prompt: int) -> bytes:
        self._head |= {"id": turn_ids[0], "object": "chat.completion.chunk"}
        if self._include_usage:
            self._head["usage"] = None
        return b"".join(self._chunk(at, {"role": "assistant"}, turn_id=turn_id) for at, turn_id in enumerate(turn_ids))

    def delta(self, index: int, delta: TurnDelta) -> bytes:
        text = {"reasoning_content": delta.reasoning_content} if delta.reasoning_content else {}
        if delta.content:
            text["content"] = delta.content
        logprobs = self._logprobs(delta.token_ids, delta.logprobs)
        return self._chunk(index, text, logprobs=logprobs) if text or logprobs else b""

    def end(self, turns: Sequence[Turn]) -> bytes:
        events = []
        for index, turn in enumerate(turns):
            for number, call in enumerate(turn.message.tool_calls or ()):
                events.append(self._chunk(index, {"tool_calls": [{"index": number} | to_builtins(call)]}))
            last = {"content": ""} if turn.message.content == "" else {}
            events.append(self._chunk(index, last, **self._ending(turn)))
        if self._include_usage:
            events.append(event(self._head | {"choices": [], "usage": _usage(turns)}))
        return b"".join([*events, event(b"[DONE]")])

    def error(self, error: BridgeError) -> bytes:
        return event(openai_error(error))

    def keepalive(self) -> bytes:
        return KEEPALIVE

    def _chunk(self, index: int, delta: dict[str, Any], **fields: Any) -> bytes:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | fields
        return event(self._head | {"choices": [choice]})

    def _ending(self, turn: Turn) -> dict[str, Any]:
        ending = {"finish_reason": turn.finish_reason, "stop_reason": turn.stop_reason, "turn_id": turn.id}
        return ending | {"turn": Raw(turn.to_json())} if self._include_turn else ending

    def _logprobs(self, token_ids: list[int], logprobs: list[float]) -> dict[str, Any] | None:
        if self._speller is None or not token_ids:
            return None
        return {"content": token_logprobs(self._speller, token_ids, logprobs), "refusal": None}


def _usage(turns: Sequence[Turn]) -> Usage:
    first, num_sampled = turns[0].usage, sum(turn.usage.completion_tokens for turn in turns)
    return Usage(first.prompt_tokens, num_sampled, first.prompt_tokens + num_sampled, first.prompt_tokens_details)
