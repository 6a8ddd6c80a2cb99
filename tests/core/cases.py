"""Small plans and engine chunks for driving the core with no engine, renderer or socket."""

from msgspec import structs

from turnbridge.chat import Attachment, Setup
from turnbridge.engine.protocol import Chunk, EchoedPrompt, EngineInfo
from turnbridge.render.types import Placeholder, Tail
from turnbridge.rollout.tree import Branch
from turnbridge.turn.plan import Plan, SpecialTokens
from turnbridge.wire.sampling import Sampling
from turnbridge.wire.tokens import RoutedExperts

STOP, IMAGE, AUDIO = 2, 7, 8
ENGINE = EngineInfo("model", 100, "processed_logprobs", False, False, 1, 4)
SPECIAL = SpecialTokens([STOP], ["<image>", "<audio>"], frozenset({IMAGE, AUDIO}), {IMAGE: 1, AUDIO: 3})
HISTORY = Branch(Setup(), logical=b"10,11,", expanded=b"10,11,", num_tokens=2)
TEXT_TAIL = Tail([20, 21], [(0, 1)], [])
IMAGE_TAIL = Tail([20, IMAGE, 21], [(1, 3)], [Placeholder(Attachment("image", "h"), 1, 1)])


def engine(**changes):
    return structs.replace(ENGINE, **changes)


def plan(*, tail=TEXT_TAIL, engine=ENGINE, branch=HISTORY, sampling=None, **fields):
    return Plan(branch=branch, tail=tail, sampling=Sampling(**sampling or {}), special=SPECIAL, engine=engine, **fields)


def echo(token_ids, **ranges):
    return EchoedPrompt(token_ids, False, ranges)


def rows(start, count, dtype="uint8"):
    """Each row holds its own position."""
    data = b"".join(at.to_bytes(1 + (dtype == "uint16"), "little") for at in range(start, start + count))
    return RoutedExperts(data=data, shape=(count, 1, 1), dtype=dtype, start=start)


def chunk(prompt, token_ids, finish_reason="stop", **changes):
    whole = Chunk(prompt, token_ids, [-0.5] * len(token_ids), None, None, None, finish_reason, None, None, None)
    return structs.replace(whole, **changes)
