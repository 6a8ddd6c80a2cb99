"""mini-swe-agent, as it ships, in a process of its own with only the fixed URL and a rollout's key."""

import asyncio
import json
import os
import sys

import pytest

from turnbridge.client import AsyncClient

pytestmark = pytest.mark.extra

AGENT = """
from minisweagent.agents.default import DefaultAgent
from minisweagent.config import get_config_from_spec
from minisweagent.environments.local import LocalEnvironment
from minisweagent.models.litellm_model import LitellmModel

config = get_config_from_spec("mini.yaml")
model = LitellmModel(**config["model"], model_name="openai/policy", cost_tracking="ignore_errors")
print(DefaultAgent(model, LocalEnvironment(), **config["agent"]).run("Write a greeting.")["exit_status"])
"""
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False", "MSWEA_SILENT_STARTUP": "1"}


def bash(command):
    return f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': {'command': command}})}\n</tool_call>"


async def test_its_malformed_reply_is_abandoned_and_the_good_branch_keeps_every_token(start, engine, tmp_path):
    client = AsyncClient((await start(api_key="operator")).url, "operator")
    rollout = await client.create()
    engine.script(
        bash("echo hello > greeting"),
        bash("cat greeting"),
        '<tool_call>\n{"name": "bash", "arguments": {"command": \n</tool_call>',
        bash("wc greeting"),
        bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
    )
    url = rollout.base_url.partition("/rollouts/")[0]
    env = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": rollout.api_key, "MSWEA_GLOBAL_CONFIG_DIR": str(tmp_path)}
    agent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", AGENT, cwd=tmp_path, env=os.environ | OFFLINE | env, stdout=asyncio.subprocess.PIPE
    )
    assert (await agent.communicate())[0].split()[-1:] == [b"Submitted"]
    assert (tmp_path / "greeting").read_text() == "hello\n"

    dead_end, good = await rollout.samples()
    assert (dead_end.abandoned, good.abandoned) == (True, False)
    assert [span.trained for span in dead_end.turn_spans] == [False, False, True]
    assert [error.kind for error in dead_end.turn_spans[-1].tool_call_errors] == ["malformed"]
    assert [span.label for span in good.turn_spans] == ["policy"] * 4
    assert good.mask.tolist() == good.sampled.tolist()
    assert good.token_ids.tolist() == engine.completed[-1].token_ids
    (kept,) = await rollout.samples(abandoned=False)
    assert (kept.mask.tolist(), kept.num_samples) == (good.mask.tolist(), 1)
