"""Two image turns through the native client, and the sample that a trainer gets. Needs a running service."""

from PIL import Image

from turnbridge.client import Client, user

rollout = Client().create(sampling={"max_tokens": 16})  # the service is at TURNBRIDGE_URL, or on port 8400
for colour in ("red", "blue"):
    turn = rollout.turn(user(Image.new("RGB", (256, 256), colour), "What colour is this? Answer with one word."))
    print(f"{colour}: {turn.message.content!r}")
rollout.finish(reward="blue" in turn.message.content.lower())
(sample,) = rollout.samples()
print(f"{rollout.id}: {len(sample.token_ids)} tokens, {sample.mask.sum()} to train on, {len(sample.images())} images")
