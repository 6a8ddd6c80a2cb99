"""Rollouts of a training step, and a count of the client's calls."""

from turnbridge.client.transport import Transport


async def play(client, group, size, *, finish=True, **options):
    rollout = await client.create(group=group, group_size=size, **options)
    await rollout.turn("Hi")
    if finish:
        await rollout.finish(1)
    return rollout


def count_calls(monkeypatch):
    """A list that gets every request which any client sends from now on."""
    calls, send = [], Transport.open
    monkeypatch.setattr(Transport, "open", lambda self, request: calls.append(request) or send(self, request))
    return calls
