"""Which turn answers a request: a new one, one under way, or a stored one. This also decides what was delivered.

A turn runs as a task of its own, because a turn with an `Idempotency-Key` outlives its caller and can have several.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import msgspec

from turnbridge.errors import (
    BridgeError,
    BudgetExceeded,
    Damaged,
    Draining,
    IdempotencyConflict,
    PrefixMismatch,
    StorageFull,
)
from turnbridge.history.digests import digest
from turnbridge.logs import fields
from turnbridge.rollout.records import unpack_ids
from turnbridge.rollout.tree import Node
from turnbridge.speech.reply import read_speech
from turnbridge.store import Rollout, Store
from turnbridge.turn.plan import Prompt, StoredTurn, TurnRequest
from turnbridge.turn.run import TurnRun
from turnbridge.turn.sampler import Context
from turnbridge.turn.sharing import Siblings
from turnbridge.wire.arrays import to_msgpack, unpack
from turnbridge.wire.tokens import TopLogprobs, TurnDelta

log = logging.getLogger(__name__)

_MAX_FAILED_ATTEMPTS = 65536
_decode_delta = msgspec.msgpack.Decoder(
    tuple[list[int], list[float], str, str, TopLogprobs | None], dec_hook=unpack
).decode


class DeltaLog:
    """A streamed reply's deltas, packed to a tenth of their size as objects. Each reader keeps its own offset."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._start = 0

    @property
    def end(self) -> int:
        return self._start + len(self._data)

    def append(self, delta: TurnDelta) -> None:
        packed = to_msgpack(msgspec.structs.astuple(delta))
        self._data += len(packed).to_bytes(4) + packed

    def read(self, offset: int) -> tuple[TurnDelta, int]:
        """The delta at this offset, and the offset of the next."""
        at = offset - self._start + 4
        size = int.from_bytes(self._data[at - 4 : at])
        return TurnDelta(*_decode_delta(self._data[at : at + size])), offset + 4 + size

    def drop_before(self, offset: int) -> None:
        del self._data[: offset - self._start]
        self._start = offset


class PendingTurn:
    """A turn that is being sampled or read back, until it has ended and no caller waits for it."""

    def __init__(self, turn_id: str, request: TurnRequest, run: TurnRun | None) -> None:
        self.turn_id = turn_id
        self.key, self.fingerprint = request.key, request.fingerprint
        self.run = run
        """None for a replay."""
        self.task: asyncio.Task[None] | None = None
        self.prompt: Prompt | None = None
        """Set before any delta or turn."""
        self.deltas = DeltaLog() if run and request.stream else None
        self.outcome: StoredTurn | BridgeError | None = None
        self.callers: set[asyncio.Event] = set()
        """One for each waiting request, set at each new delta and at the outcome."""
        self.delivered = False
        """A caller sets this when it has written the reply out."""
        self.is_sole = True
        self.outlives_callers = request.key is not None
        self.cleanup = ExitStack()

    def publish(self, step: Prompt | TurnDelta | StoredTurn | BridgeError) -> None:
        if isinstance(step, Prompt):
            self.prompt = step
            return
        if isinstance(step, TurnDelta):
            assert self.deltas
            self.deltas.append(step)
        elif self.outcome is None:
            self.outcome = step
        for caller in self.callers:
            caller.set()

    def cancel(self, why: BridgeError) -> bool:
        if self.task is None or self.outcome is not None or (self.run and self.run.is_storing):
            return False
        self.publish(why)
        self.task.cancel()
        return True


class _Running:
    """A rollout's turns under way when a request came, indexed once for all of that request's turns."""

    def __init__(self, rollout: Rollout, pending: Iterable[PendingTurn]) -> None:
        alive = [turn for turn in pending if not isinstance(turn.outcome, BridgeError)]
        self.by_key = {turn.key: turn for turn in alive}
        self.by_fingerprint = {turn.fingerprint: turn for turn in alive}
        self._max_turns = rollout.options.max_turns
        self._counted: set[str] = set()
        if self._max_turns is not None:
            self._counted.update(turn.turn_id for turn in alive)
            self._counted.update(node.id for node in rollout.tree.nodes.values() if node.delivered)

    def count_turn(self, turn_id: str) -> None:
        """Toward `max_turns`, which counts the turns that are delivered or may yet be."""
        self._counted.add(turn_id)
        if self._max_turns is not None and len(self._counted) > self._max_turns:
            raise BudgetExceeded(f"This rollout has used its max_turns ({self._max_turns}).")


class FailedAttempts:
    """The harness requests that got no reply, each counted until its retry comes. Saved when the service stops."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._counts = msgspec.json.decode(store.load_state("failed_attempts") or b"{}", type=dict[str, int])

    def add(self, rollout_id: str, fingerprint: bytes | None, attempt: int) -> None:
        """A request that was refused before its body was read has no fingerprint."""
        key = digest([rollout_id, fingerprint, attempt]).hex()
        self._counts[key] = self._counts.pop(key, 0) + 1
        if len(self._counts) > _MAX_FAILED_ATTEMPTS:
            del self._counts[next(iter(self._counts))]

    def take(self, rollout_id: str, fingerprint: bytes | None, attempt: int) -> bool:
        for key in (digest([rollout_id, each, attempt]).hex() for each in (fingerprint, None)):
            if count := self._counts.pop(key, 0):
                self._counts |= {key: count - 1} if count > 1 else {}
                return True
        return False

    def save(self) -> None:
        with suppress(StorageFull):
            self._store.save_state("failed_attempts", msgspec.json.encode(self._counts))


class TurnsInFlight:
    def __init__(self, context: Context, store: Store) -> None:
        self.failed_attempts = FailedAttempts(store)
        self._context = context
        self._metrics = context.metrics
        self._store = store
        self._pending: dict[str, dict[str, PendingTurn]] = {}
        """By rollout id and turn id."""

    @contextmanager
    def watch(
        self, rollout: Rollout, requests: Sequence[TurnRequest], caller: asyncio.Event, *, is_draining: bool = False
    ) -> Iterator[list[PendingTurn]]:
        """The turns for one HTTP request, which asks for several only with `n`. `caller` is set at each step."""
        rollout.require_exists()
        first, turns = requests[0], list[PendingTurn]()
        is_unkeyed = first.is_from_harness and first.key is None
        is_retry = is_unkeyed and first.attempt > 0
        had_failed = is_retry and self.failed_attempts.take(rollout.id, first.fingerprint, first.attempt - 1)
        running = _Running(rollout, self._pending.get(rollout.id, {}).values())
        siblings = Siblings() if len(requests) > 1 else None
        try:
            for request in requests:
                earlier = self._by_key(rollout, request, running) if request.key else None
                if is_retry and (node := self._lost_reply(rollout, request, had_failed=had_failed)):
                    earlier = self._replay(rollout, request, node, running)
                    rollout.update(node, attempt=request.attempt)
                if earlier:
                    self._metrics.turns.labels("replayed").inc()
                elif is_draining:
                    raise Draining("The service is shutting down.")
                turns.append(earlier or self._start(rollout, request, running, siblings))
                turns[-1].callers.add(caller)
            yield turns
        finally:
            if is_unkeyed and not (len(turns) == len(requests) and all(turn.delivered for turn in turns)):
                self.failed_attempts.add(rollout.id, first.fingerprint, first.attempt)
            for turn in turns:
                turn.callers.discard(caller)
                self._cancel_if_unwanted(rollout.id, turn)
                self._forget_if_done(rollout, turn)

    def give_up(self, rollout_id: str, key: str) -> None:
        """No retry will come for this key, so its turns end as soon as no caller waits for them."""
        for turn in self._pending.get(rollout_id, {}).values():
            if turn.key and turn.key.partition("\n")[0] == key:  # a sibling's key has its index on a second line
                turn.outlives_callers = False
                self._cancel_if_unwanted(rollout_id, turn)

    def _cancel_if_unwanted(self, rollout_id: str, turn: PendingTurn) -> None:
        if not (turn.callers or turn.outlives_callers) and turn.cancel(BridgeError("The caller left.")):
            self._metrics.turns.labels("cancelled").inc()
            log.info("turn cancelled", extra=fields(rollout=rollout_id, turn=turn.turn_id))

    def tasks(self) -> list[asyncio.Task[None]]:
        return [turn.task for turns in self._pending.values() for turn in turns.values() if turn.task]

    def cancel(self, why: BridgeError, rollout_id: str | None = None) -> None:
        """One rollout's turns, or all."""
        for each in [rollout_id] if rollout_id else self._pending:
            for turn in self._pending.get(each, {}).values():
                turn.cancel(why)

    def _by_key(self, rollout: Rollout, request: TurnRequest, running: _Running) -> PendingTurn | None:
        pending = running.by_key.get(request.key)
        found = pending or rollout.tree.by_key.get(request.key or "")
        if found and found.fingerprint != request.fingerprint:
            raise IdempotencyConflict("This Idempotency-Key was used for another request.", "Idempotency-Key")
        return self._replay(rollout, request, found, running) if isinstance(found, Node) else found

    def _lost_reply(self, rollout: Rollout, request: TurnRequest, *, had_failed: bool) -> Node | None:
        """The stored turn that an SDK's retry should get, if any.

        A retry has no key, so it looks like the retry of any other caller who sent the same request. Two callers must
        never get one turn, so it gets only a turn that nobody has had, or one that no other caller can have asked for.
        """
        pending = self._pending.get(rollout.id, {})
        twins = rollout.tree.by_fingerprint.get(request.fingerprint or b"", [])
        free = [node for node in twins if node.attempt < request.attempt and node.id not in pending]
        if undelivered := [node for node in free if not node.delivered]:
            return undelivered[-1]
        sole = (node for node in free if node.is_sole and node is twins[-1] and not rollout.tree.successors[node.id])
        return None if had_failed else next(sole, None)

    def _replay(self, rollout: Rollout, request: TurnRequest, node: Node, running: _Running) -> PendingTurn:
        if not node.delivered:
            rollout.require_open()  # a finished rollout's export is settled without this turn
            running.count_turn(node.id)
        turn = PendingTurn(node.id, request, None)
        turn.delivered, turn.is_sole = node.delivered, node.is_sole
        return self._launch(rollout, turn, self._read_back(rollout, node))

    async def _read_back(self, rollout: Rollout, node: Node) -> AsyncGenerator[Prompt | StoredTurn]:
        (record,) = await rollout.records([node])
        if record.tokens.rows and node.id in await rollout.damaged_turns():  # or its reply would break off halfway
            raise Damaged(f"A stored turn of rollout {rollout.id} is damaged.")
        history = (await rollout.branch(node.parent)).expanded if node.parent else b""
        tokens, model = record.tokens, record.adapter or record.model or self._context.settings.model
        yield Prompt(model, history, unpack_ids(tokens.expanded)[: -tokens.num_sampled], tokens.first_sampled)
        yield StoredTurn(record, await asyncio.to_thread(read_speech, record, rollout) if record.speech else None)

    def _start(
        self, rollout: Rollout, request: TurnRequest, running: _Running, siblings: Siblings | None
    ) -> PendingTurn:
        rollout.require_open()
        turn_id, tree = f"turn_{secrets.token_hex(12)}", rollout.tree
        if request.parent is not None:
            running.count_turn(tree.get(request.parent, "parent").id)  # going on from a turn delivers it
        running.count_turn(turn_id)
        rollout.require_room(1, 1)
        self._store.require_space()
        run = TurnRun(self._context, rollout, request, turn_id, siblings)
        turn = PendingTurn(turn_id, request, run)
        if request.key is None and request.fingerprint is not None:
            for node in tree.by_fingerprint.get(request.fingerprint, [])[-1:]:
                rollout.update(node, is_sole=False)
            if twin := running.by_fingerprint.get(request.fingerprint):  # any earlier twin is marked already
                twin.is_sole = turn.is_sole = False
        if siblings:
            turn.cleanup.enter_context(siblings.member())
        return self._launch(rollout, turn, run.steps())

    def _launch(
        self, rollout: Rollout, turn: PendingTurn, steps: AsyncGenerator[Prompt | TurnDelta | StoredTurn]
    ) -> PendingTurn:
        turn.cleanup.enter_context(self._store.open(rollout.id))
        self._pending.setdefault(rollout.id, {})[turn.turn_id] = turn
        turn.task = asyncio.create_task(self._run(rollout, turn, steps))
        turn.task.add_done_callback(lambda _: self._forget_if_done(rollout, turn))
        return turn

    async def _run(
        self, rollout: Rollout, turn: PendingTurn, steps: AsyncGenerator[Prompt | TurnDelta | StoredTurn]
    ) -> None:
        where = {"rollout": rollout.id, "turn": turn.turn_id}
        try:
            async for step in steps:
                turn.publish(step)
        except BridgeError as error:
            if isinstance(error, PrefixMismatch):
                self._metrics.mismatches.inc()
                log.error("prefix mismatch", extra=fields(**where, detail=error.__notes__[0]))
            if not turn.callers:  # otherwise each request reports it
                self._metrics.turns.labels(error.code).inc()
                log.info("turn failed", extra=fields(**where, code=error.code))
            turn.publish(error)
        except Exception:
            log.exception("turn crashed", extra=fields(**where))
            turn.publish(BridgeError("The turn failed inside turnbridge. The log has the cause."))
        else:
            self._note_delivery(rollout, turn)

    def _note_delivery(self, rollout: Rollout, turn: PendingTurn) -> None:
        """A stored turn counts as delivered while a caller waits for it, once one has it, and once it is continued."""
        tree = rollout.tree
        if node := tree.nodes.get(turn.turn_id):
            delivered = bool(turn.callers or turn.delivered or tree.successors[node.id])
            rollout.update(node, delivered=delivered, is_sole=turn.is_sole)
            if node.requested_parent:
                rollout.update(tree.nodes[node.requested_parent], delivered=True)

    def _forget_if_done(self, rollout: Rollout, turn: PendingTurn) -> None:
        """Runs when a caller leaves and when the task ends. The last of those does the work."""
        if turn.callers or not (turn.task and turn.task.done()):
            return
        self._note_delivery(rollout, turn)
        turns = self._pending.setdefault(rollout.id, {})
        if turns.get(turn.turn_id) is turn:  # a replay that failed may have been replaced
            del turns[turn.turn_id]
        if not turns:
            del self._pending[rollout.id]
        # The task's callback and an error's traceback lead back here, and would keep the turn's text and media alive.
        turn.task = turn.outcome = turn.run = turn.prompt = turn.deltas = None
        turn.cleanup.close()
