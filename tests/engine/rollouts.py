"""Play rollouts through the service on real vLLM, and hold them to independent accounts of what the model saw."""

import asyncio
import hashlib
import json
import subprocess
from pathlib import Path

import numpy as np

from tests.support.paths import ENGINE_PYTHON
from tests.support.service import QWEN, routing_of, service


def served(engine, data_dir):
    return service(engine.url, data_dir, engine.model, engine_api_key=engine.api_key)


async def play(api, *tails, streamed=False, **options):
    """One turn for each tail, which is a message or a list of them. Returns the turns and their sample."""
    rollout, turns = await api.create(**options), []
    for tail in tails:
        messages = [tail] if isinstance(tail, dict) else tail
        turns.append(
            await (api.streamed_turn if streamed else api.turn)(rollout, turns[-1] if turns else None, messages)
        )
    (sample,) = await api.samples(rollout)
    assert sample["token_ids"] == [token for turn in turns for token in turn["token_ids"]]
    return turns, sample


def prompt_of(turn):
    return turn["token_ids"][: -turn["usage"]["completion_tokens"]]


def assert_media(sample, *files):
    """The sample has exactly these (modality, data) in this order, each on its own modality's embedding positions."""
    assert [(item["modality"], item["hash"]) for item in sample["media"]] == [
        (modality, hashlib.sha256(data).hexdigest()) for modality, data in files
    ]
    types = np.array(sample["mm_token_type_ids"])
    assert types.tolist() == [sample["mm_token_type_id_map"].get(str(token), 0) for token in sample["token_ids"]]
    end = 0
    for item in sample["media"]:
        assert not types[end : item["offset"]].any()
        end = item["offset"] + item["length"]
        assert set(types[item["offset"] : end]) - {0} == {1 + ["image", "video", "audio"].index(item["modality"])}
    assert not types[end:].any()


async def forward_passes(folders, samples):
    """What transformers computes for each sample, under the weights in each folder."""
    command = [ENGINE_PYTHON, "-P", Path(__file__).with_name("forward_pass.py"), QWEN, *folders]
    done = await asyncio.to_thread(subprocess.run, command, input=json.dumps(samples), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


async def assert_transformers_agrees(*samples):
    """One forward pass over each sample gives every routing row, and the logprob of every token in the loss mask."""
    (results,) = await forward_passes([QWEN], samples)
    for sample, result in zip(samples, results, strict=True):
        mask = np.array(sample["mask"])
        assert mask.any()
        np.testing.assert_array_equal(routing_of(sample), result["experts"][:-1])
        ours, theirs = np.array(sample["logprobs"])[mask], np.array(result["logprobs"])[mask]
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-4)
