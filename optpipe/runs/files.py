"""Encoding a run's pictures."""

import io

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from optpipe.runs import spool


def with_alpha(image: np.ndarray) -> Image.Image:
    """A CHW array in 0..1, rounded as diffusers rounds it. NaN is black."""
    pixels = (np.nan_to_num(spool.read(image)).clip(0, 1) * 255).round().astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) < 3 else pixels[:4].transpose(1, 2, 0))


def to_picture(image: np.ndarray) -> Image.Image:
    """For showing: what is transparent lies on white, since its own colour may be anything."""
    if (picture := with_alpha(image)).mode != "RGBA":
        return picture
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def png_bytes(picture: Image.Image, **texts: str) -> bytes:
    metadata, buffer = PngInfo(), io.BytesIO()
    for key, text in texts.items():
        if text:
            metadata.add_text(key, text.encode(errors="replace").decode())
    picture.save(buffer, "PNG", pnginfo=metadata)
    return buffer.getvalue()
