from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

from optpipe.errors import ProfileError, abridge, suggest
from optpipe.families.registry import family_of
from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.runtime.target import Target, denoisers_in, models_in

if TYPE_CHECKING:
    from optpipe.transforms.quantize.sites import Layer

SENSITIVE = {
    "in embedders": r"emb(ed|edder|edding)?s?([._]|$)",
    "in modulation": r"modulation|norm[^.]*\.linear|_mod\.",
    "outside the repeated blocks": r"^(?!.*\.\d+\.)",
}


@dataclass(frozen=True, kw_only=True)
class Quantize(Rule):
    """Store linear layers' weights in 8 or 4 bits. Outputs change.

    `fp8` also multiplies in fp8, which speeds up matmuls of many rows, as in diffusion.
    Activations get a scale for each row, in the kernel that produces them. It needs a GPU with
    compute capability 8.9 or newer, and is skipped on others. `int8` leaves activations as they
    are, and speeds up matmuls of few rows, as in decoding text. `int4` does the same with
    about half of int8's memory, and far more error. Both run on any GPU, and also take the
    stacked weights of a mixture of experts, though not its router. On a CPU, every format saves
    memory but not time.

    Embedders, modulation and the layers before and after the repeated blocks stay unquantized by
    default. The unquantized weights wait in host memory for `undo()`, unless
    `keep_originals=False`.

    There is no calibration. fp8 (e4m3) and int8 have a float32 scale for each output channel. int4
    has a bfloat16 scale and offset for each 64 weights, or 4.5 bits a weight. int8 and int4 save
    time only with Triton on Ampere or newer. On Windows, fp8 is scaled in extra passes.

    The report counts what else is left unquantized: tied weights, subclasses of `nn.Linear`, layers
    under a hook or a fused LoRA, and layers joined with an excluded one. fp8 also leaves GPT-2's
    `Conv1D`, stacked experts, and widths that are not multiples of 16; int4 leaves input widths
    that are not multiples of 64.
    """

    name = "quantize"
    phase = Phase.QUANTIZE
    fidelity = Fidelity.LOSSY

    format: Literal["fp8", "int8", "int4"] = option(
        "fp8", "fp8 weights and activations, or int8 or int4 weights."
    )
    exclude: list[str] = option(
        [], "Regular expressions for layers to leave unquantized, sought in their paths."
    )
    exclude_sensitive: bool = option(True, "Leave embedders, modulation, first and last layers.")
    modulation: Literal["wide", "int8"] = option(
        "wide", "int8 quantizes the modulation's weights, where exclude_sensitive would leave them."
    )
    components: list[str] = option(
        [], "Networks such as text_encoder; by default every denoiser, or a bare model."
    )

    def __post_init__(self) -> None:
        for pattern in self.exclude:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"exclude has '{pattern}', which is invalid: {error}") from None

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.transforms.quantize.sites import find_layers

        networks = self._networks(target)
        found: dict[object, Layer] = {}
        for name in networks:
            for layer in find_layers(target, name, self.format_of):
                found.setdefault(layer.module, layer)  # A ControlNet may share its denoiser's.
        layers = found.values()
        self._check_patterns([layer.path for layer in layers])
        if not self.optional:
            self._check_formats(layers)
        left = self.reasons_to_leave(layers)
        counts: Counter[str] = Counter()
        for layer in layers:
            reason = left[layer.module]
            if why_not := layer.why_not_on_device:
                yield Skip(why_not)
            elif reason in ("offloaded", "wrapped by a hook"):
                yield Skip(target.describe_hooks(layer.path))
            elif reason:
                counts[reason] += 1
            else:
                yield Site(layer.path, layer, layer.note)
        seen = {layer.path for layer in layers}
        for name in networks:
            for path, weight in target.models[name].named_parameters(prefix=name):
                if "expert" in path and weight.ndim == 3 and path not in seen:
                    counts["stacks of experts of an unknown form"] += 1
        if counts:
            kinds = sorted(counts, key=lambda reason: reason == "joined with those")
            yield Skip("left unquantized: " + ", ".join(f"{counts[kind]} {kind}" for kind in kinds))

    def reasons_to_leave(self, layers: Collection[Layer]) -> dict[object, str | None]:
        """By module; None for one that is to be quantized."""
        own: dict[object, str | None] = {
            layer.module: self._reason_to_leave(layer.path, layer.model) or layer.unsupported_reason
            for layer in layers
        }
        return own | {
            layer.module: "joined with those"  # The group stays one matmul.
            for layer in layers
            if not own[layer.module] and layer.group and any(map(own.get, layer.group.layers))
        }

    def _networks(self, target: Target) -> list[str]:
        known = models_in(target.pipeline)
        for name in self.components:
            if name not in known:
                raise ProfileError(f"quantize found no network '{name}'. {suggest(name, known)}")
        wanted = self.components or denoisers_in(target.pipeline)
        return [name for name in target.models if name in wanted]

    def _check_patterns(self, paths: list[str]) -> None:
        for pattern in self.exclude:
            if len(paths) > 1 and all(re.search(pattern, path) for path in paths):
                raise ProfileError(
                    f"quantize's exclude pattern '{pattern}' matches every linear layer. "
                    "Narrow it, or remove the rule."
                )
            if paths and not any(re.search(pattern, path) for path in paths):
                kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".0.", path, count=1) for path in paths)
                raise ProfileError(
                    f"quantize's exclude pattern '{pattern}' matches no linear layer. "
                    f"Their paths are like {abridge(kinds, 12)}."
                )

    def _check_formats(self, layers: Collection[Layer]) -> None:
        for layer in layers:
            is_other = layer.loaded_format not in (None, layer.format)
            if is_other and not self._reason_to_leave(layer.path, layer.model):
                raise ProfileError(
                    f"quantize asks for {layer.format}, and {layer.path} was loaded in "
                    f"{layer.loaded_format}. Use the profile that it was loaded or exported with, "
                    "or start from the original model."
                )

    def format_of(self, path: str) -> str:
        return "int8" if self._is_narrow_modulation(path) else self.format

    def _is_narrow_modulation(self, path: str) -> bool:
        return self.modulation == "int8" and bool(re.search(SENSITIVE["in modulation"], path))

    def _reason_to_leave(self, path: str, model: object) -> str | None:
        patterns = {f"matching '{pattern}'": pattern for pattern in self.exclude}
        if self.exclude_sensitive and not self._is_narrow_modulation(path):
            patterns |= SENSITIVE
            if (family := family_of(type(model))) and family.keep_16_bit:
                patterns[f"sensitive in {family.name}"] = "|".join(family.keep_16_bit)
        return next((why for why, pattern in patterns.items() if re.search(pattern, path)), None)

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.transforms.quantize.sites import guard_fusing

        if site.subject.is_loaded:
            return
        guard_fusing(target.models[site.path.partition(".")[0]], target.journal)
        if target.keep_originals:
            site.subject.quantize(target.journal)
        else:
            target.irreversible_steps.append(partial(site.subject.quantize, None))
