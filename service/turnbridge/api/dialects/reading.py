"""From a request with its whole history to the turn that it asks for."""

from contextlib import suppress

import msgspec
from aiohttp import web
from msgspec import Raw, Struct, structs

from turnbridge.api.answer import Presenter
from turnbridge.api.body import idempotency_key, read_body, trace_headers
from turnbridge.api.dialects.dialect import Dialect
from turnbridge.api.dialects.fields import Fields
from turnbridge.api.dialects.previous import start_after
from turnbridge.api.dialects.resent import Body, Hit
from turnbridge.api.dialects.sampling import for_choice, steer, template_kwargs
from turnbridge.api.dialects.transcript import takes_later_system, transcribe, without_billing_line
from turnbridge.api.routes import BRIDGE
from turnbridge.bridge.flight import Ask
from turnbridge.bridge.history import History, root_position
from turnbridge.bridge.live import LiveRollout
from turnbridge.bridge.offload import TEXT_COST, offload
from turnbridge.bridge.shortcuts import Checkpoint, Position, Toolkit
from turnbridge.chat import Message, Setup
from turnbridge.errors import BridgeError, InvalidRequest
from turnbridge.limits import decode_json
from turnbridge.rollout.history import Match
from turnbridge.rollout.marks import digest, mark_setup

_MAX_HITS = 2
"""The shorter one serves a harness that goes back a turn."""
_LAST_REPLIES = 3
"""Harnesses move cache markers along their last messages, so the very end of a history may never come again."""
_ITEM_COST = 2**14  # translating and marking one item, in the units of `offload`
_HASH_SPEEDUP = 8


class Reading(Struct, frozen=True):
    """It holds nothing of the body but the tail."""

    asks: list[Ask]
    presenter: Presenter


async def read_request(request: web.Request, rollout: LiveRollout, kind: type[Dialect]) -> Reading:
    body = Body(await read_body(request) or b"{}", kind.history_field, kind.__name__)
    checkpoints = rollout.shortcuts.checkpoints
    hits = await offload(len(body.data) // _HASH_SPEEDUP, body.hits, dict(checkpoints.entries))
    for hit in hits[_MAX_HITS:]:
        checkpoints.drop(hit.key)
    for hit in hits[:_MAX_HITS]:
        with suppress(BridgeError):  # the whole body gives the error its true place
            if reading := await _Reader(request, rollout, kind, body, hit).read():
                return reading
    reading = await _Reader(request, rollout, kind, body, None).read()
    assert reading
    return reading


class _Reader:
    """One attempt, which skips the items that its hit covers."""

    def __init__(
        self, request: web.Request, rollout: LiveRollout, kind: type[Dialect], body: Body, hit: Hit | None
    ) -> None:
        self._request = request
        self._bridge = request.app[BRIDGE]
        self._rollout = rollout
        self._kind = kind
        self._body = body
        self._hit = hit
        self._num_skipped = hit.checkpoint.num_items if hit else 0
        self._size = len(body.data) - (hit.checkpoint.size if hit else 0)
        self._item_tools = dict(hit.checkpoint.item_tools) if hit else {}
        self._num_with_tools = 0
        """How many items it takes to hold all of `_item_tools`."""
        self._intake = self._bridge.intake()

    async def read(self) -> Reading | None:
        """None when the hit does not settle where the history belongs."""
        parsed = await offload(self._size, self._parse)
        if parsed is None:
            return None
        dialect, items = parsed
        await offload(_ITEM_COST * len(items) // 8, self._find_tools, dialect, items)
        if previous := dialect.wishes.previous:
            self._rollout.tree.get(previous, dialect.previous_field)
        toolkit = await self._toolkit(dialect, previous if dialect.keeps_tools else None)
        system = dialect.wishes.system and without_billing_line(dialect.wishes.system)
        head = digest([toolkit.mark, system])
        if self._hit and (previous or self._hit.checkpoint.head != head):
            return None
        if self._hit:
            start, before = self._hit.checkpoint.position, list[Message]()
        elif previous:
            start, before = await start_after(self._rollout, previous, toolkit.mark, system)
        else:
            start, before = root_position(toolkit.mark), [system] if system else []

        cost = self._size + _ITEM_COST * (len(items) + len(before))
        history, num_items = await offload(cost, self._translate, dialect, toolkit.setup, start, before, items)
        match = history.match(self._rollout.tree)
        if self._hit and not history.is_settled_by(match, self._rollout.tree):
            return None
        parent = (await self._rollout.branch(match.parent)).previous if match.parent else None
        asks = self._asks(dialect, toolkit, history, match, history.tail(match, parent.reply.calls if parent else ()))
        if not previous:
            await self._remember(head, history, match, items, num_items)
        return Reading(asks, dialect.presenter(toolkit))

    def _parse(self) -> tuple[Dialect, list[Raw]] | None:
        settings, field = self._bridge.settings, self._kind.history_field
        fields: Fields | None
        if self._hit is None:
            fields = decode_json(self._body.data, Fields, settings)
        elif (fields := self._body.fields_after(self._hit, settings)) is None:
            return None
        items = fields.pop(field, None)
        if isinstance(items, str) and self._kind.takes_text:
            items = [Raw(msgspec.json.encode({"role": "user", "content": items}))]
        if not (isinstance(items, list) and items):
            raise InvalidRequest(f"{field} must be a list with at least one message.", field)
        self._intake.check_count(self._num_skipped + len(items), field)
        return self._kind(fields, self._bridge, self._rollout), items

    def _find_tools(self, dialect: Dialect, items: list[Raw]) -> None:
        for index, item in enumerate(items):
            if tools := dialect.tools_in(item, self._origin(index)):
                self._item_tools[f"{self._origin(index)}.tools"] = tools
                self._num_with_tools = index + 1

    def _origin(self, index: int) -> str:
        return f"{self._kind.history_field}[{self._num_skipped + index}]"

    async def _toolkit(self, dialect: Dialect, kept_from: str | None) -> Toolkit:
        """A request without tools gets those of the turn `kept_from`, or else the rollout's."""
        fallback = (await self._rollout.branch(kept_from) if kept_from else self._rollout).setup.tools
        root = kept_from and self._rollout.tree.path(kept_from)[0].id
        kwargs, recent = template_kwargs(dialect), self._rollout.shortcuts.toolkits
        lists = {"tools": dialect.sent.tools} | self._item_tools
        key = digest([self._kind.__name__, list(lists.values()), kwargs, root])
        size = sum(map(len, lists.values())) + self._rollout.row.options_size + len(msgspec.json.encode(kwargs))

        def make() -> Toolkit:
            tools = [tool for origin, sent in lists.items() for tool in dialect.tools(sent, origin)]
            setup = Setup(tools or fallback, kwargs)
            try:
                self._bridge.renderer.check_setup(setup)
            except InvalidRequest as error:
                if error.param == "template_kwargs":  # the rollout's own passed when it was created
                    is_effort = dialect.wishes.effort and not dialect.sent.chat_template_kwargs
                    error.param = dialect.effort_field if is_effort else "chat_template_kwargs"
                raise
            return Toolkit(setup, mark_setup(setup), dialect.aliases, 8 * size)

        toolkit = recent.entries.get(key) or await offload(TEXT_COST * size, make)
        recent.put(key, toolkit)
        return toolkit

    def _translate(
        self, dialect: Dialect, setup: Setup, start: Position, before: list[Message], items: list[Raw]
    ) -> tuple[History, list[int]]:
        field, renderer = dialect.history_field, self._bridge.renderer
        lines = [(message, 0) for message in before]
        for index, item in enumerate(items):
            for message in dialect.messages(item, self._origin(index), self._intake):
                lines.append((message, index + 1))
                self._intake.check_count(len(lines), field)
        at_root, later_system = start.turn is None and self._hit is None, takes_later_system(renderer)
        lines = list(
            transcribe(lines, at_root=at_root, joins_replies=dialect.splits_replies, later_system=later_system)
        )
        if not lines:
            raise InvalidRequest(f"{field} must hold at least one message.", field)
        messages = [message for message, _ in lines]
        return History.read(start, messages, renderer.split_reasoning, setup), [end for _, end in lines]

    def _asks(
        self, dialect: Dialect, toolkit: Toolkit, history: History, match: Match, tail: list[Message]
    ) -> list[Ask]:
        sampling, form = steer(dialect, toolkit)
        files, key = self._intake.files, idempotency_key(self._request)
        ask = Ask(
            parent=match.parent,
            messages=tail,
            files={item.hash: files[item.hash] for sent in tail for item in sent.attachments if item.hash in files},
            setup=toolkit.setup,
            sampling=sampling,
            form=form,
            stream=dialect.sent.stream,
            fork=match.fork,
            marks=history.marks[match.num_matched :],
            is_retry=self._request.headers.get("x-stainless-retry-count", "0").lstrip("0").isdecimal(),
            trace=trace_headers(self._request),
        )
        wishes = dialect.wishes
        return [
            structs.replace(
                ask,
                sampling=for_choice(sampling, index),
                key=f"{key}\n{index}" if key and index else key,  # no header can hold a line break
                fingerprint=digest([history.chains[-1], wishes.previous, sampling, form, wishes.n, index]),
            )
            for index in range(wishes.n)
        ]

    async def _remember(self, head: bytes, history: History, match: Match, items: list[Raw], ends: list[int]) -> None:
        replies = [at for at, message in enumerate(history.messages, start=1) if message.role == "assistant"]
        stops = {ends[at - 1]: at for at in replies[-_LAST_REPLIES:] if ends[at - 1] >= self._num_with_tools}
        stops[len(items)] = len(history.messages)
        keys = await offload(self._size // _HASH_SPEEDUP, list, self._body.keys(self._hit, items, list(stops)))
        for (num_items, num_messages), (size, key) in zip(stops.items(), keys, strict=False):
            position = history.position_after(num_messages, match, self._rollout.tree)
            self._rollout.shortcuts.checkpoints.put(
                key, Checkpoint(size, self._num_skipped + num_items, head, position, self._item_tools)
            )
