"""`optpipe export`."""

import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from optpipe import settings
from optpipe.atomic import check_replaceable
from optpipe.cli import terminal
from optpipe.cli.flags import (
    SOURCES,
    DeviceFlag,
    DtypeFlag,
    HeadsFlag,
    LayersFlag,
    ProfileFlag,
    TransformerFlag,
    VaeFlag,
    VariantFlag,
    model_flag,
)
from optpipe.cli.guard import guarded
from optpipe.runs.originals import profile_for
from optpipe.runs.request import Request


def export(
    out: Annotated[Path, Option(metavar="FOLDER", help="New or empty.")],
    profile: ProfileFlag = None,
    model: Annotated[str | None, model_flag("SOURCE", SOURCES)] = None,
    heads: HeadsFlag = None,
    vae: VaeFlag = None,
    layers: LayersFlag = None,
    variant: VariantFlag = None,
    transformer: TransformerFlag = None,
    dtype: DtypeFlag = None,
    device: DeviceFlag = None,
) -> None:
    """Save a model with its quantized weights and its profile, as a folder for --model."""
    with guarded():
        settings.check_switches()
        resolved = profile_for(profile, model)
        request = Request(
            model=model,
            heads=heads,
            vae=vae,
            layers=layers,
            variant=variant,
            transformer=transformer,
            dtype=dtype,
            device=device,
        )
        check_replaceable(out, "Choose another --out.")
        with redirect_stdout(sys.stderr):  # Libraries print too.
            from optpipe.runs.exporting import export_model

            manifest = export_model(request, resolved, out, terminal.progress)
        for name, network in manifest.networks.items():
            counts = Counter(layer.format for layer in network.layers.values())
            layers_in = "".join(f", {count} layers in {form}" for form, count in counts.items())
            terminal.say(f"{name}: {network.dtype}{layers_in}")
        if not manifest.is_quantized:
            terminal.say(f"{resolved.name} quantizes no layer of this model.")
        size = sum(file.size for file in manifest.files.values())
        terminal.say(f"Wrote {out} ({size / 1e6:,.1f} MB)")
