"""The plug-ins under the real TRL, on real vLLM. trl_scenarios.py does the training, and this file judges it."""

import json

import numpy as np
import pytest

from tests.support.paths import ENGINE_COMMAND, ROOT
from tests.support.real_engine import free_port
from tests.support.service import service_process

SCENARIOS = ROOT / "tests/trainers/trl_scenarios.py"
EXACT = 1e-4
"""Both sides compute in float32. A wrong pixel, token or weight moves a logprob by far more."""


@pytest.fixture(scope="module")
def play(run_in, tmp_path_factory):
    """Runs scenarios on the example's model, with an engine of its own: they overwrite its weights."""
    folder, port = tmp_path_factory.mktemp("trl"), free_port()
    model = folder / "model"
    run_in("trl", ROOT / "examples/trl/make_model.py", model)
    engine = ["--dtype=float32", "--max-num-seqs=36", "--max-model-len=512", '--limit-mm-per-prompt={"video":0}']
    engine += ["--enable-lora", "--max-lora-rank=8"]
    flags = ["--engine-command", ENGINE_COMMAND, "--engine-port", port, "--", *engine]
    with service_process(folder, model, *flags, wait_for=None) as service:
        service.wait_until(timeout=900)
        env = {"TURNBRIDGE_URL": service.url, "ENGINE_URL": f"http://127.0.0.1:{port}", "GLOO_SOCKET_IFNAME": "lo"}

        def run(*names, launcher=()):
            printed = run_in("trl", *launcher, SCENARIOS, model, *names, env=env)
            return json.loads(printed.rpartition("\nRESULTS ")[2].partition("\n")[0])

        yield run


@pytest.fixture(scope="module")
def seen(play):
    return play("example", "gradient", "off_policy", "steps", "lora", "failures", "moe", "async_loop")


def test_the_example_trains_on_what_was_sampled_and_leaves_nothing_behind(seen):
    assert len(seen["example"]["gaps"]) == 3 and max(seen["example"]["gaps"]) < EXACT
    assert seen["example"]["left"] == {"rollouts": 0, "folders": 0}


def assert_is_plain_grpo(step):
    assert step["num_samples"] == [1, 1, 2, 2, 3, 3]
    assert step["reward"] == pytest.approx((0 + 1 + 4) / 3)  # by rollout, and without the failed ones
    assert step["error"] < EXACT


def test_rollouts_with_several_samples_give_the_gradient_of_plain_grpo(seen):
    assert_is_plain_grpo(seen["gradient"])


def test_two_processes_give_that_gradient_too(play):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    assert_is_plain_grpo(play("gradient", launcher=[*launcher, f"--master-port={free_port()}"])["gradient"])


@pytest.mark.parametrize("mode", ["corrected", "uncorrected"])
def test_samples_of_other_weights_are_weighted_by_their_importance_unless_that_is_off(seen, mode):
    assert seen["off_policy"][mode]["gap"] > 0.05
    assert_is_plain_grpo(seen["off_policy"][mode])


def test_the_engine_follows_the_trainer_through_steps_evaluation_and_resuming(seen):
    steps = seen["steps"]
    assert len(steps["gaps"]) == 5 and max(steps["gaps"]) < EXACT
    assert (steps["version"], steps["left"]) == ("4", {"rollouts": 0, "folders": 0})
    assert steps["resumed"]["versions"] == ["2"] and steps["resumed"]["gap"] < EXACT


def test_reward_functions_see_each_rollout_once_and_add_to_the_episodes_reward(seen):
    assert seen["steps"]["rewards"] == pytest.approx([10 + 5 / 3] * 2)
    assert seen["steps"]["seen"] == {
        "roles": [["assistant"], ["assistant", "user", "assistant"], ["assistant"], []] * 2,
        "num_samples": [1, 2, 3, 0] * 2,
        "columns": [8, 8],
    }


def test_a_lora_is_served_as_an_adapter(seen):
    lora = seen["lora"]
    assert len(lora["gaps"]) == 3 and max(lora["gaps"]) < EXACT < 0.01 < lora["gap_to_base"]
    assert (lora["num_adapters"], lora["folders"]) == (3, 1)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("raises", "KeyError('the environment broke')"),
        ("interrupted", "KeyboardInterrupt"),
        ("no_reward", "An episode gave no reward"),
        ("top_p", "--return-sampling-mask"),
        ("gap", "above max_logprob_gap"),
    ],
)
def test_a_failure_stops_the_run_before_a_step_and_cleans_up(seen, name, error):
    failure = seen["failures"][name]
    assert error in failure["error"]
    assert (failure["step"], failure["rollouts"], failure["folders"]) == (0, 0, 0)


def test_an_moe_is_sent_in_the_layout_that_vllm_reads(seen):
    assert any("experts" in name for name in seen["moe"]) and all(seen["moe"].values())


def test_the_async_loop_gives_each_sample_its_rollouts_advantage(seen):
    for version, group in enumerate(seen["async_loop"]):
        assert len(group["rows"]) == 8  # 4 rollouts with 2 samples each
        assert [row[:3] for row in group["rows"]] == [sample[:3] for sample in group["samples"]]
        rewards = np.array([sample[3] for sample in group["samples"]])
        assert [row[3] for row in group["rows"]] == pytest.approx((rewards - rewards.mean()) / rewards.std())
        assert group["best"] == group["best_stored"]
        assert group["versions"] == [str(version)]
