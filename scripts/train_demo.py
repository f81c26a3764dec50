"""Train the bundled demo model: a small VAE and a small DiT on procedurally drawn shapes.

    python scripts/train_demo.py optpipe/demo

The defaults take about two minutes on an H200. It runs on a CPU too, for hours.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch
from diffusers import AutoencoderKL, DDIMScheduler, DiTPipeline, DiTTransformer2DModel
from torch import Tensor, nn
from torch.nn import functional

SIZE = 64
COLOURS = {
    "red": (0.90, 0.15, 0.15),
    "green": (0.15, 0.75, 0.25),
    "blue": (0.20, 0.40, 0.95),
    "yellow": (0.95, 0.85, 0.15),
}
SHAPES = ("circle", "square", "triangle", "cross", "ring")
NAMES = [f"{colour} {shape}" for shape in SHAPES for colour in COLOURS]


def draw(labels: Tensor, palette: Tensor) -> Tensor:
    """Pictures in -1..1 of each label's shape, at a random place, size and tilt."""

    def uniform(low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(len(labels), 1, 1, device=labels.device)

    axis = torch.linspace(-1, 1, SIZE, device=labels.device)
    across, down = axis[None, :] - uniform(-0.2, 0.2), axis[:, None] - uniform(-0.2, 0.2)
    tilt, radius = uniform(-0.3, 0.3), uniform(0.5, 0.7)
    x = (across * tilt.cos() - down * tilt.sin()) / radius
    y = (across * tilt.sin() + down * tilt.cos()) / radius
    round_distance = torch.hypot(x, y)
    far, near = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    signed_distances = torch.stack(
        [
            round_distance - 0.95,
            far - 0.8,
            torch.maximum(y, 0.866 * x.abs() - 0.5 * y) - 0.56,
            torch.maximum(far - 1, near - 0.3),
            (round_distance - 0.78).abs() - 0.22,
        ],
        dim=1,
    )
    shape = (labels // len(COLOURS)).view(-1, 1, 1, 1)
    distance = signed_distances.take_along_dim(shape, dim=1)
    cover = (0.5 - distance * radius[:, None] * SIZE / 2).clamp(0, 1)
    background = (uniform(0.08, 0.25) + uniform(-0.06, 0.06) * axis[:, None])[:, None]
    colour = palette[labels % len(COLOURS)][:, :, None, None] * uniform(0.9, 1.0)[:, None]
    return 2 * (cover * colour + (1 - cover) * background) - 1


def fit(model: nn.Module, loss_of_batch: Callable[[], Tensor], steps: int, peak: float) -> None:
    """AdamW with a cosine schedule. On a GPU the step is one CUDA graph: it is launch-bound."""
    device = next(model.parameters()).device
    on_gpu = device.type == "cuda"
    rate = torch.tensor(0.0, device=device)
    optimizer = torch.optim.AdamW(
        model.parameters(), rate, (0.9, 0.99), weight_decay=0, fused=on_gpu, capturable=on_gpu
    )
    latest_loss = torch.zeros((), device=device)

    def train_once() -> None:
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            loss = loss_of_batch()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        latest_loss.copy_(loss.detach())

    advance = train_once
    if on_gpu:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                train_once()
        with torch.cuda.graph(graph, stream=stream):
            train_once()
        advance = graph.replay
    for step in range(1, steps + 1):
        rate.fill_(peak * min(step / 200, 1) * (1 + math.cos(math.pi * step / steps)) / 2)
        advance()
        if step % max(steps // 5, 1) == 0:
            print(f"{type(model).__name__} step {step}: loss {latest_loss.item():.5f}", flush=True)
    model.eval().requires_grad_(False)


def random_labels(count: int, device: torch.device) -> Tensor:
    return torch.randint(len(NAMES), (count,), device=device)


def train_vae(palette: Tensor, steps: int, batch: int) -> AutoencoderKL:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 32, 48),
        norm_num_groups=8,
        sample_size=SIZE,
    ).to(palette.device)

    def loss_of_batch() -> Tensor:
        pictures = draw(random_labels(batch, palette.device), palette)
        posterior = vae.encode(pictures).latent_dist
        restored = vae.decode(posterior.sample()).sample.float()
        error = functional.l1_loss(restored, pictures) + functional.mse_loss(restored, pictures)
        return error + 1e-6 * posterior.kl().mean()

    fit(vae, loss_of_batch, steps, peak=2e-3)
    latents = vae.encode(draw(random_labels(256, palette.device), palette)).latent_dist.mean
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 4))
    return vae


def train_dit(
    vae: AutoencoderKL, scheduler: DDIMScheduler, palette: Tensor, steps: int, batch: int
) -> DiTTransformer2DModel:
    device = palette.device
    config = {
        "num_layers": 5,
        "num_attention_heads": 4,
        "attention_head_dim": 32,
        "sample_size": SIZE // 4,
        "out_channels": 4,
    }
    dit = DiTTransformer2DModel(**config).to(device)
    for block in dit.transformer_blocks:
        block.norm1.emb = dit.transformer_blocks[0].norm1.emb  # One embedder, as in the paper.
        nn.init.zeros_(block.norm1.linear.weight)
        nn.init.zeros_(block.norm1.linear.bias)
    embedder = dit.transformer_blocks[0].norm1.emb.class_embedder
    embedder.dropout_prob = 0  # Labels are dropped below, for all blocks at once.

    all_labels = random_labels(min(steps, 256) * batch, device)
    all_latents = vae.config.scaling_factor * torch.cat(
        [vae.encode(draw(labels, palette)).latent_dist.mean for labels in all_labels.split(batch)]
    )
    signal_share = scheduler.alphas_cumprod.to(device)

    def loss_of_batch() -> Tensor:
        chosen = torch.randint(len(all_labels), (batch,), device=device)
        dropped = torch.rand(batch, device=device) < 0.1
        labels = all_labels[chosen].masked_fill(dropped, embedder.num_classes)
        timesteps = torch.randint(len(signal_share), (batch,), device=device)
        share = signal_share[timesteps].view(-1, 1, 1, 1)
        clean = all_latents[chosen]
        noise = torch.randn_like(clean)
        noisy = share.sqrt() * clean + (1 - share).sqrt() * noise
        velocity = share.sqrt() * noise - (1 - share).sqrt() * clean
        return functional.mse_loss(dit(noisy, timesteps, labels).sample.float(), velocity)

    fit(dit, loss_of_batch, steps, peak=1.5e-3)
    untied = DiTTransformer2DModel(**config)
    untied.load_state_dict(dit.state_dict())
    return untied


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the bundled demo model.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--vae-steps", type=int, default=3000)
    parser.add_argument("--dit-steps", type=int, default=10000)
    parser.add_argument("--batch", type=int, default=256)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    palette = torch.tensor(list(COLOURS.values()), device=device)
    scheduler = DDIMScheduler(clip_sample=False, prediction_type="v_prediction")
    vae = train_vae(palette, options.vae_steps, max(options.batch // 8, 1))
    dit = train_dit(vae, scheduler, palette, options.dit_steps, options.batch)
    pipe = DiTPipeline(transformer=dit.half(), vae=vae.half(), scheduler=scheduler)
    pipe.register_to_config(id2label=dict(enumerate(NAMES)))
    pipe.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
