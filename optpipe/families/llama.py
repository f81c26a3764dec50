"""The presets of Llama."""

from optpipe.families.declaration import Family, Preset


def _llama_2(layers: int, width: int, feed_forward: int, heads: int, kv_heads: int) -> Preset:
    config = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": feed_forward}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    constants = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    return Preset(config | constants, depths=("num_hidden_layers",))


FAMILY = Family(
    name="Llama",
    classes=("transformers:LlamaModel",),
    presets={
        "llama-2-7b": _llama_2(32, 4096, 11008, 32, 32),
        "llama-2-70b": _llama_2(80, 8192, 28672, 64, 8),
    },
    tiny={
        "vocab_size": 97,
        "hidden_size": 64,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
    },
)
