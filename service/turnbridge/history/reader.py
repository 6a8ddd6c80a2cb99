"""From a request with its whole history to the turn that it asks for."""

from contextlib import suppress
from itertools import takewhile

import msgspec
from msgspec import Raw, Struct, structs

from turnbridge.chat import Call, Message, Setup
from turnbridge.concurrency import TEXT_COST, offload
from turnbridge.dialects.base import INSTRUCTIONS, Dialect, ReplyWriter
from turnbridge.dialects.fields import Fields, ToolSet
from turnbridge.dialects.overrides import for_choice, overrides, template_kwargs
from turnbridge.errors import BridgeError, InvalidRequest
from turnbridge.history.cache import HistoryCache, Hit, Prefix, RequestBytes
from turnbridge.history.digests import digest, digest_setup
from turnbridge.history.match import History, last_calls, match_history
from turnbridge.history.transcript import Line, takes_later_system, transcribe, without_billing_line
from turnbridge.intake import Intake, decode_json
from turnbridge.json_scan import Body
from turnbridge.render import Renderer
from turnbridge.rollout.records import conversation
from turnbridge.settings import Settings
from turnbridge.store import Rollout
from turnbridge.turn.plan import TurnRequest

_MAX_HITS = 2
"""The second, shorter prefix serves a harness that goes back a turn."""
_LAST_REPLIES = 3
"""Harnesses move cache markers along their last messages, so prefixes are also kept up to each of the last replies."""
_ITEM_COST = 2**14  # translating and digesting one item, in the units of `offload`
_HASH_SPEEDUP = 32


class HarnessRequest(Struct, frozen=True):
    """It holds nothing of the body but the tail."""

    turn: TurnRequest
    n: int
    identity: list[object]
    """What must be equal for two requests to be the same one."""
    ids: bytes
    """A hash of the turn ids and call ids in the history."""
    writer: ReplyWriter

    def turns(self, key: str | None, attempt: int, trace: dict[str, str]) -> list[TurnRequest]:
        """One for each of the `n` choices. Without a key, only a request with the very same ids can be a retry."""
        return [
            structs.replace(
                self.turn,
                sampling=for_choice(self.turn.sampling, index),
                key=f"{key}\n{index}" if key and index else key,  # no header can hold a line break
                fingerprint=digest([*self.identity, self.n, index, *([] if key else [self.ids])]),
                attempt=attempt,
                trace=trace,
            )
            for index in range(self.n)
        ]


async def read_request(
    data: Body, kind: type[Dialect], rollout: Rollout, renderer: Renderer, settings: Settings
) -> HarnessRequest:
    if rollout.media.have_changed():  # the whole history is then read, and its files mend the stored ones
        rollout.history_cache = HistoryCache()
    body, prefixes = RequestBytes(data, kind.history_field, kind.__name__), rollout.history_cache.prefixes
    hits = await offload(len(data) // _HASH_SPEEDUP, body.hits, dict(prefixes))
    for hit in hits[_MAX_HITS:]:
        prefixes.pop(hit.key, None)
    for hit in hits[:_MAX_HITS]:
        with suppress(BridgeError):  # reading the whole body gives the same error, with its true place
            if request := await _Reader(body, hit, kind, rollout, renderer, settings).read():
                return request
    request = await _Reader(body, None, kind, rollout, renderer, settings).read()
    assert request
    return request


class _Reader:
    """One attempt to read a body, which skips the items of a cached prefix if it is given one."""

    def __init__(
        self,
        body: RequestBytes,
        hit: Hit | None,
        kind: type[Dialect],
        rollout: Rollout,
        renderer: Renderer,
        settings: Settings,
    ) -> None:
        self._body, self._hit, self._kind = body, hit, kind
        self._rollout, self._renderer, self._settings = rollout, renderer, settings
        self._intake = Intake(renderer.modalities, settings, body.data.pieces[0], renderer.no_media)
        self._intake.num_media = hit.prefix.num_media if hit else 0
        if (cache := rollout.history_cache).keeps_messages:
            self._intake.known = {key: name for key, name in cache.media.items() if rollout.media.is_intact(name)}
        self._num_skipped = hit.prefix.num_items if hit else 0
        self._size = len(body.data) - (hit.prefix.size if hit else 0)
        self._item_tools = dict(hit.prefix.item_tools) if hit else {}
        self._media_totals = [(self._intake.num_media, 0)]
        """After each item: how many media items there are, and the size of those beyond the hit."""

    async def read(self) -> HarnessRequest | None:
        """None if the prefix does not apply, or if the tail starts inside it and its messages are not at hand."""
        rollout, hit = self._rollout, self._hit
        if (parsed := await offload(self._size, self._parse)) is None:
            return None
        dialect, items = parsed
        await offload(_ITEM_COST * len(items) // 8, self._find_tools, dialect, items)
        if previous := dialect.options.previous:
            rollout.tree.get(previous, dialect.previous_field)
        tools = await self._tool_set(dialect, previous if dialect.keeps_tools else None)
        system = dialect.options.system and without_billing_line(dialect.options.system)
        head = digest([tools.digest, system])
        if hit and (previous or hit.prefix.head != head):
            return None

        if hit:
            start, before = hit.prefix.history, list[Message]()
        elif previous:
            start, before = await self._start_after(previous, tools, system)
        else:
            start, before = History.of_setup(tools.digest), [system] if system else []
        cost = self._size + self._intake.cost + _ITEM_COST * (len(items) + len(before))
        messages, history, ends = await offload(cost, self._translate, dialect, tools, start, before, items)

        match = match_history(rollout.tree, history, await rollout.damaged_turns())
        earlier = hit.prefix.messages if hit else []
        first, earlier_calls = max(match.num_matched - len(start.digests), 0), start.calls
        if hit and match.num_matched < len(start.digests):
            rollout.history_cache.keeps_messages = True
            first, earlier_calls = max(match.num_matched - 1, 0), ()  # the first digest is the setup's
            attachments = (item for message in (earlier or ())[first:] for item in message.attachments)
            if earlier is None or not all(rollout.media.is_intact(item.hash) for item in attachments):
                return None
            sent = earlier + messages
        else:
            sent = messages
        parent = (await rollout.branch(match.parent)).previous if match.parent else None
        sent_calls = last_calls(sent[:first], earlier_calls)
        tail = _with_stored_ids(sent[first:], sent_calls, parent.reply.calls if parent else ())

        files = self._intake.files
        new = {item.hash: files.pop(item.hash) for each in tail for item in each.attachments if item.hash in files}
        if files:
            await rollout.media.mend(files.values())
        turn = structs.replace(
            overrides(dialect, tools),
            parent=match.parent,
            messages=tail,
            files=new,
            digests=history.digests[match.num_matched :],
            match=match,
            fork=match.fork,
            other_parents=match.other_parents,
            continues=dialect.options.continues or (dialect.prefills and tail[-1].role == "assistant"),
        )
        if not previous:
            rollout.history_cache.keeps_messages |= match.fork is not None
            is_kept = rollout.history_cache.keeps_messages and earlier is not None
            await self._remember(head, items, ends, (earlier or []) + messages if is_kept else None)
        identity: list[object] = [history.chain, previous, turn.sampling, turn.constraint]
        if any(extras := [turn.continues, turn.num_top_logprobs, turn.keeps_stop_string]):
            identity += extras  # only then, so that a plain request's fingerprint is the one that format 1 stored
        if turn.speech:
            identity.append(turn.speech)
        return HarnessRequest(turn, dialect.options.n, identity, digest(history.ids), dialect.reply_writer(tools))

    def _parse(self) -> tuple[Dialect, list[Raw]] | None:
        field, hit = self._kind.history_field, self._hit
        fields: Fields | None
        if hit is None:
            fields = decode_json(self._body.data.joined() or b"{}", Fields, self._settings)
        elif (fields := self._body.fields_after(hit.prefix, self._settings)) is None:
            return None
        items = fields.pop(field, None)
        if isinstance(items, str) and self._kind.takes_text:
            items = [Raw(msgspec.json.encode({"role": "user", "content": items}))]
        if not (isinstance(items, list) and items):
            raise InvalidRequest(f"{field} must be a list with at least one message.", field)
        self._intake.check_count(self._num_skipped + len(items), field)
        return self._kind(fields, self._rollout, self._renderer, self._settings), items

    def _origin(self, index: int) -> str:
        return f"{self._kind.history_field}[{index}]"

    def _find_tools(self, dialect: Dialect, items: list[Raw]) -> None:
        for index, item in enumerate(items, start=self._num_skipped):
            if tools := dialect.tools_in(item, self._origin(index)):
                self._item_tools[index] = tools

    async def _tool_set(self, dialect: Dialect, kept_from: str | None) -> ToolSet:
        """A request without tools gets those of the turn `kept_from`, or else the rollout's."""
        rollout, kwargs = self._rollout, template_kwargs(dialect)
        fallback = (await rollout.branch(kept_from) if kept_from else rollout).setup.tools
        root = kept_from and rollout.tree.path(kept_from)[0].id
        lists = {"tools": dialect.sent.tools}
        lists |= {f"{self._origin(index)}.tools": sent for index, sent in self._item_tools.items()}
        key = digest([self._kind.__name__, list(lists.values()), kwargs, root])
        size = sum(map(len, lists.values())) + rollout.options_size + len(msgspec.json.encode(kwargs))

        def make() -> ToolSet:
            tools = [tool for origin, sent in lists.items() for tool in dialect.tools(sent, origin)]
            setup = Setup(tools or fallback, kwargs)
            try:
                self._renderer.check_setup(setup)
            except InvalidRequest as error:
                if error.param == "template_kwargs":  # the rollout's own passed when it was created
                    is_effort = dialect.options.effort and not dialect.sent.chat_template_kwargs
                    error.param = dialect.effort_field if is_effort else "chat_template_kwargs"
                raise
            return ToolSet(setup, digest_setup(setup), dialect.aliases, 8 * size)

        tool_set = rollout.history_cache.tool_sets.get(key) or await offload(TEXT_COST * size, make)
        rollout.history_cache.add_tool_set(key, tool_set)
        return tool_set

    async def _start_after(self, turn_id: str, tools: ToolSet, system: Message | None) -> tuple[History, list[Message]]:
        """For a request that names its previous turn: where it starts, and the messages to put before its own.

        Instructions and tools do not carry over. If they have changed, the whole branch is read again under the new.
        """
        rollout, path = self._rollout, self._rollout.tree.path(turn_id)
        (root,) = await rollout.records(path[:1])
        first = root.messages[0]
        had = first.parts[:1] if first.origin == INSTRUCTIONS else ()
        texts = {"".join(map(str, parts)).rstrip("\n") for parts in (had, system.parts if system else ())}
        if path[0].digests[0] == tools.digest and len(texts) == 1:
            previous = (await rollout.branch(turn_id)).previous
            return History(after=turn_id, calls=previous.reply.calls if previous else (), chain=digest(turn_id)), []
        messages = conversation(await rollout.records(path))
        if had:
            messages[:1] = [structs.replace(first, parts=first.parts[1:], origin="")] if first.parts[1:] else []
        return History.of_setup(tools.digest), [system, *messages] if system else messages

    def _translate(
        self, dialect: Dialect, tools: ToolSet, start: History, before: list[Message], items: list[Raw]
    ) -> tuple[list[Message], History, dict[int, History]]:
        """The new messages, the whole history, and the prefixes worth keeping, by their number of new items."""
        field, intake, renderer = dialect.history_field, self._intake, self._renderer
        lines: list[Line] = [(message, 0) for message in before]
        for index, item in enumerate(items):
            for message in dialect.messages(item, self._origin(self._num_skipped + index), intake):
                lines.append((message, index + 1))
                intake.check_count(len(lines), field)
            self._media_totals.append((intake.num_media, intake.media_size))
        at_root, later_system = start.after is None and self._hit is None, takes_later_system(renderer)
        lines = list(
            transcribe(lines, at_root=at_root, joins_replies=dialect.splits_replies, later_system=later_system)
        )
        if not lines:
            raise InvalidRequest(f"{field} must hold at least one message.", field)
        intake.check_count(len(start.digests) - 1 + len(lines), field)

        messages = [message for message, _ in lines]
        replies = [at for at, message in enumerate(messages) if at and message.role == "assistant"]
        first_media = next((at for at, message in enumerate(messages) if any(message.attachments)), 0)
        before_media = [at for at in replies if at < first_media][-1:]  # a harness drops its oldest screenshot next
        history, done, prefixes = start, 0, {}
        for end in sorted({*before_media, *replies[-_LAST_REPLIES:], len(messages)}):
            history, done = history.extended(messages[done:end], renderer.split_reasoning, tools.setup.tools), end
            last, num_items = lines[end - 1]
            if last.role in ("user", "tool") and num_items:
                prefixes[num_items] = history
        return messages, history, prefixes

    async def _remember(
        self, head: bytes, items: list[Raw], histories: dict[int, History], messages: list[Message] | None
    ) -> None:
        cache, hit = self._rollout.history_cache, self._hit
        for key, name in self._intake.seen.items() if self._intake.known is not None else ():
            cache.add_media(key, name)
        measured = await offload(self._size, list, self._body.measure(self._hit, items, histories))
        for (count, history), (key, size, num_values) in zip(histories.items(), measured, strict=False):
            num_items, (num_media, media_size) = self._num_skipped + count, self._media_totals[count]
            prefix = Prefix(
                size=size,
                text_size=size - media_size - (hit.prefix.size - hit.prefix.text_size if hit else 0),
                num_items=num_items,
                num_values=num_values,
                num_media=num_media,
                head=head,
                history=history,
                item_tools={index: tools for index, tools in self._item_tools.items() if index < num_items},
                messages=messages and messages[: len(history.digests) - 1],
            )
            cache.add_prefix(key, prefix)


def _with_stored_ids(tail: list[Message], sent: tuple[Call, ...], stored: tuple[Call, ...]) -> list[Message]:
    """Results get the ids of the parent's stored calls, by which templates find each one's tool."""
    sent = sent[-len(stored) :] if stored else ()
    stored_ids = {theirs.id: ours.id for theirs, ours in zip(sent, stored, strict=False)}
    if len(stored_ids) < len(sent):  # ids that repeat say no more than the order of the results does
        stored_ids = dict.fromkeys(stored_ids, "")
    for index, message in enumerate(takewhile(lambda message: message.role != "assistant", tail)):
        if message.call_id and (id := stored_ids.get(message.call_id, message.call_id)) != message.call_id:
            tail[index] = structs.replace(message, call_id=id or None)
    return tail
