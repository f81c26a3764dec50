"""What DiT and its descendants share. Each block computes, with mod(u) = u·(1 + scale) + shift:

    h += gate1 · Attention(mod1(Norm(h)))
    h += gate2 · FeedForward(mod2(Norm(h)))

The shifts, scales and gates (the modulation) depend only on the timestep and the label.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from optpipe.families.shared.blocks import DiffusionTransformer, Stream
from optpipe.families.shared.fused import Unsupported
from optpipe.kernels.matmul.split_k import Partials
from optpipe.transforms.join_linears import QKV, layers_of


class Block(NamedTuple):
    module: nn.Module
    attention_norm: nn.Module
    attention: nn.Module
    feed_forward_norm: nn.Module
    feed_forward: nn.Module


class ModulatedTransformer(DiffusionTransformer):
    def compute(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        class_labels: Tensor,
        cross_attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        if cross_attention_kwargs:
            raise Unsupported("the denoiser was given cross_attention_kwargs")
        modulations: Iterable[Tensor] = self._modulations(
            timestep, class_labels, hidden_states.dtype
        )
        if self.hoisted:
            modulations = list(modulations)
        sample = self._denoise(hidden_states, iter(modulations))
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def modulation_table(
        self, timesteps: Tensor, labels: Tensor, dtype: torch.dtype
    ) -> Iterator[tuple[Tensor, ...]]:
        """For each of several steps, every layer's [batch, features], reading weights once."""
        return zip(*self._modulations(timesteps[:, None], labels, dtype), strict=True)

    def denoise(self, latents: Tensor, *modulations: Tensor) -> Tensor:
        """The model's output, given one step's part of `modulation_table`."""
        return self._denoise(latents, iter(modulations))

    def whole_pass(self, latents: Tensor, conditions: Any) -> Tensor:
        return self.denoise(latents, *conditions)

    def _modulations(
        self, timesteps: Tensor, labels: Tensor, dtype: torch.dtype
    ) -> Iterator[Tensor]:
        """Each block's modulation, then the output layer's. Timesteps broadcast against labels."""
        raise NotImplementedError

    def _embed(self, latents: Tensor) -> tuple[Tensor, ...]:
        """The tokens, then any tables of positions that `_attend` takes."""
        raise NotImplementedError

    def _project(self, x: Tensor, size: tuple[int, ...]) -> Tensor:
        """The model's output, from its last norm."""
        raise NotImplementedError

    def _blocks(self) -> Iterator[Block]:
        raise NotImplementedError

    def _first_layers(self, feed_forward: Any) -> list[Any]:
        """The layers that read a feed-forward's input."""
        raise NotImplementedError

    def _attend(self, attention: Any, x: Tensor, *positions: Any) -> Partials:
        raise NotImplementedError

    def _denoise(self, latents: Tensor, modulations: Iterator[Tensor]) -> Tensor:
        h, *positions = self._embed(latents)
        stream = self._run_blocks(self._blocks(), h, modulations, positions)
        return self._output(stream, next(modulations), latents.shape[2:])

    def first_block(self, latents: Tensor, conditions: Any) -> tuple[Tensor, tuple[Tensor, ...]]:
        h, *positions = self._embed(latents)
        stream = self._run_blocks(islice(self._blocks(), 1), h, iter(conditions), positions)
        return h, (self._settle(stream), *positions)

    def other_blocks(self, state: tuple[Tensor, ...], conditions: Any) -> Tensor:
        blocks = islice(self._blocks(), 1, None)
        return self._settle(self._run_blocks(blocks, state[0], iter(conditions[1:]), state[1:]))

    def head(self, h: Tensor, conditions: Any, size: tuple[int, ...]) -> Tensor:
        return self._output(Stream(h), conditions[-1], size)

    def _output(self, stream: Stream, modulation: Tensor, size: tuple[int, ...]) -> Tensor:
        shift, scale = modulation.expand(stream.h.shape[0], -1).chunk(2, dim=1)
        return self._project(self._norm(stream, self.module.norm_out, shift, scale)[1], size)

    def _run_blocks(
        self,
        blocks: Iterator[Block],
        h: Tensor,
        modulations: Iterator[Tensor],
        positions: Sequence[Tensor],
    ) -> Stream:
        pending: tuple[Partials, Tensor] | None = None
        for block in blocks:
            modulation = next(modulations).expand(h.shape[0], -1)
            self.announce(block.module)
            h, branch = self.run_block(block, h, pending, modulation, *positions)
            pending = branch, modulation
        return Stream(h, _with_last_gate(pending))

    def run_block(
        self,
        block: Block,
        h: Tensor,
        pending: tuple[Partials, Tensor] | None,
        modulation: Tensor,
        *positions: Tensor,
    ) -> tuple[Tensor, Partials]:
        """h and the branch still to be added. `pending` is the last block's branch and modulation.

        It may read only its arguments: `compile` can run every block through one graph of it.
        """
        shift1, scale1, gate1, shift2, scale2, _ = modulation.chunk(6, dim=1)
        stream, readers = Stream(h, _with_last_gate(pending)), layers_of(block.attention, QKV)
        h, x = self._norm(stream, block.attention_norm, shift1, scale1, *readers)
        stream = Stream(h, (self._attend(block.attention, x, *positions), gate1))
        readers = self._first_layers(block.feed_forward)
        h, x = self._norm(stream, block.feed_forward_norm, shift2, scale2, *readers)
        return h, self._feed_forward(block.feed_forward, x)


def _with_last_gate(pending: tuple[Partials, Tensor] | None) -> tuple[Partials, Tensor] | None:
    return pending and (pending[0], pending[1].chunk(6, dim=1)[-1])
