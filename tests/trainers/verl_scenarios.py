"""The agent loop under verl's real workers, over the CPU engine. It runs in verl's environment, for test_verl.py.

usage: verl_scenarios.py MODEL ENGINE_URL [SCENARIO...]
"""

import contextvars
import copy
import io
import re
import sys
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path

import numpy as np
import openai
import torch
import verifiers_tiles
from datasets import Dataset
from omegaconf import OmegaConf, open_dict
from PIL import Image
from scenarios import run_all
from transformers import AutoModelForImageTextToText
from verl import DataProto
from verl.experimental.agent_loop import AgentLoopWorker, agent_loop
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient

from examples.verl import without_ray
from examples.verl.without_ray import configure, make_worker, server_manager, step
from turnbridge.client import image_part, user
from turnbridge.errors import ContextLengthExceeded
from turnbridge.trainers.verifiers import EnvironmentEpisode

MODEL, ENGINE, *ONLY = sys.argv[1:]
PROMPT_LENGTH, RESPONSE_LENGTH, TEMPERATURE = 96, 80, 0.8
HELLO = {"raw_prompt": [user("Hello")]}


class Server(without_ray.Server):
    """Keeps what the engine really saw, which verl never tells the service. It can play a weight update too."""

    def __init__(self):
        super().__init__(ENGINE)
        self.sequences = []
        self.aborts_next = False

    async def post(self, body):
        reply = await super().post(body)
        self.sequences.append(reply["prompt_token_ids"] + reply["choices"][0]["token_ids"])
        return reply

    async def generate(self, sampling_params, **arguments):
        aborts, self.aborts_next = self.aborts_next, False
        cut = {"max_tokens": 2} if aborts else {}
        output = await super().generate(sampling_params=sampling_params | cut, **arguments)
        if aborts:
            output.stop_reason = "aborted"
            self.global_steps += 1
        return output


SERVER = Server()
CONFIG = configure(
    MODEL,
    f"data.max_prompt_length={PROMPT_LENGTH}",
    f"data.max_response_length={RESPONSE_LENGTH}",
    f"actor_rollout_ref.rollout.temperature={TEMPERATURE}",
    "actor_rollout_ref.rollout.n=1",
)
MANAGER = server_manager(CONFIG, SERVER)
WORKER = make_worker(CONFIG, MANAGER)
_episode = contextvars.ContextVar("episode")


async def episode(rollout, row):
    """The YAML names this, and it plays the scenario's own."""
    return await _episode.get()(rollout, row)


def choose(play, **settings):
    """As an entry of verl's agent loop YAML does."""
    _episode.set(play)
    entry = {"_target_": "turnbridge.trainers.verl.TurnbridgeAgentLoop", "episode": "__main__.episode"}
    entry |= {"options": {"sampling": {"max_tokens": 6, "ignore_eos": True, "seed": 1}}} | settings
    agent_loop._agent_loop_registry["turnbridge"] = OmegaConf.create(entry)


async def rows_of(play, row=HELLO, worker=WORKER, **settings):
    choose(play, **settings)
    queue = await step(worker, [row])
    assert queue.statuses == {"row0": "finished"}
    return queue.rows


async def error_of(play, row=HELLO, worker=WORKER, **settings):
    choose(play, **settings)
    trajectory = {"step": 1, "sample_index": 0, "rollout_n": 0, "validate": False}
    try:
        await worker._run_agent_loop({"temperature": TEMPERATURE}, trajectory, agent_name="turnbridge", **row)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def picture(colour, size=(96, 64)):
    return Image.new("RGB", size, colour)


@cache
def model():
    return AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)


def assert_exact(row):
    """The engine saw these tokens, and a forward pass over verl's own tensors gives the row's logprobs and routing."""
    ids, split, trained = row["input_ids"], len(row["prompts"]), row["loss_mask"].bool()
    assert ids.tolist() in SERVER.sequences and trained.any()
    assert split <= PROMPT_LENGTH and len(row["responses"]) <= RESPONSE_LENGTH
    pixels = {key: value for key, value in row["multi_modal_inputs"].items() if key != "images_seqlens"}
    with torch.inference_mode():
        output = model()(
            input_ids=ids[None], position_ids=row["position_ids"][:, None], output_router_logits=True, **pixels
        )
    logprobs = -torch.nn.functional.cross_entropy(output.logits[0, :-1] / TEMPERATURE, ids[1:], reduction="none")
    gap = (logprobs[split - 1 :] - row["rollout_log_probs"])[trained].abs().max()
    assert gap < 1e-3, gap
    routing = row["routed_experts"][:-1].sort().values
    experts = torch.stack(output.router_logits, dim=1).topk(routing.shape[-1]).indices[:-1].sort().values
    assert torch.equal(experts, routing.long())


async def check_images_in_the_prompt_and_mid_rollout():
    async def play(rollout, row):
        await rollout.turn(row["prompt"])
        pieces = [piece async for piece in rollout.stream(user(picture("blue", (64, 128)), "And this?"))]
        assert len(pieces[0].token_ids) == 6
        await rollout.finish(metadata={"reward_extra_info": {"right": 1}})
        return row["extra_info"]["worth"]

    SERVER.global_steps = 4
    parts = [{"type": "image", "image": picture("red")}, {"type": "text", "text": "Hm?"}]
    prompt = [{"role": "user", "content": parts}]
    (row,) = (await rows_of(play, {"raw_prompt": prompt, "extra_info": {"worth": 0.5}})).values()
    assert_exact(row)
    assert row["multi_modal_inputs"]["image_grid_thw"].tolist() == [[1, 4, 6], [1, 8, 4]]
    assert (row["rm_scores"].sum(), row["loss_mask"].sum()) == (0.5, 12)
    assert (row["tag"]["min_global_steps"], row["tag"]["max_global_steps"]) == (4, 4)
    assert row["extra_fields"]["reward_extra_info"] == {"right": 1}
    assert row["extra_fields"]["prompt_checked_against"].startswith("verl's processor")


async def check_a_harness_that_forks_gets_one_advantage():
    async def play(rollout, row):
        async with openai.AsyncOpenAI(base_url=rollout.base_url, api_key=rollout.api_key) as sdk:

            async def ask(*messages):
                reply = await sdk.chat.completions.create(model="any", messages=messages, temperature=0.1)
                return [*messages, reply.choices[0].message]

            first = await ask(*row["prompt"])
            await ask(*first, {"role": "user", "content": [image_part(picture("green"))]})
            if row["session_id"] == 0:
                await ask(*first, user("Another way"))
        return 1 - row["session_id"]

    rows = await rows_of(play, HELLO | {"__rollout_n__": 2})
    keys = sorted(rows)
    assert keys == ["row0_0_0", "row0_0_1", "row0_1_0"]
    for row in rows.values():
        assert_exact(row)
    assert [int(rows[key]["loss_mask"].sum()) for key in keys] == [12, 6, 12]  # the shared reply trains once

    def padded(name):
        return torch.nn.utils.rnn.pad_sequence([rows[key][name] for key in keys], batch_first=True)

    tensors = {"token_level_rewards": padded("rm_scores"), "response_mask": padded("response_mask")}
    batch = DataProto.from_dict(tensors, {"uid": np.array(["row0"] * 3, object)})
    batch = compute_advantage_for_multi_trajectories(batch, keys, "grpo", norm_adv_by_std_in_grpo=False).batch
    assert torch.equal(batch["advantages"], torch.tensor([[0.5], [0.5], [-0.5]]) * batch["response_mask"])


async def check_the_last_sample_is_trained_and_not_abandoned():
    async def play(rollout, row):
        async with openai.AsyncOpenAI(base_url=rollout.base_url, api_key=rollout.api_key) as sdk:
            ask = partial(sdk.chat.completions.create, model="any")
            await ask(messages=[user("Hello")], max_tokens=1)
            await ask(messages=[user("Hello"), user("That was no good.")], max_tokens=2)
            tools = [{"type": "function", "function": {"name": "look"}}]
            await ask(messages=[user("Hi")], tools=tools, tool_choice="none")  # a ban keeps it out of the loss
        return 1

    rows = await rows_of(play)
    assert {key: int(row["loss_mask"].sum()) for key, row in rows.items()} == {"row0_0_0": 1, "row0_0_1": 2}


async def fill(rollout, row):
    """Its second reply is cut where the response is full, and its third turn has no room."""
    await rollout.turn(row["prompt"])
    turn = await rollout.turn(user(picture("red")), max_tokens=500)
    assert turn.finish_reason == "length"
    await rollout.turn("More")


async def check_a_response_at_its_length_limit():
    (row,) = (await rows_of(fill, reward_at_limit=-1)).values()
    assert_exact(row)
    assert len(row["responses"]) == RESPONSE_LENGTH and row["rm_scores"][-1] == -1
    error = await error_of(fill)
    assert isinstance(error, ContextLengthExceeded) and "reward_at_limit" in error.__notes__[-1]

    async def flood(rollout, row):
        """This message is above the whole context, so the service refuses it without asking verl."""
        async with openai.AsyncOpenAI(base_url=rollout.base_url, api_key=rollout.api_key) as sdk:
            for text in ("Hello", "word " * 2000):
                await sdk.chat.completions.create(model="any", messages=[user(text)])

    (row,) = (await rows_of(flood, reward_at_limit=-1)).values()
    assert row["rm_scores"].sum() == -1


async def check_a_prompt_above_its_limit_spills_into_the_response():
    async def play(rollout, row):
        await rollout.turn(user("word " * (PROMPT_LENGTH - 12), picture("red")), max_tokens=500)
        return 1

    (row,) = (await rows_of(play)).values()
    assert_exact(row)
    assert (len(row["prompts"]), len(row["responses"]), row["loss_mask"][0]) == (PROMPT_LENGTH, RESPONSE_LENGTH, 0)


async def check_a_reply_across_a_weight_update():
    async def play(rollout, row):
        await rollout.turn(user(picture("red")))
        SERVER.aborts_next = True
        await rollout.turn("Again")
        return 1

    # The plain client hands the abort on, and the service resumes. The asynchronous one resumes by itself.
    resuming = copy.copy(WORKER)
    resuming.llm_client = server_manager(CONFIG, SERVER, FullyAsyncLLMServerClient)
    for worker, versions in ((WORKER, ["7", "7", "8"]), (resuming, ["7", "7-8"])):
        SERVER.global_steps = 7
        (row,) = (await rows_of(play, worker=worker)).values()
        assert_exact(row)
        assert row["extra_fields"]["weight_versions"] == versions and row["loss_mask"].sum() == 12
        assert (row["tag"]["min_global_steps"], row["tag"]["max_global_steps"]) == (7, 8)


async def check_the_legacy_worker():
    worker = AgentLoopWorker(CONFIG, MANAGER)
    choose(fill, reward_at_limit=0.25)
    prompts = np.empty(1, object)
    prompts[0] = HELLO["raw_prompt"]
    batch = (await worker.generate_sequences(DataProto.from_dict(non_tensors={"raw_prompt": prompts}))).batch
    assert batch["input_ids"].shape == (1, PROMPT_LENGTH + RESPONSE_LENGTH) and batch["rm_scores"][0, -1] == 0.25
    assert batch["input_ids"][batch["attention_mask"].bool()].tolist() == SERVER.sequences[-1]

    async def fork(rollout, row):
        await rollout.turn("One")
        await rollout.turn("Two", parent=None)

    assert "use_v1" in str(await error_of(fork, worker=worker))


async def check_what_verl_cannot_train_on():
    async def hot(rollout, row):
        await rollout.turn("Hello", temperature=1.5)

    async def broken(rollout, row):
        await rollout.turn("Hello")
        raise KeyError("the episode's own")

    async def failed(rollout, row):
        await rollout.turn("Hello")
        await rollout.finish(failed=True)

    assert "its own temperature" in str(await error_of(hot))
    assert isinstance(await error_of(broken, reward_at_limit=0), KeyError)
    assert await rows_of(failed) == {}


async def check_the_settings_of_verl_reach_the_service():
    config = copy.deepcopy(CONFIG)
    template = (Path(MODEL) / "chat_template.jinja").read_text()
    with open_dict(config):
        config.actor_rollout_ref.model.custom_chat_template = "{{ greeting }}" + template
        config.data.apply_chat_template_kwargs = {"greeting": "Good day."}
        config.data.mm_processor_kwargs = {"size": {"shortest_edge": 128 * 128, "longest_edge": 128 * 128}}
    worker = copy.copy(WORKER)
    worker.config, worker.llm_client = config, server_manager(config, SERVER)
    received = []

    async def generate(mm_processor_kwargs=None, **arguments):
        received.append(mm_processor_kwargs)
        return await Server.generate(SERVER, **arguments)

    async def play(rollout, row):
        await rollout.turn("Hello")
        (sample,) = await rollout.samples()
        assert WORKER.tokenizer.decode(sample.token_ids).startswith("Good day.")
        # This engine ignores the size, and so sees 4 tokens where verl's processor has 16. The routing gives it away.
        await rollout.turn(user(picture("red", (64, 64))))

    SERVER.generate = generate
    try:
        error = await error_of(play, worker=worker, service={"data_dir": "kept"})
    finally:
        del SERVER.generate
    assert "routing rows" in str(error), error
    assert received[-1] == config.data.mm_processor_kwargs
    assert len(list(Path("kept").glob("*/rollouts/*"))) == 1


async def check_a_verifiers_environment_as_the_episode():
    environment = EnvironmentEpisode(verifiers_tiles.CONFIG)
    Dataset.from_list(environment.rows(2)).to_parquet("tasks.parquet")
    dataset = WORKER.dataset_cls("tasks.parquet", WORKER.tokenizer, CONFIG.data, WORKER.processor)
    (row,) = (await rows_of(environment, dataset[1])).values()
    assert_exact(row)
    assert len(row["multi_modal_inputs"]["image_grid_thw"]) == 2 and abs(row["rm_scores"].sum() - 1.2) < 1e-6


async def check_the_example():
    sys.path.append(str(Path(without_ray.__file__).parent))  # as when it is run as a program
    with redirect_stdout(io.StringIO()) as printed:
        await without_ray.main(MODEL, ENGINE)
    row = r"row0_{}_0: \d+ tokens, \d+ trained, 2 images, reward [01]\.[05]\n"
    assert re.search(row.format(0) + row.format(1) + "{'row0': 'finished'}", printed.getvalue()), printed.getvalue()


if __name__ == "__main__":
    run_all(globals(), ONLY)
