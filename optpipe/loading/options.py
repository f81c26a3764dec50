"""How a model is to be loaded: on which device, in which dtype, and with what changes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from optpipe.errors import InputError, suggest
from optpipe.loading.sources import Source
from optpipe.manifest import Manifest
from optpipe.profile import ProfileSource
from optpipe.rules.base import Rule
from optpipe.rules.parallel import Parallel
from optpipe.rules.quantize import Quantize
from optpipe.runtime import ranks
from optpipe.transforms.keymap import KeyMap

if TYPE_CHECKING:
    import torch

_DTYPES = ("auto", "float32", "float16", "bfloat16")
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype
    key_maps: list[KeyMap] = field(default_factory=list)
    heads: int | None = None
    vae: Source | None = None
    layers: int | None = None
    parallel: Parallel | None = None
    """The rule that asks for a language model to be split across the ranks, if there are any."""
    variant: str | None = None
    transformer: Path | None = None
    """A single file that takes the place of the denoiser's weights."""
    export: Manifest | None = None
    rules: tuple[Rule, ...] = ()
    """If layers are to be quantized as they are read, every rule that the profile will apply."""
    profile: ProfileSource | None = None
    """The one that those rules, or the export, came with."""
    network: str = "transformer"
    """The name, in its pipeline, of the network that is being read."""
    on_host: bool = False
    """Whether the weights stay in host memory, to be offloaded. `device` still does the work."""

    @property
    def quantizes(self) -> bool:
        """Whether `network` may have layers to quantize as they are read."""
        rules = (rule for rule in self.rules if isinstance(rule, Quantize))
        is_likely = not self.network.startswith(("vae", "text_encoder"))
        return any(self.network in r.components if r.components else is_likely for r in rules)

    @property
    def home(self) -> torch.device:
        """Where the weights go."""
        import torch

        return torch.device("cpu") if self.on_host else self.device


def dtype_name(dtype: str | torch.dtype) -> str:
    name = str(dtype).strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in _DTYPES:
        raise InputError(f"The dtype {dtype!r} is not one of {', '.join(_DTYPES)}.")
    return name


def device_of_rank(chosen: torch.device) -> torch.device:
    """Each rank of a split model needs a GPU to itself."""
    if chosen.type != "cuda" or ranks.world_size() == 1:
        return chosen
    own = ranks.local_device()
    if chosen.index not in (None, own.index):
        raise InputError(
            f"Under the parallel rule, rank {ranks.rank()} runs on {own}, not {chosen}. "
            "Use the device auto, and choose the GPUs with CUDA_VISIBLE_DEVICES."
        )
    return own


def choose_device(device: str | torch.device | None) -> torch.device:
    import torch

    name = "auto" if device is None else str(device).strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(name)
    except RuntimeError:
        hint = suggest(name, ("auto", "cpu", "cuda", "cuda:0"))
        raise InputError(f"{device!r} is not a device. {hint}") from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != chosen.type:
        raise InputError(f"PyTorch finds no {chosen.type} device on this machine. Use cpu or auto.")
    count = torch.accelerator.device_count()
    if not 0 <= (chosen.index or 0) < count:
        raise InputError(f"There is no {name}: the last device is {chosen.type}:{count - 1}.")
    return chosen
