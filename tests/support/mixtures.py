"""Small mixtures of experts, with every parameter random."""

import torch

from optpipe.transforms.experts.stacked import is_experts
from tests.support.llamas import tiny

_SETTINGS = {
    "Qwen3Moe": {"num_experts": 6, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "Mixtral": {"num_local_experts": 4},
    "GptOss": {"num_local_experts": 4},
    "Jamba": {"num_experts": 4, "expert_layer_offset": 0, "attn_layer_offset": 0},
}


def mixture(family="Qwen3Moe", seed=0, **settings):
    """Its experts are as loud as its attention, so that a fault in them shows."""
    shared = {"num_hidden_layers": 1, "head_dim": 16, "intermediate_size": 64}
    model = tiny(family, seed, **shared | _SETTINGS[family] | {"num_experts_per_tok": 2} | settings)
    with torch.no_grad():
        for experts in filter(is_experts, model.modules()):
            experts.gate_up_proj *= 11
            experts.down_proj *= 8
    return model
