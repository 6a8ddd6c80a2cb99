"""Moves every engine to a new policy: by loading it there, or by naming the weights that a trainer has moved."""

import asyncio
import logging
from contextlib import suppress

import msgspec

from turnbridge.engine.errors import explain
from turnbridge.engine.policy import LOADING, LOADING_LORA, Policy, is_named
from turnbridge.engine.pool import Engine, EnginePool, Lease
from turnbridge.engine.probe import read_version
from turnbridge.engine.protocol import EngineFailure, Refusal, Unreachable
from turnbridge.errors import EngineError, EngineUnavailable, InvalidRequest
from turnbridge.logs import fields
from turnbridge.wire.policy import PolicyUpdate

log = logging.getLogger(__name__)

_PROBE_SECONDS = 10


async def update_policy(pool: EnginePool, update: PolicyUpdate, timeout: float) -> None:
    """An engine that fails is left stale. It is an error unless that engine is down and another has the policy."""
    version = str(update.version)
    if not is_named(version):
        raise InvalidRequest(f"{version!r} is what an engine without known weights reports. Use another.", "version")
    async with pool.update_lock:
        has_routes = await asyncio.gather(*map(_has_weight_routes, pool.engines))
        if update.path and False in has_routes:
            url = pool.engines[has_routes.index(False)].url
            raise InvalidRequest(f"{url} has no routes to load weights. Start it with VLLM_SERVER_DEV_MODE=1.", "path")

        before = pool.policy.state
        pool.policy.set(version, update.adapter, loads_adapter=bool(update.path and update.adapter))
        for engine in pool.engines:
            engine.is_updating = True
            engine.num_updates += 1
            for lease in engine.leases:
                _settle_lora_call(lease, update)
        updates = (
            _update(engine, pool.policy, update, before.loaded_adapter, has_routes=routes is not False, timeout=timeout)
            for engine, routes in zip(pool.engines, has_routes, strict=True)
        )
        failures = await asyncio.gather(*updates)

    causes = " ".join(
        f"{engine.url}: {explain(failure)}" for engine, failure in zip(pool.engines, failures, strict=True) if failure
    )
    if any(failure and not isinstance(failure, Unreachable) for failure in failures):
        raise EngineError(f"Version {version!r} failed on an engine, which gets no turns until it is mended. {causes}")
    if all(failures):
        raise EngineUnavailable(f"No engine could be given version {version!r}. {causes}")
    log.info("policy set", extra=fields(version=version, adapter=update.adapter, missed=causes or None))


def _settle_lora_call(lease: Lease, update: PolicyUpdate) -> None:
    """Where LoRAs change, the engine's version may not be true of a call that began earlier.

    A pause does not settle this, since a request can still be on its way, and reach the engine after it has resumed.
    """
    if not update.adapter:
        # The old LoRA on the new model would be neither version, and a name that was fixed earlier is out of date.
        lease.is_void |= lease.has_policy_adapter or lease.version is not None
    elif lease.adapter != update.adapter:
        lease.version = lease.version or lease.reported  # its weights stay, while the engine takes on the new name
    elif update.path:
        lease.is_void |= lease.version is not None  # else the engine's version changes exactly when the LoRA does
    else:
        lease.is_void = True  # the trainer replaced its LoRA at an unknown token


async def _has_weight_routes(engine: Engine) -> bool | None:
    """None if it cannot be asked. An engine that can pause but takes no version counts as having none."""
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            await engine.control.fetch("/weight_info")
    except (EngineFailure, TimeoutError) as failure:
        return False if isinstance(failure, Refusal) and failure.status in (403, 404, 405) else None
    return True


async def _update(
    engine: Engine, policy: Policy, update: PolicyUpdate, old_adapter: str | None, *, has_routes: bool, timeout: float
) -> Exception | None:
    try:
        async with asyncio.timeout(timeout):
            if update.path:
                await _load(engine, update, old_adapter)
            elif has_routes:
                await _name(engine, update)
            else:
                await _vouch(engine, policy, update)
    except (EngineFailure, EngineError, TimeoutError) as error:
        failure = EngineError(f"It did not answer in {timeout:g} s.") if isinstance(error, TimeoutError) else error
        log.warning("policy update failed", extra=fields(engine=engine.url, cause=explain(failure)))
        _void_calls(engine)  # or one that the engine has queued would wait there for as long as it stays paused
        return failure
    finally:
        engine.is_updating = False
        engine.num_updates += 1
        engine.judge()
        policy.notify()
    return None


async def _post(engine: Engine, path: str, **body: object) -> None:
    await engine.control.fetch(path, msgspec.json.encode(body))


async def _set_version(engine: Engine, version: str) -> None:
    await _post(engine, "/update_weight_version", new_version=version)
    engine.was_named(version)


async def _load(engine: Engine, update: PolicyUpdate, old_adapter: str | None) -> None:
    """If any step fails, the engine stays paused."""
    is_half_loaded = await read_version(engine.control) == LOADING
    if update.adapter and is_half_loaded:
        raise EngineError("Its last load of the whole model did not finish, and a LoRA cannot mend that.")
    await _post(engine, "/pause?mode=abort")  # the turns under way go on from their tokens afterwards
    await _set_version(engine, LOADING_LORA if update.adapter else LOADING)
    if update.adapter:
        await _post(engine, "/v1/load_lora_adapter", lora_name=update.adapter, lora_path=update.path, load_inplace=True)
    else:
        if is_half_loaded:
            await _flush_failed_load(engine, update)
        await _reload(engine, update)
    if update.adapter and old_adapter not in (None, update.adapter):
        with suppress(Refusal):  # an engine that has restarted no longer has it
            await _post(engine, "/v1/unload_lora_adapter", lora_name=old_adapter)
    await _set_version(engine, str(update.version))
    await _post(engine, "/resume")


async def _reload(engine: Engine, update: PolicyUpdate) -> None:
    await _post(engine, "/collective_rpc", method="reload_weights", kwargs={"weights_path": update.path})


async def _flush_failed_load(engine: Engine, update: PolicyUpdate) -> None:
    """vLLM keeps a failed load's tensors for the layer that it was filling, and counts them toward the next load.

    That load may fail too, or succeed with a wrong layer. Only one that follows a successful load can be trusted.
    """
    try:
        await _reload(engine, update)
    except Refusal:
        await read_version(engine.control)  # vLLM closes a connection after a 500, and only a GET is sent again
        await _reload(engine, update)


async def _name(engine: Engine, update: PolicyUpdate) -> None:
    """On a paused engine, the new name starts exactly where the new weights do."""
    await _require_adapter(engine, update)
    is_paused = msgspec.json.decode(await engine.control.fetch("/is_paused")).get("is_paused")
    if not update.adapter and (not is_paused or any(lease.adapter for lease in engine.leases)):
        _void_calls(engine)
    was_left_paused = await read_version(engine.control) in (LOADING, LOADING_LORA)
    await _set_version(engine, str(update.version))
    if was_left_paused:
        await _post(engine, "/resume")


async def _vouch(engine: Engine, policy: Policy, update: PolicyUpdate) -> None:
    """The service names this engine's tokens itself, until the engine restarts."""
    await _require_adapter(engine, update)
    if not update.adapter:
        _void_calls(engine)
    if engine.info is None:
        await asyncio.wait([probing := engine.probing()], timeout=_PROBE_SECONDS)
        if not probing.done():
            raise Unreachable(f"it has not given its first token in {_PROBE_SECONDS} s")
        probing.result()
    policy.vouch(engine.url, engine.run)


async def _require_adapter(engine: Engine, update: PolicyUpdate) -> None:
    """`/tokenize` looks a LoRA up as a turn would, and answers on a paused engine too."""
    if update.adapter:
        try:
            await _post(engine, "/tokenize", model=update.adapter, prompt="a")
        except Refusal as refusal:
            if refusal.status == 404:
                raise EngineError(f"It has no LoRA named {update.adapter!r}. Load it, or give its `path`.") from refusal
            raise


def _void_calls(engine: Engine) -> None:
    """Each call under way starts again, as it must when the weights moved at an unknown token of it."""
    for lease in engine.leases:
        lease.is_void = True
    engine.abort_calls()
