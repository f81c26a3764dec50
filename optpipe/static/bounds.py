"""Checking indices outside Inductor's CPU kernels.

Its own check throws inside a parallel loop, so that one bad token would end the process.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_FROM_END = (aten.index.Tensor, aten.index_put.default)
_ALONG_A_DIMENSION = (
    *(aten.gather.default, aten.index_select.default, aten.index_add.default),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.index_copy.default),
)

_library = torch.library.Library("optpipe", "FRAGMENT")
_library.define("checked_index(Tensor index, SymInt size, bool from_end) -> Tensor")


def _checked_index(index: Tensor, size: int, from_end: bool) -> Tensor:
    if index.numel() and not (-size if from_end else 0) <= index.min() <= index.max() < size:
        raise IndexError("an index is out of range")
    return index.clone(memory_format=torch.contiguous_format)


_library.impl("checked_index", _checked_index, "CPU")
torch.library.register_fake(
    "optpipe::checked_index", lambda index, *_: index.new_empty(index.shape), lib=_library
)


def check_indices(module: fx.GraphModule) -> None:
    graph = module.graph
    for node in list(graph.nodes):
        for dim, index in _indices_of(node):
            example, table = index.meta["val"], node.args[0]
            if not example.is_cpu or table.meta["val"].ndim == 0:
                continue
            size = table.meta["val"].shape[dim]
            with graph.inserting_before(node):
                if isinstance(size, torch.SymInt):
                    symbol, size = size, graph.call_function(aten.sym_size.int, (table, dim))
                    size.meta["val"] = symbol
                arguments = index, size, node.target in _FROM_END
                checked = graph.call_function(torch.ops.optpipe.checked_index.default, arguments)
            checked.meta["val"] = example.new_empty(example.shape)
            node.replace_input_with(index, checked)
    module.recompile()


def _indices_of(node: Any) -> Iterator[tuple[int, fx.Node]]:
    """Each index tensor that `node` takes, with the dimension of its first argument."""
    if node.target is aten.embedding.default:
        yield 0, node.args[1]
    elif node.target in _ALONG_A_DIMENSION:
        yield node.args[1], node.args[2]
    elif node.target in _FROM_END:
        given = [(dim, index) for dim, index in enumerate(node.args[1]) if index is not None]
        if all(index.meta["val"].dtype in (torch.int32, torch.int64) for _, index in given):
            yield from given
