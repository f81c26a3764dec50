"""What every diffusion transformer is made of: modulated norms and GELU layers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from torch import Tensor, nn

from optpipe.families.shared.fused import FusedForward, unexpected_types
from optpipe.kernels.matmul.split_k import Partials
from optpipe.kernels.quant.fp8_rows import Fp8Rows
from optpipe.runtime.weights import is_plain_linear
from optpipe.transforms.join_linears import plain_matrix, project_joined
from optpipe.transforms.quantize.fp8 import Fp8Linear
from optpipe.transforms.step_cache.forecast import deciding_pass

FLOAT16_MAX = 65504

Update = tuple[Partials, Tensor | None]
"""A branch, and the gate that multiplies it."""


class Stream(NamedTuple):
    """Tokens, and a branch that the next norm will add to them, which saves a pass over both."""

    h: Tensor
    update: Update | None = None
    rows: Tensor | None = None
    """For each token, its row of the modulation. By default, its batch's."""
    branch_norm: Any = None
    """An RMS norm that the branch gets before its gate."""


class BlockLayers(FusedForward):
    """What a block's equations are written in."""

    def _settle(self, stream: Stream) -> Tensor:
        if stream.update is None:
            return stream.h
        (branch, gate), norm = stream.update, stream.branch_norm
        branch_norm = () if norm is None else (norm.weight, norm.eps)
        return self.ops.gated_add(
            stream.h, branch.sums, gate, branch.bias, stream.rows, *branch_norm
        )

    def _clipped(self, stream: Stream) -> Stream:
        """Trained weights overflow float16, where stock goes on with the largest value."""
        if stream.h.dtype != torch.float16:
            return stream
        return Stream(self._settle(stream).clip(-FLOAT16_MAX, FLOAT16_MAX))

    def _norm(
        self,
        stream: Stream,
        norm: Any,
        shift: Tensor | None,
        scale: Tensor | None,
        *readers: object,
    ) -> tuple[Tensor, Any]:
        """The stream's tokens, and their modulated norm in the form that `readers` take."""
        ops = self.ops_into(*readers) if readers else self.ops
        h, update, rows, branch_norm = stream
        rms = not isinstance(norm, nn.LayerNorm)
        modulated_norm = shift, scale, norm.weight, None if rms else norm.bias, norm.eps, rms, rows
        if update is None:
            return h, ops.adaptive_norm(h, *modulated_norm)
        branch, gate = update
        of_branch = branch.bias, None if branch_norm is None else branch_norm.weight
        return ops.gated_adaptive_norm(h, branch.sums, gate, *modulated_norm, *of_branch)

    def _feed_forward(self, feed_forward: FeedForward, x: Any) -> Partials:
        up, _, down = feed_forward.net
        if type(up) is not GELU or up.approximate != "tanh":
            x = up(x)
        elif is_plain_linear(up.proj):
            x = self.ops.linear_gelu(x, up.proj.weight, up.proj.bias)
        elif isinstance(x, Fp8Rows) and type(down) is Fp8Linear:
            x = up.proj.with_gelu(x, self.autotunes)
        else:
            x = self.ops_into(down).gelu(up.proj(x))
        return self.split_k(down, x)

    def _swiglu(self, module: nn.Module, names: Sequence[str], x: Any, reader: object) -> Any:
        """Of the named gate and up layers, or of one layer that is both."""
        if (weight := plain_matrix(module, names)) is not None:
            return self.ops.linear_swiglu(x, weight)
        gate, *up = project_joined(module, names, x)
        return self.ops_into(reader).swiglu(*((gate, *up) if up else gate.chunk(2, -1)))

    def _add_feed_forward(
        self, stream: Stream, norm: nn.Module, feed_forward: FeedForward, *modulation: Tensor
    ) -> Stream:
        shift, scale, gate = modulation
        h, x = self._norm(stream, norm, shift, scale, getattr(feed_forward.net[0], "proj", None))
        return Stream(h, (self._feed_forward(feed_forward, x), gate), stream.rows)


class DiffusionTransformer(BlockLayers):
    """`first_block`, `other_blocks` and `head` make up a pass."""

    rules = (*FusedForward.rules, "hoist_conditioning")
    announces_blocks = True
    module: Any

    def run_pass(self, run: Callable[..., Any], latents: Tensor, conditions: Any) -> Tensor:
        """`run` calls its first argument with the others, perhaps through a graph."""
        if (this := deciding_pass()) is None:
            return run(self.whole_pass, latents, conditions)
        embedded, state = run(self.first_block, latents, conditions)
        if this.ends_after(embedded, state[0]):
            return latents
        return run(self._after_first_block, state, conditions, tuple(latents.shape[2:]))

    def whole_pass(self, latents: Tensor, conditions: Any) -> Tensor:
        state = self.first_block(latents, conditions)[1]
        return self._after_first_block(state, conditions, tuple(latents.shape[2:]))

    def _after_first_block(self, state: Any, conditions: Any, size: tuple[int, ...]) -> Tensor:
        return self.head(self.other_blocks(state, conditions), conditions, size)

    def first_block(self, latents: Tensor, conditions: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The image's tokens before the first block; then those after it, with any other state."""
        raise NotImplementedError

    def other_blocks(self, state: tuple[Tensor, ...], conditions: Any) -> Tensor:
        """The image's tokens after the other blocks."""
        raise NotImplementedError

    def head(self, h: Tensor, conditions: Any, size: tuple[int, ...]) -> Tensor:
        """The model's output. `size` is the end of the latents' shape."""
        raise NotImplementedError


def rows_of_tokens(choice: Tensor, batch: int) -> Tensor:
    """A stream's `rows`, where each token chooses among several batches of modulation."""
    return choice * batch + torch.arange(batch, device=choice.device)[:, None]


def unsupported_in_feed_forward(block: Any, feed_forward: Any) -> Iterator[str]:
    yield from unexpected_types((feed_forward, FeedForward))
    yield from unexpected_types((feed_forward.net[1], nn.Dropout))
    if len(feed_forward.net) != 3:
        yield "a feed-forward has further layers"
    if getattr(block, "_chunk_size", None) is not None:
        yield "feed-forward chunking is on"


def unsupported_in_plain_attention(attention: Any) -> Iterator[str]:
    yield from unexpected_types((attention, Attention))
    yield from unexpected_types(
        (attention.processor, AttnProcessor2_0), (attention.to_out[1], nn.Dropout)
    )
    extras = "norm_q", "norm_k", "norm_cross", "group_norm", "spatial_norm"
    yield from unexpected_types(*((getattr(attention, name), type(None)) for name in extras))
    if attention.residual_connection or attention.rescale_output_factor != 1:
        yield "an attention adds or rescales its own output"
