"""FLUX with its tokens split across ranks. Only attention needs them all: diffusers' Ulysses
attention trades each rank's tokens of every head for every token of some heads, and back.

diffusers' `enable_parallelism` would split with hooks, which rule out the fused forward, and would
leave ControlNet's residuals whole.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models import attention_dispatch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxAttnProcessor
from torch import Tensor, distributed, nn

from optpipe.errors import InputError
from optpipe.runtime.call import PipelineCall, current_call
from optpipe.runtime.monitor import Monitor
from optpipe.runtime.override import Override
from optpipe.runtime.watch import Watch
from optpipe.transforms.parallel import collectives

_BY_TOKEN = (
    *("hidden_states", "encoder_hidden_states", "img_ids", "txt_ids"),
    *("controlnet_block_samples", "controlnet_single_block_samples"),
)


class SplitTokens(Override):
    """The stock pass on this rank's tokens. The fused forward bypasses it, and uses its methods."""

    equivalent = True
    module: Any

    def __init__(self, module: Any, watch: Watch, monitor: Monitor) -> None:
        super().__init__(module)
        self._watch = watch
        self._monitor = monitor
        self._checked_version, self._attentions = watch.version, _attentions_of(module)
        self._agreed: WeakSet[PipelineCall] = WeakSet()
        self._rank, self._ranks = distributed.get_rank(), distributed.get_world_size()
        ulysses = ContextParallelConfig(ulysses_degree=self._ranks)
        self.config = ParallelConfig(context_parallel_config=ulysses)
        mesh = distributed.init_device_mesh(
            module.device.type, ulysses.mesh_shape, mesh_dim_names=ulysses.mesh_dim_names
        )
        self.config.setup(self._rank, self._ranks, module.device, mesh=mesh)

    @staticmethod
    def why_whole(model: nn.Module, watch: Watch) -> str | None:
        """Why the tokens cannot be split now. A hook, say, may count on seeing them all."""
        return _why_no_ulysses(_attentions_of(model)) or watch.refresh().unsupported_reason

    def unsupported_reason(self) -> str | None:
        """Why this pass cannot be split, if it cannot."""
        if self._checked_version != self._watch.refresh().version:
            self._checked_version = self._watch.version
            self._attentions = _attentions_of(self.module)
        return _why_no_ulysses(self._attentions) or self._watch.unsupported_reason

    def own(self, tokens: Any) -> Any:
        """This rank's share of a tensor whose last axis but one is tokens, or of each of a list."""
        if isinstance(tokens, list | tuple):
            return [self.own(x) for x in tokens]
        return None if tokens is None else tokens.chunk(self._ranks, -2)[self._rank]

    def whole(self, tokens: Tensor) -> Tensor:
        return collectives.gathered(tokens, -2)

    def check(self, **given: Any) -> None:
        """Comparing waits for the GPU, so a pipeline's call compares only its first step."""
        latents, text = given["hidden_states"], given["encoder_hidden_states"]
        if (call := current_call.get()) is None or call not in self._agreed:
            steps = {"steps": call.count_steps()} if call else {}
            collectives.require_agreement({**given, **steps}, latents.device)
            self._agreed.update([call] if call else [])
        for kind, count, fix in (
            ("image", latents.shape[1], "height or width"),
            ("prompt", text.shape[1], "max_sequence_length"),
        ):
            if count % self._ranks:
                raise InputError(
                    f"parallel cannot divide the {kind}'s {count} tokens among {self._ranks} "
                    f"ranks. Change the {fix}, or the number of processes."
                )

    def attend(self, q: Tensor, k: Tensor, v: Tensor, backend: Any) -> Tensor:
        with collectives.together():
            return attention_dispatch.dispatch_attention_fn(
                q, k, v, backend=backend, parallel_config=self.config
            )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self.__signature__.bind(*args, **kwargs).arguments
        options = (given.get("joint_attention_kwargs") or {}).keys() - {"scale"}
        unsupported = f"the attention was given {', '.join(sorted(options))}" if options else None
        if unsupported := unsupported or self.unsupported_reason():
            self._monitor.fall_back(f"every rank computes every token, as {unsupported}")
            return self.inner(*args, **kwargs)
        self.check(**given)
        shares = {name: self.own(given.get(name)) for name in _BY_TOKEN}
        with self._monitor.turn(), self._ulysses(), collectives.together():
            sample = self.whole(self.inner(**given | shares | {"return_dict": False})[0])
        as_dict = given.get("return_dict", True)
        return Transformer2DModelOutput(sample=sample) if as_dict else (sample,)

    @contextmanager
    def _ulysses(self) -> Iterator[None]:
        """For one pass only, since processors can be replaced, copied and shared between models."""
        processors = {attention.processor for attention in self._attentions}
        for processor in processors:
            processor._parallel_config = self.config
        try:
            yield
        finally:
            for processor in processors:
                del processor._parallel_config


def _attentions_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FluxAttention)]


def _why_no_ulysses(attentions: list[Any]) -> str | None:
    registry = attention_dispatch._AttentionBackendRegistry
    for processor in (attention.processor for attention in attentions):
        if type(processor) is not FluxAttnProcessor:
            return f"the attention processor is {type(processor).__name__}"
        chosen = processor._attention_backend or registry._active_backend
        backend = attention_dispatch.AttentionBackendName(chosen)
        if not registry._is_context_parallel_available(backend):
            return f"the attention back end {backend.value} cannot exchange tokens"
    return None
