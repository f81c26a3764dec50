"""Readers of authors' own checkpoints. Each is reached through its family's `loader`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optpipe.errors import InputError
from optpipe.families.declaration import Config, import_class
from optpipe.families.registry import family_of
from optpipe.loading.files import Checkpoint, Weights, read_model_folder
from optpipe.loading.networks import build_empty, fill
from optpipe.loading.options import Options
from optpipe.transforms.keymap import remap


class Loader:
    """Its defaults serve a model that `from_pretrained` loads whole."""

    title = ""
    """For messages."""
    saves_arguments_beside = False
    """Whether its training script keeps its arguments in a file of their own."""

    def recognizes(self, keys: list[str]) -> bool:
        """Whether these keys tell its checkpoints from the other families'."""
        return False

    def from_checkpoint(self, checkpoint: Checkpoint, options: Options) -> Any:
        """This empties its weights."""
        raise NotImplementedError

    def restore(self, model: Any, spare_keys: list[str], folder: Path, options: Options) -> None:
        """Act on what `from_pretrained` ignored, and take its keys out of `spare_keys`."""

    def fill_remapped(
        self, model_class: Any, config: Config, folder: Path, options: Options
    ) -> Any:
        """diffusers' `from_pretrained` takes no state dict, so this fills the model itself."""
        name, weights = str(folder), read_model_folder(folder, options.variant)
        empty = build_empty(model_class, config, options.dtype, name)
        remapped = remap(weights, options.key_maps, empty.state_dict().__contains__)
        weights.clear()
        empty._fix_state_dict_keys_on_load(remapped.weights)
        return fill(empty, remapped, options, name)


def no_null_label_error(name: str) -> InputError:
    return InputError(
        f"{name} has no row for the null label, which guidance needs: "
        "it was trained without label dropout."
    )


def require_ranks(weights: Weights, ranks: Mapping[str, int], name: str) -> None:
    """Check the tensors that a config is read from."""
    for key, rank in ranks.items():
        if key in weights and (weights[key].ndim != rank or not weights[key].numel()):
            shape = list(weights[key].shape)
            raise InputError(
                f"{key} in {name} is {shape}; a DiT's has {rank} dimensions, none of them empty."
            )


def checked_heads(heads: object, depth: int, width: int, name: str) -> int:
    if not isinstance(heads, int):
        raise InputError(
            f"{name} does not state its number of attention heads, and {depth} blocks of width "
            f"{width} is no published size. Pass heads=N (--heads N)."
        )
    if width % heads:
        raise InputError(
            f"{heads} heads do not divide {name}'s width, {width}. Pass heads=N (--heads N)."
        )
    return heads


def loader_for(model_class: type) -> Loader:
    family = family_of(model_class)
    return import_class(family.loader)() if family and family.loader else Loader()
