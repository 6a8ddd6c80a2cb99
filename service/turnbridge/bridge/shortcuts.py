"""What a rollout remembers of recent requests, so that the part which a harness resends is only hashed."""

from collections import OrderedDict
from typing import Generic, Protocol, TypeVar

from msgspec import Raw, Struct

from turnbridge.chat import Call, Setup
from turnbridge.rollout.marks import Mark

_MAX_CHECKPOINTS = 24
_MAX_TOOLKITS = 4


class Position(Struct, frozen=True):
    """How far a history has been read: the branch through `turn`, then messages that no turn is known to hold."""

    turn: str | None = None
    offset: int = 0
    """The marks on the branch through `turn`."""
    pending: list[Mark] = []
    calls: tuple[Call, ...] = ()
    """Those of the last assistant message."""
    chain: bytes = b""
    """A digest of all the marks so far."""


class Checkpoint(Struct, frozen=True):
    """The first `size` bytes of a request's history held `num_items` items, which led to `position`."""

    size: int
    num_items: int
    head: bytes
    """A digest of what the request had outside its history: the tools and a system prompt."""
    position: Position
    item_tools: dict[str, Raw]
    """The lists of tools among those items, by origin. Checkpoints share them, and a toolkit's weight covers them."""

    @property
    def weight(self) -> int:
        return 512 + 384 * len(self.position.pending) + sum(len(call.arguments) for call in self.position.calls)


class Alias(Struct, frozen=True):
    """A tool as its harness knows it, where the model sees a plain function in its place."""

    namespace: str | None
    name: str
    is_custom: bool


class Toolkit(Struct, frozen=True):
    """A request's tools and template arguments, translated and checked."""

    setup: Setup
    mark: Mark
    aliases: dict[str, Alias]
    weight: int

    @property
    def names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.setup.tools]


class _Weighed(Protocol):
    @property
    def weight(self) -> int: ...


T = TypeVar("T", bound=_Weighed)


class Recent(Generic[T]):
    """The last few values that were put, by a digest."""

    def __init__(self, capacity: int) -> None:
        self.entries: OrderedDict[bytes, T] = OrderedDict()
        self.weight = 0
        self._capacity = capacity

    def put(self, key: bytes, value: T) -> None:
        self.drop(key)
        self.entries[key] = value
        self.weight += value.weight
        if len(self.entries) > self._capacity:
            self.drop(next(iter(self.entries)))

    def drop(self, key: bytes) -> None:
        if (value := self.entries.pop(key, None)) is not None:
            self.weight -= value.weight


class Shortcuts:
    def __init__(self) -> None:
        self.clear()

    @property
    def weight(self) -> int:
        return self.checkpoints.weight + self.toolkits.weight

    def clear(self) -> None:
        self.checkpoints: Recent[Checkpoint] = Recent(_MAX_CHECKPOINTS)
        self.toolkits: Recent[Toolkit] = Recent(_MAX_TOOLKITS)
