"""Loading an export. A pipeline's is read as any other folder, but for its networks."""

from pathlib import Path
from typing import Any

import transformers

from optpipe.errors import InputError
from optpipe.loading.exports.networks import read_network
from optpipe.loading.files import read_json
from optpipe.loading.folder import load_folder
from optpipe.loading.index import INDEX
from optpipe.loading.options import Options
from optpipe.loading.sources import Source
from optpipe.manifest import check_files


def load_export(source: Source, options: Options) -> Any:
    folder, manifest = Path(source.name), options.export
    assert manifest
    check_files(folder, manifest)
    if INDEX in manifest.files:
        return load_folder(source, options)
    if options.vae:
        raise InputError(f"{source.name} has no VAE to replace. Leave out vae= (--vae).")
    name = read_json(folder / "config.json")["architectures"][0]
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(f"{folder} holds a {name}, which this transformers does not have.")
    return read_network(kind, folder, manifest.networks["model"], options)
