"""The environment: in each turn, name the colour of a disc. The reward is the share of right answers."""

import asyncio
import random

from PIL import Image, ImageDraw

from turnbridge.client import user

COLOURS = {"red": (220, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 220)}
NUM_TURNS = 2


def make_problem(rng: random.Random):
    """A colour and its picture for each turn."""
    problem = []
    for name in rng.choices(list(COLOURS), k=NUM_TURNS):
        picture = Image.new("RGB", (64, 64), "grey")
        shade = tuple(channel + rng.randint(-30, 30) for channel in COLOURS[name])
        ImageDraw.Draw(picture).circle((rng.randint(28, 36), rng.randint(28, 36)), rng.randint(28, 34), shade)
        problem.append((name, picture))
    return problem


async def play(client, problem, **options):
    rollout = await client.create(**options)
    num_right = 0
    for name, picture in problem:
        turn = await rollout.turn(user("Colour?", picture))
        num_right += turn.message.content == name
    await rollout.finish(reward=num_right / len(problem))
    (sample,) = await rollout.samples(routed_experts=False)
    await rollout.delete()
    return sample


async def play_groups(client, rng, answer_ids, num_groups, group_size):
    """The rollouts of a group share one problem. Their samples come back group after group."""
    plays = []
    for _ in range(num_groups):
        problem, group = make_problem(rng), f"{rng.getrandbits(64):x}"
        for _ in range(group_size):
            # A model with random weights would never find three words among 150,000, so it chooses among them.
            sampling = {"max_tokens": 1, "allowed_token_ids": answer_ids, "seed": rng.getrandbits(32)}
            plays.append(play(client, problem, group=group, sampling=sampling))
    return await asyncio.gather(*plays)
