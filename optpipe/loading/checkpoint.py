"""A class-conditional pipeline from one checkpoint file, with the original keys or converted."""

import re
from pathlib import Path
from typing import Any

from optpipe.errors import InputError, abridge
from optpipe.families.declaration import import_class
from optpipe.families.registry import BUILT_IN
from optpipe.loading.components import load_vae
from optpipe.loading.files import Checkpoint, arguments_beside, read_checkpoint, read_json
from optpipe.loading.options import Options
from optpipe.loading.seeded import assemble
from optpipe.loading.sources import Kind, Source
from optpipe.transforms.keymap import remapped_keys

_ANY_LABEL_TABLE = re.compile(r"embedder\.embedding_table\.|label_embedder\.weight")


def load_checkpoint(source: Source, options: Options) -> Any:
    path = Path(source.name)
    weights, args = read_checkpoint(path)
    # A file picked out of a diffusers folder still has that folder's config.
    config = path.with_name("config.json")
    is_saved_model = path.name.startswith("diffusion_pytorch_model") and config.is_file()
    stated = read_json(config) if is_saved_model else {}
    keys = remapped_keys(weights, options.key_maps)
    readers = [(family, import_class(family.loader)()) for family in BUILT_IN if family.loader]
    if not any(map(_ANY_LABEL_TABLE.search, (*keys, *weights))):
        raise InputError(
            f"{path} holds another architecture than {' or '.join(r.title for _, r in readers)}, "
            "which optpipe reads from a single file: no table of class labels is among "
            f"{abridge(map(repr, weights), 2)}. Name the model's folder or hub id, or load the "
            "file with diffusers' from_single_file and call optimize. If it only names its keys "
            "differently, use a remap_keys rule."
        )
    family, loader = next((pair for pair in readers if pair[1].recognizes(keys)), readers[0])
    if not args and loader.saves_arguments_beside:
        args = arguments_beside(path)
    transformer = loader.from_checkpoint(Checkpoint(source.name, weights, args, stated), options)
    preset = next(iter(family.presets.values()))

    flavour = "mse" if str(args.get("vae")).lower() == "mse" else "ema"
    vae = options.vae or Source(Kind.HUB, f"stabilityai/sd-vae-ft-{flavour}")
    try:
        return assemble(preset, transformer, load_vae(vae, options, transformer.config.in_channels))
    except InputError as error:
        if options.vae:
            raise
        raise InputError(
            f"{path.name} holds no VAE, and the default cannot be used. {error} "
            "Name another with vae= (--vae)."
        ) from error
