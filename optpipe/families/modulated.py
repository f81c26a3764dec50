"""What DiT and its descendants share. Each block computes, with mod(u) = u·(1 + scale) + shift:

    h += gate1 · Attention(mod1(Norm(h)))
    h += gate2 · FeedForward(mod2(Norm(h)))

The shifts, scales and gates (the modulation) depend only on the timestep and the label.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from optpipe.families.lean import LeanForward
from optpipe.kernels import Operations
from optpipe.kernels.linear_parts import Parts


class Block(NamedTuple):
    attention_norm: nn.Module
    attention: nn.Module
    feed_forward_norm: nn.Module
    feed_forward: nn.Module


class ModulatedTransformer(LeanForward):
    module: Any

    def compute(
        self,
        hidden_states: Tensor,
        timestep: Tensor,
        class_labels: Tensor,
        cross_attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        if cross_attention_kwargs:
            self.monitor.fall_back("the denoiser was given cross_attention_kwargs")
            return self.inner(
                hidden_states, timestep, class_labels, cross_attention_kwargs, return_dict
            )
        modulations: Iterable[Tensor] = self._modulations(
            timestep, class_labels, hidden_states.dtype
        )
        if self.hoisted:
            modulations = list(modulations)
        sample = self._denoise(hidden_states, iter(modulations))
        return Transformer2DModelOutput(sample=sample) if return_dict else (sample,)

    def modulation_table(
        self, timesteps: Tensor, labels: Tensor, dtype: torch.dtype
    ) -> list[Tensor]:
        """Each layer's [steps, batch, features], for several steps, reading weights once."""
        return list(self._modulations(timesteps[:, None], labels, dtype))

    def denoise(self, latents: Tensor, *modulations: Tensor) -> Tensor:
        """The model's output, given one step's part of `modulation_table`."""
        return self._denoise(latents, iter(modulations))

    def _modulations(
        self, timesteps: Tensor, labels: Tensor, dtype: torch.dtype
    ) -> Iterator[Tensor]:
        """Each block's modulation, then the output layer's. Timesteps broadcast against labels."""
        raise NotImplementedError

    def _denoise(self, latents: Tensor, modulations: Iterator[Tensor]) -> Tensor:
        """Patches in, `_run_blocks`, and patches out."""
        raise NotImplementedError

    def _blocks(self) -> Iterator[Block]:
        raise NotImplementedError

    def _first_layers(self, branch: Any) -> tuple[Any, ...]:
        """The layers that read the input of an attention or a feed-forward."""
        raise NotImplementedError

    def _attend(self, attention: Any, x: Tensor, *positions: Any) -> Parts:
        raise NotImplementedError

    def _feed_forward(self, feed_forward: Any, x: Tensor) -> Parts:
        raise NotImplementedError

    def _run_blocks(self, h: Tensor, modulations: Iterator[Tensor], *positions: Tensor) -> Tensor:
        """Every block, and then the output layer's modulated norm."""
        # A branch is added to h by the norm that follows it, which saves a pass over both.
        pending: tuple[Parts, Tensor] | None = None
        for block in self._blocks():
            modulation = next(modulations).expand(h.shape[0], -1)
            h, branch = self.run_block(block, h, pending, modulation, *positions)
            pending = branch, modulation
        shift, scale = next(modulations).expand(h.shape[0], -1).chunk(2, dim=1)
        update = _with_last_gate(pending)
        return self._add_and_norm(self.ops, h, update, self.module.norm_out, shift, scale)[1]

    def run_block(
        self,
        block: Block,
        h: Tensor,
        pending: tuple[Parts, Tensor] | None,
        modulation: Tensor,
        *positions: Tensor,
    ) -> tuple[Tensor, Parts]:
        """h and the branch still to be added. `pending` is the last block's branch and modulation.

        It may read only its arguments: `compile` can run every block through one graph of it.
        """
        shift1, scale1, gate1, shift2, scale2, _ = modulation.chunk(6, dim=1)
        ops, update = self.ops_into(*self._first_layers(block.attention)), _with_last_gate(pending)
        h, x = self._add_and_norm(ops, h, update, block.attention_norm, shift1, scale1)
        update = self._attend(block.attention, x, *positions), gate1
        ops = self.ops_into(*self._first_layers(block.feed_forward))
        h, x = self._add_and_norm(ops, h, update, block.feed_forward_norm, shift2, scale2)
        return h, self._feed_forward(block.feed_forward, x)

    def _add_and_norm(
        self,
        ops: Operations,
        h: Tensor,
        update: tuple[Parts, Tensor] | None,
        norm: nn.Module,
        shift: Tensor,
        scale: Tensor,
    ) -> tuple[Tensor, Tensor]:
        rms = isinstance(norm, nn.RMSNorm)
        modulated_norm = shift, scale, norm.weight, None if rms else norm.bias, norm.eps, rms
        if update is None:
            return h, ops.adaptive_norm(h, *modulated_norm)
        branch, gate = update
        return ops.gated_adaptive_norm(h, branch.parts, gate, *modulated_norm, branch.bias)


def _with_last_gate(pending: tuple[Parts, Tensor] | None) -> tuple[Parts, Tensor] | None:
    return pending and (pending[0], pending[1].chunk(6, dim=1)[-1])
