"""One inline media file: from base64 in any spelling to checked bytes with a content hash."""

import hashlib
import io
import re
from urllib.parse import unquote

import pybase64
from msgspec import Struct
from PIL import Image

from turnbridge.chat import Modality
from turnbridge.errors import InvalidMedia, TooLarge
from turnbridge.settings import Settings

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_SIGNATURES: dict[Modality, dict[str, re.Pattern[bytes]]] = {
    "audio": {
        "audio/wav": re.compile(rb"(RIFF|RIFX|RF64)....WAVE", re.DOTALL),
        "audio/flac": re.compile(rb"fLaC"),
        "audio/ogg": re.compile(rb"OggS"),
        "audio/mpeg": re.compile(rb"ID3|\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]"),
    },
    "video": {
        "video/mp4": re.compile(rb"....ftyp", re.DOTALL),
        "video/webm": re.compile(rb"\x1a\x45\xdf\xa3"),
    },
}
MIME_TYPES = {f"image/{name.lower()}" for name in _IMAGE_FORMATS}.union(*_SIGNATURES.values())
_EXPECTED = {"image": "PNG, JPEG, WebP, GIF or BMP", "audio": "WAV, MP3, FLAC or OGG", "video": "MP4 or WebM"}
_DATA_URL = re.compile(r"\s{0,64}data:[^,]{0,256}?;\s?base64,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class MediaFile(Struct, frozen=True):
    hash: str
    mime: str
    """Read from the bytes. The caller's label is ignored."""
    data: bytes

    @property
    def url(self) -> bytes:
        """The data URL in canonical base64, which is the only kind that vLLM takes."""
        return f"data:{self.mime};base64,".encode() + pybase64.b64encode(self.data)

    @property
    def num_pixels(self) -> int:
        """0 for audio and video. Reads the header only."""
        if not self.mime.startswith("image/"):
            return 0
        with Image.open(io.BytesIO(self.data)) as image:
            return image.width * image.height


def read_inline(modality: Modality, text: str, settings: Settings, origin: str, *, bare: bool = False) -> MediaFile:
    """`text` is a data URL or, where `bare` allows it, base64 alone."""
    header = _DATA_URL.match(text)
    if not header and not bare:
        raise InvalidMedia(
            f"Only inline media is accepted: send the {modality} as a data URL (data:TYPE;base64,DATA). "
            "The service fetches no URL and opens no path.",
            origin,
        )
    data = _decode_base64(text[header.end() :] if header else text, origin)
    if len(data) > settings.max_media_bytes:
        raise TooLarge(
            f"The {modality} has {len(data)} bytes; the limit is {settings.max_media_bytes:d} (max_media_bytes).",
            origin,
        )
    mime = _image_mime(data, settings, origin) if modality == "image" else _container_mime(modality, data)
    if mime is None:
        raise InvalidMedia(f"The {modality} is not a readable {_EXPECTED[modality]} file.", origin)
    return MediaFile(hashlib.sha256(data).hexdigest(), mime, data)


def _decode_base64(text: str, origin: str) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        pass
    try:
        plain = unquote(text).encode("ascii").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(plain + b"=" * (-len(plain) % 4), validate=True)
    except ValueError as error:
        raise InvalidMedia("The data is not valid base64.", origin) from error


def _container_mime(modality: Modality, data: bytes) -> str | None:
    return next((mime for mime, signature in _SIGNATURES[modality].items() if signature.match(data)), None)


def _image_mime(data: bytes, settings: Settings, origin: str) -> str | None:
    """Reads the header only."""
    try:
        with Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS) as image:
            if image.width * image.height <= settings.max_image_pixels:
                # Phones write JPEGs with extra frames, which Pillow calls MPO.
                return "image/jpeg" if image.format == "MPO" else f"image/{image.format}".lower()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except (OSError, ValueError, EOFError, MemoryError):
        return None
    raise TooLarge(f"The image has more than {settings.max_image_pixels} pixels (max_image_pixels).", origin)
