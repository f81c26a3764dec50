"""Inputs for the zoo's models: one seeded source of tensors, and the layouts that models share."""

import torch
from diffusers.models import embeddings
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

HEADS, HEAD_DIM = 2, 16
WIDTH = HEADS * HEAD_DIM
CHANNELS = 16
TEXT_DIM = 48
# Frames, latent height, latent width and prompt length. The token counts also differ after
# Z-Image has padded them to a multiple of 32.
SIZES = ((2, 8, 12, 7), (3, 12, 16, 11), (4, 20, 16, 37))


class Draw:
    """Random tensors of one of SIZES. Models that take tokens get one for each 2 x 2 patch."""

    def __init__(self, size, batch):
        self.generator = torch.Generator().manual_seed(size)
        self.batch = batch
        self.frames, self.height, self.width, self.length = SIZES[size]
        self.rows, self.columns = self.height // 2, self.width // 2
        self.patches = self.rows * self.columns
        self.grid = (self.frames, self.rows, self.columns)
        self.video_patches = self.frames * self.patches

    def normal(self, *shape):
        return torch.randn(self.batch, *shape, generator=self.generator)

    def integers(self, high, *shape):
        return torch.randint(high, (self.batch, *shape), generator=self.generator)

    def each(self, value):
        return torch.stack([torch.as_tensor(value)] * self.batch)

    def image(self, channels=CHANNELS):
        return self.normal(channels, self.height, self.width)

    def video(self, channels=CHANNELS):
        return self.normal(channels, self.frames, self.height, self.width)

    def frames_first(self):
        return self.normal(self.frames, CHANNELS, self.height, self.width)

    def channels_last(self, channels=CHANNELS):
        return self.normal(self.frames, self.height, self.width, channels)

    def tokens(self, channels=CHANNELS):
        return self.normal(self.patches, channels)

    def audio(self):
        return self.normal(CHANNELS, self.patches)

    def text(self, dim=TEXT_DIM):
        return self.normal(self.length, dim)

    def pooled(self):
        return self.normal(TEXT_DIM)

    def mask(self):
        """The first prompt is full, and each later one two tokens shorter."""
        return torch.arange(self.length) < self.length - 2 * torch.arange(self.batch)[:, None]

    def time(self, scale=1000):
        return scale * torch.linspace(0.75, 0.25, self.batch)

    def call(self, latents, **more):
        """The three arguments that most models take, and more. None leaves one out."""
        usual = {"encoder_hidden_states": self.text(), "timestep": self.time()}
        given = {"hidden_states": latents, **usual, **more}
        return {name: value for name, value in given.items() if value is not None}

    def masked(self, latents, **more):
        return self.call(latents, encoder_attention_mask=self.mask(), **more)


def positions(*sides):
    """The coordinates of every cell of a grid, one cell a row."""
    return torch.cartesian_prod(*map(torch.arange, sides))


def text_then_image(d):
    return torch.cat([positions(d.length, 1, 1), positions(1, d.rows, d.columns)])


def image(d):
    return d.call(d.image())


def masked_image(d):
    return d.masked(d.image())


def video(d):
    return d.call(d.video())


def masked_video(d):
    return d.masked(d.video())


def anyflow(d, **more):
    time = d.time()[:, None].repeat(1, d.frames)
    return d.call(d.frames_first(), timestep=time, r_timestep=time / 2, **more)


def flux(d, axes=3, **more):
    return d.call(
        d.tokens(),
        timestep=d.time(1),
        img_ids=positions(1, d.rows, d.columns, *[1] * (axes - 3)).float(),
        txt_ids=positions(*[1] * (axes - 1), d.length).float(),
        **more,
    )


def qwen(d, **more):
    return d.call(
        d.tokens(),
        timestep=d.time(1),
        encoder_hidden_states_mask=d.mask(),
        img_shapes=[[(1, d.rows, d.columns)]] * d.batch,
        **more,
    )


def cogview(d, **more):
    size = d.each([8.0 * d.height, 8.0 * d.width])
    return d.call(
        d.image(), **{"original_size": size, "target_size": size, "crop_coords": 0 * size, **more}
    )


def cogvideo(d):
    rotary = embeddings.get_3d_rotary_pos_embed(
        HEAD_DIM, ((0, 0), d.grid[1:]), d.grid[1:], d.frames
    )
    return d.call(d.frames_first(), image_rotary_emb=rotary)


def hunyuan_dit(d):
    """Its prompts have the lengths that its config gives."""
    rotary = embeddings.get_2d_rotary_pos_embed(
        HEAD_DIM, ((0, 0), d.grid[1:]), d.grid[1:], output_type="pt"
    )
    return d.call(
        d.image(),
        encoder_hidden_states=d.normal(7, TEXT_DIM),
        text_embedding_mask=d.each([1] * 6 + [0]),
        encoder_hidden_states_t5=d.normal(5, TEXT_DIM),
        text_embedding_mask_t5=d.each([1] * 4 + [0]),
        image_rotary_emb=rotary,
    )


def hunyuan_video(d, **more):
    return d.masked(d.video(), pooled_projections=d.pooled(), guidance=d.each(3500.0), **more)


def framepack(d):
    history = {}
    for name, frames in {"clean": 1, "history_2x": 2, "history_4x": 4}.items():
        history[f"latents_{name}"] = d.normal(CHANNELS, frames, d.height, d.width)
        history[f"indices_latents_{name}"] = torch.arange(frames) + frames
    return hunyuan_video(
        d, image_embeds=d.normal(3, TEXT_DIM), indices_latents=torch.arange(d.frames) + 8, **history
    )


def ltx(d, **more):
    latents = d.normal(d.video_patches, CHANNELS)
    return d.masked(latents, num_frames=d.frames, height=d.rows, width=d.columns, **more)


def kandinsky(d, **more):
    return d.call(
        d.channels_last(),
        pooled_projections=d.pooled(),
        visual_rope_pos=[torch.arange(side) for side in d.grid],
        **more,
    )


def kandinsky_speech(d):
    def frame(index, rows=d.rows, columns=d.columns):
        return [torch.tensor([index]), torch.arange(rows), torch.arange(columns)]

    return kandinsky(
        d,
        text_rope_pos=torch.arange(d.length),
        audio_hidden_states=d.normal(2 * d.frames, TEXT_DIM),
        audio_rope_pos=torch.arange(2 * d.frames) // 2,
        reference_hidden_states=d.normal(1, d.height, d.width, CHANNELS),
        reference_rope_pos=frame(40),
        memory_hidden_states=[d.normal(k, 4 * k, 4 * k, CHANNELS) for k in (4, 2, 1)],
        memory_rope_pos=[frame(index, 2, 2) for index in range(3)],
    )


def ideogram(d):
    length = d.length + d.patches
    return d.call(
        d.normal(length, CHANNELS),
        encoder_hidden_states=d.normal(length, TEXT_DIM),
        timestep=d.time(1),
        position_ids=d.each(text_then_image(d)),
        segment_ids=d.each([1] * length),
        indicator=d.each([3] * d.length + [2] * d.patches),  # The codes of text and image.
    )


def minimax(d, **counts):
    """One packed sequence of several modalities, whose tags are their places in `counts`."""
    tags = torch.arange(len(counts)).repeat_interleave(torch.tensor(list(counts.values())))
    return d.call(
        d.tokens(4 * CHANNELS),
        timestep=torch.tensor([0.75, 0.25]),
        timestep_indices=tags % 2,
        token_tags=tags,
        position_ids=positions(len(tags), d.rows, d.columns)[: len(tags)].float(),
        **{f"{name}_indices": torch.where(tags == tag)[0] for tag, name in enumerate(counts)},
    )


def cosmos3(d):
    length = d.length + d.video_patches
    video = torch.arange(d.length, length)
    return {
        "input_ids": d.integers(64, d.length)[0],
        "text_indexes": torch.arange(d.length),
        "position_ids": torch.cat([positions(d.length, 1, 1), positions(*d.grid) + d.length]).T,
        "und_len": d.length,
        "sequence_length": length,
        "vision_tokens": [d.video()],
        "vision_token_shapes": [d.grid],
        "vision_sequence_indexes": video,
        "vision_mse_loss_indexes": video,
        "vision_timesteps": d.time().repeat(d.video_patches),
        "vision_noisy_frame_indexes": [torch.arange(d.frames)],
    }


def omnigen(d):
    length = d.length + 1 + d.patches  # The timestep is a token too.
    return d.call(
        d.image(),
        encoder_hidden_states=None,
        timestep=d.time(1),
        input_ids=d.integers(64, d.length),
        input_img_latents=[],
        input_image_sizes={},
        attention_mask=torch.ones(d.batch, length, length).tril(),
        position_ids=d.each(torch.arange(length)),
    )


def sana_refiner(d):
    angles = d.normal(d.video_patches, WIDTH // 2).repeat_interleave(2, dim=-1)
    return d.masked(
        d.normal(d.video_patches, CHANNELS),
        timestep=d.time()[:, None].repeat(1, d.video_patches),
        video_rotary_emb=(angles.cos(), angles.sin()),
    )


def wan_reference(d):
    """The pass over the reference video, in which each block writes to the cache it is given."""
    return d.call(
        list(d.video()),
        encoder_hidden_states=list(d.text()),
        condition_latents=list(d.video()),
        kv_cache=WanAnimate2KVCache(2),
        kv_cache_mode="extract",
        seq_len=d.video_patches,
        offset_grid_sizes=d.each(d.grid),
    )


def protein(d):
    real = d.mask()
    return {
        "bb_ca": d.text(3),
        "local_latents": d.text(32),
        "bb_ca_time": d.time(1),
        "local_latents_time": d.time(1),
        "padding_mask": real,
        "conditioning": {
            "is_in_context_conditioning": torch.zeros_like(real),
            "supports_local_latent": real,
        },
    }
