"""Train the bundled video model: a small Wan pipeline, on clips of one moving shape.

    python -m scripts.train_demo_video --out optpipe/demo_video --sheet sheet.png

It trains for two minutes, which suits an H100, and then judges the clips that it generates.
"""

import argparse
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import (
    AutoencoderKLWan,
    FlowMatchEulerDiscreteScheduler,
    WanPipeline,
    WanTransformer3DModel,
)
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify, unpatchify
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from .shapes import (
    CHOICES,
    FRAMES,
    SCENES,
    SIZE,
    WORDS,
    Renderer,
    judge,
    loose_prompt,
    prompt_for,
)
from .training import Budget, fit

LATENT_CHANNELS, TEXT_WIDTH = 8, 64
TEXT_TOKENS, PIPELINE_TEXT_TOKENS = 16, 512
PROMPTS_PER_SCENE = 64
SHIFT = 5.0  # Where the shape goes is settled while the latents are still nine tenths noise.


def make_tokenizer() -> PreTrainedTokenizerFast:
    vocabulary = {word: index for index, word in enumerate(("<pad>", "</s>", "<unk>", *WORDS))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), normalizers.Replace(Regex(r"[\W_]+"), " ")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def tokenize(tokenizer: PreTrainedTokenizerFast, prompts: list[str]) -> tuple[Tensor, Tensor]:
    tokens = tokenizer(prompts, padding="max_length", max_length=TEXT_TOKENS, return_tensors="pt")
    return tokens.input_ids, tokens.attention_mask


def train_text_encoder(tokenizer: PreTrainedTokenizerFast, prompts: list[str]) -> UMT5EncoderModel:
    """Every token learns to tell what its prompt names. This takes a CPU a few seconds."""
    config = UMT5Config(
        vocab_size=len(tokenizer),
        d_model=TEXT_WIDTH,
        d_kv=32,
        d_ff=128,
        num_layers=1,
        num_heads=2,
        dropout_rate=0.0,
    )
    encoder, heads = UMT5EncoderModel(config), nn.Linear(TEXT_WIDTH, sum(map(len, CHOICES)))
    ids, mask = tokenize(tokenizer, prompts)
    names = torch.tensor(tokenizer.convert_tokens_to_ids([n for names in CHOICES for n in names]))
    is_named = (ids[:, :, None] == names).any(1, keepdim=True).float()
    optimizer = torch.optim.Adam([*encoder.parameters(), *heads.parameters()], 5e-3)
    for _ in range(250):
        rows = torch.randint(len(prompts), (32,))
        logits = heads(encoder(ids[rows], mask[rows]).last_hidden_state)
        errors = functional.binary_cross_entropy_with_logits(
            logits, is_named[rows].expand_as(logits), reduction="none"
        )
        loss = errors[mask[rows].bool()].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"UMT5EncoderModel: {loss.item():.5f}", flush=True)
    return encoder.eval().requires_grad_(False)


def make_vae() -> AutoencoderKLWan:
    """Wan 2.2's kind: its patches and shortcuts make it quick to train."""
    vae = AutoencoderKLWan(
        base_dim=32,
        z_dim=LATENT_CHANNELS,
        dim_mult=[1, 1, 1],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        latents_mean=[0.0] * LATENT_CHANNELS,
        latents_std=[1.0] * LATENT_CHANNELS,
    )
    for name, parameter in vae.named_parameters():
        if ".conv2." in name or ".proj." in name:  # Each residual block starts as the identity.
            nn.init.zeros_(parameter)
    nn.init.constant_(vae.quant_conv.bias[LATENT_CHANNELS:], -6)  # Little noise to begin with.
    return vae


def in_two_chunks(network: nn.Module, clips: Tensor, **for_first: bool) -> Tensor:
    """The first frame and then all others: what the VAE's five chunks give, in fewer launches."""
    cache = [None] * sum(isinstance(module, nn.Conv3d) for module in network.modules())
    first = network(clips[:, :, :1], feat_cache=cache, feat_idx=[0], **for_first)
    return torch.cat([first, network(clips[:, :, 1:], feat_cache=cache, feat_idx=[0])], dim=2)


def encode(vae: AutoencoderKLWan, clips: Tensor) -> DiagonalGaussianDistribution:
    features = in_two_chunks(vae.encoder, patchify(2 * clips - 1, 2))
    return DiagonalGaussianDistribution(vae.quant_conv(features).float())


def decode(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    patches = in_two_chunks(vae.decoder, vae.post_quant_conv(latents), first_chunk=True)
    return unpatchify(patches, 2).float() / 2 + 0.5


def train_vae(vae: AutoencoderKLWan, render: Renderer, batch: int, budget: Budget) -> None:
    device = vae.device

    def loss_of_batch() -> Tensor:
        clips = render(torch.randint(len(SCENES), (batch,), device=device))
        posterior = encode(vae, clips)
        error = decode(vae, posterior.sample()) - clips
        is_lit = (clips.amax(1) > 0.5).float()
        weight = 1 + 3 * functional.max_pool2d(is_lit, 5, stride=1, padding=2)[:, None]
        divergence = posterior.mean**2 + posterior.var - 1 - posterior.logvar
        return (weight * (0.5 * error.abs() + 4 * error**2)).mean() + 2e-4 * divergence.mean()

    fit(vae, loss_of_batch, 3e-3, budget)


def encode_clips(vae: AutoencoderKLWan, render: Renderer, per_scene: int) -> Tensor:
    """Normalized latents, with the scenes in turn. Their statistics go in the VAE's config."""
    scenes = torch.arange(len(SCENES), device=vae.device)
    means, variances = [], []
    for _ in range(per_scene):
        clips = render(scenes)
        with torch.autocast(scenes.device.type, torch.bfloat16, enabled=scenes.is_cuda):
            posterior = encode(vae, clips)
        means.append(posterior.mean)
        variances.append(posterior.var)
    error = functional.mse_loss(vae.decode(posterior.mean).sample / 2 + 0.5, clips)
    print(f"The VAE restores clips at {-10 * error.log10().item():.1f} dB", flush=True)

    latents, axes = torch.cat(means), (0, 2, 3, 4)
    mean = latents.mean(axes, keepdim=True)
    std = (latents.var(axes, keepdim=True) + torch.cat(variances).mean(axes, keepdim=True)).sqrt()
    vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
    return (latents - mean) / std


def make_transformer() -> WanTransformer3DModel:
    transformer = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=32,
        in_channels=LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        text_dim=TEXT_WIDTH,
        freq_dim=128,
        ffn_dim=512,
        num_layers=6,
    )
    for layer in (transformer.proj_out, transformer.condition_embedder.time_proj):
        nn.init.zeros_(layer.weight)
        nn.init.zeros_(layer.bias)
    for block in transformer.blocks:
        # Rotary positions are the only ones. A bias that queries and keys share makes attention
        # depend on them from the first step.
        nn.init.normal_(block.attn1.to_q.bias)
        block.attn1.to_k.bias.data.copy_(block.attn1.to_q.bias.data)
        for norm in (
            block.attn1.norm_q,
            block.attn1.norm_k,
            block.attn2.norm_q,
            block.attn2.norm_k,
        ):
            nn.init.constant_(norm.weight, 1.4)
    return transformer


def predict(
    transformer: WanTransformer3DModel, mask: Tensor, length: Tensor, *inputs: Tensor
) -> Tensor:
    """The velocity as if each row's text were padded to `length` tokens.

    Wan attends to its padding, which is all zeros. A bias lets a few such tokens count as many.
    """
    used = mask.sum(1, keepdim=True)
    bias = ((1 - mask) * ((length - used) / (TEXT_TOKENS - used)).log())[:, None, None]

    def with_bias(_: nn.Module, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return *arguments[:2], bias

    hooks = [block.attn2.register_forward_pre_hook(with_bias) for block in transformer.blocks]
    velocity = transformer(*inputs).sample
    for hook in hooks:
        hook.remove()
    return velocity.float()


def train_transformer(
    transformer: WanTransformer3DModel,
    latents: Tensor,
    texts: Tensor,
    masks: Tensor,
    batch: int,
    budget: Budget,
) -> None:
    """Flow matching. Latents and texts both take the scenes in turn; the last text is empty."""
    device = latents.device

    def uniform() -> Tensor:
        return torch.rand(batch, device=device)

    def loss_of_batch() -> Tensor:
        clip = torch.randint(len(latents), (batch,), device=device)
        wording = torch.randint(PROMPTS_PER_SCENE, (batch,), device=device)
        text = wording * len(SCENES) + clip % len(SCENES)
        text = text.masked_fill(uniform() < 0.1, len(texts) - 1)  # For CFG.
        # Half of the rows get less padding, as with a smaller `max_sequence_length`.
        length = (TEXT_TOKENS * (10 * uniform()).exp2()).clamp(max=PIPELINE_TEXT_TOKENS)[:, None]
        share = uniform()
        sigma = SHIFT * share / (1 + (SHIFT - 1) * share)
        clean = latents[clip]
        velocity = torch.randn_like(clean) - clean
        noisy = clean + sigma.view(-1, 1, 1, 1, 1) * velocity
        predicted = predict(transformer, masks[text], length, noisy, 1000 * sigma, texts[text])
        return functional.mse_loss(predicted, velocity)

    fit(transformer, loss_of_batch, 3e-3, budget)


def evaluate(folder: Path, device: torch.device, sheet: Path | None) -> None:
    """Judge a clip of each scene from the saved pipeline, or a few of them on a CPU."""
    on_gpu = device.type == "cuda"
    pipe = WanPipeline.from_pretrained(folder, dtype=torch.float16 if on_gpu else torch.float32)
    pipe.to(device).set_progress_bar_config(disable=True)
    scenes = SCENES if on_gpu else SCENES[::21]
    columns = []
    for guidance in (1.0, 2.0, 4.0):
        clips = pipe(
            [prompt_for(*scene) for scene in scenes],
            height=SIZE,
            width=SIZE,
            num_frames=FRAMES,
            num_inference_steps=20,
            guidance_scale=guidance,
            generator=torch.Generator().manual_seed(0),
            output_type="pt",
        ).frames
        colour, shape, direction = (np.array([*map(judge, clips)]) == np.array(scenes)).mean(0)
        print(
            f"Guidance {guidance:g}: colour {colour:.0%}, shape {shape:.0%}, "
            f"direction {direction:.0%} of {len(scenes)} clips",
            flush=True,
        )
        columns.append(clips[:: 3 if on_gpu else 1, ::4].float().cpu())
    if sheet:  # A row for each scene, and five frames for each guidance.
        tiles = functional.pad(torch.cat(columns, dim=1), (0, 1, 0, 1), value=1)
        pixels = tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
        Image.fromarray((255 * pixels).round().byte().numpy()).save(sheet)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the bundled video model.")
    parser.add_argument("--out", type=Path, required=True, help="the pipeline's folder")
    parser.add_argument("--sheet", type=Path, help="a PNG file for frames of generated clips")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=120, help="for all of the training")
    parser.add_argument("--steps", type=int, default=20_000, help="the most for each network")
    parser.add_argument("--batch", type=int, default=192, help="the VAE's is 24 times smaller")
    parser.add_argument("--clips", type=int, default=160, help="of each scene")
    parser.add_argument("--vae", type=Path, help="the VAE of an earlier run, to train none")
    parser.add_argument("--eager", action="store_true", help="use no CUDA graphs")
    options = parser.parse_args()
    start, device = time.monotonic(), torch.device(options.device)

    def budget(share: float) -> Budget:
        return Budget(start + options.seconds, share, options.steps, not options.eager)

    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(min(torch.get_num_threads(), 4))  # More only slow such small layers.
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each shape, slowly.
    tokenizer, render = make_tokenizer(), Renderer(device)
    prompts = [*map(loose_prompt, SCENES * PROMPTS_PER_SCENE), ""]
    text_encoder = train_text_encoder(tokenizer, prompts)
    ids, masks = tokenize(tokenizer, prompts)
    texts = text_encoder(ids, masks).last_hidden_state * masks[:, :, None]

    vae = make_vae().to(device)
    if options.vae:
        vae.load_state_dict(AutoencoderKLWan.from_pretrained(options.vae).state_dict())
        vae.eval().requires_grad_(False)
    else:
        train_vae(vae, render, max(options.batch // 24, 1), budget(0.45))
    latents = encode_clips(vae, render, options.clips)
    vae.half().save_pretrained(options.out / "vae")  # Now, so that --vae can go on from here.

    transformer = make_transformer().to(device)
    train_transformer(
        transformer, latents, texts.to(device), masks.to(device).float(), options.batch, budget(1)
    )
    WanPipeline(
        tokenizer=tokenizer,
        text_encoder=text_encoder.half(),
        vae=vae,
        scheduler=FlowMatchEulerDiscreteScheduler(shift=SHIFT),
        transformer=transformer.half(),
    ).save_pretrained(options.out)
    print(f"Saved {options.out} after {time.monotonic() - start:.0f} s", flush=True)
    evaluate(options.out, device, options.sheet)


if __name__ == "__main__":
    main()
