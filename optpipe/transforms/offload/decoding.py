"""What the VAE will need at the end of a call, found before its start on a twin with no data."""

import inspect
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from optpipe.runtime.compat import TorchDispatchMode, tree_leaves
from optpipe.runtime.target import denoiser_of

_FRAMES = 3  # A causal decoder takes one latent frame at a time, and its cache is full by then.
_ROWS = ("prompt", "prompt_embeds", "class_labels")


def given_to(pipeline_class: type, args: Any, kwargs: Any) -> dict[str, Any]:
    parameters = list(inspect.signature(pipeline_class.__call__).parameters.values())[1:]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return defaults | {each.name: x for each, x in zip(parameters, args, strict=False)} | kwargs


def latents_shape(
    pipeline: Any, given: Mapping[str, Any], denoised: Sequence[int] = ()
) -> tuple[int, ...] | None:
    """Of what the call will decode. None if it decodes nothing, or if its arguments do not tell.

    `denoised` is the shape of the denoiser's input, which tells the sides unless it is packed.
    """
    vae: Any = getattr(pipeline, "vae", None)
    config = getattr(vae, "config", {})
    channels = config.get("latent_channels") or config.get("z_dim")
    names = "vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_scale_factor"
    scale = next(filter(None, (getattr(pipeline, name, None) for name in names)), None)
    side = getattr(pipeline, "default_sample_size", None)
    side = side or getattr(denoiser_of(pipeline), "config", {}).get("sample_size")
    side = None if given.get("image") is not None else side  # The image's size may decide.
    sides = [given.get("height"), given.get("width")]
    sides = [x // scale if scale and isinstance(x, int) else side for x in sides]
    sides = list(denoised[-2:]) if len(denoised) > 3 else sides
    rows = next((given[name] for name in _ROWS if given.get(name) is not None), "")
    each = given.get("num_images_per_prompt") or given.get("num_videos_per_prompt") or 1
    batch = (len(rows) if isinstance(rows, list | tuple | Tensor) else 1) * each
    if hasattr(pipeline, "upcast_vae") and config.get("force_upcast") and vae.dtype == torch.half:
        batch *= 2  # SDXL then decodes in float32.
    frames = [] if "z_dim" not in config else [1]
    if isinstance(count := given.get("num_frames"), int):
        frames = [(count - 1) // getattr(pipeline, "vae_scale_factor_temporal", 4) + 1]
    shape: tuple[Any, ...] = batch, channels, *frames, *sides
    is_known = all(isinstance(size, int) and size > 0 for size in shape)
    return shape if is_known and given.get("output_type") != "latent" else None


def settings_of(vae: Any) -> dict[str, Any]:
    """Those of tiling and slicing."""
    names = (name for name in vars(vae) if name.startswith(("use_", "tile_")))
    return {name: value for name in names if isinstance(value := vars(vae)[name], int | float)}


def decoding_peak(vae: Any, shape: tuple[int, ...]) -> int:
    """The most bytes of tensors that stock's `decode` holds at once; 0 if it cannot be told."""
    frames = shape[2] if len(shape) == 5 and "z_dim" in vae.config else 1
    if frames > _FRAMES:
        shape = *shape[:2], _FRAMES, *shape[3:]
    try:
        with torch.device("meta"), torch.no_grad():
            twin = type(vae).from_config(vae.config).eval()
            vars(twin).update(settings_of(vae))
            torch.nn.Module.to(twin, vae.dtype)
            latents = torch.empty(shape, dtype=vae.dtype)
            with _FusedAttention(), _LiveBytes() as live:
                pixels = twin.decode(latents, return_dict=False)[0]
    except Exception:  # Any VAE's code runs here, on a guess at its arguments.
        return 0
    return live.peak + 2 * pixels.nbytes * max(frames - _FRAMES, 0) // _FRAMES


class _FusedAttention(TorchFunctionMode):
    """A GPU never stores the scores, which grow with the square of the pixels. Meta tensors do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            return torch.empty_like(args[0] if args else kwargs["query"])
        return func(*args, **(kwargs or {}))


class _LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: weakref.WeakSet[Any] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = {x.untyped_storage() for x in tree_leaves(args) if isinstance(x, Tensor)}
        outputs = {x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)}
        self._live.update(outputs - inputs)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live))
        return result
