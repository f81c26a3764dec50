"""Drop casts that change no value: to the same type, or by way of a type that holds every value.

Each remaining operation gets the types that it had, so promotion stays as eager has it.
"""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from optpipe.transforms.compile.passes.nodes import (
    aten,
    become,
    erase_if_unused,
    replace,
    same_layout,
    value_of,
)

_CASTS = (aten._to_copy.default, aten.type_as.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def run(program: ExportedProgram) -> int:
    changed = 0
    for node in list(program.graph.nodes):
        if _cast_source(node) is not None:
            shortened = _skip_detour(node)
            changed += _drop_identity(node) or shortened
    return changed


def _cast_source(node: Node) -> Node | None:
    """What `node` casts, if it changes neither device nor layout."""
    if node.target not in _CASTS or node.kwargs.get("pin_memory"):
        return None
    source = node.all_input_nodes[0]
    before, after = value_of(source), value_of(node)
    if before.device != after.device or {before.layout, after.layout} != {torch.strided}:
        return None
    keeps_format = node.kwargs.get("memory_format") in (None, torch.preserve_format)
    return source if keeps_format or same_layout(before, after) else None


def _skip_detour(node: Node) -> bool:
    middle = node.all_input_nodes[0]
    source = _cast_source(middle)
    if source is None or not _is_detour(*(value_of(n).dtype for n in (source, middle, node))):
        return False
    become(node, aten._to_copy.default, source, dtype=value_of(node).dtype)
    erase_if_unused(middle)
    return True


def _drop_identity(node: Node) -> bool:
    source = node.all_input_nodes[0]
    before, after = value_of(source), value_of(node)
    if before.dtype != after.dtype or not same_layout(before, after):
        return False
    replace(node, source)
    return True


def _is_detour(first: torch.dtype, middle: torch.dtype, last: torch.dtype) -> bool:
    """Whether first -> middle -> last always gives what first -> last does."""
    if not _holds_every_value(middle, first):
        return False
    # Floats and integers overflow differently, so a detour must not change which of them does.
    return last == first or middle in _INTEGERS or {first, middle, last} <= set(_FLOATS)


def _holds_every_value(wide: torch.dtype, narrow: torch.dtype) -> bool:
    if narrow == torch.bool:
        return wide in _FLOATS + _INTEGERS
    if narrow in _INTEGERS and wide in _FLOATS:
        return torch.iinfo(narrow).max <= 2 / torch.finfo(wide).eps
    same_kind = {narrow, wide} <= set(_FLOATS) or {narrow, wide} <= set(_INTEGERS)
    return same_kind and torch.promote_types(narrow, wide) == wide
