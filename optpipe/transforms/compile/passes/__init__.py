"""Graph passes, ours and Inductor's, by name. Only running one imports torch."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from optpipe.errors import InputError, suggest
from optpipe.transforms.compile.passes.inductor import INDUCTOR_PASSES

if TYPE_CHECKING:
    from torch.export import ExportedProgram

__all__ = ["INDUCTOR_PASSES", "OWN_PASSES", "check_names", "inductor_options", "run_passes"]

OWN_PASSES = {
    "remove_redundant_casts": "Drop casts that change no value.",
    "fold_constants": "Compute once the small tensors that depend on no input or weight.",
    "join_sibling_products": "Make one matmul of several that share an input.",
    "rotate_as_real": "Write products of complex numbers with real ones, which can be fused.",
    "fuse_quantizing": "Scale fp8's activations inside the norm or activation that makes them.",
    "fuse_add_norm": "Make one kernel of a residual sum and the norm after it.",
    "fuse_epilogue": "Apply sums, gates, activations and a new layout inside a matmul.",
}
"""In running order. Each is a module here, whose `run(program)` counts the places it changed."""
_WITH_KERNELS = ("fuse_add_norm", "fuse_epilogue")


def check_names(names: Iterable[str]) -> tuple[str, ...]:
    """The names in their proper spelling, sorted and once each. Any letter case will do."""
    if isinstance(names, str):
        raise InputError(f"passes must be a list of names, such as [{names[:60]!r}].")
    known = [*OWN_PASSES, *INDUCTOR_PASSES]
    checked = set()
    for name in map(str, names):
        if name.lower() not in known:
            raise InputError(
                f"There is no pass {name[:60]!r}. {suggest(name, known)} "
                "`optpipe passes` lists them."
            )
        checked.add(name.lower())
    return tuple(sorted(checked))


def run_passes(
    program: ExportedProgram, deleted: Collection[str] = (), replayed: bool = False
) -> dict[str, int]:
    """Rewrite a functional program in place. Returns the places changed by each pass that ran.

    In a program that is `replayed` by a CUDA graph, launching our kernels costs nothing.
    """
    deleted = check_names(deleted)
    changed = {}
    for name in OWN_PASSES:
        if name not in deleted:
            run = import_module(f"{__name__}.{name}").run
            changed[name] = run(program, replayed) if name in _WITH_KERNELS else run(program)
    program.graph.lint()
    program.graph_module.recompile()
    return changed


def inductor_options(deleted: Collection[str]) -> dict[str, Any]:
    """Patches to `torch._inductor.config` that turn off those of its passes that are named."""
    switches = {n: INDUCTOR_PASSES[n].switch for n in check_names(deleted) if n in INDUCTOR_PASSES}
    options: dict[str, Any] = {switch: False for switch in switches.values() if switch}
    if listed := [name for name, switch in switches.items() if switch is None]:
        options["disabled_passes"] = ",".join(listed).upper()
    return options
