"""The causal decoder of Wan and Qwen-Image, which the VAE calls on one chunk of a clip at a time.

Clips here are [batch, frames, height, width, channels]. A 3-D convolution runs as a 2-D one on
windows, each a frame stacked as channels with the two before it: cuDNN is up to twice as fast so.
The past stays in the VAE's own `feat_cache`, as stock would leave it, so either forward pass can
go on from the other.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.shared.fused import Unsupported, unexpected_types
from optpipe.families.shared.residual import convolve
from optpipe.families.vae.fused import ChannelsLastDecoder, double_size
from optpipe.kernels import Operations
from optpipe.kernels.causal_norm import PAST_FRAMES, stack_windows
from optpipe.runtime.hooks import has_offloaded_layers
from optpipe.runtime.journal import Journal
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.watch import Watch
from optpipe.runtime.weights import store_channels_last

NO_PAST = "Rep"  # Stock's mark for an upsampler that has seen only the first chunk.


class FusedCausalDecoder(ChannelsLastDecoder):
    def __init__(self, module: nn.Module, watch: Watch, monitor: Monitor) -> None:
        # A watch on the whole VAE would take its frame cache for a change, and keep it alive.
        name = watch.name if watch.model is module else f"{watch.name}.decoder"
        super().__init__(module, Watch(module, name), monitor)
        self._vae = watch.model

    def install(self, journal: Journal) -> None:
        super().install(journal)
        if not has_offloaded_layers(self._vae):  # The hook owns the weights' storage.
            store_channels_last(self.module, self._vae, journal)

    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        # Each VAE has its own copy of these classes, under its own prefix.
        prefix = type(model).__name__.removesuffix("Decoder3d")
        classes = vars(sys.modules[type(model).__module__])

        def expect(name: str, *found: object) -> Iterator[str]:
            return unexpected_types(*((module, classes[prefix + name]) for module in found))

        yield from expect("MidBlock", model.mid_block)
        for block in model.up_blocks:
            is_residual = type(block) is classes.get(f"{prefix}ResidualUpBlock")
            yield from () if is_residual else expect("UpBlock", block)
        resnets = [each for block in (model.mid_block, *model.up_blocks) for each in block.resnets]
        upsamplers = list(filter(None, map(_upsampler_of, model.up_blocks)))
        yield from expect("ResidualBlock", *resnets)
        yield from expect("Resample", *upsamplers)

        norms, convs = [model.norm_out], [model.conv_in, model.conv_out]
        yield from unexpected_types((model.nonlinearity, nn.SiLU))
        for resnet in resnets:
            yield from unexpected_types(
                (resnet.nonlinearity, nn.SiLU), (resnet.dropout, nn.Dropout)
            )
            norms += resnet.norm1, resnet.norm2
            convs += resnet.conv1, resnet.conv2
        for upsampler in upsamplers:
            resize, _ = upsampler.resample
            yield from expect("Upsample", resize)
            if (resize.mode, resize.scale_factor) != ("nearest-exact", (2, 2)):
                yield "an upsampler does not repeat each pixel"
            convs += [upsampler.time_conv] if upsampler.mode == "upsample3d" else []
        yield from expect("RMS_norm", *norms)
        yield from expect("CausalConv3d", *convs)
        if any(isinstance(norm.bias, Tensor) or norm.bias for norm in norms):
            yield "a norm has a bias"
        for conv in convs:
            same_size = (conv.kernel_size[-1] // 2,) * 4
            if conv.bias is None or any(conv.padding) or conv._padding[:4] != same_size:
                yield "a convolution has no bias, or other padding"

    def compute(
        self, x: Tensor, feat_cache: Any = None, feat_idx: Any = None, first_chunk: bool = False
    ) -> Tensor:
        decoder = self.module
        cache = defaultdict(lambda: None) if feat_cache is None else feat_cache
        index = [0] if feat_cache is None or feat_idx is None else feat_idx
        is_one_frame = x.shape[2] == 1 and cache[index[0]] is None
        if isinstance(decoder.conv_in, nn.Conv2d) and not is_one_frame:
            raise Unsupported("an image decoder was given several frames")

        chunk = _Chunk(self.ops, cache, index, decoder.conv_in, _as_clip(x))
        first, *later = decoder.mid_block.resnets
        chunk.residual_block(first)
        for attention, resnet in zip(decoder.mid_block.attentions, later, strict=False):
            if attention is not None:
                chunk.attend(attention)
            chunk.residual_block(resnet)
        for block in decoder.up_blocks:
            shortcut = getattr(block, "avg_shortcut", None)
            source = shortcut and _as_stock(chunk.total())
            for resnet in block.resnets:
                chunk.residual_block(resnet)
            if upsampler := _upsampler_of(block):
                chunk.upsample(upsampler)
            if shortcut:
                chunk.skip = _as_clip(shortcut(source, first_chunk=first_chunk))
        chunk.norm_and_convolve(decoder.norm_out, decoder.conv_out)
        return _as_stock(chunk.x + chunk.bias).contiguous()


class _Chunk:
    """The activation is x + bias + skip. Whichever kernel reads it next adds them up."""

    def __init__(self, ops: Operations, cache: Any, index: list[int], conv: Any, x: Tensor) -> None:
        self.ops, self.cache, self.index = ops, cache, index
        self.x, self.bias = _convolve_windows(conv, self._windows(x)), conv.bias
        self.skip: Tensor | None = None

    def total(self) -> Tensor:
        skip = None if self.skip is None else _as_images(self.skip)
        return _from_images(self.ops.bias_residual(_as_images(self.x), self.bias, skip), self.x)

    def residual_block(self, block: Any) -> None:
        source = self.norm_and_convolve(block.norm1, block.conv1, keep_sum=True)
        self.norm_and_convolve(block.norm2, block.conv2)
        self.skip = _as_clip(block.conv_shortcut(_as_stock(source)))

    def norm_and_convolve(self, norm: Any, conv: Any, keep_sum: bool = False) -> Tensor:
        past = self._past(self.x)
        total, windows, last = self.ops.causal_norm(
            self.x, self.bias, self.skip, norm.gamma.flatten(), norm.scale, past, keep_sum
        )
        self._remember(windows if past is None else last)
        del self.x, self.skip, past  # Free them before the convolution allocates.
        self.x, self.bias, self.skip = _convolve_windows(conv, windows), conv.bias, None
        return total

    def attend(self, attention: Any) -> None:
        # Given channels-last input, stock's block is wrong under torch.compile's aot_eager.
        self.x = _as_clip(attention(_as_stock(self.total()).contiguous()))
        self.bias, self.skip = torch.zeros_like(self.bias), None

    def upsample(self, upsampler: Any) -> None:
        x = self.x = self.total()
        self.skip = None
        if upsampler.mode == "upsample3d" and self.cache[self.index[0]] is None:
            self.cache[self.index[0]] = NO_PAST
            self.index[0] += 1
        elif upsampler.mode == "upsample3d":
            x = _convolve_windows(upsampler.time_conv, self._windows(x)) + upsampler.time_conv.bias
            x = x.unflatten(-1, (2, -1)).movedim(-2, 2).flatten(1, 2)  # Each half is a frame.
        images, bias = convolve(upsampler.resample[1], double_size(_as_images(x)))
        self.x = _from_images(images, x)
        self.bias = x.new_zeros(images.shape[1]) if bias is None else bias

    def _windows(self, x: Tensor) -> Tensor:
        """For the few small convolutions that follow no norm."""
        past = self._past(x)
        windows, last = stack_windows(past, x)
        self._remember(x.clone() if past is None else last)
        return windows

    def _past(self, x: Tensor) -> Tensor | None:
        """Zeros stand for frames before the clip, but a lone first frame needs none."""
        cached = self.cache[self.index[0]]
        if cached is None and x.shape[1] == 1:
            return None
        past = _as_clip(cached.to(x.device)) if isinstance(cached, Tensor) else x[:, :0]
        missing = PAST_FRAMES - past.shape[1]
        return functional.pad(past, (0, 0, 0, 0, 0, 0, missing, 0)) if missing else past

    def _remember(self, frames: Tensor) -> None:
        self.cache[self.index[0]] = _as_stock(frames)
        self.index[0] += 1


def _convolve_windows(conv: Any, windows: Tensor) -> Tensor:
    """Without the bias. A lone frame meets only the last of the filter's three slices in time."""
    weight = conv.weight
    if weight.ndim == 5:
        taps = windows.shape[-1] // conv.in_channels
        weight = weight[:, :, -taps:].permute(0, 3, 4, 2, 1).flatten(3).movedim(-1, 1)
    padding = weight.shape[-2] // 2, weight.shape[-1] // 2
    return _from_images(functional.conv2d(_as_images(windows), weight, padding=padding), windows)


def _upsampler_of(block: Any) -> Any:
    upsamplers = getattr(block, "upsamplers", None)
    return upsamplers[0] if upsamplers else getattr(block, "upsampler", None)


def _as_clip(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous()


def _as_stock(clip: Tensor) -> Tensor:
    return clip.movedim(-1, 1)


def _as_images(clip: Tensor) -> Tensor:
    return clip.flatten(0, 1).movedim(-1, 1)


def _from_images(images: Tensor, like: Tensor) -> Tensor:
    return _as_clip(images).unflatten(0, like.shape[:2])
