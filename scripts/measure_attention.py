"""How near fp8 attention is to float32, on the q, k and v of trained models.

python scripts/measure_attention.py    # --speech FILE.wav, --device cuda
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from scipy.io import wavfile  # type: ignore[import-untyped]
from skimage import data
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, WhisperFeatureExtractor

import optpipe
from optpipe.kernels.attention import flash_attention, fp8_attention
from optpipe.kernels.rotary import RotaryOptions

RATE = 16000
Heads = tuple[Tensor, ...]


class Recorder(torch.overrides.TorchFunctionMode):
    """Keeps unmasked self-attention's inputs as [batch, tokens, heads, head size]."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Heads] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            self._keep(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _keep(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> None:
        if query.shape == key.shape and query.shape[1] > 1 and options.get("attn_mask") is None:
            if scale := options.get("scale"):  # Whisper has scaled its queries already.
                query = query * scale * query.shape[3] ** 0.5
            self.calls.append(tuple(x.transpose(1, 2) for x in (query, key, value)))


def see(name: str, side: int, mean: list[float], spread: float) -> None:
    photo = torch.tensor(data.astronaut()).permute(2, 0, 1)[None] / 255
    photo = functional.interpolate(photo, (side, side), mode="bilinear", antialias=True)
    AutoModel.from_pretrained(name)((photo - torch.tensor(mean)[:, None, None]) / spread)


def hear(speech: str | None) -> None:
    if speech:
        rate, samples = wavfile.read(speech)
        sound = samples / 32768
    else:  # Syllables of a gliding, buzzing voice.
        rate, time = RATE, np.arange(20 * RATE) / RATE
        phase = 2 * np.pi * np.cumsum(140 + 40 * np.sin(1.3 * time)) / RATE
        voice = sum(np.sin(n * phase) * np.cos(0.37 * n * time) ** 2 / n for n in range(1, 25))
        sound = 0.1 * voice * np.sin(9 * time).clip(0)
    features = WhisperFeatureExtractor()(sound, sampling_rate=rate, return_tensors="pt")
    AutoModel.from_pretrained("openai/whisper-tiny").encoder(features.input_features)


def draw(source: str, *prompt: Any, **arguments: Any) -> None:
    pipe = optpipe.load(source, device="cpu", dtype="float32")
    pipe.set_progress_bar_config(disable=True)
    pipe(*prompt, num_inference_steps=4, generator=torch.Generator().manual_seed(0), **arguments)


def models(speech: str | None = None) -> dict[str, Callable[[], None]]:
    clip = {"height": 64, "width": 64, "num_frames": 17, "max_sequence_length": 16}
    return {
        "DINOv2": partial(see, "facebook/dinov2-small", 518, [0.485, 0.456, 0.406], 0.226),
        "ViT": partial(see, "google/vit-base-patch16-224", 224, [0.5] * 3, 0.5),
        "Whisper": partial(hear, speech),
        "demo": partial(draw, "demo", [1, 7]),
        "demo-video": partial(draw, "demo-video", "a red circle moving left", **clip),
    }


def record(run: Callable[[], None]) -> list[Heads]:
    with torch.no_grad(), Recorder() as recorder:
        run()
    return recorder.calls


def cosines(calls: list[Heads], device: str, dtype: torch.dtype) -> Iterator[float]:
    """On a GPU it is the kernel that runs, whether or not it is the fastest."""
    kernel = partial(fp8_attention.in_tiles, fp8_attention.TILINGS[-1])
    attend: Any = fp8_attention.reference if device == "cpu" else kernel
    for heads in calls:
        exact = flash_attention.attention.reference(*heads)
        ours = attend(*(x.to(device, dtype) for x in heads), None, None, RotaryOptions())
        first, second = (x.cpu().double().flatten() for x in (ours, exact))
        yield functional.cosine_similarity(first, second, dim=0).item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare fp8 attention with float32.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--speech", help="A mono WAV file at 16 kHz; by default a synthetic voice.")
    options = parser.parse_args()
    print(f"{'':12}{'calls':>8}{'tokens':>8}{'median':>10}{'least':>10}")
    for name, run in models(options.speech).items():
        calls = record(run)
        found = list(cosines(calls, options.device, getattr(torch, options.dtype)))
        tokens = calls[-1][0].shape[1]
        print(f"{name:12}{len(calls):8}{tokens:8}{median(found):10.4f}{np.min(found):10.4f}")


if __name__ == "__main__":
    main()
