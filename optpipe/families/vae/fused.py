"""The decoder of `AutoencoderKL`, channels-last, with each bias folded into the next kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.unets.unet_2d_blocks import UNetMidBlock2D, UpDecoderBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from optpipe.families.shared.fused import FusedForward, Unsupported, unexpected_types
from optpipe.families.shared.residual import channels_last, convolve, norm_arguments, residual_block
from optpipe.runtime.hooks import has_offloaded_layers
from optpipe.runtime.journal import Journal
from optpipe.runtime.weights import store_channels_last


class ChannelsLastDecoder(FusedForward):
    rules = ("fuse_kernels",)
    serves_subclasses = False
    module: Any

    def run_stock(self, reason: str, /, *args: Any, **kwargs: Any) -> Tensor:
        """Channels-last filters would give a result that cannot be viewed as stock's can."""
        return super().run_stock(reason, *args, **kwargs).contiguous()


class FusedDecoder(ChannelsLastDecoder):
    def install(self, journal: Journal) -> None:
        super().install(journal)
        if not has_offloaded_layers(self.watch.model):  # The hook owns the weights' storage.
            store_channels_last(self.module, self.watch.model, journal)

    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        yield from unexpected_types(
            (model.mid_block, UNetMidBlock2D),
            (model.conv_norm_out, nn.GroupNorm),
            (model.conv_act, nn.SiLU),
            *((block, UpDecoderBlock2D) for block in model.up_blocks),
        )
        for block in (model.mid_block, *model.up_blocks):
            for resnet in block.resnets:
                yield from unexpected_types((resnet, ResnetBlock2D))
                yield from unexpected_types(
                    (resnet.norm1, nn.GroupNorm),
                    (resnet.norm2, nn.GroupNorm),
                    (resnet.nonlinearity, nn.SiLU),
                    (resnet.conv1, nn.Conv2d),
                    (resnet.conv2, nn.Conv2d),
                    (resnet.time_emb_proj, type(None)),
                )
                if resnet.up or resnet.down or resnet.output_scale_factor != 1:
                    yield "a residual block resamples or rescales"
            for upsampler in getattr(block, "upsamplers", None) or ():
                yield from unexpected_types((upsampler, Upsample2D))
                yield from unexpected_types((upsampler.conv, nn.Conv2d))

    def compute(self, sample: Tensor, latent_embeds: Tensor | None = None) -> Tensor:
        decoder = self.module
        if latent_embeds is not None:
            raise Unsupported("the decoder was given latent_embeds")
        ops = self.ops
        x = decoder.conv_in(channels_last(sample))
        x = residual_block(ops, decoder.mid_block.resnets[0], channels_last(x))
        later_resnets = decoder.mid_block.resnets[1:]
        for attention, resnet in zip(decoder.mid_block.attentions, later_resnets, strict=True):
            if attention is not None:
                x = channels_last(attention(x))
            x = residual_block(ops, resnet, x)
        for block in decoder.up_blocks:
            for resnet in block.resnets:
                x = residual_block(ops, resnet, x)
            for upsampler in block.upsamplers or ():
                x = ops.bias_residual(*convolve(upsampler.conv, double_size(x)), None)
        x = ops.group_norm_silu(x, None, *norm_arguments(decoder.conv_norm_out))
        return decoder.conv_out(x).contiguous()


def double_size(x: Tensor) -> Tensor:
    """Nearest-neighbour upsampling, as one copy of whole pixels."""
    batch, channels, height, width = x.shape
    pixels = x.permute(0, 2, 3, 1).flatten()
    if channels * x.element_size() % 8 == 0:  # A strided copy costs by the element, not the byte.
        pixels = pixels.view(torch.int64)
    doubled = pixels.view(batch, height, 1, width, 1, -1).expand(-1, -1, 2, -1, 2, -1).contiguous()
    return doubled.view(x.dtype).view(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
