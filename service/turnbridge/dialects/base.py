"""What a dialect must say about a request, in terms that all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol

from msgspec import Meta, Raw, Struct

from turnbridge.chat import Message
from turnbridge.dialects.fields import Alias, Fields, ToolSet, Unsupported
from turnbridge.errors import BridgeError, ContextLengthExceeded
from turnbridge.intake import Intake
from turnbridge.render import Renderer
from turnbridge.rollout.flatten import SampledReply
from turnbridge.settings import Settings
from turnbridge.store import Rollout
from turnbridge.turn.plan import Prompt
from turnbridge.wire.sampling import RepetitionDetection, StructuredOutputs
from turnbridge.wire.speech import SpeechOptions
from turnbridge.wire.tokens import TurnDelta

VLLM_IGNORED = frozenset(
    {
        *("session_id", "request_id", "priority", "stream_interval"),  # the rollout decides how it is scheduled
        *("skip_special_tokens", "spaces_between_special_tokens"),  # a reply's text is what was sampled
        *("mm_payload", "return_mm_kwargs", "return_token_offsets"),  # vLLM's own chat route ignores them too
    }
)
VLLM_REFUSED = {
    "mm_processor_kwargs": Unsupported("media is processed as the engine is set to, on every turn alike"),
    "media_io_kwargs": Unsupported("media is decoded as the engine is set to, on every turn alike"),
    "watermarking": Unsupported("it would change the distribution", (False,)),
    "vllm_xargs": Unsupported("an extension could change the distribution"),
    "kv_transfer_params": Unsupported("the service makes its own calls to the engine"),
    "ec_transfer_params": Unsupported("the service makes its own calls to the engine"),
}

INSTRUCTIONS = "instructions"
"""The origin of a system message whose first part is a Responses request's instructions."""
NO_TOOLS = Raw(b"[]")
HOLE = b"\0"
"""No JSON has this byte, so it can mark where something is to be put in."""
WHOLE_TURN = Raw(HOLE)

Stop = Annotated[str, Meta(max_length=4096)]
Stops = Annotated[tuple[Stop, ...], Meta(max_length=256)]
Tool = dict[str, Any]
"""In OpenAI's chat form, which is what templates read."""


class Request(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The fields that all dialects spell alike."""

    model: Annotated[str, Meta(max_length=1024)] = ""
    stream: bool = False
    tools: Raw = NO_TOOLS
    chat_template_kwargs: dict[str, Any] = {}
    include_turn: bool = False
    """Add the native turn, with its token fields, to the reply."""
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    include_reasoning: bool = True
    include_stop_str_in_output: bool = False
    repetition_detection: RepetitionDetection | None = None
    # The rest shape the distribution. Their values are checked only where the rollout lets them count.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    bad_words: list[str] | None = None
    allowed_token_ids: list[int] | None = None
    thinking_token_budget: int | None = None


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: list[str] | None = None
    """None stands for all the tools."""


class RequestOptions(Struct, frozen=True, kw_only=True):
    """The fields that each dialect spells in its own way."""

    system: Message | None = None
    """A system prompt that stands outside the history."""
    previous: str | None = None
    """The turn that the history follows."""
    n: int = 1
    max_tokens: int | None = None
    stops: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    choice: ToolChoice = ToolChoice()
    parallel: bool = True
    schema: dict[str, Any] | None = None
    grammar: StructuredOutputs | None = None
    thinking: bool | None = None
    effort: str | None = None
    continues: bool = False
    """Whether the last assistant message is a prefill."""
    top_logprobs: int = 0
    speech: SpeechOptions | None = None


class ReplyWriter(Protocol):
    """Writes the reply to one request. `index` counts the request's turns, of which only `n` asks for several.

    It writes `WHOLE_TURN` where a turn is to stand with all its fields, in the turns' order.
    """

    includes_turn: bool
    """Whether it does that."""

    def whole(self, prompt: Prompt, turns: Sequence[SampledReply]) -> Iterator[bytes]:
        """The JSON body of a reply that is not streamed, in pieces that each hold at most one turn."""

    def begin(self, prompt: Prompt, turn_ids: Sequence[str]) -> bytes:
        """The events before the first delta."""

    def delta(self, index: int, delta: TurnDelta) -> bytes: ...

    def end(self, turns: Sequence[SampledReply]) -> bytes:
        """The last events. The turns are stored, and their deltas have all gone out."""

    def error(self, error: BridgeError) -> bytes:
        """The last events of a stream that failed after its headers."""

    def keepalive(self) -> bytes: ...


class Dialect(ABC):
    """One request. Its methods may run in a thread."""

    history_field: ClassVar[str]
    splits_replies: ClassVar[bool]
    """Whether assistant items in a row are one reply."""
    takes_text: ClassVar[bool] = False
    """Whether the history may be the text of one user message."""
    prefills: ClassVar[bool] = False
    """Whether an assistant message at the end asks for its own continuation."""
    keeps_tools: ClassVar[bool] = False
    """Whether a request that names a previous turn and no tools has that turn's."""
    previous_field: ClassVar[str] = "previous_response_id"
    parallel_field: ClassVar[str] = "parallel_tool_calls"
    effort_field: ClassVar[str]

    sent: Request
    options: RequestOptions

    def __init__(self, fields: Fields, rollout: Rollout, renderer: Renderer, settings: Settings) -> None:
        """`fields` lack the history."""
        self.rollout = rollout
        self.renderer = renderer
        self.settings = settings
        self.aliases: dict[str, Alias] = {}
        """Filled by `tools`."""
        self.read(fields)

    @abstractmethod
    def read(self, fields: Fields) -> None:
        """Sets `sent` and `options`."""

    def tools_in(self, item: Raw, origin: str) -> Raw | None:
        """The tools that an item of the history adds, as a copy."""
        return None

    @abstractmethod
    def tools(self, sent: Raw, origin: str) -> list[Tool]: ...

    @abstractmethod
    def messages(self, item: Raw, origin: str, intake: Intake) -> Iterator[Message]:
        """What one item of the history says. It must depend on nothing else in the request."""

    @abstractmethod
    def reply_writer(self, tools: ToolSet) -> ReplyWriter: ...


def function_tool(name: str, description: str | None, parameters: dict[str, Any] | None) -> Tool:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": without_nulls(function)}


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def error_detail(error: BridgeError, kind: str, full_context: str, joint: str) -> dict[str, Any]:
    """`full_context` holds the words by which the vendor's harnesses know that they must summarise."""
    message = error.message
    if isinstance(error, ContextLengthExceeded) and not message.startswith(full_context):
        message = f"{full_context}{joint} {message}"
    return {"type": kind, "code": error.code, "message": message, "param": error.param}
