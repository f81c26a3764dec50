"""Sampling from Large-DiT, with the call of `DiTPipeline` and the authors' guidance."""

from typing import Any

import torch
from diffusers import AutoencoderKL, DiTPipeline, ImagePipelineOutput
from diffusers.schedulers import KarrasDiffusionSchedulers
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from optpipe.errors import InputError
from optpipe.models.labels import checked_labels
from optpipe.models.large_dit import LargeDiTModel

GUIDED_CHANNELS = 3


class LargeDiTPipeline(DiTPipeline):
    def __init__(
        self,
        transformer: LargeDiTModel,
        vae: AutoencoderKL,
        scheduler: KarrasDiffusionSchedulers,
        id2label: dict[int, str] | None = None,
    ) -> None:
        super().__init__(transformer, vae, scheduler, id2label)

    @torch.no_grad()
    def __call__(
        self,
        class_labels: list[int],
        guidance_scale: float = 4.0,
        generator: torch.Generator | list[torch.Generator] | None = None,
        num_inference_steps: int = 50,
        output_type: str | None = "pil",
        return_dict: bool = True,
    ) -> Any:
        """As in `DiTPipeline`, `generator` seeds only the first noise."""
        config, device = self.transformer.config, self._execution_device
        guided, classes = guidance_scale > 1, config.num_classes
        labels = checked_labels(class_labels, classes + 1, classes, guided).to(device)
        batch = len(class_labels)
        shape = (batch, config.in_channels, config.sample_size, config.sample_size)
        latents = randn_tensor(shape, generator, device, self.transformer.dtype)

        self.scheduler.set_timesteps(num_inference_steps)
        for timestep in self.progress_bar(self.scheduler.timesteps):
            if guided:
                latents = torch.cat([latents[:batch]] * 2)
            latents = self.scheduler.scale_model_input(latents, timestep)
            timesteps = timestep.to(device).expand(len(labels))
            output = self.transformer(latents, timestep=timesteps, class_labels=labels).sample
            output = for_scheduler(output, config.in_channels, self.scheduler)
            if guided:
                output = guide(output, guidance_scale)
            latents = self.scheduler.step(output, timestep, latents).prev_sample

        images = self.vae.decode(1 / self.vae.config.scaling_factor * latents[:batch]).sample
        images = (images / 2 + 0.5).clamp(0, 1)
        if output_type != "pt":
            images = images.cpu().permute(0, 2, 3, 1).float().numpy()
        if output_type == "pil":
            images = self.numpy_to_pil(images)
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images=images) if return_dict else (images,)


def guide(output: Tensor, scale: float | Tensor) -> Tensor:
    """Both halves get the guided first three channels. The other channels pass through."""
    conditional, null = output[:, :GUIDED_CHANNELS].chunk(2)
    guided = null + (scale * (conditional - null)).to(null.dtype)
    return torch.cat([guided.repeat(2, 1, 1, 1), output[:, GUIDED_CHANNELS:]], dim=1)


def for_scheduler(output: Tensor, channels: int, scheduler: Any) -> Tensor:
    """With the learned variance only if the scheduler takes it, as the authors' DDPM does."""
    # A config keeps the settings of the scheduler that it was copied from, used or not.
    if vars(scheduler).get("variance_type") not in ("learned", "learned_range"):
        return output[:, :channels]
    if output.shape[1] == channels:
        raise InputError(
            "The scheduler reads a learned variance, and this model predicts none. "
            'Give the scheduler variance_type="fixed_small".'
        )
    return output
