"""GRPO with TRL on a two-turn image task: name the colour of each disc. `examples/trl/run` starts the service for it.

usage: train.py MODEL [STEPS]
"""

import random
import sys

from datasets import Dataset
from PIL import Image, ImageDraw
from transformers import AutoTokenizer
from trl import GRPOConfig

from turnbridge.client import user
from turnbridge.trainers.trl import EpisodeTrainer

COLOURS = ["red", "green", "blue"]


def disc(colour):
    picture = Image.new("RGB", (64, 64), "grey")
    ImageDraw.Draw(picture).circle((random.randint(28, 36), random.randint(28, 36)), random.randint(26, 34), colour)
    return picture


async def episode(rollout, row):
    num_right = 0
    for colour in row["colours"]:
        turn = await rollout.turn(user("Colour?", disc(colour)))
        num_right += turn.message.content == colour
    return num_right / len(row["colours"])


model, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 30
dataset = Dataset.from_list([{"colours": [first, second]} for first in COLOURS for second in COLOURS])
config = GRPOConfig(
    "trl-run",
    max_steps=steps,
    num_generations=4,
    per_device_train_batch_size=36,
    learning_rate=1e-3,
    max_completion_length=1,  # for each turn
    # A model with random weights would seldom say a colour, so it chooses among the three.
    generation_kwargs={"allowed_token_ids": AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(COLOURS)},
    logging_steps=1,
    bf16=False,
)
trainer = EpisodeTrainer(model, episode, args=config, train_dataset=dataset)
trainer.train()
