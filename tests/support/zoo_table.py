"""For each transformer class of diffusers, its inputs and the sizes that only it has."""

import torch
from diffusers.models import embeddings

from tests.support import zoo_inputs as layouts
from tests.support.zoo_inputs import CHANNELS, HEAD_DIM, HEADS, TEXT_DIM, WIDTH


def alike(value, words):
    return dict.fromkeys(words.split(), value)


class Entry:
    """How to call a class, given a Draw, and where its config differs from zoo.TINY."""

    def __init__(self, inputs, batch=2, **config):
        self.inputs, self.batch, self.config = inputs, batch, config


_FOUR_AXES = {"axes_dims_rope": (4, 4, 4, 4)}
_LTX_AUDIO = {
    "audio_out_channels": CHANNELS,
    "audio_num_attention_heads": HEADS,
    "audio_attention_head_dim": HEAD_DIM,
    "audio_cross_attention_dim": WIDTH,
}
_UNET_PART = {"cross_attention_dim": TEXT_DIM, "norm_num_groups": 4}

ZOO = {
    # Images, as a grid of latents.
    "AuraFlowTransformer2DModel": Entry(layouts.image, pos_embed_max_size=256),
    "BriaFibo2Transformer2DModel": Entry(
        lambda d: d.masked(
            d.image(), timestep=d.time(1), encoder_hidden_states=d.normal(3, d.length, TEXT_DIM)
        ),
        n_layers=4,
        injection_layer_ids=(1, 3),
        min_num_gist_tokens=8,
        max_num_gist_tokens=16,
        gist_step=8,
        gist_min_text_len=8,
        gist_max_text_len=32,
    ),
    "CogView3PlusTransformer2DModel": Entry(layouts.cogview, pos_embed_max_size=16),
    "CogView4Transformer2DModel": Entry(layouts.cogview, rope_axes_dim=(32, 32)),
    "DiTTransformer2DModel": Entry(
        lambda d: d.call(
            d.normal(CHANNELS, d.height, d.height),
            encoder_hidden_states=None,
            class_labels=d.integers(1000),
        )
    ),
    "ErnieImageTransformer2DModel": Entry(
        lambda d: d.call(
            d.image(), encoder_hidden_states=None, text_bth=d.text(), text_lens=d.mask().sum(1)
        ),
        text_in_dim=TEXT_DIM,
    ),
    "GlmImageTransformer2DModel": Entry(
        lambda d: layouts.cogview(
            d,
            original_size=None,
            prior_token_id=d.integers(64, d.patches),
            prior_token_drop=torch.zeros(d.batch, d.patches, dtype=torch.bool),
        ),
        prior_vq_quantizer_codebook_size=64,
    ),
    "HiDreamImageTransformer2DModel": Entry(
        lambda d: {
            "hidden_states": d.image(),
            "timesteps": d.time(),
            "encoder_hidden_states_t5": d.text(),
            "encoder_hidden_states_llama3": torch.stack([d.text(), d.text()]),
            "pooled_embeds": d.pooled(),
        },
        patch_size=2,
        caption_channels=(TEXT_DIM, TEXT_DIM),
        text_emb_dim=TEXT_DIM,
        axes_dims_rope=(8, 4, 4),
        max_resolution=(20, 20),
        llama_layers=(0, 1, 0, 1),
    ),
    "HunyuanDiT2DModel": Entry(
        layouts.hunyuan_dit,
        num_layers=6,  # The last two take long skips.
        patch_size=2,
        cross_attention_dim=TEXT_DIM,
        cross_attention_dim_t5=TEXT_DIM,
        text_len=7,
        text_len_t5=5,
        use_style_cond_and_image_meta_size=False,
    ),
    "HunyuanImageTransformer2DModel": Entry(layouts.masked_image, rope_axes_dim=(8, 8)),
    "JoyImageEditPlusTransformer3DModel": Entry(
        lambda d: d.call(
            d.normal(d.patches, CHANNELS, 1, 2, 2),
            encoder_hidden_states_mask=d.mask(),
            shape_list=[[(1, d.rows, d.columns)]] * d.batch,
        )
    ),
    "JoyImageEditTransformer3DModel": Entry(lambda d: d.call(d.image()[:, :, None])),
    "Lumina2Transformer2DModel": Entry(layouts.masked_image),
    "LuminaNextDiT2DModel": Entry(
        lambda d: d.call(
            d.image(),
            encoder_mask=d.mask(),
            image_rotary_emb=embeddings.get_2d_rotary_pos_embed_lumina(HEAD_DIM, 16, 16),
            cross_attention_kwargs={},
        ),
        cross_attention_dim=TEXT_DIM,
    ),
    "OmniGenTransformer2DModel": Entry(
        layouts.omnigen,
        pad_token_id=0,
        pos_embed_max_size=16,
        rope_scaling={"short_factor": [1.0] * 8, "long_factor": [2.0] * 8},
    ),
    "PixArtTransformer2DModel": Entry(layouts.masked_image),
    "PRXTransformer2DModel": Entry(
        lambda d: d.call(d.image(), attention_mask=d.mask()), axes_dim=[8, 8]
    ),
    "SanaTransformer2DModel": Entry(layouts.masked_image),
    "SD3Transformer2DModel": Entry(
        lambda d: d.call(d.image(), pooled_projections=d.pooled()),
        num_layers=3,  # The last has no text output.
        pos_embed_max_size=16,
    ),
    "ZImageTransformer2DModel": Entry(
        lambda d: {"x": list(d.image()[:, :, None]), "t": d.time(1), "cap_feats": list(d.text())},
        dim=48,  # Its feed-forward is 8/3 as wide.
        n_heads=3,
        n_kv_heads=3,
    ),
    # Images, as tokens.
    "BriaFiboTransformer2DModel": Entry(
        lambda d: layouts.flux(d, text_encoder_layers=[d.text() for _ in range(4)]),
        text_encoder_dim=TEXT_DIM,
    ),
    "BriaTransformer2DModel": Entry(layouts.flux),
    "ChromaTransformer2DModel": Entry(
        layouts.flux, approximator_hidden_dim=WIDTH, approximator_layers=2
    ),
    "Flux2Transformer2DModel": Entry(
        lambda d: layouts.flux(d, axes=4), guidance_embeds=False, **_FOUR_AXES
    ),
    "Flux3Transformer2DModel": Entry(lambda d: layouts.flux(d, axes=4), **_FOUR_AXES),
    "FluxTransformer2DModel": Entry(lambda d: layouts.flux(d, pooled_projections=d.pooled())),
    "Ideogram4Transformer2DModel": Entry(
        layouts.ideogram, adaln_dim=WIDTH, llm_features_dim=TEXT_DIM, mrope_section=(4, 2, 2)
    ),
    "Krea2Transformer2DModel": Entry(
        lambda d: d.masked(
            d.tokens(),
            timestep=d.time(1),
            encoder_hidden_states=d.normal(d.length, 3, TEXT_DIM),
            position_ids=layouts.text_then_image(d),
        ),
        text_hidden_dim=TEXT_DIM,
        num_text_layers=3,
        text_num_attention_heads=3,
        text_num_key_value_heads=3,
        text_intermediate_size=64,
    ),
    "LongCatImageTransformer2DModel": Entry(layouts.flux),
    "MiniMaxH3ImageTransformer2DModel": Entry(
        lambda d: {**layouts.minimax(d, image=d.patches, text=d.length), "pdd_step_index": 0},
        rope_freq_dim=2,
    ),
    "NucleusMoEImageTransformer2DModel": Entry(
        lambda d: {**layouts.qwen(d), "img_shapes": [(1, d.rows, d.columns)] * d.batch},
        out_channels=CHANNELS // 4,
        num_layers=6,  # The fourth and fifth have experts.
        mlp_ratio=6.0,  # Two thirds of this width is rounded down to a multiple of 128.
        num_experts=4,
        moe_intermediate_dim=WIDTH,
        capacity_factors=2.0,
    ),
    "OvisImageTransformer2DModel": Entry(layouts.flux),
    "QwenImage21Transformer2DModel": Entry(
        lambda d: layouts.qwen(d, img_mask=d.each([False] * d.length + [True] * (d.patches // 4)))
    ),
    "QwenImageTransformer2DModel": Entry(layouts.qwen, out_channels=CHANNELS // 4),
    # Video.
    "AllegroTransformer3DModel": Entry(layouts.masked_video),
    "AnyFlowFARTransformer3DModel": Entry(
        lambda d: layouts.anyflow(d, chunk_partition=[1] * d.frames)
    ),
    "AnyFlowTransformer3DModel": Entry(layouts.anyflow),
    "ChronoEditTransformer3DModel": Entry(layouts.video),
    "CogVideoXTransformer3DModel": Entry(layouts.cogvideo, use_rotary_positional_embeddings=True),
    "ConsisIDTransformer3DModel": Entry(layouts.cogvideo, use_rotary_positional_embeddings=True),
    "Cosmos3OmniTransformer": Entry(
        layouts.cosmos3,
        batch=1,
        latent_channel=CHANNELS,
        patch_latent_dim=4 * CHANNELS,
        rope_axes_dim=(4, 2, 2),
    ),
    "CosmosTransformer3DModel": Entry(
        layouts.video, adaln_lora_dim=16, max_size=(8, 32, 32), concat_padding_mask=False
    ),
    "EasyAnimateTransformer3DModel": Entry(layouts.video, patch_size=2),
    "HeliosTransformer3DModel": Entry(layouts.video),
    "HunyuanVideo15Transformer3DModel": Entry(
        lambda d: d.masked(
            d.video(),
            encoder_hidden_states_2=d.text(),
            encoder_attention_mask_2=d.mask(),
            image_embeds=d.normal(3, TEXT_DIM),
        ),
        patch_size=2,
        image_embed_dim=TEXT_DIM,
        text_embed_2_dim=TEXT_DIM,
    ),
    "HunyuanVideoFramepackTransformer3DModel": Entry(
        layouts.framepack,
        has_clean_x_embedder=True,
        has_image_proj=True,
        image_proj_dim=TEXT_DIM,
    ),
    "HunyuanVideoTransformer3DModel": Entry(layouts.hunyuan_video),
    "Kandinsky5Transformer3DModel": Entry(
        lambda d: layouts.kandinsky(d, text_rope_pos=torch.arange(d.length))
    ),
    "Kandinsky6SRTransformer3DModel": Entry(
        lambda d: d.call(d.normal(d.frames, 8, 8, 2 * CHANNELS + 1), encoder_hidden_states=None)
    ),
    "Kandinsky6Transformer3DModel": Entry(
        lambda d: layouts.kandinsky(d, audio_hidden_states=d.normal(3 * d.frames, CHANNELS)),
        visual_cond=False,
        in_audio_dim=CHANNELS,
        out_audio_dim=CHANNELS,
    ),
    "KandinskyS2VTransformer3DModel": Entry(
        layouts.kandinsky_speech, batch=1, in_audio_dim=TEXT_DIM, audio_inject_layers=(0, 1)
    ),
    "LatteTransformer3DModel": Entry(
        lambda d: d.call(d.normal(CHANNELS, 3, d.height, d.width)),
        patch_size=2,
        video_length=3,
        norm_type="ada_norm_single",
    ),
    "LTX2VideoTransformer3DModel": Entry(
        lambda d: layouts.ltx(
            d,
            audio_hidden_states=d.normal(3 * d.frames, CHANNELS),
            audio_encoder_hidden_states=d.text(),
            audio_num_frames=3 * d.frames,
        ),
        **_LTX_AUDIO,
    ),
    "LTXVideoTransformer3DModel": Entry(layouts.ltx),
    "MiniMaxH3Transformer3DModel": Entry(
        lambda d: {
            **layouts.minimax(d, video=d.patches, text=d.length, audio=3 * d.frames),
            "audio_hidden_states": d.normal(3 * d.frames, CHANNELS),
        },
        rope_freq_dim=2,
    ),
    "MochiTransformer3DModel": Entry(
        layouts.masked_video,
        num_layers=3,  # The last has no text output.
        num_attention_heads=3,  # Its feed-forward is 8/3 as wide.
    ),
    "MotifVideoTransformer3DModel": Entry(layouts.masked_video),
    "PAN2Transformer3DModel": Entry(layouts.video),
    "SanaVideoTransformer3DModel": Entry(layouts.masked_video),
    "SanaWMLTX2RefinerTransformer3DModel": Entry(layouts.sana_refiner, **_LTX_AUDIO),
    "SanaWMTransformer3DModel": Entry(
        lambda d: d.masked(
            d.normal(CHANNELS, *d.grid),
            timestep=d.time()[:, None, None].repeat(1, 1, d.frames),
            encoder_hidden_states=d.text()[:, None],
        ),
        num_layers=4,
        softmax_every_n=2,
        linear_head_dim=HEAD_DIM,
    ),
    "SkyReelsV2Transformer3DModel": Entry(layouts.video),
    "WanAnimate2Transformer3DModel": Entry(
        layouts.wan_reference, in_dim=2 * CHANNELS, text_len=40, use_img_emb=False
    ),
    "WanAnimateTransformer3DModel": Entry(
        lambda d: d.call(
            d.video(2 * CHANNELS + 4),
            pose_hidden_states=d.video()[:, :, 1:],
            face_pixel_values=d.normal(3, 4 * d.frames - 7, 8, 8),
        ),
        in_channels=2 * CHANNELS + 4,
        image_dim=None,
        motion_encoder_channel_sizes={"4": 16, "8": 16},
        motion_encoder_size=8,
        face_encoder_num_heads=HEADS,
        inject_face_latents_blocks=1,
        **alike(16, "motion_style_dim motion_dim motion_encoder_dim face_encoder_hidden_dim"),
    ),
    "WanTransformer3DModel": Entry(layouts.video),
    "WanVACETransformer3DModel": Entry(
        lambda d: d.call(d.video(), control_hidden_states=d.video()),
        num_layers=3,
        vace_layers=[0, 1, 2],  # The first has a projection of its own.
        vace_in_channels=CHANNELS,
    ),
    # Sound.
    "AceStepTransformer1DModel": Entry(
        lambda d: d.call(
            d.tokens(), timestep=d.time(1), timestep_r=d.time(0.5), context_latents=d.tokens()
        ),
        num_hidden_layers=4,  # Every other one has a sliding window.
        in_channels=2 * CHANNELS,
        audio_acoustic_hidden_dim=CHANNELS,
        encoder_hidden_size=TEXT_DIM,
        sliding_window=4,
    ),
    "LongCatAudioDiTTransformer": Entry(
        lambda d: d.masked(d.tokens(), timestep=d.time(1), latent_cond=d.tokens()),
        dit_dim=WIDTH,
        dit_depth=2,
        dit_heads=HEADS,
        dit_text_dim=TEXT_DIM,
        latent_dim=CHANNELS,
    ),
    "MiniMaxMusic3RVQDepthDecoder": Entry(
        lambda d: {"inputs_embeds": d.normal(d.frames, WIDTH)}, audio_vocab_size=64
    ),
    "MiniMaxMusic3Transformer1DModel": Entry(
        lambda d: d.call(d.audio(), timestep=d.time(1), encoder_hidden_states=d.tokens()),
        rotary_dim=8,
    ),
    "StableAudio3DiTModel": Entry(
        lambda d: d.masked(d.audio(), timestep=d.time(1), global_hidden_states=d.pooled()),
        io_channels=CHANNELS,
        embed_dim=128,  # It rotates at least 32 channels of a head.
        cond_token_dim=TEXT_DIM,
        global_cond_dim=TEXT_DIM,
        local_add_cond_dim=CHANNELS,
        num_memory_tokens=4,
    ),
    "StableAudioDiTModel": Entry(
        lambda d: d.call(
            d.audio(),
            timestep=d.time(1),
            global_hidden_states=d.normal(1, TEXT_DIM),
            rotary_embedding=embeddings.get_1d_rotary_pos_embed(
                HEAD_DIM // 2, d.patches + 1, use_real=True, repeat_interleave_real=False
            ),
        ),
        num_key_value_attention_heads=1,
        global_states_input_dim=TEXT_DIM,
        cross_attention_input_dim=TEXT_DIM,
    ),
    "T5FilmDecoder": Entry(
        lambda d: {
            "encodings_and_masks": [(d.text(WIDTH), d.mask())],
            "decoder_input_tokens": d.tokens(),
            "decoder_noise_time": d.time(1),
        },
        input_dims=CHANNELS,
        d_model=WIDTH,
        d_kv=HEAD_DIM,
        d_ff=2 * WIDTH,
    ),
    # Embeddings, proteins, and parts of a UNet.
    "DreamLiteTransformer2DModel": Entry(layouts.masked_image, **_UNET_PART),
    "DualTransformer2DModel": Entry(
        lambda d: d.call(d.image(), encoder_hidden_states=d.normal(77 + 257, TEXT_DIM)),
        **_UNET_PART,
    ),
    "PriorTransformer": Entry(
        lambda d: d.call(
            d.pooled(), proj_embedding=d.pooled(), encoder_hidden_states=d.normal(7, TEXT_DIM)
        ),
        embedding_dim=TEXT_DIM,
        num_embeddings=7,
    ),
    "RFD4ProteinaTransformer": Entry(
        layouts.protein,
        nlayers=2,
        feats_seq=("xt_bb_ca", "xt_local_latents"),
        feats_cond_seq=("time_emb_bb_ca", "time_emb_local_latents"),
        feats_pair_repr=("xt_bb_ca_pair_dists",),
        nheads=HEADS,
        update_pair_repr_every_n=1,
        **alike(WIDTH, "token_dim dim_cond pair_repr_dim t_emb_dim tri_mult_c"),
    ),
    "Transformer2DModel": Entry(layouts.masked_image, caption_channels=None, **_UNET_PART),
    "TransformerTemporalModel": Entry(
        lambda d: {"hidden_states": d.frames_first().flatten(0, 1), "num_frames": d.frames},
        cross_attention_dim=None,
        norm_num_groups=4,
    ),
}
