"""A request body of any size for aiohttp's client."""

import aiohttp


class JsonBody(aiohttp.BytesPayload):
    """aiohttp warns about a large `bytes` body, and the alternatives that it offers go through a thread."""

    def __init__(self, body: bytes) -> None:
        super().__init__(b"", content_type="application/json")
        self._value, self._size = body, len(body)
