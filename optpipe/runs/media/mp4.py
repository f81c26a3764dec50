"""Writing videos that browsers and QuickTime play."""

import importlib.util
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from optpipe.errors import InputError
from optpipe.runs.spool import in_temporary_folder

_ENCODER = {
    "crf": "18",
    "preset": "fast",
    # Without these, each player guesses the colours from the size.
    "colorspace": "bt709",
    "color_primaries": "bt709",
    "color_trc": "iec61966-2-1",
    "color_range": "tv",
}


def check_available() -> None:
    if importlib.util.find_spec("av") is None:
        raise InputError(
            "Video files need PyAV, which is not installed. "
            "Run `pip install av`, which is optpipe's `video` extra."
        )


@in_temporary_folder()
def encode(pictures: Iterable[Image.Image], fps: int, **tags: str) -> bytes:
    """H.264 in 4:2:0. That needs even sides, so an odd one repeats its last pixels."""
    check_available()
    import av

    # Moving the index to the front, so that a player can start at once, needs a file with a name.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        with av.open(str(path), "w", options={"movflags": "+faststart"}) as file:
            for key, text in tags.items():
                file.metadata[key] = text.encode(errors="replace").decode()
            stream = file.add_stream("libx264", fps, _ENCODER)
            stream.pix_fmt = "yuv420p"
            for number, picture in enumerate(pictures):
                padding = (0, picture.height % 2), (0, picture.width % 2), (0, 0)
                pixels = np.pad(np.asarray(picture.convert("RGB")), padding, "edge")
                if not number:
                    stream.height, stream.width = pixels.shape[:2]
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                file.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709")))
            file.mux(stream.encode())
        return path.read_bytes()


def is_whole(content: bytes) -> bool:
    """An MP4 is a row of boxes, each of which starts with its size and its name."""
    start, name = 0, b""
    while size := int.from_bytes(content[start : start + 4]):
        start, name = start + size, content[start + 4 : start + 8]
    return start == len(content) and name == b"mdat"
