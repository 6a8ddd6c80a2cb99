"""The service as an operator meets it: settings, logs, metrics and signals."""

import asyncio
import re
import tomllib

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from tests.support.media import image, image_part, user
from tests.support.paths import ROOT
from tests.support.served import refused
from tests.support.service import Api, eventually, served_process, service
from turnbridge.cli import app
from turnbridge.settings import Settings, load_settings

CONFIG = ROOT / "config/turnbridge.toml"


async def test_flags_beat_variables_which_beat_the_file(engine, tmp_path):
    config = tmp_path / "settings.toml"
    config.write_text('replica = "file"\npublic_url = "http://file"\nmax_body_bytes = "1KiB"\napi_key = "file"')
    env = {"TURNBRIDGE_REPLICA": "variable", "TURNBRIDGE_PUBLIC_URL": "http://variable", "TURNBRIDGE_API_KEY": ""}
    flags = ["--config", config, "--replica", "flag"]
    async with served_process(tmp_path, engine.url, *flags, env=env, key="file") as (_, api):
        assert (await api.call("POST", "/rollouts"))["base_url"].startswith("http://variable/rollouts/flag_")
        with refused(413, "too_large", match="1024 bytes"):
            await api.create(group="x" * 1024)


def test_the_shipped_file_shows_every_setting_at_its_default(tmp_path):
    lines = re.findall(r"^# (\w+ = .*)$", CONFIG.read_text(), re.MULTILINE)
    assert set(tomllib.loads("\n".join(lines))) == set(Settings.model_fields)
    defaults = load_settings({"model": "m"}, CONFIG)
    for line in lines:
        (name,) = tomllib.loads(line)
        (tmp_path / "one.toml").write_text(line)
        is_example = name == "model" or getattr(defaults, name) in (None, [])
        assert load_settings({"model": "m"}, tmp_path / "one.toml") == defaults or is_example, line


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([], "model"),
        (["m", "--host", "0.0.0.0"], "--api-key"),
        (["m", "--port", "http"], "port"),
        (["m", "--replica", "a_b"], "replica"),
        (["m", "--engine-url", "localhost:8000"], "http://"),
        (["m", "--engine-url", "http://localhost:1", "--", "--dtype", "half"], "child"),
        (["m", "--config", "nothing.toml"], "cannot read nothing.toml"),
    ],
)
def test_bad_settings_stop_the_start_with_their_cause(args, cause):
    result = CliRunner().invoke(app, ["serve", *args])
    assert (result.exit_code, cause in result.output) == (1, True), result.output


def test_a_mistyped_key_in_the_file_is_named_and_its_value_is_not(tmp_path):
    (tmp_path / "typo.toml").write_text('api_kee = "secret"')
    result = CliRunner().invoke(app, ["serve", "m", "--config", str(tmp_path / "typo.toml")])
    assert "api_kee" in result.output and "secret" not in result.output


async def test_sigterm_finishes_admitted_turns_refuses_new_work_lets_old_work_end_and_exits_0(engine, tmp_path):
    async with served_process(tmp_path, engine.url) as (process, api):
        rollout, done = await api.create(), await api.create()
        stored = await api.turn(done, None, "Hi", headers={"Idempotency-Key": "k"})
        engine.hold()
        running = asyncio.gather(api.turn(rollout, None, "Hi"), api.streamed_turn(rollout, None, "Hi"))
        left = asyncio.create_task(api.turn(rollout, None, "Keyed", headers={"Idempotency-Key": "k"}))
        await engine.until_held(3)
        left.cancel()
        process.popen.terminate()

        async def is_draining():
            return not await api.is_ready()

        await eventually(is_draining)
        async with Api(process.url) as newcomer:
            await newcomer.call("GET", "/healthz")
            with refused(503, "draining"):
                await newcomer.turn(rollout, None, "Late")
            with refused(503, "draining"):
                await newcomer.create()
            with refused(503, "draining"):
                await newcomer.call("GET", "/rollouts", params={"order": "finished", "wait": 30})
            assert await newcomer.turn(done, None, "Hi", headers={"Idempotency-Key": "k"}) == stored
            assert (await newcomer.finish(done, reward=1))["finished"]
            assert [sample["reward"] for sample in await newcomer.samples(done)] == [1]
            await newcomer.delete(done)
        engine.release()
        await running
        assert await asyncio.to_thread(process.popen.wait, 60) == 0
    async with service(engine.url, tmp_path / "data") as api:
        assert (await api.tree(rollout))["num_turns"] == 3


async def test_a_drain_that_runs_out_of_time_tells_its_callers(engine, tmp_path):
    async with served_process(tmp_path, engine.url, "--drain-timeout", 0.1) as (process, api):
        engine.hold()
        running = asyncio.create_task(api.turn(await api.create(), None, "Hi"))
        await engine.until_held(1)
        process.popen.terminate()
        with refused(503, "draining"):
            await running
        assert await asyncio.to_thread(process.popen.wait, 60) == 0


async def test_logs_are_json_with_ids_and_without_text_media_or_keys(engine, tmp_path):
    flags = ["--api-key", "operator-secret", "--log-level", "debug"]
    async with served_process(tmp_path, engine.url, *flags, key="operator-secret") as (process, api):
        made = await api.call("POST", "/rollouts")
        turn = await api.turn(made["id"], None, [user("private words", image_part(image()))])
        with refused(400, "invalid_request"):
            await api.turn(made["id"], None, [{"role": "private words"}])
        with refused(404, "rollout_not_found"):
            await api.tree("a%0Aforged%FF")
    text = process.log_path.read_text()
    assert len(process.log) == len(text.splitlines())
    assert any((line.get("rollout"), line.get("turn")) == (made["id"], turn["id"]) for line in process.log)
    for secret in ("operator-secret", made["api_key"], "private words", "iVBOR"):
        assert secret not in text


async def test_metrics_count_turns_and_their_series_never_grow(api):
    async def series():
        async with api.http.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {(sample.name, *sample.labels.items()) for family in families for sample in family.samples}

    before, rollout = await series(), await api.create()
    first = await api.turn(rollout, None, "Hi")
    second = await api.turn(rollout, first, "More")
    with refused(404, "turn_not_found"):
        await api.turn(rollout, "nobody", "More")
    expected = {
        'turns_total{outcome="ok"}': 2,
        'turns_total{outcome="turn_not_found"}': 1,
        'tokens_total{kind="sampled"}': sum(first["sampled"] + second["sampled"]),
        'tokens_total{kind="tail"}': (first["sampled"] + second["sampled"]).count(False),
        'tokens_total{kind="history"}': second["start"],
        "bridge_seconds_count": 2,
        "engine_seconds_count": 2,
        "stored_rollouts": 1,
        "requests_in_flight": 0,
    }
    assert {name: await api.metric(name) for name in expected} == expected
    assert await series() == before
