"""One inline media file: from base64 in any spelling to checked bytes with a content hash."""

import hashlib
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter
from urllib.parse import unquote

import pybase64
from msgspec import Struct
from PIL import Image

from turnbridge.chat import Modality
from turnbridge.errors import InvalidMedia, TooLarge
from turnbridge.settings import Settings

# vLLM's own list, with the common ones first. It leaves out those that would start another program, such as EPS.
_IMAGE_FORMATS = (
    *("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "TIFF", "JPEG2000", "PPM", "QOI", "ICO", "PSD", "BLP", "CUR", "DCX"),
    *("DDS", "DIB", "FITS", "FLI", "FTEX", "GBR", "IM", "IMT", "IPTC", "MCIDAS", "MSP", "PCD", "PCX", "PIXAR", "SGI"),
    *("SPIDER", "SUN", "TGA", "XBM", "XPM", "XVTHUMB"),
)
Image.init()
_IMAGE_READERS = [name for name in _IMAGE_FORMATS if name in Image.OPEN]  # Pillow drops old ones over time
_IMAGE_SUBTYPES = {"MPO": "jpeg", "JPEG2000": "jp2"}  # phones write JPEGs with extra frames, which Pillow calls MPO
_ANIMATED = ("image/gif", "image/png", "image/webp", "image/jpeg")
"""vLLM reads these as video too. The last is Motion JPEG."""

# vLLM gives audio and video to libsndfile and FFmpeg. FFmpeg also takes playlists, and opens the paths and URLs in
# them, so only a file that starts as a known container does is passed on.
_SIGNATURES = {
    "audio/wav": rb"(RIFF|RIFX|RF64)....WAVE",
    "audio/flac": rb"fLaC",
    "audio/aac": rb"\xff[\xf0\xf1\xf8\xf9]|\x56[\xe0-\xff]",
    "audio/mpeg": rb"ID3|\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]",
    "audio/aiff": rb"FORM....AIF[FC]",
    "audio/amr": rb"#!AMR",
    "audio/ac3": rb"\x0b\x77",
    "audio/basic": rb"\.snd",
    "audio/x-caf": rb"caff",
    "audio/x-w64": rb"riff\x2e\x91\xcf\x11",
    "audio/x-nist": rb"NIST_1A",
    "audio/x-voc": rb"Creative Voice File",
    "audio/x-wavpack": rb"wvpk",
    "audio/x-tta": rb"TTA1",
    "video/mp4": rb"....(ftyp(?!avi[fs]|hei[cx])|moov|mdat|wide)",
    "video/webm": rb"\x1a\x45\xdf\xa3",
    "video/ogg": rb"OggS",
    "video/x-msvideo": rb"RIFF....AVI ",
    "video/x-flv": rb"FLV\x01",
    "video/x-ms-asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "video/mpeg": rb"\0\0\x01[\xb0\xb3\xba]",
    "video/mp2t": rb"(?!GIF)(G.{187}){3}|(....G.{187}){3}",
    "video/h264": rb"\0?\0\0\x01[^\0]",  # or H.265
    "video/x-ivf": rb"DKIF",
    "video/x-yuv4mpeg": rb"YUV4MPEG2",
    "video/x-nut": rb"nut/multimedia container",
    "video/x-mxf": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01",
    "video/x-realmedia": rb"\.RMF",
}
_TRACKS = {
    "video/mp4": (rb"hdlr.{8}soun", rb"hdlr.{8}vide"),
    "video/webm": (rb"\x86[\x85-\x9f]A_[A-Z0-9]{3}", rb"\x86[\x85-\x9f]V_[A-Z0-9]{2}"),
    "video/ogg": (rb"OggS", rb"\x80theora|OVP80\x01\x01"),
}
"""The marks of a sound track and of a picture track. A file with only the first is labelled as audio."""
_FRAMES = "video/jpeg"
"""vLLM's own form for a video: its frames as images, each in base64, with commas between. That text is the file."""

MIME_TYPES = {
    *(f"image/{_IMAGE_SUBTYPES.get(name, name.lower())}" for name in _IMAGE_FORMATS),
    *_SIGNATURES,
    *(mime.replace("video", "audio") for mime in _TRACKS),
    _FRAMES,
}
_EXPECTED = {
    "image": "PNG, JPEG, WebP, GIF, AVIF or TIFF",
    "audio": "WAV, MP3, FLAC, OGG, M4A or WebM",
    "video": "MP4, MOV, WebM, MKV, AVI or GIF",
}
_DATA_URL = re.compile(r"\s{0,64}data:[^,]{0,256}?;\s?base64,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class MediaFile(Struct, frozen=True):
    hash: str
    mime: str
    """Read from the bytes alone, so it is the same under any label and for any modality."""
    data: bytes

    @property
    def url(self) -> bytes:
        """The data URL in canonical base64, which is the only kind that vLLM takes."""
        return self.url_start + (self.data if self.is_base64 else pybase64.b64encode(self.data))

    @property
    def url_start(self) -> bytes:
        return f"data:{self.mime};base64,".encode()

    @property
    def is_base64(self) -> bool:
        """A video that came as frames is kept as their base64, with commas between them."""
        return self.mime == _FRAMES

    @property
    def num_pixels(self) -> int:
        """0 for audio and video. Reads the header only."""
        if not self.mime.startswith("image/"):
            return 0
        with Image.open(io.BytesIO(self.data)) as image:
            return image.width * image.height


def read_inline(
    modality: Modality, text: str, settings: Settings, origin: str, *, bare: bool = False, rest: Iterable[str] = ()
) -> MediaFile:
    """`text` is a data URL or, where `bare` allows it, base64 alone. A very long one goes on in `rest`."""
    header = _DATA_URL.match(text)
    if not header and not bare:
        raise InvalidMedia(
            f"Only inline media is accepted: send the {modality} as a data URL (data:TYPE;base64,DATA). "
            "The service fetches no URL and opens no path.",
            origin,
        )
    pieces = chain([text[header.end() :] if header else text], rest)
    files = _decode_video(pieces, settings, origin) if modality == "video" else [_decode_base64(pieces, origin)]
    is_frames = len(files) > 1
    data = _join_frames(files, settings, origin) if is_frames else files[0]
    if len(data) > settings.max_media_bytes:
        raise TooLarge(
            f"The {modality} has {len(data)} bytes; the limit is {settings.max_media_bytes:d} (max_media_bytes).",
            origin,
        )
    mime = _FRAMES if is_frames else _mime(modality, data, settings, origin)
    return MediaFile(hashlib.sha256(data).hexdigest(), mime, data)


def _mime(modality: Modality, data: bytes, settings: Settings, origin: str) -> str:
    if modality != "image" and (mime := _container_mime(data)):
        if modality == "video" and mime.startswith("audio/"):
            raise InvalidMedia(f"The video has sound and no picture ({mime}). Send it as audio.", origin)
        return mime
    mime = None if modality == "audio" else _image_mime(data, settings, origin)
    if mime and (modality == "image" or mime in _ANIMATED):
        return mime
    raise InvalidMedia(f"The {modality} is in no format that vLLM reads, such as {_EXPECTED[modality]}.", origin)


def _decode_video(pieces: Iterable[str], settings: Settings, origin: str) -> list[bytes]:
    """One file, or images with commas between them."""

    def numbered() -> Iterator[tuple[int, str]]:
        number = 0
        for piece in pieces:
            if number + piece.count(",") >= settings.max_media:
                limit = settings.max_media
                raise TooLarge(f"A video that is sent as images may have {limit} of them (max_media).", origin)
            yield from enumerate(texts := piece.split(","), start=number)
            number += len(texts) - 1

    return [_decode_base64((text for _, text in run), origin) for _, run in groupby(numbered(), itemgetter(0))]


def _join_frames(frames: list[bytes], settings: Settings, origin: str) -> bytes:
    for number, frame in enumerate(frames):
        if _image_mime(frame, settings, origin) is None:
            raise InvalidMedia(f"Frame {number} of the video is not an image.", origin)
    return b",".join(map(pybase64.b64encode, frames))


def _decode_base64(pieces: Iterator[str], origin: str) -> bytes:
    first, second = next(pieces), next(pieces, None)
    if second is None:
        with suppress(ValueError):
            return pybase64.b64decode(first, validate=True)
    data, left = io.BytesIO(), b""
    try:
        for piece in _unquoted(chain((first, second or ""), pieces)):
            plain = left + piece.encode("ascii").translate(_URL_SAFE, b" \t\r\n")
            digits = plain.rstrip(b"=")
            if b"=" in digits:
                raise ValueError("padding before the end")
            whole = len(digits) - len(digits) % 4
            data.write(pybase64.b64decode(digits[:whole], validate=True))
            left = plain[whole : len(digits) + 1]
        left = left.rstrip(b"=")
        data.write(pybase64.b64decode(left + b"=" * (-len(left) % 4), validate=True))
    except ValueError as error:
        raise InvalidMedia("The data is not valid base64.", origin) from error
    return data.getvalue()


def _unquoted(pieces: Iterable[str]) -> Iterator[str]:
    """In short steps, because `unquote` makes an object of every escape. None is cut in two."""
    left = ""
    for piece in pieces:
        for at in range(0, len(piece), 2**16):
            text = left + piece[at : at + 2**16]
            cut = escape if (escape := text.find("%", -2)) >= 0 else len(text)
            left = text[cut:]
            yield unquote(text[:cut])
    yield left


def _container_mime(data: bytes) -> str | None:
    mime = next((mime for mime, signature in _SIGNATURES.items() if re.match(signature, data, re.DOTALL)), None)
    if mime in _TRACKS:
        sound, picture = _TRACKS[mime]
        header = data if mime == "video/mp4" else data[:65536]  # an MP4 may list its tracks at its end
        if not _has_mark(header, picture) and _has_mark(header, sound):
            return mime.replace("video", "audio")
    return mime


def _has_mark(data: bytes, mark: bytes) -> bool:
    """A mebibyte at a time, because a search keeps the GIL."""
    search = re.compile(mark, re.DOTALL).search
    return any(search(data, at, at + 2**20 + 64) for at in range(0, len(data), 2**20))


def _image_mime(data: bytes, settings: Settings, origin: str) -> str | None:
    """Reads the header only."""
    try:
        with Image.open(io.BytesIO(data), formats=_IMAGE_READERS) as image:
            if image.width * image.height <= settings.max_image_pixels:
                return f"image/{_IMAGE_SUBTYPES.get(image.format or '', image.format)}".lower()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        pass
    except Exception:  # each of Pillow's readers fails in its own way
        return None
    raise TooLarge(f"The image has more than {settings.max_image_pixels} pixels (max_image_pixels).", origin)
