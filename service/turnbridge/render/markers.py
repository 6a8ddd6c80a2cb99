"""Strings that pass through a template to show what it did. None of them reaches a token.

They are digits, which survive JSON, escaping and changes of case, and random, so that no caller can spell one.
Only the first digit is a 9, so no text beside a marker can make it match early.
"""

import secrets


def _marker() -> str:
    return "9" + "".join(secrets.choice("012345678") for _ in range(23))


BREAK = _marker()
"""Splits the spelling of a control token in caller text."""
REPLY = _marker()
"""Stands for the parent's reply."""
BODY = _marker()
"""Starts the labels on both sides of a message's text."""
