import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from optpipe.errors import ProfileError, suggest
from optpipe.rules.base import Fidelity, Phase, Rule, Site, Skip, option
from optpipe.runtime.override import find_override, has_foreign_forward
from optpipe.runtime.target import Target, models_in, network_of


@dataclass(frozen=True, kw_only=True)
class Compile(Rule):
    """Turn a model into a static graph, and compile it with torch.export and AOTInductor.

    It works on any model that PyTorch can trace, after the other rules and with their kernels
    inside. Each kind of call is built when it is first made; the profile's `shapes` let one build
    serve a range of sizes. Weights are inputs of the graph, so changing them needs no new build.
    A call that cannot be traced runs uncompiled and counts a fallback. It needs a C++ compiler.

    With `blocks`, only the blocks that a component repeats are compiled, and those that are alike
    share one graph. That builds sooner, and the rest of the component need not be traceable.

    A new build follows a change of dtype, device, layers, attributes or config, or of a global that
    your code reads. So does an undeclared size, or another Python number or flag among the
    arguments: pass a timestep as a tensor. A size outside the declared shapes runs uncompiled.

    So does a model that branches on a tensor's values, draws random numbers, changes its arguments
    or attributes, or takes anything but tensors, numbers, text and containers of them. `generate`
    passes a key-value cache, so use `llm_fast` for it. `print` acts only while tracing, and what
    the model reads from a file or the clock is fixed until the next `optimize`. Other threads must
    reach the model through its optimized call, since tracing briefly replaces its weights.
    """

    name = "compile"
    phase = Phase.COMPILE
    fidelity = Fidelity.ROUNDING

    components: list[str] = option(
        [], "Paths such as text_encoder; by default denoisers and vae.decoder, or a bare model."
    )
    blocks: bool = option(False, "Compile each kind of repeated block once, and nothing else.")
    max_builds: int = option(8, "Kinds of call built for each component; others run uncompiled.")
    dump_graph: str | None = option(None, "A folder for each NAME.graph.txt, and Inductor's code.")

    def __post_init__(self) -> None:
        if self.max_builds < 1:
            raise ValueError("max_builds must be at least 1")

    def match(self, target: Target) -> Iterator[Site | Skip]:
        from optpipe.runtime.hooks import has_offloaded_layers, is_wrapped
        from optpipe.transforms.compile.blocks import plan_blocks
        from optpipe.transforms.compile.compiler import require_compiler

        if self.dump_graph is not None and Path(self.dump_graph).expanduser().is_file():
            raise ProfileError(f"{self.dump_graph} is a file. Name a folder for the graphs.")
        modules, mine = dict(target.modules()), set(target.models)
        for path in dict.fromkeys(self.components or target.heavy_paths()):
            if path not in modules:
                is_optimized = network_of(path) in models_in(target.pipeline).keys() - mine
                if self.components and not is_optimized:
                    raise ProfileError(f"compile found no '{path}'. {suggest(path, modules)}")
                continue
            is_hooked = has_foreign_forward if self.blocks else is_wrapped
            if has_offloaded_layers(target.models[network_of(path)]) or is_hooked(modules[path]):
                yield Skip(target.describe_hooks(path))
            elif "feat_cache" in inspect.signature(modules[path].forward).parameters:
                yield Skip(f"{path} carries frames from one call to the next, in its arguments")
            elif path == "vae":
                raise ProfileError("Pipelines never call vae as a whole. Compile vae.decoder.")
            else:
                if not any(rule.name == "cache_static_model" for rule in target.rules):
                    require_compiler()  # A warm cache needs none.
                kinds, note = plan_blocks(modules[path], path) if self.blocks else ([], "")
                yield Site(path, (modules[path], kinds), note)

    def rewrite(self, site: Site, target: Target) -> None:
        from optpipe.transforms.compile.blocks import install_blocks
        from optpipe.transforms.compile.forward import StaticForward

        component, kinds = site.subject
        if kinds:
            install_blocks(component, kinds, target, self)
            return
        static = StaticForward(component, site.path, target, self)
        static.install(target.journal)
        fused = target.sampler and target.sampler.fused
        if fused is not None and fused.module is component:
            # A sampler that hoists conditioning enters the denoiser here, not through `forward`.
            target.journal.set(fused, "denoise", partial(static.call, "denoise", fused.denoise))


def compiled_sites(target: Target, note: str = "") -> Iterator[Site | Skip]:
    """For the rules that adjust what `compile` has installed."""
    from optpipe.transforms.compile.forward import StaticForward

    found = ((path, find_override(module, StaticForward)) for path, module in target.modules())
    sites: list[Site | Skip] = [Site(path, static, note) for path, static in found if static]
    yield from sites or [Skip("nothing is compiled")]
