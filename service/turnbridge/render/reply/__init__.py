"""From sampled tokens to a message, and the grammars that constrain them. Start at `parser.py`."""
