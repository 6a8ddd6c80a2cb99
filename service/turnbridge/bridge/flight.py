"""A turn on its way, which any number of requests may be waiting for."""

import asyncio
from typing import Any

from msgspec import Struct

from turnbridge.chat import Message, Setup
from turnbridge.errors import BridgeError
from turnbridge.media.files import MediaFile
from turnbridge.rollout.marks import Mark
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.tokens import Fork, Turn, TurnDelta

_SCAFFOLDING = 64


class ReplyForm(Struct, frozen=True):
    """The reply must call one of these tools, or else be JSON that fits `schema`, if there is one.

    Its grammar waits for the tail, which says whether the reply starts inside reasoning.
    """

    names: list[str]
    parallel: bool
    schema: dict[str, Any] | None = None


class Ask(Struct, frozen=True, kw_only=True):
    """A request for a turn. Every dialect is translated into this."""

    parent: str | None
    messages: list[Message]
    files: dict[str, MediaFile]
    """The tail's files, by hash. Those that the rollout has already may be left out."""
    setup: Setup
    """Used for a root only."""
    sampling: Sampling
    """Overrides the rollout's, key by key."""
    form: ReplyForm | None = None
    stream: bool = False
    fork: Fork | None = None
    marks: list[Mark] | None = None
    """The tail's, after the setup's for a root, where history matching has made them already."""
    key: str | None = None
    """With a key the turn happens once, and runs on when its caller leaves."""
    fingerprint: bytes | None = None
    """Tells a retry from another request. A key needs one."""
    is_retry: bool = False
    trace: dict[str, str] = {}

    @property
    def text_size(self) -> int:
        """About how many characters the template makes of the tail."""
        size = 0
        for message in self.messages:
            size += len(message.text) + len(message.reasoning or "") + len(message.name or "")
            size += sum(len(call.name) + len(call.arguments) for call in message.calls)
            size += _SCAFFOLDING * (1 + len(message.parts) + len(message.calls))
        return size

    @property
    def size(self) -> int:
        return self.text_size + sum(len(file.data) for file in self.files.values())


class Flight:
    def __init__(self, turn_id: str, key: str | None, fingerprint: bytes | None) -> None:
        self.turn_id = turn_id
        self.key = key
        self.fingerprint = fingerprint
        self.deltas: list[TurnDelta] = []
        """What a streamed turn has sampled so far."""
        self.num_prompt = 0
        """Set before the first delta."""
        self.outcome: Turn | BridgeError | None = None
        self.engine_seconds = 0.0
        self.was_seen = False
        """Whether its reply has been written to a caller."""
        self.is_storing = False
        """From here on it cannot be cancelled."""
        self.place: bytes | None = None
        self.task: asyncio.Task[None] | None = None
        self.watchers: set[asyncio.Event] = set()
        """One for each waiting request, set whenever there is a new delta or the outcome."""

    def publish(self, delta: TurnDelta) -> None:
        self.deltas.append(delta)
        self._wake()

    def end(self, outcome: Turn | BridgeError) -> None:
        if self.outcome is not None:
            return
        if isinstance(outcome, Turn) and not self.deltas:  # so that a streaming caller can join or replay any turn
            reply, first = outcome.message, -outcome.usage.completion_tokens
            ids, logprobs = outcome.token_ids[first:].tolist(), outcome.logprobs[first:].tolist()
            self.deltas.append(TurnDelta(ids, logprobs, reply.reasoning_content or "", reply.content or ""))
            self.num_prompt = outcome.usage.prompt_tokens
        self.outcome = outcome
        self._wake()

    def cancel(self, why: BridgeError) -> bool:
        if self.task is None or self.outcome is not None or self.is_storing:
            return False
        self.end(why)
        self.task.cancel()
        return True

    def _wake(self) -> None:
        for watcher in self.watchers:
            watcher.set()
