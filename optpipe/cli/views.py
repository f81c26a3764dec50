"""The module that words each kind of run."""

from types import ModuleType

from optpipe.cli import image_view, text_view

VIEWS: dict[str, ModuleType] = {"images": image_view, "text": text_view}
