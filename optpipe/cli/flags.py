"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option


def group(title: str) -> Any:
    def flag(metavar: str, description: str) -> Any:
        return Option(metavar=metavar, help=description, rich_help_panel=title)

    return flag


def switch(name: str, title: str, description: str) -> Any:
    return Option(name, help=description, rich_help_panel=title)


model_flag, output_flag = group("Model"), group("Output")
SOURCES = "A hub id, a folder, an export, a checkpoint file, demo, demo-video or random:NAME."

ProfileFlag = Annotated[
    str | None,
    Option(metavar="NAME|FILE", help="By default an export's own, OPTPIPE_PROFILE or auto."),
]
OutFlag = Annotated[Path | None, output_flag("FOLDER", "New or empty; by default one under runs/.")]
JsonFlag = Annotated[bool, switch("--json", "Output", "Print only JSON on standard output.")]
HeadsFlag = Annotated[int | None, model_flag("N", "Attention heads, for a bare checkpoint.")]
VaeFlag = Annotated[str | None, model_flag("SOURCE", "The VAE's folder or hub id.")]
VariantFlag = Annotated[str | None, model_flag("NAME", "Which weight files, such as fp16.")]
TransformerFlag = Annotated[
    str | None, model_flag("FILE", "Another denoiser, as one .safetensors or .gguf file.")
]
LayersFlag = Annotated[int | None, model_flag("N", "Fewer layers, for a random model.")]
DtypeFlag = Annotated[str | None, model_flag("NAME", "auto, float32, float16 or bfloat16.")]
DeviceFlag = Annotated[str | None, model_flag("NAME", "auto, cpu, cuda, cuda:N or mps.")]
