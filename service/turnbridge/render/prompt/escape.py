"""Text stays text: break the spelling of each control token in what a caller wrote."""

from collections.abc import Collection
from typing import Any

from turnbridge.render.vocab import BREAK, spelling_pattern


class Escaper:
    """Keeps a set of added tokens out of caller text.

    A spelling that the text leaves unfinished is broken too, since the next part or the template could finish it.
    """

    def __init__(self, spellings: Collection[str]) -> None:
        self._spellings = frozenset(spellings)
        self._pattern = spelling_pattern(self._spellings, unfinished=True)

    def text(self, text: str) -> str:
        pieces, done = [], 0
        while match := self._pattern.search(text, done):
            pieces.append(text[done : match.start() + 1])
            done = match.start() + 1
        return BREAK.join([*pieces, text[done:]]) if pieces else text

    def value(self, value: Any, *, keys_are_tags: bool = False) -> Any:
        """Escaper every string in a JSON value. Some templates print a schema's keys as `<key>`."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item, keys_are_tags=keys_are_tags) for item in value]
        if isinstance(value, dict):
            return {
                self._key(key, keys_are_tags): self.value(item, keys_are_tags=keys_are_tags)
                for key, item in value.items()
            }
        return value

    def _key(self, key: str, is_tag: bool) -> str:
        return BREAK + key if is_tag and f"<{key}>" in self._spellings else self.text(key)
