"""A language model's blocks are fused only if they compute what ours do."""

import pytest
import torch
from transformers.models.llama import modeling_llama

import optpipe
from tests.support.calls import assert_agrees
from tests.support.llamas import assert_same_text, generate, prompts, tiny
from tests.support.mixtures import mixture

PARTS = "is not what a fused block computes"
FAR_SCALING = {"rope_type": "default", "rope_theta": 500.0, "llama_4_scaling_beta": 0.1}


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("Cohere", {}, PARTS),
        ("Phi", {}, PARTS),
        ("Olmoe", {"num_experts": 8, "clip_qkv": 8.0}, PARTS),
        ("StableLm", {"use_parallel_residual": True}, PARTS),
        (
            "Ministral3",
            {"rope_parameters": FAR_SCALING | {"original_max_position_embeddings": 16384}},
            PARTS,
        ),
        ("Gemma3Text", {"head_dim": 16, "use_bidirectional_attention": True}, "not causal"),
        ("BitNet", {}, "other layers than q, k, v and output"),
        ("Lfm2", {"layer_types": ["conv", "full_attention"]}, "layers.0 has no attention"),
    ],
)
def test_other_blocks_are_left_alone(family, settings, reason):
    """Fresh weights never reach the clip, nor short texts the scaling: a replica does."""
    report = optpipe.optimize(tiny(family, **settings), "auto").report
    assert reason in report["simplify_blocks"].note
    assert not report["concat_qkv"].sites


def test_a_replaced_function_of_transformers_is_seen(monkeypatch):
    assert optpipe.optimize(tiny(), "auto").report["simplify_blocks"].sites
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert PARTS in optpipe.optimize(tiny(), "auto").report["simplify_blocks"].note


def test_recognizing_leaves_no_trace():
    model, seen = tiny(rms_norm_eps=0.123), []  # No other test has had this one recognized.
    config, state = model.config.to_dict(), torch.get_rng_state()
    with torch.nn.modules.module.register_module_forward_hook(lambda *call: seen.append(call)):
        assert optpipe.optimize(model, "auto").report["simplify_blocks"].sites
    assert not seen and model.config.to_dict() == config
    assert torch.equal(torch.get_rng_state(), state)


CHANGES = {
    "scale": lambda model: setattr(model.layers[1].self_attn, "scaling", 0.9),
    "epsilon": lambda model: setattr(model.layers[0].input_layernorm, "variance_epsilon", 0.5),
    "multiplier": lambda model: setattr(model.layers[0], "residual_multiplier", 0.3),
    "activation": lambda model: setattr(model.layers[1].mlp, "act_fn", torch.nn.Tanh()),
    "no norm": lambda model: setattr(model, "norm", torch.nn.Identity()),
    "depth": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "logits": lambda model: setattr(model.config, "logits_scaling", 3.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_act_as_in_stock(device, change):
    model, stock = (tiny("Granite").to(device) for _ in range(2))
    optpipe.optimize(model, "llm_fast")
    before = generate(model)
    for each in model, stock:
        CHANGES[change](each.model)
    assert_same_text(after := generate(model), generate(stock))
    assert not torch.allclose(after.logits[1], before.logits[1], atol=1e-3)


@torch.no_grad()
def test_a_config_can_still_ask_for_the_routers_logits():
    model, stock, inputs = mixture(), mixture(), prompts((3,))
    optpipe.optimize(model, "auto")
    model.config.output_router_logits = stock.config.output_router_logits = True
    assert_agrees(model.model(**inputs).router_logits[0], stock.model(**inputs).router_logits[0])
