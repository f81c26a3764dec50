"""Graphs under a server's use: changing requests, threads, warm-up and bounded memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, DiTPipeline, UNet2DModel

import optpipe
from optpipe.kernels import FUSED
from optpipe.runtime.probe import find_uncapturable
from optpipe.transforms.cuda_graphs import cuda
from tests.support import unets
from tests.support.calls import assert_agrees, denoise, generate
from tests.support.models import randomize, tiny_pipeline


def with_graph_options(**options):
    return {"extends": "dit_fast", "rules": [{"cuda_graph": options}]}


@pytest.fixture
def stock(device):
    return tiny_pipeline().to(device)


@pytest.fixture
def pipe(device):
    return tiny_pipeline().to(device)


@pytest.mark.parametrize("max_loop_steps", [100, 0])
def test_no_value_is_baked_in_and_no_output_is_overwritten(stock, pipe, max_loop_steps):
    applied = optpipe.optimize(pipe, with_graph_options(max_loop_steps=max_loop_steps), strict=True)
    same_graph = [{}, {"guidance": 7.3}, {"labels": [999]}, {"seed": 1}, {}]
    new_graph = [{"guidance": 1}, {"guidance": 0.5}, {"steps": 5}, {"labels": [1, 2, 3]}, {}]
    kept = [generate(pipe, **call) for call in same_graph]
    assert applied.stats.captures == 2
    kept += [generate(pipe, **call) for call in new_graph]
    assert applied.stats.captures == (6 if max_loop_steps else 5)
    for call, images in zip(same_graph + new_graph, kept, strict=True):
        assert_agrees(images, generate(stock, **call))
    assert torch.equal(kept[0], kept[-1])


def test_many_steps_are_hoisted_in_parts(stock, pipe, monkeypatch):
    monkeypatch.setattr("optpipe.families.dit.sampler.HOISTED_ROWS", 4)
    applied = optpipe.optimize(pipe, with_graph_options(max_loop_steps=5))
    assert_agrees(generate(pipe, steps=5), generate(stock, steps=5))
    assert "whole loop" in applied.report["cuda_graph"].note
    assert_agrees(generate(pipe, steps=6), generate(stock, steps=6))
    assert "step by step" in applied.report["cuda_graph"].note


def test_the_denoiser_alone_takes_any_timestep_and_size(stock, pipe):
    optpipe.optimize(pipe, "dit_fast", strict=False)
    generate(pipe)
    for call in ({}, {"timestep": [1.5, 7.25]}, {"timestep": [5]}, {"size": 12}, {}):
        assert_agrees(denoise(pipe.transformer, **call), denoise(stock.transformer, **call))
    assert_agrees(denoise(pipe.transformer, return_dict=False), denoise(stock.transformer))


@torch.no_grad()
def test_a_graph_can_be_fed_its_own_output(device):
    models = [tiny_pipeline(out_channels=4).to(device) for _ in range(2)]
    optpipe.optimize(models[0], "dit_fast", strict=True)
    start, one = torch.randn(1, 4, 8, 8, device=device), torch.tensor([1], device=device)
    chains = []
    for model in models:
        chains.append([start])
        for _ in range(3):
            chains[-1].append(model.transformer(chains[-1][-1], one, one).sample)
    assert_agrees(*map(torch.cat, chains))


def test_every_output_type_and_generator_kind(stock, pipe, device):
    optpipe.optimize(pipe, {"rules": ["cuda_graph"]})

    def both(generator=lambda: torch.manual_seed(0), **options):
        return [each([3, 4], 4.0, generator(), 2, **options) for each in (pipe, stock)]

    actual, expected = both()
    assert [i.tobytes() for i in actual.images] == [i.tobytes() for i in expected.images]
    for output_type in ("np", "latent", None):
        np.testing.assert_array_equal(*both(output_type=output_type, return_dict=False))
    for generator in (
        lambda: torch.manual_seed(1) and None,
        lambda: [torch.Generator(device).manual_seed(seed) for seed in (1, 2)],
    ):
        assert torch.equal(*(out.images for out in both(generator, output_type="pt")))


def test_threads_each_get_their_own_result(stock, pipe, device):
    calls = [{"labels": [n] * (1 + n % 2), "seed": n, "steps": 2 + n % 3} for n in range(12)]
    expected = [generate(stock, **call) for call in calls]
    optpipe.optimize(pipe, "dit_fast", strict=True)

    def serve(call):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            generator = torch.Generator().manual_seed(call["seed"])
            return pipe(call["labels"], 4.0, generator, call["steps"], "pt").images.cpu()

    with ThreadPoolExecutor(4) as threads:
        for actual, wanted in zip(threads.map(serve, calls), expected, strict=True):
            assert_agrees(actual, wanted.cpu())


def test_graphs_are_bounded_and_the_least_recent_goes(stock, pipe):
    applied = optpipe.optimize(pipe, with_graph_options(max_graphs=3))
    for steps, captures in [(2, 2), (3, 3), (2, 3), (4, 4), (2, 4), (3, 5)]:
        assert_agrees(generate(pipe, steps=steps), generate(stock, steps=steps))
        assert applied.stats.captures == captures
    assert len(applied._target.graphs) == 3


@pytest.mark.gpu
def test_graph_memory_stops_growing_and_undo_frees_it(pipe):
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    generate(pipe)
    before, sizes = reserved(), []
    with optpipe.optimize(pipe, with_graph_options(max_graphs=2)):
        for steps in range(1, 13):
            generate(pipe, labels=[1] * (1 + steps % 3), steps=steps)
            sizes.append(reserved())
    assert max(sizes[6:]) <= max(sizes[:6])
    assert reserved() <= before + 4 * 2**20


def test_warmup_leaves_nothing_for_live_calls_and_strict_enforces_it(stock, pipe):
    applied = optpipe.optimize(pipe, "dit_fast", strict=True)
    random_state = torch.get_rng_state()
    applied.warmup(class_labels=[0], num_inference_steps=3)
    assert torch.equal(torch.get_rng_state(), random_state)
    warm = applied.stats
    assert_agrees(generate(pipe), generate(stock))
    assert applied.stats == warm

    with pytest.raises(optpipe.OptpipeError, match="after warmup"):
        generate(pipe, labels=[1, 2])
    applied.warmup(class_labels=[0, 0], num_inference_steps=3)
    assert_agrees(generate(pipe, labels=[1, 2]), generate(stock, labels=[1, 2]))

    pipe.scheduler = DDPMScheduler.from_config(pipe.scheduler.config)
    for _ in range(2):
        with pytest.raises(optpipe.OptpipeError, match="DDPMScheduler draws random numbers"):
            generate(pipe)


def test_a_strict_warmup_refuses_to_evict(pipe):
    applied = optpipe.optimize(pipe, with_graph_options(max_graphs=2), strict=True)
    applied.warmup(class_labels=[0], num_inference_steps=2)
    with pytest.raises(optpipe.OptpipeError, match="Raise max_graphs"):
        applied.warmup(class_labels=[0], num_inference_steps=3)


def test_a_custom_conversion_to_pil_is_used(pipe):
    pipe.numpy_to_pil = lambda pixels: [pixels.shape]
    optpipe.optimize(pipe, "dit_fast", strict=True)
    assert pipe([1], num_inference_steps=1).images == [(1, 16, 16, 3)]


def test_a_kernel_that_cannot_be_built_falls_back(stock, pipe, triton_device, monkeypatch):
    def fail(*args, **options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(FUSED.adaptive_norm, "launcher", fail)
    applied = optpipe.optimize(pipe, {"rules": [{"fuse_kernels": {"vae": False}}]})
    assert_agrees(denoise(pipe.transformer), denoise(stock.transformer))
    assert "C compiler" in str(applied.stats.reasons)


def test_running_out_of_memory_in_a_capture_is_not_final(pipe, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("out of memory")

    applied = optpipe.optimize(pipe, "dit_fast")
    with monkeypatch.context() as patch:
        patch.setattr("optpipe.transforms.cuda_graphs.cuda.record", fail)
        generate(pipe)
    generate(pipe)
    assert "whole loop" in applied.report["cuda_graph"].note


def test_a_fallback_is_logged_once_and_counted_every_call(pipe, caplog):
    pipe.scheduler = DDPMScheduler.from_config(pipe.scheduler.config)
    applied = optpipe.optimize(pipe, "dit_fast")
    generate(pipe)
    generate(pipe)
    assert caplog.text.count("draws random numbers") == 1
    assert applied.stats.fallbacks == 2


@pytest.mark.parametrize("labels", [[1001], [-1], [], [0.5], ["dog"]])
def test_a_bad_label_is_refused_and_the_server_lives_on(stock, pipe, labels):
    optpipe.optimize(pipe, "dit_fast")
    with pytest.raises(optpipe.OptpipeError, match="class_labels"):
        generate(pipe, labels)
    assert_agrees(generate(pipe), generate(stock))


def test_a_subclass_keeps_its_own_call_and_is_captured_step_by_step(stock, device):
    class Inverted(DiTPipeline):
        def __call__(self, **options):
            output = super().__call__(**options)
            output.images = 1 - output.images
            return output

    pipe = tiny_pipeline(pipeline_class=Inverted).to(device)
    applied = optpipe.optimize(pipe, "dit_fast", strict=True)
    assert_agrees(generate(pipe), 1 - generate(stock))
    assert "step by step" in applied.report["cuda_graph"].note
    assert applied.stats.captures == 2


def test_a_unet_pipeline_is_captured_step_by_step(device):
    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    pipe = DDIMPipeline(randomize(unet), DDIMScheduler()).to(device)

    def sample():
        return pipe(generator=torch.manual_seed(0), num_inference_steps=3, output_type="pt").images

    expected = sample()
    applied = optpipe.optimize(pipe, {"rules": ["concat_qkv", "cuda_graph"]}, strict=True)
    assert_agrees(sample(), expected)
    assert applied.stats.captures == 1


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (lambda x: x * torch.tensor(2.0) + x.sum(), None),
        (lambda x: torch.ones(3).tolist(), None),
        (lambda x: x + torch.randn_like(x), "draws random numbers"),
        (lambda x: x.sum().item(), "waits for values from the GPU"),
        (lambda x: x[x > 0], "waits for values from the GPU"),
        (lambda x: x.index_put_((x > 0,), x + 1), "waits for values from the GPU"),
        (lambda x: x[x.long()], None),
        (lambda x: x.cpu(), "copies values between the host and the GPU"),
        (lambda x: torch.ones(3).to(x.device), "copies values between the host and the GPU"),
        (lambda x: x[torch.tensor([0, 1])], "copies values between the host and the GPU"),
    ],
)
def test_the_probe_names_what_a_graph_cannot_replay(operation, reason):
    x = torch.ones(3, device="cuda" if torch.cuda.is_available() else "meta")
    assert find_uncapturable(lambda: operation(x)) == reason


def test_a_capture_that_fails_falls_back_and_is_not_tried_again(stock, pipe, monkeypatch):
    attempts = []

    def fail(*args):
        attempts.append(args)
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr("optpipe.transforms.cuda_graphs.cuda.record", fail)
    applied = optpipe.optimize(pipe, "dit_fast")
    for _ in range(2):
        assert_agrees(generate(pipe), generate(stock))
    assert len(attempts) == 3  # The loop, the step and the decoder.
    assert "eager" in applied.report["cuda_graph"].note


@pytest.mark.gpu
def test_the_gpu_is_usable_after_a_capture_really_fails(stock, pipe):
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError):
        cuda.record(lambda: (x + 1).sum().item(), x.device, cuda.new_pool())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(3, device="cuda").isfinite().all()
    optpipe.optimize(pipe, "dit_fast", strict=True)
    assert_agrees(generate(pipe), generate(stock))


@torch.no_grad()
def test_a_denoiser_with_its_own_forward_runs_its_python(device):
    settings = {"strength": 1.0}

    class Scaled(UNet2DModel):
        def forward(self, sample, timestep):
            return super().forward(sample * settings["strength"], timestep)

    pipe = unets.tiny_ddim().to(device)
    pipe.unet.__class__ = Scaled
    applied = optpipe.optimize(pipe, {"rules": ["cuda_graph"]}, strict=True)
    earlier = [unets.paint(pipe) for _ in range(2)]
    settings["strength"] = 0.3
    actual = unets.paint(pipe)
    assert "Python code of Scaled" in applied.report["cuda_graph"].note
    applied.undo()
    assert torch.equal(actual, unets.paint(pipe))
    assert not torch.equal(actual, earlier[1])
