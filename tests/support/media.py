"""Small media files, the same bytes for the same arguments, and the chat parts that carry them."""

import base64
import io

import av
import numpy as np
import soundfile
from PIL import Image

IMAGE_FORMATS = ("png", "jpeg", "webp", "gif", "bmp", "avif", "tiff")
AUDIO_FORMATS = ("wav", "mp3", "flac", "ogg", "m4a")
VIDEO_FORMATS = ("mp4", "webm")
SAMPLE_RATE = 16_000

# What FFmpeg writes: the container, the codec, and for audio the sample rate.
_AUDIO = {
    "m4a": ("ipod", "aac", 16_000),
    "alac": ("ipod", "alac", 16_000),
    "weba": ("webm", "libopus", 48_000),
    "opus": ("ogg", "libopus", 48_000),
    "aac": ("adts", "aac", 16_000),
    "latm": ("latm", "aac", 16_000),
    "ac3": ("ac3", "ac3", 48_000),
    "wma": ("asf", "wmav2", 16_000),
    "wv": ("wv", "wavpack", 16_000),
    "tta": ("tta", "tta", 16_000),
}
_VIDEO = {
    "mp4": ("mp4", "libx264"),
    "webm": ("webm", "libvpx-vp9"),
    "mov": ("mov", "libx264"),
    "mkv": ("matroska", "libx264"),
    "avi": ("avi", "mpeg4"),
    "flv": ("flv", "libx264"),
    "wmv": ("asf", "wmv2"),
    "ogv": ("ogg", "libvpx"),
    "mpg": ("mpeg", "mpeg2video"),
    "ts": ("mpegts", "libx264"),
    "h264": ("h264", "libx264"),
    "ivf": ("ivf", "libvpx"),
    "y4m": ("yuv4mpegpipe", "rawvideo"),
    "nut": ("nut", "ffv1"),
    "mxf": ("mxf", "mpeg2video"),
    "rm": ("rm", "rv20"),
}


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


def _tone(frequency, seconds):
    return 0.5 * np.sin(2 * np.pi * frequency * np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE)


def _write_sound(container, stream, samples):
    frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
    frame.sample_rate = SAMPLE_RATE
    container.mux([*stream.encode(frame), *stream.encode()])


def audio(frequency=440, seconds=0.5, format="wav"):
    """A sine tone. OGG alone differs from call to call: its header has a random serial number."""
    file = io.BytesIO()
    if format in _AUDIO:
        name, codec, rate = _AUDIO[format]
        with av.open(file, "w", format=name, options={"fflags": "+bitexact"}) as container:
            stream = container.add_stream(codec, rate=rate, layout="mono", bit_rate=32_000)
            _write_sound(container, stream, _tone(frequency, seconds))
    else:
        soundfile.write(file, _tone(frequency, seconds), SAMPLE_RATE, format=format)
    return file.getvalue()


def video(colour="red", frames=4, size=(64, 64), format="mp4", rate=2, with_sound=False):
    """One colour, at `rate` frames a second."""
    file, (name, codec) = io.BytesIO(), _VIDEO[format]
    with av.open(file, "w", format=name, options={"fflags": "+bitexact"}) as container:
        stream = container.add_stream(codec, rate=rate)
        stream.width, stream.height = size
        if with_sound:
            sound = container.add_stream("libopus", rate=48_000, layout="mono")
            _write_sound(container, sound, _tone(440, frames / rate))
        for _ in range(frames):
            container.mux(stream.encode(av.VideoFrame.from_image(Image.new("RGB", size, colour))))
        container.mux(stream.encode())
    return file.getvalue()


def animation(format):
    first, *rest = (Image.new("RGB", (64, 64), (60 * step, 0, 0)) for step in range(4))
    file = io.BytesIO()
    first.save(file, format, save_all=True, append_images=rest, duration=500)
    return file.getvalue()


def every_format(modality):
    """A file of each kind that the service takes and that can be written here, by name."""
    if modality == "image":
        names = (*IMAGE_FORMATS, "jpeg2000", "ppm", "qoi", "ico", "dds", "dib", "pcx", "sgi", "tga")
        modes = dict.fromkeys(names, "RGB") | {"blp": "P", "msp": "1", "xbm": "1", "spider": "F"}
        return {name: image("teal", format=name, mode=mode) for name, mode in modes.items()}
    if modality == "audio":
        names = (*AUDIO_FORMATS, *_AUDIO, "rf64", "aiff", "au", "caf", "w64", "nist", "voc")
        amr = b"#!AMR\n" + (b"\x3c" + bytes(range(31))) * 25  # frames of 20 ms; nothing here has an encoder
        return {name: audio(format=name) for name in names} | {"amr": amr, "soundtrack": video(with_sound=True)}
    # OpenCV finds no frame in a transport stream of only a few seconds.
    films = {name: video(format=name, rate=25, frames=400 if name == "ts" else 50) for name in _VIDEO}
    return films | {name: animation(name) for name in ("gif", "png", "webp")} | {"mjpeg": image(format="jpeg") * 50}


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


def frames_part(*frames):
    """A video in vLLM's own form."""
    payload = ",".join(base64.b64encode(frame).decode() for frame in frames)
    return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{payload}"}}


def user(*parts):
    """A user message. A string among the parts is a text part."""
    return {"role": "user", "content": [text_part(part) if isinstance(part, str) else part for part in parts]}
