"""The passes of Inductor that a build can do without, and how each is turned off."""

from dataclasses import dataclass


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
