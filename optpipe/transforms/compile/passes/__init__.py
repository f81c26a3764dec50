"""Graph passes, ours and Inductor's, by name. Only running one imports torch."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from optpipe.errors import InputError, suggest

if TYPE_CHECKING:
    from torch.export import ExportedProgram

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


@dataclass(frozen=True)
class InductorPass:
    summary: str
    switch: str | None = None
    """Its own setting in Inductor's config. Without one, it is named in `disabled_passes`."""


# `disabled_passes` skips every pass whose name is a substring of it, and ignores the rest.
# A test checks each name here against the source of the installed torch.
INDUCTOR_PASSES = {
    "remove_noop_ops": InductorPass("Drop copies, slices and casts that do nothing."),
    "constant_fold_uniform_value": InductorPass(
        "Fold tensors that hold a single value.", "joint_graph_constant_folding"
    ),
    "pass_pattern_0": InductorPass("First round of patterns: attention, padded matmuls, views."),
    "pass_pattern_1": InductorPass("Second round of patterns: softmax, sums of matmuls, joins."),
    "pass_pattern_2": InductorPass("Third round of patterns: a matmul with its bias, splits."),
    "reorder_for_locality": InductorPass(
        "Move operations next to their users.", "reorder_for_locality"
    ),
    "move_constructors_to_cuda": InductorPass("Create tensors on the GPU that uses them."),
    "reinplace_inplaceable_ops": InductorPass("Turn scatters into updates in place."),
    "layout_optimization": InductorPass("Run convolutions channels-last.", "layout_optimization"),
    "comprehensive_padding": InductorPass("Pad strides for alignment.", "comprehensive_padding"),
    "split_reductions": InductorPass("Split a long reduction in two.", "split_reductions"),
    "loop_ordering_after_fusion": InductorPass(
        "Reorder loops so that more of them fuse.", "loop_ordering_after_fusion"
    ),
    "reorder_for_peak_memory": InductorPass(
        "Order kernels to lower peak memory.", "reorder_for_peak_memory"
    ),
    "inplace_buffers": InductorPass("Let a kernel overwrite its dead input.", "inplace_buffers"),
}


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
