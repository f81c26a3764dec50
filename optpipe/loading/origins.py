"""Where each loaded model came from, so that its export can name its baseline."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from optpipe.loading.options import Options
from optpipe.loading.sources import BUNDLED, Source, canonical_source
from optpipe.manifest import Original
from optpipe.profile import ProfileSource
from optpipe.runtime.target import denoiser_of, models_in


@dataclass(frozen=True)
class Origin:
    source: str | None
    """What has its tokenizer."""
    original: Original | None
    profile: ProfileSource | None = None
    """The one by which it was loaded quantized."""
    quantized_by: dict[str, Any] | None = None
    """The profile of the quantized export that it came from."""


_origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()


def remember(pipe: Any, source: Source, options: Options) -> None:
    vae = _name_of(options.vae) if options.vae else None
    file = str(options.transformer) if options.transformer else None
    original: Original | None = Original(
        _name_of(source), options.heads, vae, options.layers, options.variant, file
    )
    if options.export and (options.export.is_quantized or options.export.original):
        original = None if vae else options.export.original
    if models_in(pipe):
        stored = options.export.profile if options.export and options.export.is_quantized else None
        _origins[denoiser_of(pipe)] = Origin(source.name, original, options.profile, stored)


def origin_of(pipe: Any) -> Origin:
    """`from_pretrained` notes a name too."""
    if known := _origins.get(denoiser_of(pipe)):
        return known
    name = canonical_source(str(getattr(pipe, "name_or_path", None) or ""))
    return Origin(name, Original(name)) if name else Origin(None, None)


def _name_of(source: Source) -> str:
    return next((name for name, path in BUNDLED.items() if str(path) == source.name), source.name)
