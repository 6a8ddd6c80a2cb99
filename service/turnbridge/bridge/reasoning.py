"""Following a template that drops earlier reasoning: the turn starts a branch where that reasoning first stood."""

from msgspec import structs

from turnbridge.bridge.flight import Ask
from turnbridge.bridge.live import LiveRollout
from turnbridge.render import Renderer
from turnbridge.wire.tokens import Fork


async def follow_template(rollout: LiveRollout, ask: Ask, renderer: Renderer) -> Ask:
    if rollout.options.earlier_reasoning != "template" or ask.parent is None:
        return ask
    branch = await rollout.branch(ask.parent)
    if not (branch.has_reasoning and renderer.drops_reasoning(branch.setup, ask.messages, branch.previous)):
        return ask
    records = await rollout.records(rollout.tree.path(ask.parent))
    history = [(record, message) for record in records for message in (*record.messages, record.reply)]
    index, first = next((index, record) for index, (record, message) in enumerate(history) if message.reasoning)
    start = next(index for index, (record, _) in enumerate(history) if record is first)
    return structs.replace(
        ask,
        parent=first.parent,
        messages=[message for _, message in history[start:]] + ask.messages,
        setup=branch.setup,
        fork=Fork("reasoning_dropped", index, first.id),
        marks=None,
    )
