"""Finding the modules that have a fused forward, and the pipelines that have a sampling loop."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from optpipe.families.declaration import import_class, is_named
from optpipe.families.decoder.fused import FusedLanguageModel, joinable_modules
from optpipe.families.decoder.recognize import stack_of
from optpipe.families.registry import family_of
from optpipe.families.shared.fused import FusedForward
from optpipe.families.shared.stacks import FusedBlocks
from optpipe.families.shared.staged import StagedForward
from optpipe.runtime.hooks import is_wrapped
from optpipe.runtime.override import find_override
from optpipe.runtime.target import Target, why_only_encodes
from optpipe.transforms.decode.wrappers import takes_images


def fused_class(module: nn.Module) -> type[FusedForward] | None:
    kind = type(module)
    if not ((family := family_of(kind)) and family.fused):
        return FusedLanguageModel if stack_of(module) else None
    fused: type[FusedForward] = import_class(family.fused)
    if fused.serves_subclasses:
        kind = next(base for base in kind.__mro__ if "forward" in vars(base))
    return fused if is_named(kind, family.classes) else None


def find_sites(
    target: Target, rule: str
) -> Iterator[tuple[str, nn.Module, type[FusedForward], str | None]]:
    """Each module whose fused forward serves `rule`: its path, itself, that class, and why not."""
    for path, module in target.modules():
        if not ((fused := fused_class(module)) and rule in fused.rules):
            continue
        if reason := why_only_encodes(path):
            yield path, module, fused, reason
        elif issubclass(fused, FusedBlocks) and _is_compiled(target, path):
            yield path, module, fused, f"compile traces the blocks of {path} as they are"
        elif is_wrapped(module):
            yield path, module, fused, target.describe_hooks(path)
        else:
            unsupported = next(fused.unsupported_reasons(module), None)
            yield path, module, fused, unsupported and f"{path}: {unsupported}"


def _is_compiled(target: Target, path: str) -> bool:
    rules: Iterable[Any] = target.rules
    return any(rule.name == "compile" and path in (rule.components or [path]) for rule in rules)


def joinable_in_decoders(target: Target) -> Iterator[nn.Module]:
    for path, module in target.modules():
        if stack_of(module) and not why_only_encodes(path):
            yield from joinable_modules(module)


def decoding_blocks(model: Any) -> Any:
    """For a causal model whose blocks `simplify_blocks` has rewritten."""
    blocks = model.base_model.language_model if takes_images(model) else model.base_model
    fused = find_override(blocks, FusedForward)
    return fused and fused.decoding_blocks(model)


def _sampler_class(target: Target) -> Any:
    """A pipeline's subclass with a `__call__` of its own keeps it."""
    transformer = target.models.get("transformer")
    family = family_of(type(transformer))
    if transformer is None or not (family and family.sampler and fused_class(transformer)):
        return None
    sampler = import_class(family.sampler)
    return sampler if target.stock_class.__call__ is sampler.pipeline_class.__call__ else None


def why_no_steps(target: Target, fused: type[FusedForward]) -> str | None:
    """Why this fused forward cannot tell one step of a call from the next, if it cannot."""
    if not hasattr(target.pipeline, "scheduler"):
        return "only a pipeline has steps"
    if not issubclass(fused, StagedForward) and not _sampler_class(target):
        return f"{target.stock_class.__name__} has a step loop of its own"
    return None


def install_sampler(target: Target) -> Any:
    """Put our sampling loop in place of the pipeline's, if there is one for this pipeline."""
    if target.sampler is None and (sampler := _sampler_class(target)):
        target.journal.set(target, "sampler", sampler(target))
    return target.sampler
