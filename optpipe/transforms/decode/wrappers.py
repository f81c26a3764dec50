"""Models that wrap a language model to take images too. After the prompt, only that one runs."""

from typing import Any

from torch import Tensor, nn

WRAPPERS = ("Gemma3", "Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")
"""Those that are tested. Others may read their images at every step, or keep more state."""
CALL_STATE = "rope_deltas"
"""The attribute that each of Qwen's calls sets. A pass that is given positions never reads it."""
_IMAGES = "pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw"
_TOKEN_TYPES = "token_type_ids", "mm_token_type_ids"
_ENCODED_IMAGES = "mm_encoder_outputs"
PROMPT_ARGUMENTS = {*_IMAGES, *_TOKEN_TYPES, _ENCODED_IMAGES}


def takes_images(module: nn.Module) -> bool:
    forward = type(module).forward
    name = forward.__qualname__.removesuffix("ForConditionalGeneration.forward")
    return name in WRAPPERS and forward.__module__.startswith("transformers.")


def is_only_text(config: Any, tokens: Tensor, arguments: dict[str, Any]) -> bool:
    """Whether the language model alone would make the same of this prompt."""
    if any(x is not None for x in (arguments.get(_ENCODED_IMAGES) or {}).values()):
        return False
    if any(arguments.get(name) is not None for name in _IMAGES):
        return False
    types, positions = (arguments.get(name) for name in _TOKEN_TYPES), arguments["position_ids"]
    signs = [tokens == config.image_token_id, *(x for x in types if x is not None)]
    if positions.ndim == 3:
        signs.append(positions != positions[:1])
    return not any(sign.any() for sign in signs)


def step_positions(positions: Tensor) -> Tensor | None:
    """[batch, tokens] positions that the steps go on from, if there are such.

    Qwen's have up to four axes. Rotary reads the last three, which agree at a token of text.
    """
    if positions.ndim != 3:
        return positions
    ends = positions[-3:, :, -1]
    return positions[-1] if (ends == ends[-1]).all() else None
