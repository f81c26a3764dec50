"""Between latents and tokens, as diffusers' `PatchEmbed` and output layers have it."""

from collections.abc import Iterator
from typing import Any

from diffusers.models.embeddings import PatchEmbed, get_2d_sincos_pos_embed
from torch import Tensor, nn
from torch.nn import functional

from optpipe.families.shared.fused import unexpected_types


def unsupported_in_patch(embedder: Any) -> Iterator[str]:
    yield from unexpected_types((embedder, PatchEmbed))
    if embedder.layer_norm or not embedder.flatten or embedder.pos_embed is None:
        yield "the patches are normed, or have no positions"


def positions_for(embedder: PatchEmbed, height: int, width: int) -> Tensor:
    if embedder.pos_embed_max_size:
        return embedder.cropped_pos_embed(height, width)
    table, grid = embedder.pos_embed, (height // embedder.patch_size, width // embedder.patch_size)
    if grid == (embedder.height, embedder.width):
        return table
    table = get_2d_sincos_pos_embed(
        table.shape[-1],
        grid,
        base_size=embedder.base_size,
        interpolation_scale=embedder.interpolation_scale,
        device=table.device,
        output_type="pt",
    )
    return table.float()[None]


def embed_patches(embedder: PatchEmbed, latents: Tensor, positions: Tensor) -> Tensor:
    projection, size = embedder.proj, embedder.patch_size
    batch, channels, height, width = latents.shape
    if type(projection) is not nn.Conv2d or height % size or width % size:
        return projection(latents).flatten(2).transpose(1, 2).contiguous().add_(positions)
    # Patches do not overlap, so the convolution is a matmul, with tokens already in rows.
    rows, columns = height // size, width // size
    patches = latents.reshape(batch, channels, rows, size, columns, size)
    patches = patches.permute(0, 2, 4, 1, 3, 5).reshape(batch, rows * columns, -1)
    return functional.linear(patches, projection.weight.flatten(1), projection.bias).add_(positions)


def unpatchify(tokens: Tensor, size: int, height: int, width: int) -> Tensor:
    rows, columns = height // size, width // size
    grid = tokens.reshape(tokens.shape[0], rows, columns, size, size, -1).permute(0, 5, 1, 3, 2, 4)
    return grid.reshape(tokens.shape[0], -1, rows * size, columns * size)
