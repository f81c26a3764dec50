"""The image and video files that `--arg` names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image, ImageOps

from optpipe.errors import InputError, first_line
from optpipe.loading.sources import existing
from optpipe.runs.media import mp4
from optpipe.runs.request import MAX_FPS

MAX_SIDE = 8192
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")
MAX_VIDEO_PIXELS = 500_000_000
_CONTAINERS = "mp4", "mov", "webm", "matroska", "avi", "gif"


def map_files(function: Callable[[str], Any], paths: Any) -> Any:
    """An argument may hold one image, a list, or a list for each ControlNet."""
    if isinstance(paths, list):
        return [map_files(function, path) for path in paths]
    return None if paths is None else function(paths)


def find_files(name: str, written: Any) -> Any:
    """The whole paths for an argument, whose files have been read once."""
    paths = map_files(_find, written)
    read_files(name, paths)
    return paths


def _find(written: str) -> str:
    path = existing(written)
    if path is None or not path.is_file():
        raise InputError(f"There is no file {written[:300]!r}. Name one on this machine.")
    return str(path)


def read_files(name: str, paths: Any, mode: str = "RGB") -> Any:
    """A video is one file, or a list of images."""
    if name.endswith("video") and isinstance(paths, str):
        return _read_video(paths)
    return map_files(lambda path: read_image(path, mode), paths)


def mode_for(pipe: Any) -> str:
    """Some VAEs encode transparency too."""
    config = getattr(getattr(pipe, "vae", None), "config", {})
    return "RGBA" if 4 in (config.get("in_channels"), config.get("input_channels")) else "RGB"


def rate_of(video: object) -> int | None:
    """A video file's frames a second. Separate images have none."""
    if not isinstance(video, str):
        return None
    with _opened(video) as file:
        return min(round(file.streams.video[0].average_rate or 0), MAX_FPS) or None


def _read_video(path: str) -> list[Image.Image]:
    frames: list[Image.Image] = []
    with _opened(path) as file:
        for frame in file.decode(video=0):
            if (len(frames) + 1) * frame.width * frame.height > MAX_VIDEO_PIXELS:
                raise ValueError("it is too long")
            frames.append(frame.to_image().rotate(frame.rotation, expand=True))
    return frames


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    mp4.check_available()
    import av

    try:
        # Other formats, such as playlists, make FFmpeg open further files.
        with av.open(path, options={"format_whitelist": ",".join(_CONTAINERS)}) as file:
            yield file
    except (av.FFmpegError, ValueError, IndexError) as error:
        raise InputError(
            f"{path} cannot be used as a video: {first_line(error)}. It must be one of "
            f"{', '.join(_CONTAINERS)}, with at most {MAX_VIDEO_PIXELS:,} pixels in all its frames."
        ) from None


def read_image(path: str, mode: str = "RGB") -> Image.Image:
    """Upright, as diffusers' `load_image` gives it."""
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            if max(stored.size) > MAX_SIDE:
                raise ValueError(f"it is {stored.width}x{stored.height}")
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # A depth map, which `convert` would clip to white.
                image = image.convert("I").point(lambda level: level / 257 + 0.5)
            return image.convert(mode)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be used as an image: {first_line(error)}. It must be one of "
            f"{', '.join(_FORMATS)}, with at most {MAX_SIDE:,} pixels a side."
        ) from None
