"""Noticing that a pipeline's callback has changed the latents, or another of its tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from optpipe.runtime.compat import pytree, tree_leaves

NAMES = "callback_on_step_end", "callback"


class WatchedCallback:
    def __init__(self, callback: Callable[..., Any], on_edit: Callable[[], None]) -> None:
        self._callback, self._on_edit = callback, on_edit
        self._latest: dict[str, Any] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pipelines ask a `PipelineCallback` which tensors it wants."""
        return type(self._callback)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        *_, last = None, *args, *kwargs.values()
        given = dict(last) if isinstance(last, dict) else {"latents": last}
        before = self._latest | pytree.tree_map_only(Tensor, Tensor.clone, given)
        returned = self._callback(*args, **kwargs)
        # A pipeline also takes tensors that it did not give, such as another prompt.
        self._latest = given | (returned if isinstance(returned, dict) else {})
        if any(_differs(value, before.get(name)) for name, value in self._latest.items()):
            self._on_edit()
        return returned


def _differs(new: Any, old: Any) -> bool:
    news, olds = ([x for x in tree_leaves(value) if isinstance(x, Tensor)] for value in (new, old))
    return len(news) != len(olds) or not all(
        a.device == b.device and a.equal(b) for a, b in zip(news, olds, strict=True)
    )
