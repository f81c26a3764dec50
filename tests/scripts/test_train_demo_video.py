"""The video model's judge tells scenes apart, and its training computes what the pipeline does."""

import torch
from torch.nn import functional

from scripts.train_demo_video import __main__ as script
from scripts.train_demo_video.shapes import FRAMES, SCENES, SIZE, Renderer, judge


def randomized(model):
    torch.manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def test_the_judge_names_drawn_clips_and_nothing_else():
    torch.manual_seed(0)
    clips = Renderer()(torch.arange(len(SCENES))).transpose(1, 2)
    assert [judge(clip) for clip in clips] == SCENES
    assert judge(clips[0, :1].expand(FRAMES, -1, -1, -1)) == ("red", "circle", None)
    assert judge(torch.rand(FRAMES, 3, SIZE, SIZE)) == (None, None, None)


def test_two_chunks_give_what_the_vae_gives():
    vae, clips = randomized(script.make_vae()), torch.rand(1, 3, FRAMES, 16, 16)
    latents = vae.encode(2 * clips - 1).latent_dist.mean
    torch.testing.assert_close(script.encode(vae, clips).mean, latents, atol=1e-4, rtol=1e-4)
    restored = script.decode(vae, latents).clamp(0, 1)
    torch.testing.assert_close(restored, vae.decode(latents).sample / 2 + 0.5, atol=1e-3, rtol=0)


def test_a_bias_stands_for_the_padding():
    transformer = randomized(script.make_transformer())
    mask = (torch.arange(script.TEXT_TOKENS) < 6).float()[None]
    text = torch.randn(1, script.TEXT_TOKENS, script.TEXT_WIDTH) * mask[:, :, None]
    inputs = torch.randn(1, script.LATENT_CHANNELS, 2, 4, 4), torch.tensor([900.0])
    stock = transformer(*inputs, functional.pad(text, (0, 0, 0, 512 - script.TEXT_TOKENS))).sample
    predicted = script.predict(transformer, mask, torch.tensor(512.0), *inputs, text)
    torch.testing.assert_close(predicted, stock, atol=1e-4, rtol=1e-4)
