"""Handing each weight to a `Quantizer` as `from_pretrained` reads it.

Both libraries let a quantizer see every parameter. These hooks leave no trace on the model, which
would otherwise refuse `.to()` and be saved with a `quantization_config`.
"""

import enum
from typing import Any

from diffusers.configuration_utils import FrozenDict
from diffusers.quantizers import DiffusersQuantizer
from diffusers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantizer

from optpipe.loading.files import Weights
from optpipe.loading.networks import loaded_dtype
from optpipe.loading.options import Options
from optpipe.loading.quantizing import Quantizer


class _Method(enum.StrEnum):
    OPTPIPE = "optpipe_while_loading"


class Hook:
    """Pass it as `quantization_config`, and then `finish` the model."""

    quant_method = _Method.OPTPIPE

    def __init__(self, options: Options) -> None:
        self.quantizer = Quantizer(options.network, options)
        self.mismatched: list[tuple[str, Any, Any]] = []
        self.error: Exception | None = None
        self.scales: Weights = {}
        """By key, the factors for the rows of a weight that is stored as scaled fp8."""

    def inspect(self, model: Any, weights: Weights) -> None:
        """`from_single_file` shows the weights, under diffusers' keys, before it loads any."""

    def finish(self, model: Any) -> None:
        del model.hf_quantizer
        if isinstance(model.config, FrozenDict):
            traces = ("quantization_config", "_pre_quantization_dtype")
            kept = {key: value for key, value in model.config.items() if key not in traces}
            model._internal_dict = FrozenDict(kept)
        else:
            del model.config.quantization_config
        self.quantizer.finish(model)

    def to_dict(self) -> dict[str, str]:
        return {"quant_method": self.quant_method}

    def __deepcopy__(self, memo: object) -> "Hook":
        return self


class _DiffusersHook(DiffusersQuantizer):
    use_keep_in_fp32_modules = True
    supports_parallel_loading = is_serializable = is_trainable = False

    def preprocess_model(self, model: Any, state_dict: Any = None, **_: Any) -> None:
        self.quantization_config.inspect(model, state_dict)
        self.quantization_config.quantizer.plan(model)

    def maybe_update_loaded_keys(self, keys: list[str], files: list[str]) -> list[str]:
        self.quantization_config.quantizer.files = files
        return keys

    def check_if_quantized_param(self, model: Any, _: Any, key: str, *rest: Any, **kw: Any) -> bool:
        hook = self.quantization_config
        return key in hook.quantizer.planned or key in hook.scales

    def create_quantized_param(
        self, model: Any, weight: Tensor, key: str, *rest: Any, **_: Any
    ) -> None:
        hook = self.quantization_config
        if key in hook.scales:
            weight = weight.float() * hook.scales[key]
        # diffusers leaves fp8 as it is.
        weight = weight.to(loaded_dtype(model, key, hook.quantizer.options.dtype))
        if key in hook.quantizer.planned:
            weight = hook.quantizer.take(key, weight)
        model.get_submodule(key.removesuffix(".weight")).weight = nn.Parameter(weight)

    def postprocess_model(self, model: Any, **_: Any) -> None:
        pass

    _process_model_before_weight_loading = _process_model_after_weight_loading = postprocess_model


AUTO_QUANTIZER_MAPPING[_Method.OPTPIPE] = _DiffusersHook


@register_quantizer(_Method.OPTPIPE)
class _TransformersHook(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def preprocess_model(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        quantizer, tied = self.quantization_config.quantizer, model.all_tied_weights_keys
        quantizer.files = checkpoint_files or ()
        quantizer.plan(model, {*tied, *tied.values()})
        self._shapes = {key: slot.shape for key, slot in model.state_dict().items()}

    def param_needs_quantization(self, model: Any, key: str, **_: Any) -> bool:
        """Every one, since transformers checks no shape under a quantizer."""
        return True

    def get_quantize_ops(self) -> "_TransformersHook":
        return self

    def convert(self, weights: dict[str, Any], **_: Any) -> Weights:
        hook, result = self.quantization_config, {}
        for key, given in weights.items():
            weight = result[key] = given[0] if isinstance(given, list) else given
            if weight.shape != (shape := self._shapes.get(key, weight.shape)):
                hook.mismatched.append((key, weight.shape, shape))
            elif key in hook.quantizer.planned:
                try:
                    result[key] = hook.quantizer.take(key, weight)
                except Exception as error:  # transformers would keep only its text.
                    hook.error = error
                    raise
        return result

    def postprocess_model(self, model: Any, **_: Any) -> None:
        pass
