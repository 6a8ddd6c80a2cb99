"""The pixels that vLLM takes from an image file: upright, RGB, and on white where it was transparent."""

import io
from contextlib import suppress

from PIL import ExifTags, Image, ImageOps


def _is_transparent(image: Image.Image) -> bool:
    return image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info


def is_plain(image: Image.Image) -> bool:
    """Whether a bare `convert("RGB")` gives the same pixels as `as_sampled`."""
    with suppress(Exception):
        return not _is_transparent(image) and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return False


def as_sampled(image: Image.Image) -> Image.Image:
    with suppress(Exception):  # broken EXIF fails in many ways, and vLLM then leaves the image as it is
        image = ImageOps.exif_transpose(image)
    if not _is_transparent(image):
        return image.convert("RGB")
    layer, canvas = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas


def to_png(image: Image.Image) -> bytes:
    """A file that holds `as_sampled(image)` and no metadata, so that every decoder reads it alike."""
    file = io.BytesIO()
    as_sampled(image).save(file, "png", compress_level=1, icc_profile=None)
    return file.getvalue()
