"""Every causal language model of transformers, shrunk, and with every parameter random."""

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.support.models import randomize

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_FUSED = """
    apertus arcee aria_text cwm dots1 emu3 ernie4_5 ernie4_5_moe exaone4 exaone_moe flex_olmo gemma
    gemma2 gemma3 gemma3_text glm glm4 glm4_moe got_ocr2 gpt_oss granite granitemoe helium hy_v3
    hyperclovax jais2 llama mellum minimax_m2 minimax_m3_vl_text ministral mistral mixtral nemotron
    olmo2 olmo3 olmoe phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe seed_oss smollm3 solar_open
    stablelm starcoder2 vaultgemma
"""
FUSED = _FUSED.split()
UNSHRINKABLE = {
    *("gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody"),  # Parts.
    "qwen4_exp",  # As a causal model, it is qwen4_exp_text.
    "gemma3n",  # It needs timm.
    "blt",  # Its stock generate raises.
}
WINDOW = 4
MAX_PARAMETERS = 10**7

_NAMES_BY_SIZE = {
    97: "vocab_size decoder_vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab"
    " ngram_vocab_size_base",
    64: "max_position_embeddings n_positions max_seq_len original_max_position_embeddings",
    48: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size"
    " decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff feed_forward_size",
    32: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size word_embed_proj_dim"
    " lru_width input_embedding_size output_embedding_size mamba_d_ssm",
    16: "head_dim d_head dim_head kv_channels swa_head_dim global_head_dim v_head_dim q_lora_rank"
    " kv_lora_rank o_lora_rank index_head_dim moe_intermediate_size shared_intermediate_size"
    " shared_expert_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size"
    " mamba_head_dim mamba_headdim",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim linear_head_dim linear_key_head_dim"
    " linear_value_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size"
    " hidden_size_per_layer_input laurel_rank router_hidden_size adapter_rank",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"
    " mamba_num_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"
    " num_decoder_layers num_encoder_layers num_layers_per_stack num_attention_heads n_head"
    " n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"
    " num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads"
    " linear_num_heads linear_num_key_heads linear_num_value_heads index_n_heads n_mamba_heads"
    " num_experts_per_tok num_experts_per_token moe_k moe_topk",
    1: "num_key_value_heads num_kv_heads swa_num_key_value_heads n_group topk_group n_groups"
    " o_groups first_k_dense_replace max_window_layers",
    0: "pad_token_id num_kv_shared_layers",
    WINDOW: "sliding_window sliding_window_size attention_window_size window_size",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_ALWAYS_SET = ("pad_token_id", "head_dim", "num_key_value_heads", "num_experts_per_tok")
_LATENT = {"num_key_value_heads": 2, "head_dim": 8}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64}
_HYBRID = ["linear_attention", "full_attention"]
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
CHANGES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "codegen": {"n_head": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "diffllama": {"num_key_value_heads": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "falcon_h1": _MAMBA,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | {"layer_types": _HYBRID},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "hunyuan_v1_moe": {"num_experts": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "nemotron_h": {"layers_block_type": [*_HYBRID, "moe"]},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": [_HYBRID[0], "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _two_layers(by_layer):
    """Of different kinds, if it has several."""
    kinds = [kind for n, kind in enumerate(by_layer) if kind not in by_layer[:n]]
    return [kinds[0], kinds[-1]]


def _shrunk_settings(config):
    settings, layers = {}, getattr(config, "num_hidden_layers", None)
    declared = type(config).__dataclass_fields__
    for name, value in vars(config).items():
        if name in config.sub_configs and value is not None:
            settings[name] = _shrunk_settings(value)
            if value.model_type:
                settings[name]["model_type"] = value.model_type
        elif name not in declared:
            continue
        elif name in SIZES and (value is not None or name in _ALWAYS_SET):
            settings[name] = SIZES[name]
        elif isinstance(value, list | tuple) and len(value) == layers:
            settings[name] = _two_layers(value)
        elif name in ("is_decoder", "use_cache", "use_sliding_window"):
            settings[name] = True
        elif name in ("bos_token_id", "eos_token_id") and value is not None:
            settings[name] = 1
        elif name == "attn_logit_softcapping" and value:
            settings[name] = 0.5  # Or it would hardly bend a small model's scores.
    if "kv_lora_rank" in settings:
        settings |= _LATENT
    if "hunyuan" in config.model_type or config.model_type == "ministral":
        settings["head_dim"] = SIZES["head_dim"]
    if settings.get("use_sliding_window"):
        settings |= {"sliding_window": WINDOW, "layer_types": None}
    return {name: value for name, value in settings.items() if value is not None}


def shrunk(model_type, **options):
    kind = CONFIG_MAPPING[model_type]
    config = kind(**_shrunk_settings(kind()) | CHANGES.get(model_type, {}))
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    assert parameters < MAX_PARAMETERS, f"{model_type} still has {parameters:,} parameters"
    torch.manual_seed(0)
    model = randomize(AutoModelForCausalLM.from_config(config, **options))
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    return model
