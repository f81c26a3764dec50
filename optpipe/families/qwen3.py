"""The presets of Qwen3 and of its mixture of experts."""

from optpipe.families.declaration import Family, Preset

_SHARED = {
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
_8B = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288}
_30B = {"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_TINY = {"vocab_size": 97, "hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def _preset(sizes: dict[str, int], **settings: int) -> Preset:
    return Preset(_SHARED | sizes | settings, depths=("num_hidden_layers",))


DENSE = Family(
    name="Qwen3",
    classes=("transformers:Qwen3Model",),
    presets={"qwen3-8b": _preset(_8B, num_key_value_heads=8)},
    tiny=_TINY,
)
MIXTURE = Family(
    name="Qwen3-MoE",
    classes=("transformers:Qwen3MoeModel",),
    presets={"qwen3-30b-a3b": _preset(_30B | _EXPERTS, num_key_value_heads=4, norm_topk_prob=True)},
    tiny=_TINY | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
)
