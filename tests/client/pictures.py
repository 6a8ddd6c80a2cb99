"""Image files that decoders disagree about."""

import io

import numpy as np
from PIL import ExifTags, Image

PIXELS = np.random.default_rng(0).integers(0, 256, (64, 96, 4), dtype=np.uint8)


def saved(image, format="png", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def oriented(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def awkward_files():
    rgba = Image.fromarray(PIXELS)
    rgb = rgba.convert("RGB")
    return {
        "rotated jpeg": saved(rgb, "jpeg", exif=oriented(6)),
        "mirrored webp": saved(rgb, "webp", exif=oriented(2)),
        "transparent png": saved(rgba),
        "rotated transparent png": saved(rgba, exif=oriented(8)),
        "grey with alpha": saved(rgba.convert("LA")),
        "gif with a clear colour": saved(rgb.quantize(4), "gif", transparency=1),
        "png with a clear colour": saved(
            rgb.quantize(4).convert("RGB"), transparency=rgb.quantize(4).convert("RGB").getpixel((0, 0))
        ),
        "broken exif": saved(rgb, "jpeg", exif=b"Exif\0\0broken"),
        "cmyk jpeg": saved(rgb.convert("CMYK"), "jpeg"),
        "16-bit png": saved(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 2)),
    }
