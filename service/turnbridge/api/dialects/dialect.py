"""What a dialect must say about a request, in terms that all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Raw, Struct

from turnbridge.api.answer import Presenter
from turnbridge.api.dialects.fields import Fields
from turnbridge.bridge.live import LiveRollout
from turnbridge.bridge.service import Bridge
from turnbridge.bridge.shortcuts import Alias, Toolkit
from turnbridge.chat import Message
from turnbridge.media.intake import Intake
from turnbridge.wire.sampling import StructuredOutputs

NO_TOOLS = Raw(b"[]")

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
    # These are checked only where the rollout lets them count.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: list[str] | None = None
    """None stands for all the tools."""


class Wishes(Struct, frozen=True, kw_only=True):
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
    wishes: Wishes

    def __init__(self, fields: Fields, bridge: Bridge, rollout: LiveRollout) -> None:
        """`fields` lack the history."""
        self.bridge = bridge
        self.rollout = rollout
        self.settings = bridge.settings
        self.aliases: dict[str, Alias] = {}
        """Filled by `tools`."""
        self.read(fields)

    @property
    def model(self) -> str:
        return self.sent.model or self.settings.model

    @abstractmethod
    def read(self, fields: Fields) -> None:
        """Sets `sent` and `wishes`."""

    def tools_in(self, item: Raw, origin: str) -> Raw | None:
        """The tools that an item of the history adds, as a copy."""
        return None

    @abstractmethod
    def tools(self, sent: Raw, origin: str) -> list[Tool]: ...

    @abstractmethod
    def messages(self, item: Raw, origin: str, intake: Intake) -> Iterator[Message]:
        """What one item of the history says. It must depend on nothing else in the request."""

    @abstractmethod
    def presenter(self, toolkit: Toolkit) -> Presenter: ...


def function_tool(name: str, description: str | None, parameters: dict[str, Any] | None) -> Tool:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": without_nulls(function)}


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
