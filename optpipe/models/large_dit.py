"""Large-DiT, also called DiT-Llama: DiT's modulation around Llama's attention and feed-forward."""

from typing import Any

from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn
from torch.nn import functional

from optpipe.errors import InputError
from optpipe.kernels.rotary import rotary_table, rotate

MAX_CONDITION_WIDTH = 1024
TIME_FEATURES = 256


class LargeDiTModel(ModelMixin, ConfigMixin):
    """The denoiser, called as diffusers' `DiTTransformer2DModel` is. The defaults give 600M.

    Label `num_classes` means no class. `feed_forward_width` defaults to Llama's rule.
    """

    _repeated_blocks = _no_split_modules = ["LargeDiTBlock"]  # noqa: RUF012

    @register_to_config
    def __init__(
        self,
        width: int = 1536,
        num_layers: int = 16,
        num_attention_heads: int = 32,
        num_kv_heads: int | None = None,
        feed_forward_width: int | None = None,
        qk_norm: bool = True,
        norm_eps: float = 1e-5,
        sample_size: int = 32,
        patch_size: int = 2,
        in_channels: int = 4,
        out_channels: int = 8,
        num_classes: int = 1000,
    ) -> None:
        super().__init__()
        heads, kv_heads = num_attention_heads, num_kv_heads or num_attention_heads
        if width % (2 * heads) or heads % kv_heads:
            raise InputError(
                f"Large-DiT needs heads of an even size, in whole groups: a width of {width} "
                f"does not give that with {heads} heads and {kv_heads} kv heads."
            )
        hidden = feed_forward_width or -(-(8 * width // 3) // 256) * 256
        condition_width = min(width, MAX_CONDITION_WIDTH)
        self.inner_dim, self.head_size = width, width // heads
        self.patch_size, self.out_channels = patch_size, out_channels

        self.patch_embedder = nn.Linear(in_channels * patch_size**2, width)
        self.condition_embedder = ConditionEmbedder(num_classes, condition_width)
        self.blocks = nn.ModuleList(
            LargeDiTBlock(
                nn.Linear(condition_width, 6 * width),
                RotaryAttention(width, self.head_size, kv_heads, qk_norm),
                SwiGLU(width, hidden),
                norm_eps,
            )
            for _ in range(num_layers)
        )
        self.output_modulation = nn.Linear(condition_width, 2 * width)
        self.norm_out = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.proj_out = nn.Linear(width, patch_size**2 * out_channels)

    def forward(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        class_labels: Tensor,
        cross_attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        if cross_attention_kwargs:
            raise InputError("Large-DiT has no attention processors for cross_attention_kwargs.")
        h = self.patch_embedder(patchify(hidden_states, self.patch_size))
        condition = self.condition_embedder(timestep, class_labels)
        cos, sin = rotary_table(h.shape[1], self.head_size, h.device)
        for block in self.blocks:
            h = block(h, condition, cos, sin)
        shift, scale = self.output_modulation(condition)[:, None].chunk(2, dim=-1)
        tokens = self.proj_out(self.norm_out(h) * (1 + scale) + shift)
        sample = unpatchify(tokens, self.patch_size, *hidden_states.shape[2:])
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)


class ConditionEmbedder(nn.Module):
    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.time_proj = Timesteps(TIME_FEATURES, flip_sin_to_cos=True, downscale_freq_shift=0)
        self.time_embedder = TimestepEmbedding(TIME_FEATURES, width)
        self.label_embedder = nn.Embedding(classes + 1, width)

    def forward(self, timesteps: Tensor, labels: Tensor) -> Tensor:
        """What every modulation layer reads. Timesteps broadcast against labels."""
        label = self.label_embedder(labels)
        time = self.time_embedder(self.time_proj(timesteps.flatten()).to(label.dtype))
        return functional.silu(time.view(*timesteps.shape, -1) + label)


class LargeDiTBlock(nn.Module):
    def __init__(
        self, modulation: nn.Linear, attention: nn.Module, feed_forward: nn.Module, eps: float
    ) -> None:
        super().__init__()
        width = modulation.out_features // 6
        self.modulation = modulation
        self.attention_norm = nn.RMSNorm(width, eps)
        self.attention = attention
        self.feed_forward_norm = nn.RMSNorm(width, eps)
        self.feed_forward = feed_forward

    def forward(self, h: Tensor, condition: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        modulation = self.modulation(condition)[:, None]
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6, dim=-1)
        h = h + gate1 * self.attention(self.attention_norm(h) * (1 + scale1) + shift1, cos, sin)
        return h + gate2 * self.feed_forward(self.feed_forward_norm(h) * (1 + scale2) + shift2)


class RotaryAttention(nn.Module):
    def __init__(self, width: int, head_size: int, kv_heads: int, qk_norm: bool) -> None:
        super().__init__()
        kv_width = kv_heads * head_size
        self.head_size, self.group_size = head_size, width // kv_width
        self.to_q = nn.Linear(width, width, bias=False)
        self.to_k = nn.Linear(width, kv_width, bias=False)
        self.to_v = nn.Linear(width, kv_width, bias=False)
        self.to_out = nn.Linear(width, width, bias=False)
        # These norms span all the heads together.
        self.norm_q = nn.LayerNorm(width) if qk_norm else nn.Identity()
        self.norm_k = nn.LayerNorm(kv_width) if qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        parts = self.norm_q(self.to_q(x)), self.norm_k(self.to_k(x)), self.to_v(x)
        query, key, value = (part.unflatten(-1, (-1, self.head_size)) for part in parts)
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        key, value = repeat_heads(key, self.group_size), repeat_heads(value, self.group_size)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return self.to_out(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, hidden, bias=False)
        self.up_proj = nn.Linear(width, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


def repeat_heads(heads: Tensor, times: int) -> Tensor:
    """[batch, tokens, kv heads, head size], with a copy for each query head of the group."""
    return heads if times == 1 else heads.repeat_interleave(times, dim=2)


def patchify(latents: Tensor, size: int) -> Tensor:
    """A token is ordered (channel, row, column) on the way in."""
    grid = latents.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    return grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


def unpatchify(tokens: Tensor, size: int, height: int, width: int) -> Tensor:
    """A token is ordered (row, column, channel) on the way out."""
    grid = tokens.reshape(tokens.shape[0], height // size, width // size, size, size, -1)
    return grid.permute(0, 5, 1, 3, 2, 4).reshape(tokens.shape[0], -1, height, width)
