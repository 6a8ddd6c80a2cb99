"""Expiry under a clock that steps, and a disk that fails."""

import random
import sqlite3
import time

import pytest

from tests.support.service import eventually
from turnbridge.expiry import Cutoff
from turnbridge.wire.rollouts import RolloutOptions


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_clock_does_nothing_expires_early_and_all_does_in_the_end(seed):
    rng, cutoff, ahead, stamps = random.Random(seed), Cutoff(100), 1e9, []
    for now in range(0, 1000, 10):
        before = cutoff.at(now, now + ahead)
        assert (before is None) == (now < 100)
        assert before is None or all(stamp >= before for at, stamp in stamps if now - at < 100)
        stamps.append((now + 1, now + 1 + ahead))
        if now < 800 and rng.random() < 0.2:
            ahead += rng.uniform(-1e5, 1e5)
        stamps.append((now + 9, now + 9 + ahead))
    assert before == pytest.approx(now + ahead - 100, abs=1e-3)


async def test_a_forward_step_expires_no_rollout_before_its_time(start, monkeypatch):
    api = await start(idle_ttl=1)
    await api.create()

    async def has_expired(count):
        return await api.metric("expired_rollouts_total") == count

    await eventually(lambda: has_expired(1))
    began, wall = time.monotonic(), time.time
    await api.create()
    monkeypatch.setattr(time, "time", lambda: wall() + 86400)
    await eventually(lambda: has_expired(2))
    assert time.monotonic() - began >= 1


async def test_expiry_outlives_a_failed_search_and_a_rollout_that_cannot_be_deleted(start, monkeypatch, tmp_path):
    api = await start(idle_ttl=0.2)
    store, failures = api.bridge.store, [sqlite3.OperationalError("disk I/O error")]
    search = store.unchanged_since

    async def failing_once(cutoff):
        if failures:
            raise failures.pop()
        return await search(cutoff)

    monkeypatch.setattr(store, "unchanged_since", failing_once)
    stuck = store.create(RolloutOptions())
    (tmp_path / "data/rollouts" / stuck).mkdir()  # a folder cannot be linked
    await api.create()

    async def only_it_is_left():
        return [each["id"] for each in (await api.call("GET", "/rollouts"))["rollouts"]] == [stuck]

    await eventually(only_it_is_left)
    assert not failures
