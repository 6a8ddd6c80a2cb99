"""verifiers in both directions: a client that fills its `Trace`, and any of its environments as an episode function.

verifiers hands each model call of a harness to a client. This one passes the call on to a rollout's harness route, so
the service matches the history and renders it.
"""

import asyncio
import json
import logging
import weakref
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property
from typing import Any, SupportsFloat
from uuid import uuid4

import numpy as np
from msgspec import structs
from verifiers.v1.clients import Client, ModelContext, resolve_client
from verifiers.v1.configs.client import TrainClientConfig, resolve_api_key
from verifiers.v1.errors import ProviderError
from verifiers.v1.interception import server as interception
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

from turnbridge.client import AsyncClient, AsyncRollout, BridgeError, Sample, Turn
from turnbridge.client.async_client import DEFAULT_URL
from turnbridge.client.parts import Json
from turnbridge.client.transport import Request, decode, to_json
from turnbridge.trainers.episode import Row
from turnbridge.trainers.verifiers_tokens import turn_tokens
from turnbridge.wire.rollouts import RolloutCreated
from turnbridge.wire.sampling import Sampling

log = logging.getLogger(__name__)

KEY_VARIABLE = "TURNBRIDGE_API_KEY"
"""A train client's config with this `api_key_var` is turnbridge's. That mark survives the trip to an env server."""
_EPISODE_MARK = "TURNBRIDGE_EPISODE"
_SWEEP_INTERVAL = 1.0

# verifiers makes its clients itself, from plain configs, so these two cannot be handed to them.
_makers: dict[str, Callable[[Any], Any]] = {}
"""What makes the client for a config, by its `api_key_var`."""
_playing: dict[str, "_Rollouts"] = {}
"""Where each trace of an `EnvironmentEpisode` takes its turns, by trace id."""


def client_config(url: str = DEFAULT_URL) -> Any:
    """The config that chooses `TraceClient`, in a process that has called `install`."""
    return TrainClientConfig(base_url=url, api_key_var=KEY_VARIABLE)


def install(*, keep: bool = False, **options: Any) -> None:
    """Make verifiers use `TraceClient` for a config like `client_config`'s.

    `options` are those of each rollout. A rollout is deleted when its trace is complete, or with `keep` only finished.
    """
    _hook(KEY_VARIABLE, lambda config: TraceClient(config, options, keep=keep))


def _hook(mark: str, make: Callable[[Any], Any]) -> None:
    """verifiers has no registry of clients, so this replaces the one call by which its server makes them."""
    _makers[mark] = make
    interception.resolve_client = _resolve_client


def _resolve_client(config: Any) -> Any:
    is_ours = isinstance(config, TrainClientConfig) and config.api_key_var in _makers
    return _makers[config.api_key_var](config) if is_ours else resolve_client(config)


async def _call(rollout: AsyncRollout, dialect: Any, body: Json) -> Json:
    """One harness request, with the client's own connections and retries. verifiers makes any stream itself."""
    route = ("rollouts", rollout.id, "v1", *dialect.upstream_path.removeprefix("/v1").strip("/").split("/"))
    whole = to_json({key: value for key, value in body.items() if key not in ("stream", "stream_options")})
    request = Request("POST", route, whole, headers={"Idempotency-Key": str(uuid4())})
    reply: Json = json.loads(await rollout._transport.fetch(request))
    return reply


def _response(dialect: Any, reply: Json) -> Any:
    response = dialect.parse_response(dialect.validate_response(reply))
    response.raw = reply  # what the harness gets
    return response


class _BridgeClient(Client):  # type: ignore[misc]
    """verifiers shares one client among all the traces of an interception server."""

    async def get_response(
        self,
        dialect: Any,
        body: Json,
        sampling: Any,
        session_id: str | None = None,
        turn: Any = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        try:
            return await self.respond(dialect, body, sampling.model_dump(exclude_none=True), turn)
        except BridgeError as error:
            raise ProviderError(f"{error.message} ({error.code})", status_code=error.status) from error

    @abstractmethod
    async def respond(self, dialect: Any, body: Json, sampling: Json, pending: Any) -> Any:
        """verifiers' `Response`. `pending` holds the trace, and what verifiers has matched of the history."""


# verifiers runs the episodes, and its traces get the tokens


class _Session:
    """One trace's rollout, and the turns that it has taken."""

    def __init__(self, trace: Any, rollout: AsyncRollout) -> None:
        self.trace = weakref.ref(trace)
        self.rollout = rollout
        self._turns: dict[str, Turn] = {}
        self._media_types: dict[int, int] = {}
        self._info: Json = {"rollout": rollout.id, "weight_versions": []}
        trace.info["turnbridge"] = self._info  # a trace has no fields for these

    @property
    def has_ended(self) -> bool:
        trace = self.trace()
        return trace is None or trace.is_completed

    async def tokens_of(self, turn: Turn, pending: Any) -> Any:
        if unseen := [item.modality for item in turn.media if item.modality != "image"]:
            raise ProviderError(f"A trace cannot hold {unseen[0]}, so no trainer would see it.", status_code=400)
        self._turns[turn.id] = turn
        history = await self._history(turn.parent)
        for piece in (*history, turn):
            if (types := piece.mm_token_type_ids) is not None:
                self._media_types |= dict.fromkeys(np.unique(piece.token_ids[types > 0]).tolist(), 1)
        versions = [*self._info["weight_versions"], *(span.version for span in turn.weight_versions)]
        self._info["weight_versions"] = list(dict.fromkeys(versions))
        return turn_tokens(history, turn, dict(self._media_types), pending)

    async def _history(self, parent: str | None) -> list[Turn | Sample]:
        newest_first: list[Turn | Sample] = []
        while parent in self._turns:
            newest_first.append(self._turns[parent])
            parent = self._turns[parent].parent
        if parent:  # its call was cancelled here, and a twin of its reply reached the harness
            newest_first += await self.rollout.samples(parent)
        return newest_first[::-1]


class TraceClient(_BridgeClient):
    """Plays each trace in a rollout of its own, and returns every reply with its tokens."""

    def __init__(self, config: Any, options: Mapping[str, Any], *, keep: bool) -> None:
        self._client = AsyncClient(config.base_url.rstrip("/").removesuffix("/v1"), resolve_api_key(config))
        self._options, self._keep = options, keep
        self._sessions: dict[str, _Session] = {}
        self._creating = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._sweeper = asyncio.create_task(self._sweep())

    async def respond(self, dialect: Any, body: Json, sampling: Json, pending: Any) -> Any:
        # verifiers has laid the trainer's sampling over the request. It goes to the rollout, where no harness moves it.
        own = {key: value for key, value in sampling.items() if key in Sampling.__struct_fields__}
        body = {key: value for key, value in body.items() if key not in own or key == "max_tokens"}
        session = await self._session(pending.trace, own, sampling.get("chat_template_kwargs", {}))
        reply = await _call(session.rollout, dialect, body | {"include_turn": True})
        turn = decode(to_json(reply.get("choices", [reply])[0].pop("turn")), Turn)
        response = _response(dialect, reply)
        response.tokens = await session.tokens_of(turn, pending)
        return response

    async def _session(self, trace: Any, sampling: Json, template_kwargs: Json) -> _Session:
        async with self._creating.setdefault(trace.id, asyncio.Lock()):  # a harness can make its first calls at once
            if trace.id not in self._sessions:
                added = {"sampling": sampling, "template_kwargs": template_kwargs, "metadata": {"trace": trace.id}}
                merged = {key: {**self._options.get(key, {}), **value} for key, value in added.items()}
                self._sessions[trace.id] = _Session(trace, await self._client.create(**{**self._options, **merged}))
        return self._sessions[trace.id]

    async def _sweep(self) -> None:
        """verifiers does not tell a client that a trace has ended, so this looks."""
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL)
            await asyncio.gather(*[self._end(key) for key, session in self._sessions.items() if session.has_ended])

    async def _end(self, trace_id: str) -> None:
        session = self._sessions[trace_id]
        try:
            if not self._keep:
                await session.rollout.delete()
            elif (trace := session.trace()) and trace.ok:
                await session.rollout.finish(trace.reward)
            else:
                await session.rollout.finish(failed=True)
        except BridgeError as error:
            log.warning("rollout %s was not ended: %s", session.rollout.id, error)
        self._sessions.pop(trace_id, None)

    async def close(self) -> None:
        self._sweeper.cancel()
        await asyncio.gather(*map(self._end, list(self._sessions)))
        await self._client.close()


# Another trainer runs the episodes, and verifiers plays them in its rollouts


class _EpisodeClient(_BridgeClient):
    async def respond(self, dialect: Any, body: Json, sampling: Json, pending: Any) -> Any:
        rollout = await _playing[pending.trace.id].of(pending.trace)
        return _response(dialect, await _call(rollout, dialect, body))


class _Rollouts:
    """Where one episode's agents take their turns. An untrained one, such as a judge, stays out of the samples."""

    def __init__(self, trained: AsyncRollout) -> None:
        self.trained_traces: set[str] = set()
        self._trained = trained
        self._aside: AsyncRollout | None = None
        self._creating = asyncio.Lock()

    async def of(self, trace: Any) -> AsyncRollout:
        if trace.agent.trainable:
            self.trained_traces.add(trace.id)
            return self._trained
        async with self._creating:
            if self._aside is None:
                transport, like = self._trained._transport, (await self._trained.tree()).options
                # Its own sampling settings count, since nothing trains on its replies.
                body = to_json(structs.replace(like, harness_sampling=True, group=None, group_size=None))
                created = await transport.fetch(Request("POST", ("rollouts",), body))
                self._aside = AsyncRollout(transport, decode(created, RolloutCreated))
        return self._aside

    async def close(self) -> None:
        if self._aside:
            with suppress(BridgeError):
                await self._aside.delete()


class EnvironmentEpisode:
    """A verifiers environment as an episode function. `config` is its `[env]` block, as a dict or an `EnvConfig`.

    The reward is that of the trained agent's trace. Where several trained traces can differ in theirs, `reward` must
    make one number of verifiers' `Episode`.
    """

    def __init__(self, config: Any, reward: Callable[[Any], SupportsFloat] | None = None) -> None:
        self._config, self._reward = config, reward
        self._locks = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()
        self._resources = AsyncExitStack()
        self._num_playing = 0
        _hook(_EPISODE_MARK, lambda _: _EpisodeClient())

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer may play its episodes in another process."""
        return type(self), (self._config, self._reward)

    @cached_property
    def env(self) -> Any:
        return load_environment(resolve_env_config(self._config))

    def rows(self, tasks: Iterable[Any] | int) -> list[Json]:
        """A dataset of these tasks, or of the taskset's first so many. `prompt` is only there for trainers' logs."""
        return [
            {"prompt": [{"role": "user", "content": f"Task {task.data.idx}"}], "task": task.data.model_dump_json()}
            for task in (self.env.taskset.take(tasks) if isinstance(tasks, int) else tasks)
        ]

    async def __call__(self, rollout: AsyncRollout, row: Row) -> SupportsFloat:
        kind = type(self.env.taskset).task_type()
        task = kind(kind.data_type().model_validate_json(row["task"]), self.env.config.taskset.task)
        # The config names the service and not the rollout, since verifiers keeps a client for each one that it sees.
        config = TrainClientConfig(base_url=str(rollout._transport.url), api_key_var=_EPISODE_MARK)
        context = ModelContext("policy", config)
        rollouts, trace_ids = _Rollouts(rollout), []

        def on_trace(trace: Any) -> None:
            trace_ids.append(trace.id)
            _playing[trace.id] = rollouts

        try:
            async with self._serving():
                episode = await self.env.run_episode(task, context, on_trace=on_trace)
        finally:
            for trace_id in trace_ids:
                _playing.pop(trace_id, None)
            await rollouts.close()
        return self._reward_of(episode, rollouts.trained_traces)

    def _reward_of(self, episode: Any, trained: set[str]) -> SupportsFloat:
        """An episode that failed has no reward. Training on it with 0 would teach the policy something untrue."""
        if not self.env.complete(episode):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("The episode failed. " + " ".join(f"{each.type}: {each.message}" for each in errors))
        if not trained <= {trace.id for trace in episode.traces}:
            raise RuntimeError("verifiers retried an agent whose first try is in the rollout. Turn its retries off.")
        if self._reward:
            return self._reward(episode)
        rewards: set[float] = {trace.reward for trace in episode.traces if trace.id in trained}
        if len(rewards) != 1:
            raise ValueError(f"A rollout has one reward, and its traces have {sorted(rewards)}: give reward=.")
        return rewards.pop()

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        """The environment's servers run while any episode does, so a trainer has nothing to start or stop."""
        lock = self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        async with lock:
            if not self._num_playing:
                await self._resources.enter_async_context(self.env.serving())
            self._num_playing += 1
        try:
            yield
        finally:
            async with lock:
                self._num_playing -= 1
                if not self._num_playing:
                    await self._resources.aclose()
