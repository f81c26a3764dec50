"""A tiny model of every transformer class that diffusers exports, and inputs for one call."""

import inspect

import torch
from diffusers.models import transformers

from tests.support.models import randomize
from tests.support.zoo_inputs import CHANNELS, HEAD_DIM, HEADS, TEXT_DIM, WIDTH, Draw
from tests.support.zoo_table import ZOO, alike

# A class that cannot be shrunk, or needs a package that is not installed, and the reason.
LEFT_OUT = {}
SLOW = ("SanaWMTransformer3DModel",)  # It loops over frames, which takes minutes to trace.
NOT_GENERIC = {
    "HiDreamImageTransformer2DModel": "cannot be traced",  # Its router counts tokens in NumPy.
    "AnyFlowFARTransformer3DModel": "was given a BlockMask",
    "WanAnimate2Transformer3DModel": "was given a WanAnimate2KVLayerCache",
    "MiniMaxMusic3RVQDepthDecoder": "no site",  # It takes no timestep, so it is no denoiser.
}

# Classes have many words for one size. Each gets those that its constructor takes.
TINY = {
    **alike(2, "num_layers num_single_layers num_refiner_layers num_hidden_layers n_layers depth"),
    **alike(2, "num_mmdit_layers num_single_dit_layers num_text_blocks num_visual_blocks"),
    **alike(HEADS, "num_attention_heads num_heads n_heads num_cross_attention_heads"),
    **alike(HEADS, "num_kv_heads num_key_value_heads"),
    **alike(HEAD_DIM, "attention_head_dim head_dim cross_attention_head_dim"),
    **alike(WIDTH, "hidden_size dim model_dim cross_attention_dim caption_projection_dim"),
    **alike(WIDTH, "time_embed_dim time_dim freq_dim time_embed_hidden_dim"),
    **alike(2 * WIDTH, "intermediate_size ffn_dim ff_dim ffn_hidden_size ff_inner_dim"),
    **alike(CHANNELS, "in_channels out_channels in_visual_dim out_visual_dim audio_in_channels"),
    **alike(TEXT_DIM, "joint_attention_dim text_dim text_embed_dim caption_channels cap_feat_dim"),
    **alike(TEXT_DIM, "pooled_projection_dim context_in_dim in_text_dim in_text_dim2"),
    **alike(16, "sample_size sample_height sample_width condition_dim multiple_of"),
    **alike(64, "vocab_size rope_max_seq_len"),
    **alike((4, 6, 6), "axes_dims_rope rope_axes_dim axes_dims axes_dim_rope"),
    **alike((4, 6, 6), "rope_dim_list rope_dim"),
}


def exported():
    """The classes of the installed diffusers, by name."""
    return {name: cls for name, cls in vars(transformers).items() if isinstance(cls, type)}


def tiny(cls, seed=0, **config):
    """Any class whose constructor uses the words of TINY, such as a ControlNet."""
    taken = inspect.signature(cls.__init__).parameters
    sizes = {word: value for word, value in TINY.items() if word in taken}
    with torch.random.fork_rng(devices=[]):  # Some buffers are random.
        torch.default_generator.manual_seed(seed)
        return randomize(cls(**{**sizes, **config}), seed).float()


def build(name, seed=0, **config):
    return tiny(exported()[name], seed, **{**ZOO[name].config, **config})


def inputs(name, size=0):
    entry = ZOO[name]
    return entry.inputs(Draw(size, entry.batch))
