"""An episode for verl: the dataset's prompt, then a picture for each colour in the row."""

from PIL import Image

from turnbridge.client import user


async def episode(rollout, row):
    await rollout.turn(row["prompt"])
    colours, num_right = row["extra_info"]["colours"], 0
    for colour in colours:
        turn = await rollout.turn(user(Image.new("RGB", (96, 64), colour), "Which colour is this?"))
        num_right += colour in turn.message.content.lower()
    return num_right / len(colours)
