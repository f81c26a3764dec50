"""The forward pass and the decoding step of a model whose parts were recognized."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from optpipe.families.decoder.layers import is_norm, recognize_head
from optpipe.families.decoder.parts import Decoder, GatedMlp, Head, at
from optpipe.families.decoder.recognize import recognize
from optpipe.families.decoder.replica import Unrecognized, is_projection
from optpipe.families.shared.fused import FusedForward, Unsupported
from optpipe.kernels import FUSED, PLAIN, Operations
from optpipe.kernels.dispatch import why_no_triton
from optpipe.kernels.first_use import checked_on_first_use, may_read_results
from optpipe.runtime.probe import fingerprint
from optpipe.runtime.watch import is_from_library, is_patched
from optpipe.transforms.decode.blocks import Pass
from optpipe.transforms.decode.cache_keyword import CACHE_KEYWORDS, cache_among
from optpipe.transforms.decode.causal import unsupported_in_call

_VARYING = "add_norm", "gated_add", "rotary", "tanh_geglu"
CHECKED = replace(FUSED, **{name: checked_on_first_use(getattr(FUSED, name)) for name in _VARYING})
"""Models combine these kernels' options in more ways than any test builds."""


def decoder_of(model: nn.Module) -> Decoder:
    """Code that is not the libraries' own is never run on a replica, as it may have effects."""
    for kind in dict.fromkeys(map(type, model.modules())):
        if is_patched((kind, "forward")):
            raise Unrecognized(f"{kind.__name__}.forward was replaced")
    for path, module in model.named_modules():
        if path and not (is_from_library(module) or is_projection(module)):
            raise Unrecognized(f"{path} is a custom {type(module).__name__}")
    return recognize(model)


def joinable_modules(model: nn.Module) -> Iterator[nn.Module]:
    """The attentions and MLPs that have several projections of one input."""
    try:
        decoder = decoder_of(model)
    except Unrecognized:
        return
    for block, module in zip(decoder.blocks, at(model, decoder.stack), strict=False):
        if len(block.attention.qkv.names) > 1:
            yield at(module, block.attention.path)
        if isinstance(block.mlp, GatedMlp) and len(block.mlp.gate_and_up.names) > 1:
            yield at(module, block.mlp.path)


def _why_training_differs(model: Any) -> str | None:
    """A replica is never in training mode."""
    for module in filter(lambda module: module.training, model.modules()):
        settings = vars(module) | (vars(module.config) if module is model else {})
        for name, value in settings.items():
            if ("drop" in name or name == "gradient_checkpointing") and value:
                return "it is in training mode (call eval())"
    return None


def _why_types_differ(model: Any, decoder: Decoder) -> str | None:
    """Our norms return their input's type. Llama's, if it is kept in float32, returns that."""
    pairs = zip(decoder.blocks, at(model, decoder.stack), strict=False)
    norms = [at(module, norm.path) for block, module in pairs for norm in block.norms if norm]
    dtype = model.dtype
    for norm in filter(is_norm, [*norms, at(model, decoder.norm.path)]):
        if norm.weight.dtype != dtype and not isinstance(norm, nn.LayerNorm):
            result = type(norm).forward(norm, norm.weight.to(dtype)[None])
            if result.dtype != dtype:
                return "a norm returns a wider type than the embeddings have"
    return None


class FusedLanguageModel(FusedForward):
    """Stands for the model without its head, so that logits and losses stay transformers' own."""

    module: Any
    decoder: Decoder

    @staticmethod
    def unsupported_reasons(model: Any) -> Iterator[str]:
        try:
            yield from filter(None, [_why_types_differ(model, decoder_of(model))])
        except Unrecognized as reason:
            yield str(reason)
        yield from filter(None, [_why_training_differs(model)])

    def _inspect(self) -> str | None:
        self._config = fingerprint(vars(self.module.config))
        if not (unsupported := super()._inspect()):
            self.decoder = recognize(self.module)
        return unsupported

    def unsupported_reason(self) -> str | None:
        # The watch does not look inside the config.
        if fingerprint(vars(self.module.config)) != self._config:
            self._unsupported_in_model = self._inspect()
        return super().unsupported_reason()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A compiler fuses the stock blocks by itself.
        return (self.inner if torch.compiler.is_compiling() else super().forward)(*args, **kwargs)

    def compute(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> Any:
        model = self.module
        cache = cache_among(options) if cache is None else cache
        options = {name: value for name, value in options.items() if name not in CACHE_KEYWORDS}
        given = [x for x in (input_ids, inputs_embeds) if x is not None]
        arguments = input_ids, attention_mask, position_ids, cache, inputs_embeds
        if len(given) != 1 or given[0].ndim < 2:
            return self.inner(*arguments, use_cache=use_cache, **options)  # It explains a mistake.
        seen = cache.get_seq_length() if type(cache) is DynamicCache else 0
        tokens = seen + given[0].shape[1]
        if unsupported := unsupported_in_call(model.config, cache, tokens, options):
            raise Unsupported(unsupported)
        if cache is not None and not (model.config.use_cache if use_cache is None else use_cache):
            raise Unsupported("a cache was given without use_cache=True")  # Some return it.
        result = self.decoder.forward(self.ops_on(given[0].device), model, *arguments, use_cache)
        as_dict = options.get("return_dict", model.config.return_dict)
        return result.to_tuple() if as_dict is False else result

    def ops_on(self, device: torch.device) -> Operations:
        """Asked once, where each kernel would ask in every call."""
        return PLAIN if self.ops is PLAIN or why_no_triton(device) else CHECKED

    def decoding_blocks(self, model: Any) -> "DecoderBlocks | None":
        try:
            return DecoderBlocks(model, recognize_head(model), self)
        except Unrecognized:
            return None


class DecoderBlocks:
    """Decodes with the fused blocks. `attend` norms and rotates q and k."""

    def __init__(self, model: Any, head: Head, fused: FusedLanguageModel) -> None:
        self._model = model
        self._head = head
        self._fused = fused
        self._version = 0
        """The watch's, when the blocks were bound."""

    def unsupported_reason(self) -> str | None:
        return self._fused.unsupported_reason()

    def logits(self, asked: Pass) -> Tensor:
        fused = self._fused
        h = at(fused.module, fused.decoder.embedding)(asked.tokens)
        h = self._blocks(h)(h, asked.positions, asked.attend)
        return self._head(fused.ops, self._model, h if asked.last is None else h[:, asked.last])

    def _blocks(self, h: Tensor) -> Callable[..., Tensor]:
        fused = self._fused
        bind = partial(fused.decoder.bind, fused.ops_on(h.device), fused.module)
        if not may_read_results(h):  # A graph would keep views that outlive its probe.
            return bind()
        if self._version != fused.watch.version:
            self._version, self._bound = fused.watch.version, bind()
        return self._bound
