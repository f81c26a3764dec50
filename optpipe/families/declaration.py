"""What a family declares, as plain data.

A class is named as "module:Class", and imported only when it is used. A bare name is diffusers'.
"""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

Config = dict[str, Any]
Part = tuple[str, Config]
"""A class, and the settings that differ from its defaults."""

FLOW = "FlowMatchEulerDiscreteScheduler"
FLOW_SIGMAS = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
VAE_16 = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
TINY_HEADS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}


def kl_vae(**changes: Any) -> Part:
    """Stable Diffusion's VAE, with changes."""
    return "AutoencoderKL", {
        "block_out_channels": [128, 256, 512, 512],
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "layers_per_block": 2,
        "sample_size": 1024,
        **changes,
    }


@dataclass(frozen=True)
class Preset:
    """A released model's architecture, for the family's first class. A language model has only
    a config."""

    config: Config
    pipeline: str = ""
    scheduler: Part = (FLOW, {})
    vae: Part = field(default_factory=kl_vae)
    settings: Config = field(default_factory=dict)
    """The pipeline's own."""
    depths: tuple[str, ...] = ("num_layers",)
    """The keys of `config` that `layers` shortens: the first to it, and the rest in proportion."""
    second_expert: str | None = None
    """The pipeline's name for another denoiser of the same shape."""
    drawn_on_cpu: bool = False
    """Then every device gets the same weights, but billions of them would take minutes."""

    @property
    def depth(self) -> int | None:
        count = self.config[self.depths[0]] if self.depths else None
        return max(count) if isinstance(count, list) else count

    def shortened(self, layers: int | None) -> Config:
        if not (layers and (depth := self.depth)):
            return self.config
        return self.config | {
            key: [min(n, layers) for n in old] if isinstance(old, list) else old * layers // depth
            for key, old in self.config.items()
            if key in self.depths
        }


@dataclass(frozen=True)
class Prompt:
    """The shape of the embeddings that stand in for a text encoder's."""

    tokens: int
    width: str
    """A key of the denoiser's config."""
    pooled_width: Callable[[Any], int | None] = lambda config: None
    negative_tokens: int | None = None
    """By default, `tokens`."""
    is_guided: bool = True
    """Whether a call with no negative prompt gets the empty one."""
    as_list: bool = False
    """Whether the pipeline takes a tensor for each prompt."""


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    classes: tuple[str, ...]
    fused: str | None = None
    """A subclass of `FusedForward`. It serves a subclass too, unless that has its own `forward`."""
    keep_16_bit: tuple[str, ...] = ()
    """Patterns of further layers that `quantize` counts as sensitive."""
    joined: tuple[str, ...] = ()
    """Classes, other than diffusers' attentions, whose projections `concat_qkv` joins."""
    presets: dict[str, Preset] = field(default_factory=dict)
    """By the name that follows `random:`."""
    prompt: Prompt | None = None
    tiny: Config = field(default_factory=dict)
    """The config that the tests run."""
    null_label: int | None = None
    """The class label that its pipeline passes for guidance, if that is fixed."""
    sampler: str | None = None
    """What replaces its pipeline's sampling loop."""
    context_parallel: str | None = None
    """What splits its tokens across ranks."""
    loader: str | None = None
    """What reads its authors' checkpoints."""


def import_class(name: str) -> Any:
    return pkgutil.resolve_name(name if ":" in name else f"diffusers:{name}")


def is_named(kind: type, names: Iterable[str]) -> bool:
    """Whether one of `names` is this class, in that module or below it. It imports nothing."""
    return any(
        name == kind.__name__ and f"{kind.__module__}.".startswith(f"{module or 'diffusers'}.")
        for module, _, name in (full.rpartition(":") for full in names)
    )
