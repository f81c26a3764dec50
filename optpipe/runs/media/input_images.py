"""The image files that `--arg` names."""

from collections.abc import Callable
from typing import Any

from PIL import Image, ImageOps

from optpipe.errors import InputError, first_line
from optpipe.loading.sources import existing

MAX_SIDE = 8192
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF")


def map_files(function: Callable[[str], Any], paths: Any) -> Any:
    """An argument may hold one image, a list, or a list for each ControlNet."""
    if isinstance(paths, list):
        return [map_files(function, path) for path in paths]
    return None if paths is None else function(paths)


def find_image(written: str) -> str:
    path = existing(written)
    if path is None or not path.is_file():
        raise InputError(f"There is no image file {written[:300]!r}. Name one on this machine.")
    read_image(str(path))
    return str(path)


def read_image(path: str) -> Image.Image:
    """Upright and in RGB, as diffusers' `load_image` gives it."""
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            if max(stored.size) > MAX_SIDE:
                raise ValueError(f"it is {stored.width}x{stored.height}")
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # A depth map, which `convert` would clip to white.
                image = image.convert("I").point(lambda level: level / 257 + 0.5)
            return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{path} cannot be used as an image: {first_line(error)}. It must be one of "
            f"{', '.join(_FORMATS)}, with at most {MAX_SIDE:,} pixels a side."
        ) from None
