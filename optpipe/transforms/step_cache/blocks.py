"""A threshold in a model's own forward: its first block decides, and the others may not run.

The pass still goes to its end, on zeros. An exception would stop it sooner, but would leave behind
whatever the forward means to restore, such as a LoRA's scale.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from optpipe.runtime.compat import pytree, tree_leaves
from optpipe.runtime.journal import Journal
from optpipe.runtime.override import Override
from optpipe.transforms.step_cache.forecast import Pass, current_pass, formats_of


def make_skippable(blocks: Sequence[nn.Module], journal: Journal) -> None:
    for block in blocks:
        _Skippable(block).install(journal)


class _Skippable(Override):
    equivalent = True
    stays_outermost = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._latest: tuple[list[Any], Any] | None = None
        """The formats of its arguments, and its result with no data."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (this := current_pass.get()) is None:
            return self.inner(*args, **kwargs)
        inputs = tree_leaves((args, kwargs))
        if this.is_skipped and self._latest and self._latest[0] == formats_of(inputs):
            return pytree.tree_map_only(Tensor, Tensor.contiguous, self._latest[1])
        result = self.inner(*args, **kwargs)
        self._latest = formats_of(inputs), pytree.tree_map_only(Tensor, _zeros_like, result)
        if this.first_residual is None:
            _decide(this, inputs, tree_leaves(result))
        return result


def _zeros_like(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)


def _decide(this: Pass, inputs: list[Any], outputs: list[Any]) -> None:
    """By the largest result, and the argument of its shape that is nearest to it."""
    after = max((t for t in outputs if isinstance(t, Tensor)), key=Tensor.numel, default=None)
    alike = [given for given in inputs if formats_of([given]) == formats_of([after])]
    if after is not None and alike:
        if len(alike) > 1:
            alike.sort(key=lambda given: float((after - given).float().norm()))
        this.ends_after(alike[0], after)
