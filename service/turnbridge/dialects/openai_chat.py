"""OpenAI's Chat Completions, with the fields that vLLM adds to it."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct, structs

from turnbridge.chat import Message
from turnbridge.dialects.base import (
    HOLE,
    NO_TOOLS,
    WHOLE_TURN,
    Dialect,
    RequestOptions,
    Tool,
    ToolChoice,
    without_nulls,
)
from turnbridge.dialects.fields import Fields, ToolSet, Unsupported, need, read_fields, unsupported
from turnbridge.dialects.openai_common import IGNORED, REFUSED, Format, OpenAIRequest, openai_error
from turnbridge.errors import BridgeError
from turnbridge.intake import Intake, decode_json
from turnbridge.render import Renderer
from turnbridge.rollout.flatten import SampledReply
from turnbridge.speech.chat import AudioOptions, asked_speech, reply_audio, resent_message
from turnbridge.turn.plan import Prompt
from turnbridge.wire.arrays import to_json
from turnbridge.wire.events import KEEPALIVE, event
from turnbridge.wire.messages import ChatMessage
from turnbridge.wire.rollouts import TopCount
from turnbridge.wire.sampling import Positive
from turnbridge.wire.tokens import TopLogprobs, TurnDelta, Usage, WeightVersion

_IGNORED = IGNORED | {"prediction", "verbosity", "length_penalty", "truncation_side", "routed_experts_prompt_start"}
_REFUSED = REFUSED | {
    "functions": Unsupported("send tools"),
    "function_call": Unsupported("send tool_choice"),
    "web_search_options": Unsupported("there are no hosted tools"),
    "echo": Unsupported("a reply holds only what was sampled", (False,)),
    "use_beam_search": Unsupported("beam search does not sample from the policy", (False,)),
    "truncate_prompt_tokens": Unsupported("the service never edits a history", (-1,)),
    "add_special_tokens": Unsupported("the chat template decides the tokens", (False,)),
    "chat_template": Unsupported("start the service with --chat-template"),
    "prompt_logprobs": Unsupported("only sampled tokens have logprobs here"),
    "logprob_token_ids": Unsupported("send top_logprobs"),
}


class _Name(Struct, frozen=True):
    name: str


class _Named(Struct, frozen=True):
    function: _Name


class _Allowed(Struct, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[_Named]


class _Choice(Struct, frozen=True):
    type: Literal["function", "allowed_tools"]
    function: _Name | None = None
    allowed_tools: _Allowed | None = None


class _StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class ChatRequest(OpenAIRequest, frozen=True, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    response_format: Format | None = None
    reasoning_effort: str | None = None
    modalities: tuple[str, ...] = ()
    audio: AudioOptions | None = None
    documents: list[dict[str, str]] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False
    return_prompt_text: bool = False


class Chat(Dialect):
    history_field = "messages"
    splits_replies = False
    effort_field = "reasoning_effort"
    sent: ChatRequest

    def read(self, fields: Fields) -> None:
        sent = read_fields(fields, ChatRequest, _IGNORED, _REFUSED, self.settings)
        if not (sent.add_generation_prompt or sent.continue_final_message):
            raise unsupported("add_generation_prompt", "it can be false only with continue_final_message")
        if sent.top_logprobs and not sent.logprobs:
            raise unsupported("top_logprobs", "it needs logprobs to be true")
        if sent.documents:
            sent = structs.replace(sent, chat_template_kwargs={"documents": sent.documents} | sent.chat_template_kwargs)
        self.sent = sent
        self.options = RequestOptions(
            **sent.common_options(sent.response_format, "response_format"),
            n=sent.n,
            max_tokens=min(filter(None, (sent.max_tokens, sent.max_completion_tokens)), default=None),
            choice=_choice(sent.tool_choice),
            effort=sent.reasoning_effort,
            continues=sent.continue_final_message,
            top_logprobs=sent.top_logprobs,
            speech=asked_speech(sent.modalities, sent.audio, self.rollout.options)
            if sent.modalities or sent.audio
            else None,
        )

    def tools(self, sent: Raw, origin: str) -> list[Tool]:
        return [_plain(tool) for tool in decode_json(sent, list[Tool], self.settings, origin)]

    def messages(self, item: Raw, origin: str, intake: Intake) -> Iterator[Message]:
        sent = decode_json(item, ChatMessage, self.settings, origin)
        yield resent_message(sent, origin, intake, self.rollout) if sent.audio else intake.message(sent, origin)

    def reply_writer(self, tools: ToolSet) -> "ChatWriter":
        return ChatWriter(structs.replace(self.sent, tools=NO_TOOLS), self.renderer)


def _choice(sent: Literal["auto", "none", "required"] | _Choice) -> ToolChoice:
    if isinstance(sent, str):
        return ToolChoice(sent)
    if sent.type == "function":
        return ToolChoice("required", [need(sent.function, "tool_choice", "function").name])
    allowed = need(sent.allowed_tools, "tool_choice", "allowed_tools")
    return ToolChoice(allowed.mode, [tool.function.name for tool in allowed.tools])


def _plain(fields: dict[str, Any], *, is_function: bool = False) -> dict[str, Any]:
    """Templates print a tool whole, so nulls and cache markers would reach the prompt."""
    plain = without_nulls(fields | {"cache_control": None})
    if not is_function and isinstance(function := plain.get("function"), dict):
        plain["function"] = _plain(function, is_function=True)
    return plain


class ChatWriter:
    def __init__(self, sent: ChatRequest, renderer: Renderer) -> None:
        self.includes_turn = sent.include_turn
        self._sent = sent
        self._renderer = renderer
        self._head: dict[str, Any] = {"id": "", "created": int(time.time())}

    def whole(self, prompt: Prompt, turns: Sequence[SampledReply]) -> Iterator[bytes]:
        whole = {"id": turns[0].id, "model": prompt.model, "object": "chat.completion", "choices": [Raw(HOLE)]}
        head, rest = to_json(self._head | whole | {"usage": _usage(turns)} | self._prompt_fields(prompt)).split(HOLE)
        for index, turn in enumerate(turns):
            message = turn.message
            if not self._sent.include_reasoning:
                message = structs.replace(message, reasoning_content=None)
            tokens: dict[str, Any] = {"logprobs": None}
            if self._sent.logprobs or self._sent.return_token_ids:
                tokens |= self._token_fields(turn.token_ids.tolist(), turn.logprobs.tolist(), turn.top_logprobs)
            body = msgspec.to_builtins(message) | audio if (audio := self._audio(turn)) else message
            yield b"," if index else head
            yield to_json({"index": index, "message": body} | tokens | self._ending(turn))
        yield rest

    def begin(self, prompt: Prompt, turn_ids: Sequence[str]) -> bytes:
        self._head |= {"id": turn_ids[0], "model": prompt.model, "object": "chat.completion.chunk"}
        if self._sent.stream_options.include_usage:
            self._head["usage"] = None
        first, *others = (self._chunk(at, {"role": "assistant"}, turn_id=each) for at, each in enumerate(turn_ids))
        return b"".join(map(event, [first | self._prompt_fields(prompt), *others]))

    def delta(self, index: int, delta: TurnDelta) -> bytes:
        text = {"content": delta.content} if delta.content else {}
        if delta.reasoning_content and self._sent.include_reasoning:
            text["reasoning_content"] = delta.reasoning_content
        tokens = self._token_fields(delta.token_ids, delta.logprobs, delta.top_logprobs)
        return event(self._chunk(index, text, **tokens)) if text or tokens else b""

    def end(self, turns: Sequence[SampledReply]) -> bytes:
        chunks = []
        for index, turn in enumerate(turns):
            for number, call in enumerate(turn.message.tool_calls or ()):
                chunks.append(self._chunk(index, {"tool_calls": [{"index": number} | msgspec.to_builtins(call)]}))
            if audio := self._audio(turn):
                chunks.append(self._chunk(index, audio))
            last = {"content": ""} if turn.message.content == "" else {}
            chunks.append(self._chunk(index, last, **self._ending(turn)))
        if self._sent.stream_options.include_usage:
            chunks.append(self._head | {"choices": [], "usage": _usage(turns)})
        return b"".join(map(event, [*chunks, b"[DONE]"]))

    def error(self, error: BridgeError) -> bytes:
        return event(openai_error(error))

    def keepalive(self) -> bytes:
        return KEEPALIVE

    def _chunk(self, index: int, delta: dict[str, Any], **fields: Any) -> dict[str, Any]:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | fields
        return self._head | {"choices": [choice]}

    def _audio(self, turn: SampledReply) -> dict[str, Any]:
        """A reply that only the rollout had spoken is stored with its speech, and sent without."""
        if turn.speech and "audio" in self._sent.modalities:
            return {"audio": reply_audio(turn.speech, turn.message.content, self._sent.audio)}
        return {}

    def _ending(self, turn: SampledReply) -> dict[str, Any]:
        ending: dict[str, Any] = {"finish_reason": turn.finish_reason, "stop_reason": turn.stop_reason}
        if self._sent.return_weight_versions:  # vLLM counts them from the reply's first token
            at, spans = turn.usage.prompt_tokens, turn.weight_versions
            ending["weight_versions"] = [WeightVersion(span.version, span.start - at, span.end - at) for span in spans]
        return ending | {"turn_id": turn.id} | ({"turn": WHOLE_TURN} if self._sent.include_turn else {})

    def _prompt_fields(self, prompt: Prompt) -> dict[str, Any]:
        if not (self._sent.return_token_ids or self._sent.return_prompt_text):
            return {}
        ids = b"".join((b"[", prompt.history if len(prompt.tail) else prompt.history[:-1], to_json(prompt.tail)[1:]))
        fields: dict[str, Any] = {"prompt_token_ids": Raw(ids)} if self._sent.return_token_ids else {}
        if self._sent.return_prompt_text:
            fields["prompt_text"] = self._renderer.decode(msgspec.json.decode(ids))
        return fields

    def _token_fields(self, token_ids: list[int], logprobs: list[float], top: TopLogprobs | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"token_ids": token_ids} if self._sent.return_token_ids and token_ids else {}
        if self._sent.logprobs and token_ids:
            entries, count = self._entries(token_ids, logprobs), self._sent.top_logprobs
            for at, entry in enumerate(entries):
                best = self._entries(top.ids[at, :count].tolist(), top.logprobs[at, :count].tolist()) if top else []
                entry["top_logprobs"] = best
            fields["logprobs"] = {"content": entries, "refusal": None}
        return fields

    def _entries(self, token_ids: list[int], logprobs: list[float]) -> list[dict[str, Any]]:
        by_id = self._sent.return_tokens_as_token_ids
        return [
            {
                "token": f"token_id:{id}" if by_id else data.decode(errors="replace"),
                "bytes": list(data),
                "logprob": logprob,
            }
            for id, data, logprob in zip(token_ids, self._renderer.token_bytes(token_ids), logprobs, strict=True)
        ]


def _usage(turns: Sequence[SampledReply]) -> Usage:
    first, num_sampled = turns[0].usage, sum(turn.usage.completion_tokens for turn in turns)
    return Usage(first.prompt_tokens, num_sampled, first.prompt_tokens + num_sampled, first.prompt_tokens_details)
