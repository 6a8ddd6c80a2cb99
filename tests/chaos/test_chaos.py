from tests.chaos.runs import NUM_ROLLOUTS, chaos


async def test_no_fault_loses_doubles_or_changes_a_turn(tmp_path):
    report = await chaos(tmp_path, seed=1, num_rounds=1, num_turns=5)
    assert report["turns"] == 5 * NUM_ROLLOUTS
    assert report["retries by callers"]["connection"] > 0
