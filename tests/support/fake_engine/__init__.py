"""A stand-in for vLLM's token route, for faults and benchmarks. tests/engine/test_contract.py holds it to the real one.

async with FakeEngine(MODELS / "tiny-qwen3-vl-moe") as engine:
    engine.script("Red.")
    engine.fail(Abort(after=1))
    ...  # call engine.url
    assert len(engine.exchanges) == 2
"""

from tests.support.fake_engine.engine import FakeEngine
from tests.support.fake_engine.faults import Abort, Drop, Hold, Mutate, Pass, Status, StreamError
from tests.support.fake_engine.generation import Exchange
from tests.support.fake_engine.options import Options
from tests.support.fake_engine.process import fake_engine_process
from tests.support.fake_engine.values import Routing, logprobs, sampling_mask, top_logprobs

__all__ = [
    "Abort",
    "Drop",
    "Exchange",
    "FakeEngine",
    "Hold",
    "Mutate",
    "Options",
    "Pass",
    "Routing",
    "Status",
    "StreamError",
    "fake_engine_process",
    "logprobs",
    "sampling_mask",
    "top_logprobs",
]
