"""Finding rules by name, built in or from other packages, and putting them in order."""

from collections.abc import Iterable
from dataclasses import dataclass, is_dataclass
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import EntryPoint, entry_points

from optpipe.errors import ProfileError, first_line, suggest
from optpipe.rules.base import Fidelity, Phase, Rule
from optpipe.rules.cache_static_model import CacheStaticModel
from optpipe.rules.cache_steps import CacheSteps
from optpipe.rules.compile import Compile
from optpipe.rules.compile_blocks import CompileBlocks
from optpipe.rules.concat_qkv import ConcatQkv
from optpipe.rules.cuda_graph import CudaGraph
from optpipe.rules.delete_passes import DeletePasses
from optpipe.rules.fuse_kernels import FuseKernels
from optpipe.rules.hoist_conditioning import HoistConditioning
from optpipe.rules.offload import Offload
from optpipe.rules.parallel import Parallel
from optpipe.rules.preallocate_cache import PreallocateCache
from optpipe.rules.quantize import Quantize
from optpipe.rules.quantize_attention import QuantizeAttention
from optpipe.rules.remap_keys import RemapKeys
from optpipe.rules.simplify_blocks import SimplifyBlocks

ENTRY_POINT_GROUP = "optpipe.rules"
BUILT_IN: dict[str, type[Rule]] = {
    rule.name: rule
    for rule in (
        RemapKeys,
        Parallel,
        ConcatQkv,
        SimplifyBlocks,
        HoistConditioning,
        FuseKernels,
        PreallocateCache,
        CacheSteps,
        Quantize,
        QuantizeAttention,
        Compile,
        CompileBlocks,
        DeletePasses,
        CacheStaticModel,
        CudaGraph,
        Offload,
    )
}


def _plug_ins() -> dict[str, EntryPoint]:
    found = entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name.lower(): entry for entry in found if entry.name.lower() not in BUILT_IN}


def rule_names() -> list[str]:
    return [*BUILT_IN, *sorted(_plug_ins())]


def rule_class(name: str) -> type[Rule]:
    """Another package is imported only when one of its rules is named."""
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    entry = _plug_ins().get(name.lower())
    if entry is None:
        raise ProfileError(f"There is no rule '{name}'. {suggest(name, rule_names())}")
    try:
        loaded = entry.load()
    except Exception as error:
        raise ProfileError(
            f"The rule '{name}' cannot be imported from {entry.value}: {first_line(error)}. "
            "Repair or reinstall its package."
        ) from error
    if not (
        isinstance(loaded, type)
        and issubclass(loaded, Rule)
        and is_dataclass(loaded)
        and getattr(loaded, "name", None) == name.lower()
        and isinstance(getattr(loaded, "phase", None), Phase)
        and isinstance(getattr(loaded, "fidelity", None), Fidelity)
    ):
        raise ProfileError(
            f"{entry.value} must be a subclass of optpipe.rules.Rule with "
            f"name = '{name.lower()}', a phase and a fidelity."
        )
    return loaded


@dataclass(frozen=True)
class PlannedRule:
    rule: Rule
    needed_by: str | None = None
    """The rule that brought this one in, if the profile did not name it."""


def _prerequisite(name: str, needed_by: str) -> Rule:
    try:
        return rule_class(name)(optional=True)
    except TypeError:
        raise ProfileError(
            f"{needed_by} needs {name}, which has required options. List it in the profile."
        ) from None


def plan(rules: Iterable[Rule]) -> list[PlannedRule]:
    """The enabled rules with their prerequisites, by phase, then by need, then by name."""
    named = {rule.name: rule for rule in rules}
    planned = {name: PlannedRule(rule) for name, rule in named.items() if rule.enabled}
    enabled, unchecked = set(planned), sorted(planned)
    while unchecked:
        rule = planned[unchecked.pop(0)].rule
        for need in rule.needs_among(enabled):
            if need in named and not named[need].enabled:
                raise ProfileError(
                    f"{rule.name} needs {need}, which is disabled. Disable both or neither."
                )
            if rule_class(need).phase > rule.phase:
                raise ProfileError(f"{rule.name} needs {need}, which belongs to a later phase.")
            if need not in planned:
                planned[need] = PlannedRule(_prerequisite(need, rule.name), rule.name)
                unchecked.append(need)

    sorter = TopologicalSorter({name: e.rule.needs_among(enabled) for name, e in planned.items()})
    try:
        sorter.prepare()
    except CycleError as error:
        raise ProfileError(f"Rules need one another: {' -> '.join(error.args[1])}.") from None
    ordered: list[PlannedRule] = []
    while sorter.is_active():
        ready = sorted(sorter.get_ready())
        ordered += [planned[name] for name in ready]
        sorter.done(*ready)
    return sorted(ordered, key=lambda entry: entry.rule.phase)
