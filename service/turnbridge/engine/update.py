"""Moves every engine to a new policy: by loading it there, or by naming the weights that a trainer has moved."""

import asyncio
import logging
from contextlib import suppress

import msgspec

from turnbridge.engine.errors import explain
from turnbridge.engine.policy import LOADING, Policy, is_named
from turnbridge.engine.pool import Engine, EnginePool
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
                if update.adapter:  # a call under way keeps its LoRA, while the engine takes on the new name
                    lease.version = lease.version or lease.reported
                    lease.is_void |= lease.adapter == update.adapter and not update.path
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


async def _has_weight_routes(engine: Engine) -> bool | None:
    """None if it cannot be asked."""
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            await engine.control.fetch("/is_paused")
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
    engine.reported = version


async def _load(engine: Engine, update: PolicyUpdate, old_adapter: str | None) -> None:
    """If any step fails, the engine stays paused."""
    await _post(engine, "/pause?mode=abort")  # the turns under way go on from their tokens afterwards
    await _set_version(engine, LOADING)
    if update.adapter:
        await _post(engine, "/v1/load_lora_adapter", lora_name=update.adapter, lora_path=update.path, load_inplace=True)
    else:
        await _post(engine, "/collective_rpc", method="reload_weights", kwargs={"weights_path": update.path})
    if update.adapter and old_adapter not in (None, update.adapter):
        with suppress(Refusal):  # an engine that has restarted no longer has it
            await _post(engine, "/v1/unload_lora_adapter", lora_name=old_adapter)
    await _set_version(engine, str(update.version))
    await _post(engine, "/resume")


async def _name(engine: Engine, update: PolicyUpdate) -> None:
    """On a paused engine, the new name starts exactly where the new weights do."""
    is_paused = msgspec.json.decode(await engine.control.fetch("/is_paused")).get("is_paused")
    if not update.adapter and (not is_paused or any(lease.adapter for lease in engine.leases)):
        _void_calls(engine)
    was_left_paused = engine.reported == LOADING
    await _set_version(engine, str(update.version))
    if was_left_paused:
        await _post(engine, "/resume")


async def _vouch(engine: Engine, policy: Policy, update: PolicyUpdate) -> None:
    """The service names this engine's tokens itself, until the engine restarts."""
    if not update.adapter:
        _void_calls(engine)
    if engine.info is None:
        await asyncio.wait_for(asyncio.shield(engine.probing()), _PROBE_SECONDS)
    policy.vouch(engine.url, engine.run)


def _void_calls(engine: Engine) -> None:
    """The weights moved at an unknown token of each call under way, so those calls start again."""
    for lease in engine.leases:
        lease.is_void = True
    engine.abort_calls()
