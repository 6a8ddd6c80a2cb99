"""Small media files, the same bytes for the same arguments, and the chat parts that carry them."""

import base64
import io

import av
import numpy as np
import soundfile
from PIL import Image

IMAGE_FORMATS = ("png", "jpeg", "webp", "gif", "bmp")
AUDIO_FORMATS = ("wav", "mp3", "flac", "ogg")
VIDEO_FORMATS = ("mp4", "webm")
SAMPLE_RATE = 16_000


def image(colour="red", size=(64, 64), format="png", mode="RGB", **save_options):
    file = io.BytesIO()
    Image.new("RGBA", size, colour).convert(mode).save(file, format, **save_options)
    return file.getvalue()


def noise_image(seed, size=(64, 64), format="png"):
    """An image that differs for every seed, and barely compresses."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


def audio(frequency=440, seconds=0.5, format="wav"):
    """A sine tone. OGG alone differs from call to call: its header has a random serial number."""
    times = np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    file = io.BytesIO()
    soundfile.write(file, 0.5 * np.sin(2 * np.pi * frequency * times), SAMPLE_RATE, format=format)
    return file.getvalue()


def video(colour="red", frames=4, size=(64, 64), format="mp4"):
    """One colour, at two frames a second."""
    file = io.BytesIO()
    with av.open(file, "w", format=format, options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream({"mp4": "libx264", "webm": "libvpx-vp9"}[format], rate=2)
        stream.width, stream.height = size
        for _ in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", size, colour))))
        container.mux(stream.encode())
    return file.getvalue()


def data_url(data, mime):
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def text_part(text):
    return {"type": "text", "text": text}


def image_part(data, format="png"):
    return {"type": "image_url", "image_url": {"url": data_url(data, f"image/{format}")}}


def audio_part(data, format="wav"):
    return {"type": "audio_url", "audio_url": {"url": data_url(data, f"audio/{format}")}}


def input_audio_part(data, format="wav"):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": format}}


def video_part(data, format="mp4"):
    return {"type": "video_url", "video_url": {"url": data_url(data, f"video/{format}")}}


def user(*parts):
    """A user message. A string among the parts is a text part."""
    return {"role": "user", "content": [text_part(part) if isinstance(part, str) else part for part in parts]}
