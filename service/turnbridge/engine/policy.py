"""Which weights the engines should have, and whether an engine's own report agrees with that."""

import asyncio
import logging
import secrets
from contextlib import suppress
from typing import Protocol

import msgspec
from msgspec import Struct

from turnbridge.engine.protocol import UNNAMED
from turnbridge.errors import StorageFull
from turnbridge.logs import fields

log = logging.getLogger(__name__)

LOADING = "turnbridge-loading"
"""An engine has this version while it loads, so that one whose load failed says so itself, to any service."""
LOADING_LORA = "turnbridge-loading-lora"
"""The same for a LoRA, which leaves the model's own weights whole."""
_MAX_ACCEPTED, _MAX_REPORTS = 64, 1024


class StateStore(Protocol):
    def load_state(self, name: str) -> bytes | None: ...

    def save_state(self, name: str, json: bytes) -> None: ...


class _State(Struct):
    version: str | None = None
    adapter: str | None = None
    accepted: list[str] | None = None
    """The versions since the last `PUT /policy`. None before the first, when any named version will do."""
    salt: str = ""
    """New at each `PUT /policy`. It keeps the engines' caches of other weights from being used."""
    vouched: dict[str, str] = {}
    """Engines that cannot be told their version, by URL: the run of each that the trainer said has it."""
    loaded_adapter: str | None = None
    """The LoRA that the service loaded last, to be unloaded after the next."""
    reports: dict[str, str] = {}
    """Each engine's last known version, by URL. It tells one that missed a change from one that was changed since."""


class Policy:
    """It is saved at each change, so it outlasts the service."""

    def __init__(self, store: StateStore, *, waits_for_version: bool) -> None:
        self.state = msgspec.json.decode(store.load_state("policy") or b"{}", type=_State)
        self.changed = asyncio.Event()
        """Set, and replaced, whenever an engine may have started or stopped taking turns."""
        self._store = store
        self._waits_for_version = waits_for_version
        self._is_saved = True

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def set(self, version: str, adapter: str | None, *, loads_adapter: bool) -> None:
        """Saved before any engine is touched. After a crash, an engine that did not get as far is stale."""
        loaded = adapter if loads_adapter else self.state.loaded_adapter
        self._replace(_State(version, adapter, [version], secrets.token_hex(8), {}, loaded, self.state.reports))

    def forget(self) -> None:
        self._replace(_State(salt=self.state.salt))

    def vouch(self, url: str, run: str) -> None:
        self._replace(msgspec.structs.replace(self.state, vouched=self.state.vouched | {url: run}))

    def _replace(self, state: _State) -> None:
        self._store.save_state("policy", msgspec.json.encode(state))
        self.state, self._is_saved = state, True

    def record(self, url: str, version: str) -> None:
        """The next `observe` or change saves it."""
        reports = self.state.reports
        self._is_saved &= self.state.version is None or reports.get(url) == version
        reports[url] = version
        if len(reports) > _MAX_REPORTS:  # a child has a new URL at each start
            del reports[next(iter(reports))]

    def observe(self, url: str, reported: str) -> None:
        """Follows a trainer that names versions through vLLM's own routes.

        Not while the policy has a LoRA: a new version may mean another one, and the engine does not say which.
        """
        state, before = self.state, self.state.reports.get(url)
        self.record(url, reported)
        is_news = (reported != before or state.version is None) and state.adapter is None
        if is_news and is_named(reported) and (state.accepted is None or before is not None):
            if state.accepted is not None:
                state.accepted = [*state.accepted[-_MAX_ACCEPTED:], reported]
            state.version, self._is_saved = reported, False
            log.info("weight version seen", extra=fields(version=reported))
        if not self._is_saved:
            with suppress(StorageFull):  # the next report tries again
                self._replace(state)

    def problem_with(self, reported: str) -> str | None:
        """Why an engine that reports this version may get no turns."""
        expected, accepted = self.state.version, self.state.accepted
        mend = "Send the weights again, with PUT /policy or through vLLM's routes and /update_weight_version."
        if reported == LOADING:
            return f"It did not finish loading weights, and may hold a mix of two versions. {mend}"
        if reported == LOADING_LORA:
            return f"It did not finish loading a LoRA. {mend}"
        if is_named(reported):
            if accepted is None or reported in accepted:
                return None
            if self.state.adapter:
                return f"It has version {reported!r}, and the policy's LoRA is that of {expected!r}. Call PUT /policy."
            return f"It has version {reported!r}, and missed the change to {expected!r}. {mend}"
        if expected is not None:
            return (
                f"It names no weight version, as after a restart, and {expected!r} is expected. {mend} "
                "To start a new run on the model's own weights, call DELETE /policy."
            )
        if self._waits_for_version:
            return "It waits for its first weight version (wait_for_policy). Name one with PUT /policy."
        return None


def is_named(version: str) -> bool:
    return version not in (UNNAMED, LOADING, LOADING_LORA)
