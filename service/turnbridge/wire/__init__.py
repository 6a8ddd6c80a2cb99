"""The JSON and MessagePack types of the public contract, shared by the server and the client."""

from msgspec import Meta


def doc(text: str) -> Meta:
    """A field's description in `/openapi.json`."""
    return Meta(description=text)
