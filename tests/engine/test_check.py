"""`turnbridge check` with an engine: it passes real vLLM, and names what a faulty engine gets wrong."""

import asyncio
import re
import sys

import pytest

from tests.support.fake_engine import FakeEngine
from tests.support.fake_engine.replies import ReplyWriter
from tests.support.fake_engine.values import Routing
from tests.support.paths import ENGINE_COMMAND
from tests.support.service import QWEN


async def check(*flags):
    """The exit status, each line's verdict and detail by its subject, and what went to stderr."""
    command = sys.executable, "-m", "turnbridge", "check", QWEN, *flags
    process = await asyncio.create_subprocess_exec(*command, stdout=-1, stderr=-1)
    output, errors = await process.communicate()
    lines = re.findall(r"^(ok|skip|warn|FAIL) +(.+?)  +(.*)", output.decode(), re.MULTILINE)
    return process.returncode, {subject: f"{verdict} {detail}" for verdict, subject, detail in lines}, errors.decode()


async def test_real_vllm_passes_every_check(vl_engine):
    status, found, errors = await check("--engine-url", vl_engine.url, "--max-gap", "0.001")
    assert (status, errors) == (0, "")
    assert {line.split()[0] for line in found.values()} == {"ok"}, found
    assert found.keys() >= {"a harness's tool call", "video in a tool result", "media cache", "cached_tokens"}
    assert re.fullmatch(r"ok \d+ tokens, logprob gap .*, routing 100% alike, same as .*", found["image adjacent"])


@pytest.mark.engine
@pytest.mark.extra
async def test_a_child_fits_its_context_to_the_memory_and_a_limit_of_0_is_no_failure():
    flags = "--kv-cache-memory-bytes=2M", "--dtype=float32", '--limit-mm-per-prompt={"video": 0, "image": 1}'
    status, found, _ = await check("--engine-command", ENGINE_COMMAND, "--", *flags)
    assert status == 0, found
    assert int(re.search(r"context of (\d+)", found["engine"])[1]) < 4096
    assert found["one video"] == "skip The engine's --limit-mm-per-prompt allows 0 of video."
    assert (found["image first"].split()[0], found["image adjacent"].split()[0]) == ("ok", "skip")


async def test_an_engine_that_drops_media_or_lacks_flags_is_named():
    async with FakeEngine(QWEN, shape="old-prime-rl", logprobs_mode="raw_logprobs", routing=None) as engine:
        status, found, _ = await check("--engine-url", engine.url)
    assert status == 1
    assert re.match("FAIL .*content_parts", found["one image"])
    assert re.match("warn .*processed_logprobs", found["logprobs"])
    assert re.match("warn .*--enable-return-routed-experts", found["routing"])
    assert re.match("warn .*--enable-prompt-tokens-details", found["cached_tokens"])
    assert found["three turns of text"].startswith("ok")


async def test_logprobs_routing_and_a_ban_that_do_not_hold_fail(monkeypatch):
    logprobs, rows = ReplyWriter._logprobs, Routing.rows

    def lower_when_streamed(self, start, token_ids):
        drop = 1 if self._exchange.request.get("stream") else 0
        return [entry | {"logprob": entry["logprob"] - drop} for entry in logprobs(self, start, token_ids)]

    def shifted_in_later_turns(self, start, token_ids):
        return rows(self, start + bool(start), token_ids)

    monkeypatch.setattr(ReplyWriter, "_logprobs", lower_when_streamed)
    monkeypatch.setattr(Routing, "rows", shifted_in_later_turns)
    async with FakeEngine(QWEN, obey_bad_words=False) as engine:
        status, found, _ = await check("--engine-url", engine.url)
    assert status == 1
    assert re.match(r"FAIL .*gap 1.0e\+00 \(above --max-gap\)", found["streaming"])
    assert re.match(r"FAIL .*gap 0.0e\+00, routing [1-4]\d% alike", found["three turns of text"])
    assert re.match("FAIL .*sampled a media placeholder", found["placeholders are banned"])


async def test_a_talker_is_asked_to_speak():
    def obey_the_grammar(exchange):
        call = '<tool_call>\n{"name": "search", "arguments": {}}\n</tool_call>'
        return call if "structured_outputs" in exchange.params else None

    async with FakeEngine(QWEN, speaks=True, respond=obey_the_grammar) as engine:
        status, found, _ = await check("--engine-url", engine.url)
    assert (status, found["spoken replies"].split()[0]) == (0, "ok"), found
    assert sum("speech" in exchange.request for exchange in engine.exchanges) == 2


async def test_an_engine_that_is_not_ready_is_status_2():
    async with FakeEngine(QWEN, api_key="key") as engine:
        status, found, errors = await check("--engine-url", engine.url)
    assert (status, found, "engine_api_key" in errors) == (2, {}, True)
    assert await check("--engine-command", "false") == (2, {}, "turnbridge: vLLM exited with status 1\n")
