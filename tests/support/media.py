"""Generated pictures and clips."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def save_picture(path, height=64, width=64, seed=0):
    Image.fromarray(noise(height, width, seed)).save(path)
    return str(path)


def save_clip(path, frames, rate=10, stamps=None, codec="libx264", **options):
    """`stamps` are the frames' times, in units of 1 / `rate`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options=options)
        stream.height, stream.width = frames[0].shape[:2]
        for stamp, pixels in zip(stamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def every_frame(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
