"""From messages to prompt tokens, through the model's chat template. Start at `tail.py`."""
