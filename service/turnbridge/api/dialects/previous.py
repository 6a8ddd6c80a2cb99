"""The history that a previous turn's id stands for."""

from msgspec import structs

from turnbridge.bridge.history import root_position
from turnbridge.bridge.live import LiveRollout
from turnbridge.bridge.shortcuts import Position
from turnbridge.chat import Message
from turnbridge.rollout.marks import Mark, digest

INSTRUCTIONS = "instructions"
"""The origin of a system message whose first part is a request's instructions."""


async def start_after(
    rollout: LiveRollout, turn_id: str, setup: Mark, instructions: Message | None
) -> tuple[Position, list[Message]]:
    """Where a request's input goes on from, and the messages before it. Instructions do not carry over."""
    path = rollout.tree.path(turn_id)
    (root,) = await rollout.records(path[:1])
    first = root.messages[0]
    had = first.parts[:1] if first.origin == INSTRUCTIONS else ()
    if path[0].marks[0] == setup and _text(had) == _text(instructions.parts if instructions else ()):
        previous = (await rollout.branch(turn_id)).previous
        assert previous
        offset = sum(len(node.marks) for node in path)
        return Position(turn_id, offset, [], previous.reply.calls, digest(turn_id)), []

    records = await rollout.records(path)
    messages = [message for record in records for message in (*record.messages, record.reply)]
    if had:
        messages[:1] = [structs.replace(first, parts=first.parts[1:], origin="")] if first.parts[1:] else []
    return root_position(setup), [instructions, *messages] if instructions else messages


def _text(parts: tuple[object, ...]) -> str:
    """Without the blank line that joins instructions to a system message after them."""
    return "".join(map(str, parts)).rstrip("\n")
