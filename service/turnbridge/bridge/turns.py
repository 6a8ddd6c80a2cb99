"""Start, join or replay the turn that a request asks for, and tidy up when its callers have gone."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from turnbridge.bridge.flight import Ask, Flight
from turnbridge.bridge.live import LiveRollout
from turnbridge.bridge.offload import offload
from turnbridge.bridge.pipeline import Pipeline
from turnbridge.bridge.rollouts import Rollouts
from turnbridge.errors import BridgeError, BudgetExceeded, IdempotencyConflict, PrefixMismatch
from turnbridge.logs import fields
from turnbridge.metrics import Metrics
from turnbridge.rollout.flatten import wire_turn
from turnbridge.rollout.tree import Node
from turnbridge.store import Store
from turnbridge.wire.tokens import Turn

log = logging.getLogger(__name__)

_MAX_FAILED = 1024


class Turns:
    def __init__(self, pipeline: Pipeline, rollouts: Rollouts, store: Store, metrics: Metrics) -> None:
        self._pipeline = pipeline
        self._rollouts = rollouts
        self._store = store
        self._metrics = metrics

    @contextmanager
    def watch(self, rollout: LiveRollout, ask: Ask, changed: asyncio.Event) -> Iterator[Flight]:
        """`changed` is set at each step of the flight. Set its `was_seen` once the reply has been written."""
        rollout.require_exists()
        flight = self._earlier(rollout, ask) or self._start(rollout, ask)
        flight.watchers.add(changed)
        try:
            yield flight
        finally:
            flight.watchers.discard(changed)
            if not flight.watchers and flight.key is None and flight.cancel(BridgeError("The caller left.")):
                self._metrics.turns.labels("cancelled").inc()
                log.info("turn cancelled", extra=fields(rollout=rollout.id, turn=flight.turn_id))
            self._settle(rollout, flight)

    def _earlier(self, rollout: LiveRollout, ask: Ask) -> Flight | None:
        """The flight that a repeated request should share."""
        found = _by_key(rollout, ask) if ask.key is not None else _by_fingerprint(rollout, ask)
        if found is None:
            return None
        if isinstance(found, Node):
            found = rollout.flights.get(found.id) or self._replay(rollout, found)
        self._metrics.turns.labels("replayed").inc()
        return found

    def _replay(self, rollout: LiveRollout, node: Node) -> Flight:
        flight = Flight(node.id, node.key, node.fingerprint)
        flight.was_seen = node.id not in rollout.tree.undelivered
        if not flight.was_seen:
            rollout.require_open()  # its export is settled without this turn

        async def read() -> Turn:
            size = node.record.size + node.routing.size
            (turn,) = await offload(size, self._store.turns, rollout.row, [node])
            return wire_turn(turn, rollout.options.train_constrained)

        return self._launch(rollout, flight, read)

    def _start(self, rollout: LiveRollout, ask: Ask) -> Flight:
        rollout.require_open()
        if ask.parent is not None:
            rollout.tree.get(ask.parent, "parent")
        if (budget := rollout.options.max_turns) is not None:
            running = (flight.turn_id for flight in rollout.flights.values() if flight.outcome is None)
            if len(rollout.tree.nodes) + sum(turn_id not in rollout.tree.nodes for turn_id in running) >= budget:
                raise BudgetExceeded(f"This rollout has used its max_turns ({budget}).")
        self._store.require_space()
        if ask.fingerprint:
            rollout.failed.discard(ask.fingerprint)
        flight = Flight(f"turn_{secrets.token_hex(12)}", ask.key, ask.fingerprint)
        return self._launch(rollout, flight, lambda: self._pipeline.run(rollout, ask, flight))

    def _launch(self, rollout: LiveRollout, flight: Flight, work: Callable[[], Awaitable[Turn]]) -> Flight:
        self._rollouts.hold(rollout)
        rollout.flights[flight.turn_id] = flight
        flight.task = asyncio.create_task(self._fly(rollout, flight, work))
        flight.task.add_done_callback(lambda _: self._settle(rollout, flight))
        return flight

    async def _fly(self, rollout: LiveRollout, flight: Flight, work: Callable[[], Awaitable[Turn]]) -> None:
        where = {"rollout": rollout.id, "turn": flight.turn_id}
        try:
            flight.end(await work())
        except BridgeError as error:
            if isinstance(error, PrefixMismatch):
                self._metrics.mismatches.inc()
                log.error("prefix mismatch", extra=fields(**where, detail=error.__notes__[0]))
            if not flight.watchers:  # otherwise each request reports it
                self._metrics.turns.labels(error.code).inc()
                log.info("turn failed", extra=fields(**where, code=error.code))
            flight.end(error)
        except Exception:
            log.exception("turn crashed", extra=fields(**where))
            flight.end(BridgeError("The turn failed inside turnbridge. The log has the cause."))

    def _settle(self, rollout: LiveRollout, flight: Flight) -> None:
        """Runs when a watcher leaves and when the task ends. The last of those does the work."""
        if flight.watchers or not (flight.task and flight.task.done()) or flight.turn_id not in rollout.flights:
            return
        del rollout.flights[flight.turn_id]
        # The task's callback and an error's traceback lead back here, and would keep the turn's text and media alive.
        flight.task = flight.outcome = None
        if flight.turn_id in rollout.tree.nodes:
            rollout.set_delivered(flight.turn_id, flight.was_seen or bool(rollout.tree.children(flight.turn_id)))
        elif flight.fingerprint in rollout.tree.by_fingerprint and len(rollout.failed) < _MAX_FAILED:
            rollout.failed.add(flight.fingerprint)
        self._rollouts.release(rollout)


def _alive(rollout: LiveRollout) -> Iterator[Flight]:
    """Newest first."""
    return (flight for flight in reversed(rollout.flights.values()) if not isinstance(flight.outcome, BridgeError))


def _by_key(rollout: LiveRollout, ask: Ask) -> Flight | Node | None:
    assert ask.key is not None
    found = next((flight for flight in _alive(rollout) if flight.key == ask.key), rollout.tree.by_key.get(ask.key))
    if found and found.fingerprint != ask.fingerprint:
        raise IdempotencyConflict("This Idempotency-Key was used for another request.", "Idempotency-Key")
    return found


def _by_fingerprint(rollout: LiveRollout, ask: Ask) -> Flight | Node | None:
    if not ask.is_retry or ask.fingerprint is None:
        return None
    if flight := next((flight for flight in _alive(rollout) if flight.fingerprint == ask.fingerprint), None):
        return flight
    twins = rollout.tree.by_fingerprint.get(ask.fingerprint, [])
    if unseen := [node for node in twins if node.id in rollout.tree.undelivered]:
        return unseen[-1]
    return twins[-1] if twins and ask.fingerprint not in rollout.failed else None
